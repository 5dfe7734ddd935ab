"""Finds the steps and slow drifts in a history of one value per commit. docs/detection.md gives the method."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from longwatch.results.detect.drift import find_drifts
from longwatch.results.detect.fit import MIN_SEGMENT, Floats, Model, core_spread, fit_levels, median, quantile, spread
from longwatch.results.detect.stairs import find_stairs

MIN_CHANGE = 0.025
SUSPECT_SIGMAS = 4.0
SETTLING_SIGMAS = 3.0
# The share of pairs of points, one from each side, that a step must put in order. Among two modes it orders 3 in 4.
MIN_SEPARATION = 0.7
POINTS_FOR_NOISE = 5
POINTS_FOR_BAND = 10
BLIND_CHANGE = 0.10  # Decides while a history is too short to show its noise.
_BLIND_THRESHOLD = math.log1p(BLIND_CHANGE)


@dataclass(frozen=True)
class Change:
    index: int
    """The first point at the new level. For a drift, the first that has measurably left the old one."""
    last_before: int
    """The last measured point at the old level."""
    before: float
    after: float
    confidence: float
    """From 0 to 1: the odds of this change against none under the fitted noise."""
    end: int | None = None
    """For a drift, the point at which it arrives. None for a step."""
    suspected: bool = False
    """One side of it has only a point or two so far."""

    @property
    def ratio(self) -> float:
        """After ÷ before, and infinite from a level of zero."""
        return self.after / self.before if self.before else math.copysign(math.inf, self.after)


@dataclass(frozen=True)
class Level:
    """The points from `start` up to `stop`, which lie on the line from `value` to `end_value`, give or take `noise`."""

    start: int
    stop: int
    value: float
    end_value: float
    noise: float


@dataclass(frozen=True)
class History:
    changes: list[Change]
    levels: list[Level]

    def lowered(self, offset: float) -> "History":
        """The history of values that are each lower by `offset`."""
        return History(
            [replace(one, before=one.before - offset, after=one.after - offset) for one in self.changes],
            [replace(one, value=one.value - offset, end_value=one.end_value - offset) for one in self.levels],
        )


def detect_changes(
    values: Iterable[float | None], *, min_change: float = MIN_CHANGE, exact: bool = False, suspects: bool = False
) -> list[Change]:
    """The changes of level in `values`, oldest first. See `analyse_history` for the arguments."""
    return analyse_history(values, min_change=min_change, exact=exact, suspects=suspects).changes


def analyse_history(
    values: Iterable[float | None], *, min_change: float = MIN_CHANGE, exact: bool = False, suspects: bool = False
) -> History:
    """The changes in `values`, and the levels between them. None, NaN and infinities are gaps, and keep their index.

    Relative changes below `min_change` are ignored. With `exact`, the values have no noise, so one point is proof.
    With `suspects`, a jump that only one or two points show so far is reported too, and marked.
    """
    if not 0 <= min_change < math.inf:
        raise ValueError(f"min_change is {min_change}; give a fraction from 0 up, such as 0.02 for 2%")
    everything = np.array(list(values), dtype=np.float64)
    positions = np.flatnonzero(np.isfinite(everything))
    measured = everything[positions]
    if not len(measured):
        return History([], [])
    history = _exact_history(measured, min_change) if exact else _noisy_history(measured, min_change, suspects)
    return _restore_gaps(history, positions.tolist(), len(everything), _noise_bands(measured, history.levels))


def _exact_history(values: Floats, min_change: float) -> History:
    # Held against the level's first value, not the previous one, so that small moves add up.
    bounds, level = [0], float(values[0])
    for index in (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist():
        if abs(float(values[index]) - level) > min_change * abs(level):
            bounds.append(index)
            level = float(values[index])
    levels = [_flat(start, stop, float(values[start])) for start, stop in pairwise([*bounds, len(values)])]
    return History([_step(old, new, 1.0) for old, new in pairwise(levels)], levels)


def _noisy_history(values: Floats, min_change: float, suspects: bool) -> History:
    points, threshold = _relative_scale(values), math.log1p(min_change)
    history, residuals = History([], [_flat(0, len(values), median(values))]), points - median(points)
    stairs = find_stairs(points, threshold if len(points) > POINTS_FOR_NOISE else max(threshold, _BLIND_THRESHOLD))
    if stairs or len(points) >= 2 * MIN_SEGMENT - 1:
        # Noise far below the smallest change of interest would only make such changes out of nothing.
        min_sigma = max(0.4 * threshold, 1e-6)
        model, bounds = fit_levels(points, min_sigma)
        # Real noise wanders by about its own spread, however long one looks. A far second mode counts only so much.
        residuals = model.residuals(bounds)
        bounds = _prune(model, bounds, max(threshold, min(spread(residuals), 2 * core_spread(residuals))))
        apart = [one for one in bounds[1:-1] if all(abs(one - stair) >= MIN_SEGMENT for stair in stairs)]
        history, residuals = _describe(values, model, sorted([0, *apart, *stairs, len(points)]), stairs, min_sigma)
    if history.changes and history.changes[-1].suspected:
        return replace(history, changes=[change for change in history.changes if suspects or not change.suspected])
    return _add_suspect(history, values, residuals, threshold) if suspects else history


def _relative_scale(values: Floats) -> Floats:
    """Logarithms, on which equal ratios are equal distances. They turn linear around zero where they must."""
    if (values > 0).all():
        return np.log(values)
    sizes = np.abs(values)
    if not sizes.any():
        return values
    both_signs = values.min() < 0 < values.max()
    log_knee = math.log(median(sizes[sizes > 0])) if both_signs else math.log(sizes[sizes > 0].min()) - 4
    with np.errstate(divide="ignore"):
        return np.sign(values) * np.logaddexp(0, np.log(sizes) - log_knee)


def _prune(model: Model, bounds: list[int], smallest: float) -> list[int]:
    """Drops changes too small to matter, smallest first, then places each of the rest afresh and drops spikes."""
    bounds = _merge_small(model, bounds, smallest)
    kept = [0]
    for stop in bounds[2:]:
        split = model.best_split(kept[-1], stop)
        # A history's first level may rest on two points: no later run will ever add to them.
        if split - kept[-1] >= (MIN_SEGMENT if kept[-1] else MIN_SEGMENT - 1) and bounds[-1] - split >= MIN_SEGMENT:
            kept.append(split)
    bounds = _merge_small(model, [*kept, bounds[-1]], smallest)
    while weak := next((one for one in range(1, len(bounds) - 1) if _is_weak(model, *bounds[one - 1 : one + 2])), 0):
        bounds = _merge_small(model, bounds[:weak] + bounds[weak + 1 :], smallest)
    return bounds


def _is_weak(model: Model, start: int, split: int, stop: int) -> bool:
    """Whether the fit has only followed one mode of several, or a history that was still settling."""
    before, after = np.sort(model.points[start:split]), model.points[split:stop]
    ranks = np.searchsorted(before, after, "left") + np.searchsorted(before, after, "right")
    rising = float(ranks.sum()) / (2 * len(before) * len(after))
    if max(rising, 1 - rising) < MIN_SEPARATION:
        return True
    return split < POINTS_FOR_BAND and abs(median(after) - median(before)) < SETTLING_SIGMAS * spread(after)


def _merge_small(model: Model, bounds: list[int], smallest: float) -> list[int]:
    bounds = list(bounds)
    levels = np.array([model.level(*segment) for segment in pairwise(bounds)])
    while len(levels) > 1 and (sizes := np.abs(np.diff(levels))).min() < smallest:
        weakest = int(sizes.argmin())
        del bounds[weakest + 1]
        levels = np.delete(levels, weakest)
        levels[weakest] = model.level(bounds[weakest], bounds[weakest + 1])
    return bounds


def _describe(
    values: Floats, model: Model, bounds: list[int], stairs: Mapping[int, float], min_sigma: float
) -> tuple[History, Floats]:
    """The history in the values' own unit, and what it leaves unexplained on the relative scale."""
    points, order = model.points, np.argsort(model.points)

    def in_unit(level: float) -> float:
        return float(np.interp(level, points[order], values[order]))

    # A segment's median, unless the fit disagrees: the median of two modes jumps from one to the other.
    offset, centres = median(model.residuals(bounds)), []
    for start, stop in pairwise(bounds):
        middle = median(points[start:stop])
        fitted = middle if start in stairs or stop in stairs else model.level(start, stop) + offset
        centres.append(min(max(middle, fitted - model.spacing), fitted + model.spacing))
    fitted_points = np.repeat(centres, np.diff(bounds))
    limit = 2 * max(spread(points - fitted_points), min_sigma)
    drifts = find_drifts(fitted_points, np.clip(points - fitted_points, -limit, limit), bounds, min_sigma / 4)
    drift_from = {drift.first: drift for drift in drifts}

    levels, changes, number = [_flat(0, len(points), in_unit(centres[0]))], [], 1
    while number < len(bounds) - 1:
        old, drift = levels.pop(), drift_from.get(number)
        last = drift.last if drift else number
        confidence = model.confidence(bounds[number - 1], bounds[(number + last) // 2], bounds[last + 1])
        if drift:
            ramp = drift.ramp
            before, after = in_unit(ramp.before), in_unit(ramp.after)
            slope = Level(ramp.start, ramp.end, before, after, 0)
            levels += [_flat(old.start, ramp.start, before), slope, _flat(ramp.end, len(points), after)]
            changes.append(Change(bounds[number], ramp.start, before, after, confidence, ramp.end))
            span = np.arange(old.start, bounds[last + 1])
            fitted_points[span] = np.interp(span, [ramp.start, ramp.end], [ramp.before, ramp.after])
        else:
            levels += [replace(old, stop=bounds[number]), _flat(bounds[number], len(points), in_unit(centres[number]))]
            changes.append(_step(levels[-2], levels[-1], stairs.get(bounds[number], confidence)))
            if len(points) - bounds[number] < MIN_SEGMENT:
                changes[-1] = _suspect(changes[-1])
        number = last + 1
    return History(changes, [level for level in levels if level.start < level.stop]), points - fitted_points


def _add_suspect(history: History, values: Floats, residuals: Floats, threshold: float) -> History:
    """Adds a jump shown by the newest point or two or, while the history is young, by the oldest."""
    *earlier, level = history.levels
    count = len(values)
    cuts = [(count - 2, True), (count - 1, True)]
    if not earlier and count < 2 * POINTS_FOR_NOISE:
        cuts += [(2, False), (1, False)]
    for cut, is_newest in cuts:
        if not level.start < cut < count:
            continue
        odd, usual = (residuals[cut:], residuals[:cut]) if is_newest else (residuals[:cut], residuals[cut:])
        if _stand_out(odd, usual, threshold if is_newest else max(threshold, _BLIND_THRESHOLD)):
            before = level.value if earlier else median(values[:cut])
            old, new = _flat(level.start, cut, before), _flat(cut, count, median(values[cut:]))
            return History([*history.changes, _suspect(_step(old, new, 0))], [*earlier, old, new])
    return history


def _suspect(change: Change) -> Change:
    # So few points cannot tell a step from a spike: even odds.
    return replace(change, confidence=0.5, suspected=True)


def _stand_out(odd: Floats, usual: Floats, threshold: float) -> bool:
    centre = median(usual)
    if len(usual) < POINTS_FOR_NOISE:
        limit = max(threshold, _BLIND_THRESHOLD, float(np.ptp(usual)))
    else:
        # Wider while the noise is poorly known, and beyond a rare second mode.
        widening = 1 + POINTS_FOR_NOISE / len(usual)
        limit = max(threshold, SUSPECT_SIGMAS * widening * spread(usual), 1.5 * quantile(np.abs(usual - centre), 0.95))
    return bool((odd - centre > limit).all() or (odd - centre < -limit).all())


def _flat(start: int, stop: int, value: float) -> Level:
    return Level(start, stop, value, value, 0)


def _step(old: Level, new: Level, confidence: float) -> Change:
    return Change(new.start, new.start - 1, old.end_value, new.value, confidence)


def _noise_bands(values: Floats, levels: list[Level]) -> list[float]:
    """A level with too few points of its own takes the whole history's, as a share of the level where it can."""
    fitted = np.repeat([level.value for level in levels], [level.stop - level.start for level in levels])
    for level in levels:
        if level.value != level.end_value:
            fitted[level.start : level.stop] = np.linspace(level.value, level.end_value, level.stop - level.start + 1)[
                :-1
            ]
    scale = fitted if (fitted > 0).all() else np.ones(len(values))
    with np.errstate(over="ignore"):
        errors = np.abs(values - fitted) / scale
    pooled = quantile(errors, 0.95)
    return [
        float(scale[(level.start + level.stop) // 2])
        * (quantile(errors[level.start : level.stop], 0.95) if level.stop - level.start >= POINTS_FOR_BAND else pooled)
        for level in levels
    ]


def _restore_gaps(history: History, positions: list[int], count: int, bands: list[float]) -> History:
    edges = [0, *positions[1:], count]
    return History(
        [
            replace(
                change,
                index=positions[change.index],
                last_before=positions[change.last_before],
                end=change.end and positions[change.end],
            )
            for change in history.changes
        ],
        [
            replace(level, start=edges[level.start], stop=edges[level.stop], noise=band)
            for level, band in zip(history.levels, bands, strict=True)
        ],
    )
