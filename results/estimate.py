"""Estimates how far each series moved between two sets of executions, and how well that is known.

Changes and errors are logarithms of ratios. Where a series has zeros or negative values, they are plain differences,
as a share of the larger side. docs/verdicts.md gives the reasoning.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from operator import sub
from statistics import median, quantiles
from typing import NamedTuple

from longwatch.results.records import Kind, Observation

_MAD_TO_SIGMA = 1.4826
_QUARTILES_TO_SIGMA = 1.349
_MEDIAN_EFFICIENCY = 1.2  # A median's error, as a multiple of a mean's.
_MIN_DEGREES = 4  # With fewer, the noise between runs counts as unknown.
_BORROWED_DEGREES = 4  # What the other series' noise is worth as a guide to this one's.
_MIN_HISTORY = 7
_MIN_CROWD = 10


class Basis(StrEnum):
    """What an estimate of noise rests on."""

    EXACT = "exact"
    PAIRS = "pairs"  # Interleaved executions.
    RUNS = "runs"  # Repeated executions, or the series' history.
    SAMPLES = "samples"  # Samples within one process, which understate the noise between runs.
    THRESHOLD = "threshold"  # Nothing.


class Estimate(NamedTuple):
    """`error` is the standard error of `change`, known with `degrees` of freedom.

    `guessed_error` stands for the noise between runs where that was not measured.
    """

    change: float
    error: float = 0.0
    degrees: float = 0.0
    basis: Basis = Basis.THRESHOLD
    guessed_error: float = 0.0


class Evidence(NamedTuple):
    """A series' successful executions on each side, and its values at earlier commits."""

    kind: Kind
    base: Sequence[Observation]
    head: Sequence[Observation]
    history: Sequence[float] = ()


class _Noise(NamedTuple):
    change: float
    run_sigma: float
    run_degrees: float
    sample_sigma: float
    sample_degrees: int
    sample_weight: float


def level(executions: Iterable[Observation]) -> float:
    values = [one.value for one in executions if one.value is not None]
    return values[0] if len(values) == 1 else median(values)


def relative_change(before: float, after: float) -> float:
    if before > 0 and after > 0:
        return math.log(after) - math.log(before)
    return (after - before) / (max(abs(before), abs(after)) or 1)


def estimate_changes(evidence: Mapping[int, Evidence]) -> dict[int, Estimate]:
    """All series at once, because those of one kind tell something about each other's noise."""
    by_kind: dict[Kind, dict[int, _Noise]] = defaultdict(dict)
    for series_id, one in evidence.items():
        by_kind[one.kind][series_id] = _measure_noise(one)
    estimates = {}
    for noises in by_kind.values():
        usual_run = _usual([noise.run_sigma for noise in noises.values() if noise.run_degrees >= _MIN_DEGREES])
        usual_sample = _usual([noise.sample_sigma for noise in noises.values() if noise.sample_degrees])
        scatter = _scatter([noise.change for noise in noises.values() if noise.sample_degrees])
        for series_id, noise in noises.items():
            sides = evidence[series_id]
            weight = math.hypot(_median_error(len(sides.base)), _median_error(len(sides.head)))
            estimates[series_id] = _estimate(noise, weight, usual_run, usual_sample, scatter)
    return estimates


def _estimate(noise: _Noise, run_weight: float, usual_run: float, usual_sample: float, scatter: float) -> Estimate:
    sample_sigma = _moderated(noise.sample_sigma, noise.sample_degrees, usual_sample)
    sample_error = sample_sigma * noise.sample_weight
    if noise.run_degrees >= _MIN_DEGREES:
        run_error = _moderated(noise.run_sigma, noise.run_degrees, usual_run) * run_weight
        return Estimate(noise.change, max(run_error, sample_error), noise.run_degrees + _BORROWED_DEGREES, Basis.RUNS)
    if not noise.sample_degrees and not noise.run_degrees:
        return Estimate(noise.change)
    error = max(sample_error, noise.run_sigma * run_weight)
    degrees = max(noise.sample_degrees, noise.run_degrees) + _BORROWED_DEGREES
    return Estimate(noise.change, error, degrees, Basis.SAMPLES, max(sample_sigma, scatter, error))


def _median_error(count: int) -> float:
    """The standard error of the median of `count` values, for a noise of 1."""
    return (_MEDIAN_EFFICIENCY if count > 2 else 1) / math.sqrt(count)


def _moderated(own: float, degrees: float, usual: float) -> float:
    """A few values often look quieter than they are, so a quiet series is drawn towards the usual noise."""
    guide = min(max(usual, own), 3 * own)
    return math.sqrt((degrees * own**2 + _BORROWED_DEGREES * guide**2) / (degrees + _BORROWED_DEGREES))


def _measure_noise(evidence: Evidence) -> _Noise:
    before, after = level(evidence.base), level(evidence.head)
    size = max(abs(before), abs(after)) or 1

    def scaled(values: Sequence[float]) -> list[float]:
        if before > 0 and after > 0 and min(values) > 0:
            return list(map(math.log, values))
        return [value / size for value in values]

    between, within, weight = [], [], 0.0
    for side in (evidence.base, evidence.head):
        if len(side) > 1:
            between.append(_spread(scaled([one.value for one in side if one.value is not None])))
        within += [_spread(scaled(one.samples)) for one in side if len(one.samples) > 1]
        weight = math.hypot(weight, _median_error(sum([len(one.samples) or 1 for one in side])))
    if len(evidence.history) >= _MIN_HISTORY:
        between.append(_history_spread(scaled(evidence.history)))
    sample_sigma, sample_degrees = _pooled(within)
    return _Noise(relative_change(before, after), *_pooled(between), sample_sigma, int(sample_degrees), weight)


def _spread(points: list[float]) -> tuple[float, float]:
    """A standard deviation and its degrees of freedom. From 8 points on, an outlier does not set it."""
    count = len(points)
    if count >= 8:
        low, _, high = quantiles(points)
        return (high - low) / _QUARTILES_TO_SIGMA, count / 2
    mean = sum(points) / count
    return math.dist(points, [mean] * count) / math.sqrt(count - 1), count - 1


def _history_spread(points: list[float]) -> tuple[float, float]:
    """From the steps between neighbours, so that real changes in the history do not pass for noise."""
    steps = sorted(map(abs, map(sub, points[1:], points)))
    limit = 4 * max(_MAD_TO_SIGMA * steps[len(steps) // 2], sum(steps[:-2]) / (len(steps) - 2))
    if steps[-1] > limit:
        steps = [min(step, limit) for step in steps[:-1]]
    # Neighbouring steps share a point, so each is worth two thirds of an independent one.
    return math.hypot(*steps) / math.sqrt(2 * len(steps)), (len(points) - 1) * 2 / 3


def _pooled(spreads: list[tuple[float, float]]) -> tuple[float, float]:
    squares = degrees = 0.0
    for sigma, weight in spreads:
        squares += weight * sigma * sigma
        degrees += weight
    return (math.sqrt(squares / degrees) if degrees else 0.0), degrees


def _usual(sigmas: list[float]) -> float:
    return median(sigmas) if sigmas else 0.0


def _scatter(changes: list[float]) -> float:
    """How far many series disagree about a change: mostly noise between runs, which no sample shows."""
    if len(changes) < _MIN_CROWD:
        return 0.0
    centre = median(changes)
    return _MAD_TO_SIGMA * median(abs(change - centre) for change in changes)
