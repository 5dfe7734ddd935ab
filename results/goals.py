"""Service goals for a server's requests, in vLLM's names, and the parameters that mark a load test's series."""

import re
from dataclasses import dataclass, field
from typing import Self

from longwatch.results.errors import ResultsError
from longwatch.results.records import Cell, Metric
from longwatch.results.spelling import to_base_unit

# Parameters that only some series of one measurement have.
GOALS, BAND = "goals", "context_band"
# Each goal's latency, in the order in which they are written.
LATENCY_OF_GOAL = {"ttft": "time_to_first_token", "tpot": "time_per_output_token", "e2el": "end_to_end_time"}
# At a rate that holds, at least so many percent of the requests meet the goals.
HOLDING_PERCENT = 99
ATTAINMENT, MAX_RATE = "goal_attainment", "max_request_rate"

_GOAL = re.compile(r"(\w+)[:=](\d{0,9}\.?\d{1,9})([a-z]*)")
_LOAD_SUITES = ("endpoint", "vllm.serve")


def executed_cell(metric: Metric) -> Cell:
    """The cell that yielded it. Goals and bands only judge a load test's requests, except that goals steer a search."""
    if metric.suite not in _LOAD_SUITES:
        return metric.cell
    marks = (BAND,) if metric.params.get("request_rate") == "auto" else (BAND, GOALS)
    return Cell(metric.suite, {name: value for name, value in metric.params.items() if name not in marks})


@dataclass(frozen=True)
class Goals:
    """The most that a request may take, by the goal's name. Other tools have more names than `parse` takes."""

    limits_ms: dict[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        limits = {}
        for item in re.split(r"[,\s]+", re.sub(r"\s*([:=])\s*", r"\1", text.lower()).strip(", ")):
            found = _GOAL.fullmatch(item)
            unit, multiplier, divisor = to_base_unit(found[3] or "ms") if found else ("", 0, 1)
            if not (found and found[1] in LATENCY_OF_GOAL and unit == "seconds" and float(found[2])):
                raise ResultsError(
                    f"--goodput takes limits in milliseconds, such as ttft:200,tpot:50,e2el:5000, and not {item!r}"
                )
            if found[1] in limits:
                raise ResultsError(f"--goodput has two limits for {found[1]}; keep one")
            limits[found[1]] = float(found[2]) * (1000 * multiplier / divisor)
        return cls(limits)

    def __bool__(self) -> bool:
        return bool(self.limits_ms)

    def __str__(self) -> str:
        """The same for every spelling, since it is part of a series' identity."""
        names = [name for name in dict.fromkeys([*LATENCY_OF_GOAL, *sorted(self.limits_ms)]) if name in self.limits_ms]
        return ",".join(f"{name}:{self.limits_ms[name]:.12g}" for name in names)

    @property
    def limits_s(self) -> dict[str, float]:
        """By the latency's name."""
        return {LATENCY_OF_GOAL[name]: limit / 1000 for name, limit in self.limits_ms.items()}
