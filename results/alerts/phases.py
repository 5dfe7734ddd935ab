"""Splits a shift into the phases of its latency, so that they add up to the values that the alert shows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from longwatch.results.alerts.shifts import Shift, size_of
from longwatch.results.compare.explain import Explanation, Move, is_server_figure, phases_of
from longwatch.results.records import Series
from longwatch.results.store import Store
from longwatch.results.units import format_change

_SAME_LEVEL = 0.05  # of the runs that are this near to a level, the nearest to the shift counts

RunValues = dict[int, float]  # by series id


def phase_moves(
    store: Store, latencies: Sequence[Move], related: Sequence[Series], before: Sequence[str], after: Sequence[str]
) -> Iterator[Move]:
    """`before` and `after` are the commits on each side, the nearest to the shift first.

    A level is the median of many runs. The phases are those of one run that is at the level, scaled to it.
    A server's own figures add up to nothing, and are plain medians.
    """
    phases = phases_of([move.series for move in latencies], related)
    series_ids = [one.id for latency, own in phases.items() for one in (latency, *own)]
    old_runs, new_runs = (_runs(store, series_ids, hashes) if phases else [] for hashes in (before, after))
    for move in latencies:
        own = phases.get(move.series, ())
        old = _at_level(old_runs, move.series, own, move.before, move.after)
        new = _at_level(new_runs, move.series, own, move.after, move.before)
        yield from (Move(one, old[one.id], new[one.id]) for one in own if one.id in old and one.id in new)
    yield from _server_moves(store, list(filter(is_server_figure, related)), before, after)


def _server_moves(
    store: Store, figures: Sequence[Series], before: Sequence[str], after: Sequence[str]
) -> Iterator[Move]:
    sides = [_runs(store, [one.id for one in figures], hashes) if figures else [] for hashes in (before, after)]
    for one in figures:
        old, new = ([run[one.id] for run in runs if one.id in run] for runs in sides)
        if old and new:
            yield Move(one, median(old), median(new))


def _runs(store: Store, series_ids: Sequence[int], hashes: Sequence[str]) -> list[RunValues]:
    run_ids = [run_id for one in hashes for run_id in store.run_ids[one]]
    values: dict[int, RunValues] = defaultdict(dict)
    for series_id, run_id, value in store.values(run_ids=run_ids, series_ids=series_ids):
        values[run_id][series_id] = value
    return [values[run_id] for run_id in run_ids]


def _at_level(
    runs: list[RunValues], latency: Series, phases: Sequence[Series], level: float, other: float
) -> RunValues:
    """A run that is nearer to the `other` side's level says nothing about this one."""
    runs = [run for run in runs if run.get(latency.id) and any(one.id in run for one in phases)]
    runs = [run for run in runs if size_of(run[latency.id], level) < size_of(run[latency.id], other)]
    same = min(_SAME_LEVEL, size_of(level, other) / 10)
    run = min(runs, key=lambda run: max(size_of(run[latency.id], level), same), default={})
    return {one.id: run[one.id] * level / run[latency.id] for one in phases if one.id in run}


def first_explanation(shifts: Sequence[Shift], explanations: Mapping[int, Explanation]) -> str:
    """One for a list of shifts. Unless it is about the first of them, it says which."""
    for shift in shifts:
        if text := str(explanations.get(shift.series.id) or ""):
            change = format_change(shift.before, shift.after, shift.series.unit)
            return text if shift is shifts[0] else f"in {shift.series.benchmark} ({change}), {text}"
    return ""
