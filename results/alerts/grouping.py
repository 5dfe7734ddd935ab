"""Groups the series that got worse into one alert a commit."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise, takewhile
from statistics import median
from typing import Any

from longwatch.results.alerts.analysis import Progress, analyse
from longwatch.results.alerts.budgets import with_breaches
from longwatch.results.alerts.endings import with_endings
from longwatch.results.alerts.findings import Findings
from longwatch.results.alerts.health import blind_spots, disturbance_notes
from longwatch.results.alerts.phases import phase_moves
from longwatch.results.alerts.proofs import proofs_in_force, with_proofs
from longwatch.results.alerts.shifts import ALIKE, Alert, MachineChange, Shift, State, shifts_of
from longwatch.results.alerts.triage import apply_triage
from longwatch.results.compare.estimate import machine_change, relative_change
from longwatch.results.compare.explain import Explanation, Move, explain, related_series
from longwatch.results.compare.stored import package_changes, select_series
from longwatch.results.errors import ResultsError
from longwatch.results.history.ancestry import BranchGraph
from longwatch.results.records import Commit, Kind, Machine
from longwatch.results.settings import EXACT_KINDS, TIMED_KINDS, Settings
from longwatch.results.store import Store
from longwatch.results.store.revisions import line_notes, project_repository, resolve

_WINDOW = 5  # Points on each side of a commit that stand for the levels around it.
_MIN_PROBE_CHANGE = math.log(1.03)
_PROBE_SHARE = 0.5  # The probe explains a shift that is up to twice its own.


@dataclass(frozen=True)
class Regressions:
    """`alerts` has open ones first, and among those the largest."""

    project: str
    alerts: tuple[Alert, ...]
    machine_changes: tuple[MachineChange, ...]
    num_series: int
    num_commits: int
    num_commits_elsewhere: int  # Measured, but on branches that the history leaves out.
    line_notes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # What could not be judged, and why.
    blind_spots: tuple[str, ...] = ()  # The gravest of those, in a few words each.

    @property
    def exit_code(self) -> int:
        return int(any(alert.state is State.CONFIRMED for alert in self.alerts))


def find_regressions(
    store: Store, settings: Settings | None = None, *, bench: str | None = None, progress: Progress = iter
) -> Regressions:
    settings = settings or Settings()
    chosen = select_series(store.series, bench)
    findings = {one: found for one, found in analyse(store, settings, progress).items() if one in chosen}
    for one, proofs in proofs_in_force(store, settings).items():
        if one in findings:
            findings[one] = with_proofs(store, chosen[one], findings[one], proofs, settings.rule(chosen[one]))
    shifts = [
        shift
        for one, found in findings.items()
        if found.steps or found.outages
        for shift in shifts_of(store, chosen[one], found, settings.rule(chosen[one]))
    ]
    suspects = _Suspects(store, findings)
    shifts, machine_changes = _separate_machine_changes(store, shifts)
    shifts = with_breaches(store, settings, map(chosen.__getitem__, findings), _with_causes(store, shifts, suspects))
    by_commit = defaultdict(list)
    for shift in sorted(with_endings(store, apply_triage(store, shifts)), key=_urgency):
        by_commit[shift.blamed.hash].append(shift)
    ends = {commit.hash for shift in shifts for commit in (shift.commit, shift.last_good) if commit}
    packages = store.packages(run_id for one in ends for run_id in store.run_ids[one])
    alerts = tuple(_alert(store, group, packages, suspects) for group in by_commit.values())
    num_commits = len(store.measured) + len(store.graph.merged)
    unseen = list(blind_spots(store, findings, chain(*by_commit.values())))
    return Regressions(
        store.project,
        alerts,
        machine_changes,
        len(findings),
        num_commits,
        len(store.commits) - num_commits,
        tuple(line_notes(store)),
        (*map(str, unseen), *disturbance_notes(store, findings)),
        tuple(one.gist for one in unseen),
    )


def find_alert(store: Store, revision: str, progress: Progress = iter) -> Alert:
    """The alert that `longwatch regressions` shows at a commit."""
    commit = resolve(store, revision, project_repository(store))
    for alert in find_regressions(store, Settings.load(), progress=progress).alerts:
        if alert.commit.hash == commit.hash:
            return alert
    raise ResultsError(f"there is no alert at {commit.short}; `longwatch regressions` lists them")


def explain_alert(store: Store, alert: Alert) -> dict[int, Explanation]:
    """By series id. Reads the runs around the alert, so call it only for alerts that are shown."""
    shifted = {
        shift.series.id: Move(shift.series, shift.before, shift.after, regressed=True)
        for shift in alert.shifts
        if shift.before is not None and shift.after is not None
    }
    related = related_series([move.series for move in shifted.values()], store.series.values())
    if not related or alert.last_good is None:
        return explain(shifted.values())
    earlier, later = _sides(store, alert.last_good, alert)
    is_repaired = any(shift.first_after is not None for shift in alert.shifts)  # its level may lie far ahead
    others = list(phase_moves(store, [*shifted.values()], related, earlier[::-1], later if is_repaired else later[:3]))
    series_ids = [one.id for one in related if one.kind is not Kind.PHASE]
    before, after = (_values(store, series_ids, hashes) for hashes in (earlier, later[:3]))
    for one in before.keys() & after.keys():
        # Counters are exact, and the neighbouring commits' own changes must not blur them.
        is_exact = store.series[one].kind in EXACT_KINDS
        old, new = (before[one][-1:], after[one][:1]) if is_exact else (before[one], after[one])
        error = (max(old) - min(old) + max(new) - min(new)) / 4
        others.append(Move(store.series[one], median(old), median(new), error=error))
    return explain([*shifted.values(), *sorted(others, key=lambda move: move.series.id)])


def _sides(store: Store, good: Commit, alert: Alert) -> tuple[list[str], list[str]]:
    """Up to three measured commits before an alert, and all that have it. On a merged branch, just its own two."""
    measured, shift = [commit.hash for commit in store.measured], alert.shifts[0]
    bad = shift.drift_end or alert.commit
    if good.hash not in measured or bad.hash not in measured:
        return [good.hash], [bad.hash]
    end = store.line_position[shift.fixed_in.hash] if shift.fixed_in else math.inf
    later = [one for one in measured[measured.index(bad.hash) + 1 :] if store.line_position[one] < end]
    return measured[: measured.index(good.hash) + 1][-3:], [bad.hash, *later]


def _values(store: Store, series_ids: Sequence[int], hashes: Sequence[str]) -> dict[int, list[float]]:
    order = {run_id: index for index, one in enumerate(hashes) for run_id in store.run_ids[one]}
    values = defaultdict(list)
    for one, _, value in sorted(store.values(run_ids=order, series_ids=series_ids), key=lambda row: order[row[1]]):
        values[one].append(value)
    return values


class _Suspects:
    """The commits that can have caused a shift, as a set of the store's graph."""

    def __init__(self, store: Store, findings: Mapping[int, Findings]) -> None:
        self._graph, self._findings = store.graph, findings

    def of(self, shift: Shift) -> int:
        if shift.last_good is None:
            return 0
        found = self._findings[shift.series.id]
        changes: list[Any] = found.outages if shift.after is None else found.steps
        narrowed = {one for change in changes if change.commit == shift.commit.hash for one in change.suspects}
        return sum(map(self._graph.bit, narrowed)) or self._graph.between(shift.last_good.hash, shift.commit.hash)


def _with_causes(store: Store, shifts: list[Shift], suspects: _Suspects) -> list[Shift]:
    """Runners and shards each see one regression at the next commit that they measure. The first names it."""
    earlier: dict[str, list[Shift]] = defaultdict(list)
    traced = []

    def place(shift: Shift) -> tuple[int, int]:
        return store.line_position[shift.commit.hash], store.commit_position[shift.commit.hash]

    for _, group in groupby(sorted(shifts, key=place), place):
        here = list(group)
        # What moved together on one machine has one cause, though others may have seen only some of it.
        causes: dict[Hashable, Commit] = {}
        for shift in here:
            if cause := _cause_in_gap(store.graph, shift, suspects.of(shift), earlier[shift.series.benchmark]):
                causes.setdefault(_cause_key(shift), cause)
        for shift in here:
            is_refuted = shift.state is State.REFUTED
            traced.append(
                shift if shift.is_proven or is_refuted else replace(shift, cause=causes.get(_cause_key(shift)))
            )
            earlier[shift.series.benchmark] += [] if is_refuted else traced[-1:]
    return traced


def _cause_in_gap(graph: BranchGraph, shift: Shift, gap: int, earlier: Sequence[Shift]) -> Commit | None:
    """Where a like change began among the commits that the shift's series lacks, and lasted. `earlier` is in order."""
    if shift.last_good is None:
        return None
    good, held = graph.places[shift.last_good.hash], graph.ancestors[shift.commit.hash]
    for other in takewhile(lambda one: graph.places[one.commit.hash] >= good, reversed(earlier)):
        has_lasted = other.fixed_in is None or not held & graph.bit(other.fixed_in.hash)
        is_alike = other.step_size <= ALIKE * shift.step_size and shift.step_size <= ALIKE * other.step_size
        if has_lasted and is_alike and other.series.id != shift.series.id and gap & graph.bit(other.blamed.hash):
            return other.blamed
    return None


def _cause_key(shift: Shift) -> Hashable:
    return shift.series.machine, shift.series.environment, shift.last_good, shift.category


def _urgency(shift: Shift) -> tuple[int, float, int]:
    return shift.state.rank, -shift.size, shift.series.id


def _alert(store: Store, shifts: list[Shift], packages: dict[int, dict[str, str]], suspects: _Suspects) -> Alert:
    commit, position = shifts[0].blamed, store.commit_position
    # Series that are measured less often know less, so the newest good commit narrows the range for all.
    direct = [shift for shift in shifts if shift.cause is None]
    leading = [shift for shift in direct if shift.state is direct[0].state and shift.last_good]
    last_good = max(
        (shift.last_good for shift in leading if shift.last_good), key=lambda one: position[one.hash], default=None
    )
    if last_good is None:
        return Alert(commit, None, (), tuple(shifts))
    gaps, narrowest = set(map(suspects.of, leading)), 0
    for gap in gaps:
        narrowest |= 0 if any(other != gap and not other & ~gap for other in gaps) else gap
    unmeasured = store.graph.members(narrowest & ~store.graph.bit(commit.hash))
    machines = {shift.series.machine.fingerprint for shift in shifts}
    before, after = (
        [
            packages[run]
            for run in store.run_ids[one.hash]
            if store.machines[store.run_machines[run]].fingerprint in machines
        ]
        for one in (last_good, commit)
    )
    return Alert(commit, last_good, tuple(unmeasured), tuple(shifts), tuple(package_changes(before, after)))


class _Probe:
    """One probe series: its logarithms, and their places on the line."""

    def __init__(self, store: Store, series_id: int) -> None:
        sign = -1 if store.series[series_id].higher_is_better else 1
        points = [(point.commit, point.value) for point in store.history(series_id) if point.value is not None]
        self._places = [store.line_position[commit.hash] for commit, _ in points]
        self._logs = [sign * relative_change(1, value) for _, value in points]
        steps = [abs(after - before) for before, after in pairwise(self._logs)]
        self._noise = median(steps) if len(steps) > _WINDOW else 0.0

    def slowdown(self, good: int, bad: int, stop: float) -> float | None:
        """From up to `good` to between `bad` and `stop`. Zero within the probe's own noise."""
        old_end, new_start = bisect_left(self._places, good + 1), bisect_left(self._places, bad)
        old = self._logs[max(old_end - _WINDOW, 0) : old_end]
        new = self._logs[new_start : min(new_start + _WINDOW, bisect_left(self._places, stop))]
        if not old or not new:
            return None
        change = median(new) - median(old)
        return change if abs(change) > 2.5 * self._noise * math.sqrt(1 / len(old) + 1 / len(new)) else 0.0


def _separate_machine_changes(store: Store, shifts: Iterable[Shift]) -> tuple[list[Shift], tuple[MachineChange, ...]]:
    probes: dict[Machine, list[_Probe]] = defaultdict(list)
    for one in store.series.values():
        if one.kind is Kind.PROBE:
            probes[one.machine].append(_Probe(store, one.id))
    position, blamed = store.line_position, []
    excused: dict[Machine, list[tuple[Shift, float]]] = defaultdict(list)
    for shift in sorted(shifts, key=lambda shift: position[shift.commit.hash]):
        slowdown = 0.0
        if shift.series.kind in TIMED_KINDS and shift.last_good and shift.after is not None and not shift.proof:
            good, bad = position[shift.last_good.hash], position[(shift.drift_end or shift.commit).hash]
            good = min(good, bad - 1)  # both may have come with one merge
            stop = position[shift.fixed_in.hash] if shift.fixed_in else math.inf
            seen = [probe.slowdown(good, bad, stop) for probe in probes[shift.series.machine]]
            slowdown = machine_change([one for one in seen if one is not None])
        if slowdown >= max(_MIN_PROBE_CHANGE, _PROBE_SHARE * shift.step_size):
            excused[shift.series.machine].append((shift, slowdown))
        else:
            blamed.append(shift)
    return blamed, tuple(change for machine, group in excused.items() for change in _episodes(store, machine, group))


def _episodes(store: Store, machine: Machine, excused: list[tuple[Shift, float]]) -> Iterable[MachineChange]:
    """Noisy series place one change a commit or two apart, which must still give one note."""
    order = store.commit_position
    episodes = [[excused[0]]]
    for earlier, later in pairwise(excused):
        if order[later[0].commit.hash] - order[earlier[0].commit.hash] > 2:
            episodes.append([])
        episodes[-1].append(later)
    for episode in episodes:
        middle, slowdown = episode[len(episode) // 2]
        yield MachineChange(machine, middle.commit, math.exp(slowdown), tuple(shift for shift, _ in episode))
