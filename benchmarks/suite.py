"""What a suite declares, and what its workload is given and returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Params = Mapping[str, Any]


class SettingsError(ValueError):
    """The profile or a setting is wrong. The message is one line that names the fix."""


class Unsupported(Exception):
    """This commit or machine lacks what the cell needs, so the cell is skipped."""


class WrongOutput(Exception):
    """The code ran but its output is wrong, so the cell fails and none of its figures are kept."""


@dataclass(frozen=True)
class Param:
    """A key of the suite's tables in a profile: one of `choices`, or else a value of its `kind`."""

    name: str
    default: int | str | None = None  # None: the profile must give it, unless it `is_optional`
    choices: tuple[str, ...] = ()
    minimum: int = 1  # of a whole number
    kind: Literal["whole number", "fraction", "flag", "text"] = "whole number"
    # A cell names it only where it is given and not the default, so adding one changes no series' key.
    is_optional: bool = False


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    kind: Literal["latency", "throughput", "memory", "accuracy", "counter", "check"]
    higher_is_better: bool = False
    # For a counter: whether, in this cell, a rounding in the data can move it a little.
    depends_on_data: Callable[[Params], bool] = lambda params: False
    # For a latency that covers only part of a sample: the workload's function that `longwatch explain` looks inside.
    timed_in: str = ""


@dataclass(frozen=True)
class Suite:
    name: str
    # Raise it when a change to the workload moves its figures; that starts new series. No other edit does.
    revision: int
    params: tuple[Param, ...]
    metrics: tuple[Metric, ...]
    workload: str  # "module:function" in workloads/, called with (params, bench); returns a Reading per metric
    needs: tuple[str, ...]  # modules without which a commit is skipped, not failed
    cost: Callable[[Params], float]  # roughly, tokens computed a sample; cost.py turns it into seconds
    # Prompt plus output tokens of the longest request. None: the suite runs no model, and has no `model` parameter.
    longest_request: Callable[[Params], int] | None = None


@dataclass(frozen=True)
class Reading:
    samples: Sequence[float]
    phases: Mapping[str, Sequence[float]] = field(default_factory=dict)  # for a latency: each phase's share of them
    # For a counter: others that only some models have, and that a rounding can move. They are stored beside it.
    counters: Mapping[str, Sequence[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Bench:
    """Paces a workload. When two commits are measured side by side, their processes take turns sample by sample."""

    num_samples: int
    wait_turn: Callable[[], bool] = lambda: False  # answers whether a sample beyond `num_samples` is wanted

    def samples(self) -> Iterator[int]:
        """Loop over this once, after warming up, and take one timed sample each time round."""
        number = 0
        while self.wait_turn() or number < self.num_samples:
            yield number
            number += 1
