"""A server's figures against request rate, from `longwatch load` or an imported `vllm bench serve`."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from longwatch.results.records import Commit, Series, Status
from longwatch.results.reports.text import reason_summary
from longwatch.results.store import Store, to_point
from longwatch.results.sweeps.curves import Curve, CurvePoint, is_number
from longwatch.results.sweeps.groups import commits_of, group_series

RATE = "request_rate"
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
_METRICS = {*_OUR_NAMES.values(), "output_throughput", "peak_memory", "failed_requests"}


def metric_name(series: Series) -> str:
    """What `longwatch load` calls it, whichever tool measured it."""
    return _OUR_NAMES.get(series.name, series.name)


def find_workloads(store: Store, latest: Container[int]) -> dict[str, list[Series]]:
    """The series that differ only in their rate. Those with the most series among the `latest` come first."""
    series = [one for one in store.series.values() if is_number(one.params.get(RATE)) and metric_name(one) in _METRICS]
    workloads = group_series(series, lambda one: {**one.params, RATE: None})
    return dict(sorted(workloads.items(), key=lambda item: -sum(one.id in latest for one in item[1])))


def workload_commits(store: Store, series: Sequence[Series]) -> list[Commit]:
    one_a_cell = {(one.cell, one.version): one.id for one in reversed(series)}
    return commits_of(store, {one.run_id for one in store.observations(series_ids=one_a_cell.values())})


def read_curves(store: Store, series: Sequence[Series], commit: Commit) -> dict[str, Curve]:
    """By metric. One failed metric marks its whole cell: an imported one keeps the survivors' figures as values."""
    by_series = defaultdict(list)
    for observation in store.observations_at(commit.hash, [one.id for one in series]):
        by_series[observation.series_id].append(observation)
    values, failures = {}, {}
    for one in (one for one in series if one.id in by_series):
        point, rate = to_point(commit, by_series[one.id]), one.params[RATE]
        if point.status is Status.FAILED:
            failures[rate] = reason_summary(point.reason)
            partial = (by_series[one.id][-1].details or {}).get("of_completed")
            values[metric_name(one), rate] = partial if is_number(partial) else None, one.id
        elif point.status is Status.OK:
            values[metric_name(one), rate] = point.value, one.id
    points = defaultdict(list)
    for (name, rate), (value, series_id) in sorted(values.items()):
        points[name].append(CurvePoint({RATE: rate}, value, series_id, failures.get(rate, "")))
    return {name: Curve(RATE, {}, found) for name, found in points.items()}


def failed_rates(curves: Mapping[str, Curve]) -> dict[float, str]:
    """Each with its reason, the lowest first."""
    points = (point for curve in curves.values() for point in curve.points)
    return dict(sorted((point.params[RATE], point.failure) for point in points if point.failure))
