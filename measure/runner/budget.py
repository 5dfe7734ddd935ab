"""`--time-budget`: how much time is left, and which cell still fits."""

import math
import re
import time
from collections.abc import Sequence

from longwatch.measure.progress import Pace
from longwatch.measure.runner.plan import Task
from longwatch.results.errors import ResultsError

_UNITS_S = {"h": 3600, "m": 60, "s": 1, "": 1}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"


class OutOfTime(Exception):
    """The budget is spent. What is not measured by now is left for `--resume`."""


class Budget:
    """Counts from its making. Without a text it is unlimited."""

    def __init__(self, text: str = "") -> None:
        self.is_limited = bool(text)
        self._deadline = time.monotonic() + (parse_duration_s(text) if text else math.inf)
        self.pace = Pace()

    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    def require_time(self) -> None:
        if self.left_s() <= 0:
            raise OutOfTime

    def choose(self, tasks: Sequence[Task], num_at_once: int = 1) -> Task:
        """The first that should fit. An estimate can be far too high, so where none does, the cheapest gets a try."""
        left_s = self.left_s() / num_at_once  # the pace is that at which cells end, on all workers together
        fitting = (task for task in tasks if self.pace.expected_s(task.step) <= left_s)
        return next(fitting, None) or min(tasks, key=lambda task: task.estimated_s)


def parse_duration_s(text: str) -> float:
    compact = "".join(text.lower().split()).replace("min", "m")
    is_sound = re.fullmatch(rf"{_NUMBER}|(?:{_NUMBER}[hms])+", compact)
    parts = re.findall(rf"({_NUMBER})([hms]?)", compact) if is_sound else []
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in parts)
    if seconds <= 0:
        raise ResultsError(
            f"Bad time budget {text!r}: --time-budget (LONGWATCH_TIME_BUDGET) takes a time above zero,"
            " such as 90m, 1h30m or 600 (seconds)."
        )
    return seconds
