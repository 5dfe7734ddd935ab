"""Shares a series' later improvements among its regressions, which leaves what each of them costs today."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from longwatch.results.alerts.findings import Step
from longwatch.results.compare.estimate import relative_change
from longwatch.results.settings import Rule

_SHARE_LEFT_BY_A_FIX = 0.25
_REVERT_MISMATCH = 0.1  # An improvement within this share of a regression's size is its revert.


@dataclass
class Cost:
    """`after` is the level if only this regression had happened. A fixed one keeps the level of its step."""

    step: Step
    after: float
    scale: float = 1.0  # How far reverts of older regressions have moved the series since.
    fixed_in: str | None = None

    def fix(self, step: Step) -> None:
        self.after, self.fixed_in = self.step.after, step.drift_end or step.commit


def costs_today(steps: Sequence[Step], rule: Rule, is_exact: bool) -> list[Cost]:
    """An improvement reverts the regression that it mirrors, and otherwise repairs the newest ones first."""
    costs: list[Cost] = []
    live: list[Cost] = []
    for step in steps:
        if step.is_worse(rule):
            costs.append(Cost(step, step.after))
            live.append(costs[-1])
            continue
        # One good night after a long regression proves no more than one bad night does.
        reached = [one for one in live if not step.suspected or one.step.suspected or one.step.confidence is None]
        mirrored = [index for index, one in enumerate(reached) if _is_revert(step, one, is_exact)]
        if mirrored and mirrored[-1] < len(reached) - 1:
            reached[mirrored[-1]].fix(step)
            for one in reached[mirrored[-1] + 1 :]:
                one.scale *= step.after / step.before
        else:
            for one in reached:
                _repair(one, step, rule, is_exact)
        live = [one for one in live if not one.fixed_in]
    return costs


def _is_revert(step: Step, cost: Cost, is_exact: bool) -> bool:
    """Of the same ratio, or for a counter of the same amount."""
    if min(step.before, step.after, cost.step.before, cost.after) <= 0:
        return False
    if is_exact and math.isclose(step.before - step.after, cost.after - cost.step.before):
        return True
    sizes = relative_change(step.after, step.before), relative_change(cost.step.before, cost.after)
    return math.isclose(*sizes, rel_tol=1e-9 if is_exact else _REVERT_MISMATCH)


def _repair(cost: Cost, step: Step, rule: Rule, is_exact: bool) -> None:
    before, level = cost.step.before, step.after / cost.scale
    if (level - cost.after) * (cost.after - before) >= 0:
        return
    cost.after = level
    share, left = (level - before) / (cost.step.after - before), abs(relative_change(before, level))
    # What a large regression leaves behind can be a small share of it, and still a regression.
    is_small = left < rule.smallest / 2 or (share <= _SHARE_LEFT_BY_A_FIX and left < 2 * math.log1p(rule.tolerance))
    if share <= 1e-9 or abs(level - before) < rule.floor or (is_small and not is_exact):
        cost.fix(step)
