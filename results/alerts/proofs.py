"""Lets what was measured side by side outrank what the history suggests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from longwatch.results.alerts.findings import MAX_REASON, POINTS_TO_CONFIRM, Findings, Outage, Step
from longwatch.results.compare.estimate import relative_change
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import Point, Series, Status
from longwatch.results.settings import TIMED_KINDS, Rule, Settings
from longwatch.results.store import Store


def proofs_in_force(store: Store, settings: Settings) -> dict[int, list[Proof]]:
    """By series, the newest verdict on each pair of the branch's commits, but for those that bisection has narrowed."""
    newest = {}
    for proof in sorted(store.proofs, key=lambda one: one.verdict is not ProofVerdict.INCONCLUSIVE):
        is_on_branch = proof.base in store.graph.ancestors and proof.head in store.graph.ancestors
        if is_on_branch and _holds_under(proof, settings.rule(store.series[proof.series_id])):
            newest[proof.question] = proof
    by_series = defaultdict(list)
    for proof in newest.values():
        by_series[proof.series_id].append(proof)
    return {one: [p for p in own if not _is_outdone(store, p, own)] for one, own in by_series.items()}


def _holds_under(proof: Proof, rule: Rule) -> bool:
    """A verdict may not be the same at another threshold."""
    if proof.is_failure or proof.ratio is None or proof.threshold == rule.smallest:
        return True
    is_large = (1 - proof.ratio if rule.higher_is_better else proof.ratio - 1) > rule.smallest
    return is_large == proof.confirms


def _is_outdone(store: Store, proof: Proof, others: Iterable[Proof]) -> bool:
    gap = store.graph.between(proof.base, proof.head)
    alike = (one for one in others if one is not proof and one.confirms and one.is_failure == proof.is_failure)
    return not proof.refutes and any(not store.graph.between(one.base, one.head) & ~gap for one in alike)


def with_proofs(store: Store, series: Series, found: Findings, proofs: Sequence[Proof], rule: Rule) -> Findings:
    points = store.history(series.id)
    changes, failures = ([one for one in proofs if one.is_failure is flag] for flag in (False, True))
    steps = [_judged(step, changes) if step.is_worse(rule) else step for step in found.steps]
    for proof in (one for one in changes if one.confirms):
        same = [step for step in steps if step.is_worse(rule) and _gives_way(store, step, proof)]
        proven = _proven_step(store, series, proof, same, points)
        steps = [*(one for one in steps if one not in same), proven, *_way_back(store, proven, proof, changes, points)]
    steps.sort(key=lambda step: (store.line_position[step.commit], store.commit_position[step.commit]))
    outages = [part for outage in found.outages for part in _outages(store, outage, failures, points)]
    return found._replace(steps=steps, outages=outages)


def _judged(step: Step, proofs: Iterable[Proof]) -> Step:
    """Only a measurement of its own two commits speaks against a step."""
    proof = next((one for one in proofs if (one.base, one.head) == (step.last_before, step.last)), None)
    if proof is None or proof.confirms:
        return step
    claim = relative_change(step.before, step.after)
    if proof.interval and not proof.refutes and all(relative_change(1, end) / claim < 1 for end in proof.interval):
        step = step._replace(caveat="measured again, it is smaller than the history says, if it is there at all")
    return step._replace(proof=proof)


def _gives_way(store: Store, step: Step, proof: Proof) -> bool:
    is_settled = step.proof is not None and step.proof.verdict is not ProofVerdict.INCONCLUSIVE
    overlap = store.graph.between(step.last_before, step.last) & store.graph.between(proof.base, proof.head)
    return bool(overlap) and not is_settled


def _proven_step(store: Store, series: Series, proof: Proof, same: Sequence[Step], points: Sequence[Point]) -> Step:
    """The proof's size at the history's level, against which later improvements are held."""
    assert proof.base_value is not None and proof.head_value is not None
    before, after = proof.base_value, proof.head_value
    earlier = [value for place, value, _ in _quiet(store, points) if place < store.line_position[proof.head]]
    level = same[0].before if same else median(earlier[-POINTS_TO_CONFIRM:] or [before])
    if series.kind in TIMED_KINDS and proof.ratio and min(level, before, after) > 0:  # other levels do not wander
        before, after = level, level * proof.ratio
    step = Step(proof.head, proof.base, before, after, confidence=1.0, proof=proof)
    drift = next((one for one in same if (one.last_before, one.drift_end) == (proof.base, proof.head)), None)
    return step._replace(commit=drift.commit, drift_end=drift.drift_end) if drift else step


def _way_back(store: Store, step: Step, proof: Proof, proofs: Iterable[Proof], points: Sequence[Point]) -> list[Step]:
    """The detector may never have seen the step, and then does not see its repair either."""
    held, bit = store.graph.ancestors, store.graph.bit(proof.head)
    repaired = [one.head for one in proofs if one.refutes and one.base == proof.base and held[one.head] & bit]
    later = [one for one in _quiet(store, points) if one[0] >= store.line_position[proof.head]]
    slow = [index for index, (_, value, _) in enumerate(later) if step.share(value) > 0.25]
    if slow and len(later) - slow[-1] > POINTS_TO_CONFIRM:
        repaired.append(later[slow[-1] + 1][2])
    first = min(repaired, key=store.commit_position.__getitem__, default=None)
    return [Step(first, proof.head, step.after, step.before)] if first else []


def _quiet(store: Store, points: Iterable[Point]) -> list[tuple[int, float, str]]:
    """The place, value and commit of the undisturbed points."""
    return [
        (store.line_position[one.commit.hash], one.quiet_value, one.commit.hash)
        for one in points
        if one.quiet_value is not None
    ]


def _outages(store: Store, outage: Outage, proofs: Sequence[Proof], points: Sequence[Point]) -> Iterator[Outage]:
    """Where its first commit ran after all, the next failure is still to be answered for."""
    proof = next((one for one in proofs if (one.base, one.head) == (outage.last_good, outage.commit)), None)
    yield outage._replace(proof=proof)
    if proof and proof.refutes and not outage.fixed_in:
        later = (one for one in points if store.line_position[one.commit.hash] > store.line_position[outage.commit])
        if failed := next((one for one in later if one.status is Status.FAILED), None):
            yield from _outages(
                store, Outage(failed.commit.hash, outage.commit, failed.reason[:MAX_REASON]), proofs, points
            )
