"""Decides whether a step in a noisy series is proven well enough to fail a build. docs/verdicts.md gives the rules."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from statistics import fmean, median, stdev

from longwatch.results.alerts.findings import POINTS_TO_CONFIRM, Findings, Step
from longwatch.results.compare.estimate import relative_change
from longwatch.results.compare.student import t_quantile
from longwatch.results.records import Point
from longwatch.results.settings import Rule
from longwatch.results.store import Store
from longwatch.results.text import counted

SHORT_GAIN = 15  # Points. A gain that lasts longer has become the usual level.
_RECENT = 100  # The points before a step that show what the series does by itself.
_NEARBY = 30  # The points on each side of a step that show its noise.
_OUTLAST = 3  # A level is no mode once it has held this many times as long as it did before.
_SWINGS = 3
_RUNS_TAIL = 0.01
_DECILES_TO_SIGMA = 2.563


def weigh_steps(store: Store, series_id: int, points: Sequence[Point], steps: list[Step], rule: Rule) -> list[Step]:
    """The steps, with what their own series says for and against each. `points` are those with a value."""
    if not any(step.is_worse(rule) for step in steps):
        return steps
    values = [point.value for point in points if point.value is not None]
    position = {point.commit.hash: index for index, point in enumerate(points)}
    starts = [position[step.commit] for step in steps]
    levels = [steps[0].before] * starts[0]
    for step, start, stop in zip(steps, starts, [*starts[1:], len(points)], strict=True):
        ramp = min(position[step.drift_end], stop) - start if step.drift_end else 0
        levels += [step.before + (step.after - step.before) * (one + 1) / (ramp + 1) for one in range(ramp)]
        levels += [step.after] * (stop - start - ramp)

    steps = list(steps)
    for number, (step, start, stop) in enumerate(zip(steps, starts, [*starts[1:], len(points)], strict=True)):
        if not step.is_worse(rule):
            continue
        first, nearby = max(start - _RECENT, 0), slice(max(start - _NEARBY, 0), start + _NEARBY)
        noise = _noise(step, levels[nearby], values[nearby], rule)
        around = [one for one, at in zip(steps, starts, strict=True) if abs(at - start) <= _RECENT]
        caveat = _flips(step, values[first:start], values[start:stop]) or _swings(step, around)
        if length := _lost_gain(step, levels[first:start], max(math.log1p(rule.smallest), noise)):
            caveat = f"a short gain was lost: back at its usual level after {counted(length, 'better commit')}"
            # Nor did so short a gain fix anything.
            for earlier in range(number):
                if starts[earlier] >= start - length and not steps[earlier].is_worse(rule):
                    steps[earlier] = steps[earlier]._replace(suspected=True)
        step = step._replace(noise=noise, caveat=caveat)
        old = points[max(starts[number - 1] if number else 0, start - _NEARBY) : start]
        steps[number] = _with_reruns(store, series_id, step, old, points[start:stop], rule)
    return steps


def weigh_together(findings: Mapping[int, Findings], rules: Mapping[int, Rule]) -> dict[int, Findings]:
    """Holds each step against its noise. The bar rises where few series show a small step, and many could have."""
    witnesses = Counter(
        step.commit for one, found in findings.items() for step in found.steps if step.is_worse(rules[one])
    )

    def weighed(step: Step, rule: Rule) -> Step:
        if step.caveat or not step.noise:
            return step
        size, count = abs(_change(step)), witnesses[step.commit]
        # Among many series some wander by chance, and seldom far.
        crowd = math.log(len(findings) / count) / 2 * math.log1p(rule.tolerance) / size
        sigmas = 2 + (1 + crowd) / math.sqrt(count)
        if size >= sigmas * step.noise:
            return step
        caveat = f"small beside its noise, as it varies by {100 * step.noise:.2g}% from run to run"
        if size >= (2 + 1 / math.sqrt(count)) * step.noise:
            caveat += f", and only {count:,} of {len(findings):,} series show{'s' * (count == 1)} it"
        return step._replace(caveat=caveat)

    return {
        one: found._replace(steps=[weighed(step, rules[one]) for step in found.steps]) if found.steps else found
        for one, found in findings.items()
    }


def _flips(step: Step, earlier: Sequence[float], later: Sequence[float]) -> str:
    """Whether the series has left the new level twice before, after about as long, or keeps leaving it now."""
    spells = [list(run) for is_new, run in groupby(earlier, lambda value: step.share(value) > 0.5) if is_new]
    visits = sum(_OUTLAST * len(spell) > len(later) and step.share(median(spell)) < 1.5 for spell in spells)
    is_old = [step.share(value) < 0.25 for value in later]
    keeps_leaving = not step.drift_end and sum(is_old) >= max(2, len(is_old) / 4)
    return "it flips between these two levels by itself" if visits >= 2 or keeps_leaving else ""


def _swings(step: Step, around: Sequence[Step]) -> str:
    """Whether the series often moves about as far, in both directions."""
    rises = [change > 0 for change in map(_change, around) if abs(change) >= 2 / 3 * abs(_change(step))]
    is_usual = min(rises.count(True), rises.count(False)) >= _SWINGS
    return f"it often moves this far: {len(rises)} times nearby, both up and down" if is_usual else ""


def _lost_gain(step: Step, levels: Sequence[float], margin: float) -> int:
    """How many points a gain lasted, if it was short and the step only took the series back to its usual level."""
    is_new = [step.share(level) > 0.5 for level in levels]
    if True not in is_new:
        return 0
    length = is_new[::-1].index(True)
    earlier = levels[: len(levels) - length]
    if length > min(SHORT_GAIN, len(earlier)) or sum(is_new) <= 0.75 * len(earlier):
        return 0
    usual = median(earlier[-_NEARBY:])
    return length if step.share(usual) >= 1 or abs(relative_change(usual, step.after)) <= margin else 0


def _with_reruns(
    store: Store, series_id: int, step: Step, old: Sequence[Point], new: Sequence[Point], rule: Rule
) -> Step:
    """Repeated runs stand in for later commits. Where both sides took turns, they outrank the history too."""
    can_confirm = step.suspected and sum(point.num_executions for point in new) >= POINTS_TO_CONFIRM
    can_prove = min(old[-1].num_executions, new[0].num_executions) >= POINTS_TO_CONFIRM
    if not (can_confirm or can_prove):
        return step

    def runs(points: Sequence[Point]) -> list[tuple[int, float]]:
        run_ids = [run_id for point in points for run_id in store.run_ids[point.commit.hash]]
        return [(run_id, value) for _, run_id, value in store.values(run_ids=run_ids, series_ids=[series_id])]

    def sigma_if_apart(*sides: list[tuple[int, float]]) -> float | None:
        before, after = ([_distance(step, rule)(step.before, value) for _, value in side] for side in sides)
        sigma = max(stdev(side) for side in (before, after) if len(side) > 1)
        margin = t_quantile(_RUNS_TAIL, len(before) + len(after) - 2) * math.sqrt(1 / len(before) + 1 / len(after))
        return sigma if (fmean(after) - fmean(before)) * math.copysign(1, _change(step)) > margin * sigma else None

    if can_prove:
        good, bad = runs(old[-1:]), runs(new[:1])
        took_turns = min(good)[0] < max(bad)[0] and min(bad)[0] < max(good)[0]
        if took_turns and sigma_if_apart(good, bad) is not None:
            return step._replace(suspected=False, caveat="", noise=0.0)
    if can_confirm and (sigma := sigma_if_apart(runs(old), runs(new))) is not None:
        return step._replace(suspected=False, noise=sigma, confidence=step.confidence and 1 - _RUNS_TAIL)
    return step._replace(caveat=step.caveat or "its runs disagree too much to tell") if can_confirm else step


def _noise(step: Step, levels: Sequence[float], values: Sequence[float], rule: Rule) -> float:
    """A standard deviation that a second mode moves, unless it is a better one. Wider where the points are few."""
    sign = math.copysign(1, _change(step))
    residuals = sorted(sign * one for one in map(_distance(step, rule), levels, values))
    low, high = residuals[len(residuals) // 10], residuals[-1 - len(residuals) // 10]
    middle = residuals[(len(residuals) - 1) // 2]
    return min(high - low, 2 * (high - min(middle, 0))) / _DECILES_TO_SIGMA * (1 + 2 / len(residuals))


def _distance(step: Step, rule: Rule) -> Callable[[float, float], float]:
    """Between two values, on the scale of the step's `_change`. Near zero it follows their difference."""
    if rule.offset(min(step.before, step.after)):
        return lambda before, after: (after - before) * _change(step) / (step.after - step.before)
    return relative_change


def _change(step: Step) -> float:
    return relative_change(step.before, step.after)
