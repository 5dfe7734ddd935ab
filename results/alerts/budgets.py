"""Finds the series whose newest value is past their budget, and the commit at which each crossed it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from longwatch.results.alerts.findings import POINTS_TO_CONFIRM
from longwatch.results.alerts.shifts import Shift, State
from longwatch.results.records import Series
from longwatch.results.settings import EXACT_KINDS, Rule, Settings
from longwatch.results.store import Store


def with_breaches(store: Store, settings: Settings, series: Iterable[Series], shifts: list[Shift]) -> list[Shift]:
    """A breach takes the place of the series' step at the same commit, so that it is told once."""
    rules = {one: rule for one in series if (rule := settings.rule(one)).budget.limits}
    if not rules or not store.measured:
        return shifts
    newest = store.snapshot(store.measured[-1].hash)
    merged = {(shift.series, shift.commit.hash): shift for shift in shifts}
    for one, rule in rules.items():
        # Most series are within their budget today, and their histories need no reading.
        value = newest[one.id].quiet_value if one.id in newest else None
        if (value is None or rule.budget.passed(value) is not None) and (breach := _breach(store, one, rule)):
            breach = _narrowed(store, breach, rule, shifts)
            step = merged.get((one, breach.commit.hash))
            merged[one, breach.commit.hash] = (
                replace(breach, cause=step.cause, proof=step.proof if step.is_proven else None) if step else breach
            )
    return list(merged.values())


def _narrowed(store: Store, breach: Shift, rule: Rule, shifts: Sequence[Shift]) -> Shift:
    """Where the line crossed it at a merge, the commit of the merged branch that made the step."""
    gap = store.graph.between(breach.last_good.hash, breach.commit.hash) if breach.last_good else 0
    steps = [one for one in shifts if one.series == breach.series and gap & store.graph.bit(one.commit.hash)]
    step = next((one for one in steps if rule.budget.passed(one.step_after) is not None), breach)
    return replace(breach, commit=step.commit, last_good=step.last_good)


def _breach(store: Store, series: Series, rule: Rule) -> Shift | None:
    points = [(one.commit, one.quiet_value) for one in store.history(series.id) if one.quiet_value is not None]
    values = [value for _, value in points]
    if not values or (limit := rule.budget.passed(values[-1])) is None:
        return None
    start = _crossing(values, limit, 0 if series.kind in EXACT_KINDS else rule.smallest)
    last_good, before = points[start - 1] if start else (None, values[0])
    where = points[start][0], last_good
    return Shift(series, *where, State.CONFIRMED, before, values[-1], budget=limit, tolerance=rule.tolerance)


def _crossing(values: Sequence[float], limit: float, noise: float) -> int:
    """Where the newest stay past the limit began.

    A short dip to just inside does not end one. Otherwise a series that hovers at its limit would name a new commit
    every few nights, and each would be sent and need accepting.
    """
    start, side = len(values) - 1, 1 if values[-1] > limit else -1
    for index in reversed(range(start)):
        excess = side * (values[index] - limit)
        if excess > 0:
            start = index
        elif -excess >= noise * abs(limit) or start - index >= POINTS_TO_CONFIRM:
            break
    return start
