"""Turns the estimate of a change into a verdict."""

import math
from enum import StrEnum
from typing import NamedTuple

from longwatch.results.compare.estimate import MAX_GUESS, Basis, Estimate
from longwatch.results.compare.student import t_quantile
from longwatch.results.settings import Rule

_GUESS_DEGREES = 4
# A benchmark can feel a slow machine more than the probe does.
_PROBE_LEVERAGE = 1.5
_ROUNDING = 1e-9
# Half of all estimates of a 5% slowdown fall below 5%. So pairs report less, once enough processes agree.
_SMALLEST_PAIRED = 0.03
_ROUNDS_FOR_SMALL_CHANGE = 5


class Verdict(StrEnum):
    """In the order in which reports list them."""

    FAILED = "failed"
    REGRESSED = "regressed"
    IMPROVED = "improved"
    FIXED = "fixed"
    INCONCLUSIVE = "inconclusive"
    INCOMPARABLE = "incomparable"
    ADDED = "added"
    REMOVED = "removed"
    UNCHANGED = "unchanged"

    @property
    def words(self) -> str:
        """For people. A series that one side lacks was seldom removed or added: it just was not measured there."""
        return {Verdict.REMOVED: "not measured", Verdict.ADDED: "not measured before"}.get(self, self.value)


class Judgement(NamedTuple):
    """`half_width` is that of the 95% interval around the change."""

    verdict: Verdict
    half_width: float
    note: str = ""


def judge(estimate: Estimate, rule: Rule, tail: float, machine_change: float = 0.0) -> Judgement:
    """`tail` is the accepted chance that noise alone gives this series a false alarm.

    `machine_change` is how far the machine itself would have moved the series.
    """
    change, size = estimate.change, abs(estimate.change)
    moved = Verdict.IMPROVED if (change > 0) == rule.higher_is_better else Verdict.REGRESSED
    if estimate.basis is Basis.EXACT:
        return Judgement(moved if _exceeds(change, rule.smallest) else Verdict.UNCHANGED, 0.0)
    half_width, margin = _margins(estimate, rule, tail)
    is_blind = estimate.basis is Basis.THRESHOLD
    smallest = rule.blind if is_blind else rule.smallest
    if estimate.num_rounds >= _ROUNDS_FOR_SMALL_CHANGE and size > margin and not rule.is_custom:
        smallest = min(smallest, _SMALLEST_PAIRED)
    if not _exceeds(change, smallest):
        if is_blind:
            return Judgement(Verdict.UNCHANGED, half_width, _blind_note(rule))
        if _exceeds(change + half_width, rule.tolerance) or _exceeds(change - half_width, rule.tolerance):
            return Judgement(
                Verdict.INCONCLUSIVE, half_width, f"too noisy to rule out a change of {100 * rule.tolerance:g}%"
            )
        if _exceeds(change - machine_change, rule.tolerance) and size < abs(machine_change):
            return Judgement(
                Verdict.INCONCLUSIVE, half_width, "the machine's speed changed, which may hide a change here"
            )
        return Judgement(Verdict.UNCHANGED, half_width)
    if change * machine_change > 0 and size <= _PROBE_LEVERAGE * abs(machine_change) + margin / 2:
        return Judgement(Verdict.INCONCLUSIVE, half_width, "the machine's own speed changed about as much")
    if is_blind:
        return Judgement(moved, half_width, _blind_note(rule))
    if estimate.caveat and size > margin:
        return Judgement(Verdict.INCONCLUSIVE, half_width, estimate.caveat)
    if estimate.basis is Basis.SAMPLES:
        if size > margin and _exceeds(change, rule.blind):
            return Judgement(moved, half_width)
        return Judgement(Verdict.INCONCLUSIVE, half_width, "too few runs to know how much they vary; measure again")
    if size > margin:
        return Judgement(moved, half_width)
    if half_width < size <= estimate.outlier_limit:
        return Judgement(Verdict.INCONCLUSIVE, half_width, "earlier runs have spiked this far; measure again")
    doubt = "likely, but these runs are too few to prove it" if size > half_width else "its runs vary by as much"
    return Judgement(Verdict.INCONCLUSIVE, half_width, f"{doubt}; measure again")


def may_be_worse(estimate: Estimate, rule: Rule, half_width: float) -> bool:
    """Whether more pairs could turn an unchanged series into a small regression."""
    growth = math.expm1(-estimate.change if rule.higher_is_better else estimate.change)
    is_near = growth > _SMALLEST_PAIRED and not rule.is_custom
    return estimate.basis is Basis.PAIRS and (is_near or growth + half_width > rule.smallest)


def _margins(estimate: Estimate, rule: Rule, tail: float) -> tuple[float, float]:
    """The half-width of the 95% interval, and the change that is too large to be chance."""
    if estimate.basis is Basis.THRESHOLD:
        return 0.0, math.log1p(rule.blind)
    half_width = t_quantile(0.025, estimate.degrees) * estimate.error
    # What a whole benchmark shows is one finding, and not one of many chances of a false alarm.
    margin = half_width if estimate.is_shared else t_quantile(tail, estimate.degrees) * estimate.error
    guessed_margin = min(t_quantile(tail, _GUESS_DEGREES) * estimate.guessed_error, MAX_GUESS)
    half_width = max(half_width, min(2 * estimate.guessed_error, guessed_margin))
    return half_width, max(margin, guessed_margin, estimate.outlier_limit)


def _exceeds(change: float, fraction: float) -> bool:
    return abs(math.expm1(min(change, 700))) > fraction * (1 + _ROUNDING)


def _blind_note(rule: Rule) -> str:
    return f"too few runs to know the noise, so the {100 * rule.blind:g}% threshold decided"
