"""Estimates how far each series moved between two sets of executions, and how well that is known.

Changes and errors are logarithms of ratios. Where a series has zeros or negative values, they are plain differences,
as a share of the larger side. docs/verdicts.md gives the reasoning.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import StrEnum
from operator import sub
from statistics import fmean, median, quantiles
from typing import NamedTuple

from longwatch.results.records import Observation, Series

_MAD_TO_SIGMA = 1.4826
_QUARTILES_TO_SIGMA = 1.349
_MEDIAN_EFFICIENCY = 1.2  # A median's error, as a multiple of a mean's.
_MIN_DEGREES = 4  # With fewer, the noise between runs counts as unknown.
_BORROWED_DEGREES = 4  # What the other series' noise is worth as a guide to this one's.
_MIN_HISTORY = 7
_MIN_GROUP_SIZE = 10
_SPIKY_SHARE = 0.05  # Where this many of the series have spiked, any may.
_SPIKE_HEADROOM = 1.2
_SPIKE_ERRORS = 5  # The next spike may be this many standard errors high, though those so far were lower.
_OUTLIER_SIGMAS = 3.5
# However noisy a machine looks, a mere guess at its noise never hides a change of more than 35%.
MAX_GUESS = math.log(1.35)
# Peak memory repeats this well between processes, and a few equal readings do not prove that it repeats better.
MEMORY_SIGMA = 0.004
MEMORY_DEGREES = 8


class Basis(StrEnum):
    """What an estimate of noise rests on."""

    EXACT = "exact"
    PAIRS = "pairs"  # Interleaved executions.
    RUNS = "runs"  # Repeated executions, or the series' history.
    SAMPLES = "samples"  # Samples within one process, which understate the noise between runs.
    THRESHOLD = "threshold"  # Nothing.


class Estimate(NamedTuple):
    """`error` is the standard error of `change`, known with `degrees` of freedom.

    `guessed_error` stands for the noise between runs where that was not measured. A change up to `outlier_limit` is
    of a size that this machine produces by itself now and then. A `caveat` names another likely cause than the code.
    A change `is_shared` where it is large and its benchmark's other cells show it too. With a `disturbance`,
    threads waited for a core on one side or both, and no change that is found small proves that there is none.
    """

    change: float
    error: float = 0.0
    degrees: float = 0.0
    basis: Basis = Basis.THRESHOLD
    guessed_error: float = 0.0
    outlier_limit: float = 0.0
    caveat: str = ""
    is_shared: bool = False
    disturbance: str = ""
    num_rounds: int = 0  # of pairs of processes


class Evidence(NamedTuple):
    """A series' successful executions on each side, and its values at earlier commits."""

    series: Series
    base: Sequence[Observation]
    head: Sequence[Observation]
    history: Sequence[float] = ()


class _Noise(NamedTuple):
    series: Series
    change: float
    num_executions: tuple[int, int]
    run_sigma: float
    run_degrees: float
    spike: float
    sample_sigma: float
    sample_degrees: float
    sample_weight: float


class _GroupNoise(NamedTuple):
    """What is usual among similar series. `scatter` is how far cells disagree about their benchmark's change."""

    run_sigma: float
    sample_sigma: float
    spike: float
    scatter: float
    centres: Mapping[str, float]


def level(executions: Iterable[Observation]) -> float:
    values = [one.value for one in executions if one.value is not None]
    return values[0] if len(values) == 1 else median(values)


def relative_change(before: float, after: float) -> float:
    if before > 0 and after > 0:
        return math.log(after) - math.log(before)
    return (after - before) / (max(abs(before), abs(after)) or 1)


def raised(executions: Iterable[Observation], offset: float) -> list[Observation]:
    """Successful executions, with a `Rule.offset` added to each value."""
    return [
        one._replace(value=(one.value or 0) + offset, samples=tuple(sample + offset for sample in one.samples))
        for one in executions
    ]


def machine_change(probe_changes: Sequence[float]) -> float:
    """One figure for a machine's probes. Trouble that only one of them can see is not averaged away."""
    return max(fmean(probe_changes), max(probe_changes, key=abs) / 2, key=abs) if probe_changes else 0.0


def estimate_changes(evidence: Mapping[int, Evidence]) -> dict[int, Estimate]:
    """All series at once, because those of one kind on one machine tell something about each other's noise."""
    groups: dict[Hashable, list[_Noise]] = defaultdict(list)
    for one in evidence.values():
        groups[one.series.kind, one.series.machine.fingerprint].append(_measure_noise(one))
    estimates: dict[int, Estimate] = {}
    for noises in groups.values():
        group = _group_noise(noises)
        estimates |= {noise.series.id: _estimate(noise, group) for noise in noises}
    return estimates


def _group_noise(noises: list[_Noise]) -> _GroupNoise:
    changes = defaultdict(list)
    for noise in noises:
        changes[noise.series.benchmark].append(noise.change)
    overall = median(noise.change for noise in noises)
    centres = {benchmark: median(found) if len(found) >= 3 else overall for benchmark, found in changes.items()}
    sampled = [noise for noise in noises if noise.sample_degrees]
    residuals = [abs(noise.change - centres[noise.series.benchmark]) for noise in sampled]
    spikes = [noise.spike for noise in noises if noise.spike]
    return _GroupNoise(
        run_sigma=_usual([noise.run_sigma for noise in noises if noise.run_degrees >= _MIN_DEGREES]),
        sample_sigma=_usual([noise.sample_sigma for noise in sampled]),
        spike=max(spikes) if len(spikes) >= _SPIKY_SHARE * len(noises) else 0.0,
        scatter=_MAD_TO_SIGMA * median(residuals) if len(sampled) >= _MIN_GROUP_SIZE else 0.0,
        centres=centres,
    )


def _estimate(noise: _Noise, group: _GroupNoise) -> Estimate:
    change = noise.change
    run_weight = math.hypot(*map(_median_error, noise.num_executions))
    sample_sigma = _moderated(noise.sample_sigma, noise.sample_degrees, group.sample_sigma)
    sample_error = sample_sigma * noise.sample_weight
    # On a noisy machine one cell may stray far by chance. A benchmark's cells do not all stray together.
    is_alone = group.centres[noise.series.benchmark] / (change or 1) < 0.5
    if noise.run_degrees >= _MIN_DEGREES:
        error = max(_moderated(noise.run_sigma, noise.run_degrees, group.run_sigma) * run_weight, sample_error)
        # Where runs have been seen to spike, the next may too. A median of three resists that.
        usual_spike = max(group.spike, _SPIKE_ERRORS * error) if group.spike else 0.0
        spike = max(noise.spike, usual_spike) if is_alone else min(noise.spike, MAX_GUESS)
        outlier_limit = _SPIKE_HEADROOM * spike if min(noise.num_executions) < 3 else 0.0
        return Estimate(change, error, noise.run_degrees + _BORROWED_DEGREES, Basis.RUNS, outlier_limit=outlier_limit)
    if not noise.sample_degrees and not noise.run_degrees:
        return Estimate(change)
    error = max(sample_error, noise.run_sigma * run_weight)
    degrees = max(noise.sample_degrees, noise.run_degrees) + _BORROWED_DEGREES
    outlier_limit = _OUTLIER_SIGMAS * max(group.scatter, group.sample_sigma) if is_alone else 0.0
    return Estimate(change, error, degrees, Basis.SAMPLES, max(sample_sigma, group.scatter, error), outlier_limit)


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
            between.append(spread(scaled([one.value for one in side if one.value is not None])))
        within += [spread(scaled(one.samples)) for one in side if len(one.samples) > 1]
        weight = math.hypot(weight, _median_error(sum([len(one.samples) or 1 for one in side])))
    spike = 0.0
    if len(evidence.history) >= _MIN_HISTORY:
        sigma, degrees, spike = _history_spread(scaled(evidence.history))
        between.append((sigma, degrees))
    elif _is_steady_peak_memory(evidence):
        between.append((MEMORY_SIGMA, MEMORY_DEGREES))
    change, counts = relative_change(before, after), (len(evidence.base), len(evidence.head))
    return _Noise(evidence.series, change, counts, *_pooled(between), spike, *_pooled(within), weight)


def _is_steady_peak_memory(evidence: Evidence) -> bool:
    """As our suites take it, on a built-in model. With a checkpoint it strays by several percent between processes."""
    series = evidence.series
    is_ours = series.name == "peak_memory" and str(series.params.get("model")).startswith("builtin:")
    return is_ours and all(len(one.samples) == 1 for one in (*evidence.base, *evidence.head))


def spread(points: list[float]) -> tuple[float, float]:
    """A standard deviation and its degrees of freedom. From 8 points on, an outlier does not set it."""
    count = len(points)
    if count >= 8:
        low, _, high = quantiles(points)
        return (high - low) / _QUARTILES_TO_SIGMA, count / 2
    mean = sum(points) / count
    return math.dist(points, [mean] * count) / math.sqrt(count - 1), count - 1


def _history_spread(points: list[float]) -> tuple[float, float, float]:
    """Noise, its degrees of freedom, and the tallest spike. From neighbours, so real changes do not pass for noise."""
    steps = sorted(map(abs, map(sub, points[1:], points)))
    usual, spike = _MAD_TO_SIGMA * steps[len(steps) // 2], 0.0
    if steps[-2] > 3 * usual:
        tallest = max(
            min(at - left, at - right) for left, at, right in zip(points, points[1:], points[2:], strict=False)
        )
        spike = tallest if tallest > 3 * usual else 0.0
    limit = 4 * max(usual, sum(steps[:-2]) / (len(steps) - 2))
    if steps[-1] > limit:
        steps = [min(step, limit) for step in steps[:-1]]
    # Neighbouring steps share a point, so each is worth two thirds of an independent one.
    return math.hypot(*steps) / math.sqrt(2 * len(steps)), (len(points) - 1) * 2 / 3, spike


def _pooled(spreads: list[tuple[float, float]]) -> tuple[float, float]:
    squares = degrees = 0.0
    for sigma, weight in spreads:
        squares += weight * sigma * sigma
        degrees += weight
    return (math.sqrt(squares / degrees) if degrees else 0.0), degrees


def _usual(values: list[float]) -> float:
    return median(values) if values else 0.0
