"""How far a command has come, and how long the rest will take: a live bar on a terminal, and one a line in a log."""

import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from longwatch.measure.console import is_live, say
from longwatch.results.text import one_line
from longwatch.results.units import format_duration

_BAR_WIDTH = 10
_REDRAW_S = 1
# Some CI services end a job that has been silent for 10 minutes.
_MAX_SILENCE_S = 300


class Step(NamedTuple):
    """A piece of work. Those with one `key` take equally long. Without an estimate, all count alike."""

    key: Hashable
    estimated_s: float = 0


class Pace:
    """Finished steps tell how this machine compares with the one that the estimates are for."""

    def __init__(self) -> None:
        self.one_off_s = 0.0  # spent on starting workers and compiling, which later steps will not need
        self._taken_s: dict[Step, float] = {}
        self._totals_s = (0.0, 0.0)  # estimated, and taken

    @property
    def is_known(self) -> bool:
        return bool(self._taken_s)

    def note(self, step: Step, taken_s: float) -> None:
        self._taken_s[step] = taken_s
        self._totals_s = (self._totals_s[0] + (step.estimated_s or 1), self._totals_s[1] + taken_s)

    def expected_s(self, step: Step) -> float:
        estimated_s, taken_s = self._totals_s
        if not estimated_s:
            return step.estimated_s
        return self._taken_s.get(step, (step.estimated_s or 1) * taken_s / estimated_s)


class Progress:
    """A step's time counts from the end of the one before, so it includes the work between them.

    `limit_s` says how much of a time budget is left.
    """

    def __init__(
        self, steps: Iterable[Step] = (), pace: Pace | None = None, limit_s: Callable[[], float] = lambda: math.inf
    ) -> None:
        self._pace, self._limit_s = pace or Pace(), limit_s
        self._spent_s = self._share = 0.0
        self._since_s = self._now_s()
        self.plan(steps)

    def plan(self, steps: Iterable[Step]) -> None:
        """In place of all that is left. A `Counter` keeps its counts."""
        self._left = Counter(steps)

    def finish(self, step: Step) -> None:
        taken_s = max(self._now_s() - self._since_s, 0)
        self._pace.note(step, taken_s)
        self._spent_s, self._since_s = self._spent_s + taken_s, self._now_s()
        self.drop(step, 1)

    def drop(self, step: Step, count: int) -> None:
        self._left -= Counter({step: count})

    def say(self, text: str) -> None:
        """A step's one line."""
        say(f"  {one_line(text)}" if is_live() else f"{self.status():<26} {one_line(text)}")

    @contextmanager
    def announced(self, step: Step, text: str) -> Iterator[None]:
        """For a step whose line comes first, since it has no result of its own to tell."""
        self.say(text)
        with self.running(step, text):
            yield
        self.finish(step)

    @contextmanager
    def running(self, step: Step | None, label: str) -> Iterator[None]:
        """Shows that the block is at work."""
        has_ended, started_s = threading.Event(), time.monotonic()
        with ExitStack() as stack:
            line = stack.enter_context(_live_line()) if is_live() else None

            def show() -> None:
                if line is None:
                    self.say(f"{label}: still running, after {format_duration(time.monotonic() - started_s)}")
                else:
                    elapsed = _rounded(time.monotonic() - started_s)
                    line.set_description_str(f"{self.status(step)}  {one_line(label)} ({elapsed})")

            def keep_showing() -> None:
                while not has_ended.wait(_MAX_SILENCE_S if line is None else _REDRAW_S):
                    show()

            if line is not None:
                show()
            thread = threading.Thread(target=keep_showing, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(has_ended.set)
            yield

    def status(self, running: Step | None = None) -> str:
        """Such as "[###.......] 2.5 min left". No time is given before the first step has shown the pace."""
        if not self._left:
            return f"[{'#' * _BAR_WIDTH}] done"
        words = ""
        if self._pace.is_known:
            # A step that is overdue is taken to be nearly over.
            begun_s = min(self._now_s() - self._since_s, 0.9 * self._pace.expected_s(running)) if running else 0
            left_s = sum(count * self._pace.expected_s(step) for step, count in self._left.items()) - begun_s
            left_s, spent_s = max(min(left_s, self._limit_s()), 1), self._spent_s + begun_s
            self._share, words = max(self._share, spent_s / (spent_s + left_s)), f"{_rounded(left_s)} left"
        return f"[{'#' * int(self._share * _BAR_WIDTH):.<{_BAR_WIDTH}}] {words}".rstrip()

    def _now_s(self) -> float:
        return time.monotonic() - self._pace.one_off_s


def _live_line() -> Any:
    from tqdm import tqdm  # late, since every import raises the floor of a `peakmem_` benchmark

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which starts a process on some systems
    return tqdm(file=sys.stderr, bar_format="{desc}", leave=False, dynamic_ncols=True)


def _rounded(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else format_duration(seconds)
