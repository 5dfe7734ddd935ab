"""A server's figures against request rate or concurrency, from `longwatch load` or imported from another tool."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from longwatch.results.compare.explain import SATURATION, SERVER_FIGURES
from longwatch.results.errors import ResultsError
from longwatch.results.goals import ATTAINMENT, GOALS, MAX_RATE, Goals
from longwatch.results.params import is_number
from longwatch.results.records import Commit, Params, Series, Status, by_series
from longwatch.results.store import Store, to_point
from longwatch.results.sweeps.curves import Curve, CurvePoint
from longwatch.results.sweeps.groups import group_series
from longwatch.results.text import reason_summary

RATE, CONCURRENCY = "request_rate", "concurrency"
UNLIMITED = "inf"  # as a rate: all requests at once
# Tools' names for the number of clients. Under an unlimited rate, a limit on the open requests is the same thing.
_CLIENTS = (CONCURRENCY, "concurrency_near", "max_concurrency")
_VLLM_LATENCIES = {
    "ttft": "time_to_first_token",
    "e2el": "end_to_end_time",
    "itl": "inter_token_time",
    "tpot": "time_per_output_token",
}
_OUR_NAMES = {
    f"{their_statistic}_{theirs}": f"{ours}_{our_statistic}"
    for theirs, ours in _VLLM_LATENCIES.items()
    for their_statistic, our_statistic in (("median", "p50"), ("p99", "p99"))
}
_METRICS = {
    *_OUR_NAMES.values(),
    *("output_throughput", "request_goodput", ATTAINMENT, "peak_memory", "peak_gpu_memory", "failed_requests"),
    *SERVER_FIGURES,
}


def metric_name(series: Series) -> str:
    """What `longwatch load` calls it, whichever tool measured it."""
    return _OUR_NAMES.get(series.name, series.name)


def workload_params(series: Series, axis: str) -> dict[str, Any]:
    """A trace at several time scales is one workload, since each scale is a rate."""
    varied = (RATE, GOALS, "time_scale", *(_CLIENTS if axis == CONCURRENCY else ()))
    params = {name: value for name, value in series.params.items() if name not in varied}
    return params | ({"arrivals": "recorded"} if "time_scale" in series.params else {})


def find_workloads(store: Store, latest: Container[int]) -> dict[str, list[Series]]:
    """The series that differ only in goals, and in rate or concurrency. The first is the default.

    An unlimited rate with limited clients lies on both axes, unless its workload has no other rate.
    """
    workloads: dict[str, list[Series]] = {}
    drawn = [one for one in store.series.values() if one.name == MAX_RATE or metric_name(one) in _METRICS]
    for axis in (RATE, CONCURRENCY):
        on_axis = [one for one in drawn if _place(one, axis) is not None]
        groups = group_series(on_axis, partial(_identity, axis=axis))
        workloads |= {key: series for key, series in groups.items() if axis_of(series) == axis}

    def rank(key: str) -> tuple[bool, bool, int]:
        count = sum(one.id in latest for one in workloads[key])
        return not count, axis_of(workloads[key]) != RATE, -count

    return {key: workloads[key] for key in sorted(workloads, key=rank)}


def axis_of(workload: Sequence[Series]) -> str:
    return RATE if any(_place(one, CONCURRENCY) is None for one in workload) else CONCURRENCY


def off_both_axes(store: Store) -> list[Series]:
    """The figures of load tests that name no rate and no concurrency, such as another tool's replay of a trace."""
    figures = (one for one in store.series.values() if metric_name(one) in _OUR_NAMES.values())
    return [one for one in figures if _place(one, RATE) is None and _place(one, CONCURRENCY) is None]


@dataclass(frozen=True)
class Knee:
    """The highest rate that held, or why there is none."""

    rate: float | None
    series_id: int
    failure: str = ""


@dataclass(frozen=True)
class RateSweep:
    """One workload at one commit. `curves` are by metric, and those that depend on goals are for `goals`."""

    axis: str
    curves: Mapping[str, Curve]
    knee: Knee | None = None
    goals: str = ""
    all_goals: Sequence[str] = ()

    @property
    def limits_s(self) -> dict[str, float]:
        """By the latency's name."""
        limits: dict[str, float] = {}
        for goal in self.goals.split(","):
            with suppress(ResultsError):  # Other tools have goals that no chart shows.
                limits |= Goals.parse(goal).limits_s
        return limits

    @property
    def failures(self) -> dict[float, str]:
        """Each rate or concurrency with its reason, the lowest first."""
        points = (point for curve in self.curves.values() for point in curve.points)
        return dict(sorted((point.params[self.axis], point.failure) for point in points if point.failure))

    @property
    def saturated_rates(self) -> dict[float, float]:
        """Each with the percentage of it that was not served."""
        shares = self.curves[SATURATION].values if SATURATION in self.curves else {}
        return {rate: share for rate, share in shares.items() if share}


def read_sweep(
    store: Store, series: Sequence[Series], commit: Commit, goals: str | None, *, or_newest: bool = True
) -> RateSweep:
    """One failed metric marks its whole cell: an imported one keeps the survivors' figures as values."""
    found = by_series(store.observations_at(commit.hash, [one.id for one in series]))
    measured = sorted((one for one in series if one.id in found), key=lambda one: -found[one.id][-1].run_id)
    # A search without goals is a choice of its own. Other series without any belong to every choice.
    with_goals = [one for one in measured if GOALS in one.params or one.name == MAX_RATE]
    all_goals = list(dict.fromkeys(map(_goals_of, with_goals)))
    if goals is None or (or_newest and goals not in all_goals):
        goals = next(iter(all_goals), "")
    values: dict[tuple[str, float], tuple[float | None, int]] = {}
    failures: dict[float, str] = {}
    axis, knee, trials = axis_of(series), None, []
    for one in (one for one in reversed(measured) if one not in with_goals or _goals_of(one) == goals):
        point, rate, details = to_point(commit, found[one.id]), _place(one, axis), found[one.id][-1].details or {}
        failure = reason_summary(point.reason) if point.status is Status.FAILED else ""
        if one.name == MAX_RATE:
            knee, trials = Knee(point.value, one.id, failure), _trials(details)
        elif failure:
            failures[rate], of_completed = failure, details.get("of_completed")
            values[metric_name(one), rate] = of_completed if is_number(of_completed) else None, one.id
        elif point.status is Status.OK:
            values[metric_name(one), rate] = point.value, one.id
    rates = {rate for _, rate in values}
    for trial in (trial for trial in trials if trial.request_rate not in rates):
        assert knee
        failures[trial.request_rate] = trial.failure
        values |= {(name, trial.request_rate): (value, knee.series_id) for name, value in trial.figures.items()}
    points = defaultdict(list)
    for (name, rate), (value, series_id) in sorted(values.items()):
        version = store.series[series_id].version
        points[name].append(CurvePoint({axis: rate}, value, series_id, failures.get(rate, ""), version))
    return RateSweep(axis, {name: Curve(axis, {}, some) for name, some in points.items()}, knee, goals, all_goals)


class _Trial(msgspec.Struct):
    """A rate that a search tried."""

    request_rate: float
    failure: str
    figures: dict[str, float | None]


def _trials(details: Params) -> list[_Trial]:
    with suppress(msgspec.ValidationError):  # An imported file may hold anything under that name.
        return msgspec.convert(details.get("trials", []), list[_Trial])
    return []


def _goals_of(series: Series) -> str:
    return str(series.params.get(GOALS, ""))


def _identity(series: Series, axis: str) -> Params:
    return {**workload_params(series, axis), axis: None}


def _place(series: Series, axis: str) -> Any:
    """Where the series lies on the axis, or None."""
    rate = series.params.get(RATE)
    if axis == CONCURRENCY:
        clients = next((count for name in _CLIENTS if is_number(count := series.params.get(name))), None)
        return clients if rate in (None, UNLIMITED) else None
    return math.inf if rate == UNLIMITED else rate if is_number(rate) or series.name == MAX_RATE else None
