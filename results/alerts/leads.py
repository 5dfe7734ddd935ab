"""Says which pairs of commits are worth measuring side by side: those of open alerts, and what the history may hide."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from statistics import median
from typing import NamedTuple

from longwatch.results.alerts.findings import POINTS_TO_CONFIRM
from longwatch.results.alerts.proofs import proofs_in_force
from longwatch.results.alerts.shifts import Alert, Shift, State
from longwatch.results.compare.estimate import relative_change
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import Commit, Point, Series
from longwatch.results.settings import NOISY_KINDS, Rule, Settings, category
from longwatch.results.store import Store

MAX_ATTEMPTS = 3  # at a pair that stays inconclusive
_RECENT_POINTS = 20


class Lead(NamedTuple):
    """A question about one series. One that `is_recheck` asks whether a proven regression is still there."""

    series: Series
    base: str
    head: str
    is_failure: bool = False
    is_recheck: bool = False
    alert: Commit | None = None

    @property
    def question(self) -> tuple[int, str, str, bool]:
        return self.series.id, self.base, self.head, self.is_failure


def find_leads(store: Store, settings: Settings, alerts: Sequence[Alert], own: Iterable[Series]) -> list[Lead]:
    """Worst first. Only the series in `own` are searched for what no alert shows."""
    proofs = proofs_in_force(store, settings)
    leads = [lead for alert in alerts for shift in alert.shifts if (lead := _of_shift(store, alert, shift))]
    shifts = [shift for alert in alerts for shift in alert.shifts if shift.state is not State.REFUTED]
    leads += [lead for alert in alerts if alert.package_changes for lead in _to_the_upgrade(store, alert)]
    hints = []
    for series in own:
        rule, known = settings.rule(series), [one for one in proofs.get(series.id, ()) if not one.is_failure]
        if series.kind in NOISY_KINDS and not rule.ignore:
            told = {shift.commit.hash for shift in shifts if _tells_of(shift, series)}
            hints += [(size, Lead(series, base, head)) for size, base, head in _hints(store, series, rule, known, told)]
            hints += [(0, Lead(series, one.base, one.head)) for one in known if _leans_worse(one, rule)]
    leads += [lead for _, lead in sorted(hints, key=lambda hint: -hint[0])]
    failed = Counter(one.question for one in store.proofs if one.verdict is ProofVerdict.INCONCLUSIVE)
    return [lead for lead in leads if failed[lead.question] < MAX_ATTEMPTS]


def _of_shift(store: Store, alert: Alert, shift: Shift) -> Lead | None:
    if not shift.state.is_open or shift.last_good is None or shift.budget is not None:
        return None
    proof, head = shift.proof, (shift.drift_end or shift.commit).hash
    lead = Lead(shift.series, shift.last_good.hash, head, shift.after is None, alert=alert.commit)
    if proof is None or not proof.confirms:
        is_proven = any(one.is_proven and one.category == shift.category for one in alert.shifts)
        return None if is_proven else lead
    if not proof.is_narrowed:
        return lead
    if shift.before is None or shift.after is None:
        return None
    place = store.line_position[head]
    later = [one for one in _valued(store.history(shift.series.id)) if store.line_position[one.commit.hash] > place]
    if not later:
        return None
    newest, value = later[-1], later[-1].value or 0
    may_be_gone = abs(value - shift.before) < abs(value - shift.after) or all(one.is_disturbed for one in later[-2:])
    lead = lead._replace(head=newest.commit.hash, is_recheck=True)
    is_answered = any(one.question == lead.question and one.confirms for one in store.proofs)
    return lead if may_be_gone and not is_answered else None


def _to_the_upgrade(store: Store, alert: Alert) -> Iterator[Lead]:
    """A run measures all its commits on the newest libraries, so an upgrade shows at the first, whichever pinned it."""

    def batches(commit: Commit) -> set[str]:
        return {run.batch for run in store.runs(store.run_ids.get(commit.hash, ())) if run.batch}

    own, place = batches(alert.commit), store.line_position[alert.commit.hash]
    for shift in (one for one in alert.shifts if one.state is State.REFUTED and one.after is not None):
        commits = (point.commit for point in _valued(store.history(shift.series.id)))
        later = (one for one in commits if store.line_position[one.hash] > place)
        if together := list(takewhile(lambda one: own & batches(one), later)):
            lead = Lead(shift.series, alert.commit.hash, together[-1].hash, alert=alert.commit)
            if not any(one.question == lead.question and (one.confirms or one.refutes) for one in store.proofs):
                yield lead
            return  # the worst series speaks for all


def _tells_of(shift: Shift, series: Series) -> bool:
    """A commit that is proven to be slower in one cell needs no second proof from another."""
    return shift.after is not None and (
        shift.series.id == series.id or (shift.is_proven and shift.category == category(series))
    )


def _leans_worse(proof: Proof, rule: Rule) -> bool:
    size = _worsening(rule, 1, proof.ratio or 1)
    return proof.verdict is ProofVerdict.INCONCLUSIVE and size > math.log1p(rule.smallest)


def _hints(
    store: Store, series: Series, rule: Rule, proofs: Sequence[Proof], told: Container[str]
) -> Iterator[tuple[float, str, str]]:
    """Size, base and head of rises that are too young, too small or too disturbed for the detector."""
    graph, points = store.graph, _valued(store.history(series.id))[-2 * _RECENT_POINTS :]
    measured = 0
    for proof in proofs:
        measured |= graph.between(proof.base, proof.head)
    # Gap `index` leads up to that point. Levels reach over the gaps that were measured, and end at known changes.
    gaps = dict(enumerate((graph.between(old.commit.hash, new.commit.hash) for old, new in pairwise(points)), 1))
    changes = [index for index, gap in gaps.items() if any(one.hash in told for one in graph.members(gap))]
    settled = [index for index, gap in gaps.items() if index in changes or not gap & ~measured]
    moves = [abs(relative_change(*pair)) for pair in pairwise(_quiet_values(points))]
    noise = median(moves) if len(moves) > POINTS_TO_CONFIRM else 0
    bar = max(math.log1p(rule.smallest), min(2 * noise, math.log1p(rule.tolerance)))
    for index in (index for index in list(gaps)[-_RECENT_POINTS:] if index not in settled):
        before, after = _around(points, index, changes)
        old, new = _quiet_values(before), _quiet_values(after)
        # Waiting only adds time: a disturbed value after the gap is an upper bound, and one before it says nothing.
        best = (max if rule.higher_is_better else min)(one.value or 0 for one in after)
        level = median(old[-POINTS_TO_CONFIRM:] or [before[-1].value or 0])
        since = [median(new[:POINTS_TO_CONFIRM]), median(new[-POINTS_TO_CONFIRM:])] if new else [best]
        size = min(_worsening(rule, level, value) for value in since)
        if not old or (size > bar and abs(since[0] - level) >= rule.floor):
            before, after = _around(points, index, settled)
            yield size, _second_quiet(before[::-1]), _second_quiet(after)


def _around(points: list[Point], index: int, ends: Sequence[int]) -> tuple[list[Point], list[Point]]:
    start = max((end for end in ends if end < index), default=0)
    return points[start:index], points[index : min((end for end in ends if end > index), default=len(points))]


def _second_quiet(points: Sequence[Point]) -> str:
    """One point can be lucky, and would place the rise beside its commit."""
    quiet = [one for one in points if not one.is_disturbed]
    return (quiet[1] if len(quiet) > 1 else points[-1]).commit.hash


def _worsening(rule: Rule, before: float, after: float) -> float:
    return relative_change(before, after) * (-1 if rule.higher_is_better else 1)


def _valued(points: Iterable[Point]) -> list[Point]:
    return [one for one in points if one.value is not None]


def _quiet_values(points: Iterable[Point]) -> list[float]:
    return [one.quiet_value for one in points if one.quiet_value is not None]
