"""One series along the commits: where it changed, and which series it can be held against."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from longwatch.results.alerts import Regressions
from longwatch.results.alerts.analysis import POINTS_TO_DETECT, fit_history
from longwatch.results.detect import History, Level
from longwatch.results.params import differences
from longwatch.results.records import Commit, Params, Point, Series, ratio_of
from longwatch.results.settings import EXACT_KINDS, Rule
from longwatch.results.store import Store

MACHINE = "@machine"


class JudgedChange(NamedTuple):
    commit: str
    ratio: float | None
    verdict: Literal["better", "worse", "machine"]


class Span(NamedTuple):
    """The commits between two, in either order. An end that is None, or has no place on the line, is open."""

    places: Mapping[str, int]
    first: Commit | None
    last: Commit | None

    def holds(self, commit: Commit) -> bool:
        low = self.places.get(self.first.hash, -math.inf) if self.first else -math.inf
        high = self.places.get(self.last.hash, math.inf) if self.last else math.inf
        return min(low, high) <= self.places[commit.hash] <= max(low, high)

    def narrow(self, commits: list[Commit]) -> list[Commit]:
        """Those that it holds, or all if that leaves none."""
        return list(filter(self.holds, commits)) or commits


def judge_history(
    series: Series, points: Sequence[Point], rule: Rule, regressions: Regressions, store: Store
) -> tuple[Sequence[Level], list[JudgedChange]]:
    """The detector's levels and changes, with those that alerts found by comparing neighbours in a short history."""
    is_short = (
        series.kind not in EXACT_KINDS and sum(point.quiet_value is not None for point in points) < POINTS_TO_DETECT
    )
    fit = History([], []) if is_short else fit_history(series, points, rule)
    steps = {points[change.index].commit.hash: (change.before, change.after) for change in fit.changes}
    for shift in (shift for alert in regressions.alerts for shift in alert.shifts):
        if shift.series.id == series.id and shift.before is not None and shift.step_after is not None:
            shown = store.first_holding(points, shift.commit)
            # One point can show several commits of merged branches, and then has the detector's whole step.
            if shown == shift.commit or shown.hash not in steps:
                steps[shown.hash] = shift.before, shift.step_after
    moved = (shift for one in regressions.machine_changes for shift in one.shifts if shift.series.id == series.id)
    excused = {store.first_holding(points, shift.commit).hash for shift in moved}

    def judge(commit: str, before: float, after: float) -> JudgedChange:
        if commit in excused:
            return JudgedChange(commit, ratio_of(before, after), "machine")
        is_better = (after > before) == rule.higher_is_better
        return JudgedChange(commit, ratio_of(before, after), "better" if is_better else "worse")

    return fit.levels, [judge(one.commit.hash, *steps[one.commit.hash]) for one in points if one.commit.hash in steps]


def traits_of(series: Series) -> Params:
    """What a history can be overlaid by: the parameters, and `MACHINE`."""
    return {**series.params, MACHINE: (series.machine.fingerprint, series.environment)}


def find_siblings(store: Store, series: Series) -> dict[str, list[Series]]:
    """For each trait, the series that differ from this one in that alone."""
    found: dict[str, list[Series]] = {}
    traits = traits_of(series)
    for one in store.series.values():
        if (one.benchmark, one.unit, one.params.keys()) != (series.benchmark, series.unit, series.params.keys()):
            continue
        names = list(differences(traits_of(one), traits))
        if len(names) == 1 and (one.version == series.version or names == ["model"]):
            found.setdefault(names[0], []).append(one)
    return found


def other_versions(store: Store, series: Series) -> list[Series]:
    """The same benchmark before or after a change to its workload."""

    def identity(one: Series) -> object:
        return one.benchmark, one.unit, one.params, one.machine, one.environment

    return [one for one in store.series.values() if one.id != series.id and identity(one) == identity(series)]
