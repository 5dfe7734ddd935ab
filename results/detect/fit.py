"""Fits piecewise constant levels to a history, under a noise density learnt from the history itself.

Everything here works on gap-free points on a scale where differences are relative changes (logarithms, as a rule).
docs/detection.md explains the method and its constants.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_SEGMENT = 3  # Fewer points than this are a spike.
# A change must gain this many times log(points) in log-likelihood, in each of the three rounds. The first is lenient,
# since a change that it misses is learnt as noise. The second is strict, since noise taken for changes is not learnt.
PENALTIES = (1.5, 3.0, 1.75)
# What a change must gain where it can be seen only by resolving modes, since a spell in one mode looks much the same.
MODE_PENALTY = 12.0
OUTLIER_SHARE = 0.02
MAX_CORRELATION = 0.6

_MAX_LEVELS = 128
_BLOCK_POINTS = 128
_BINS_PER_SIGMA = 8
_REACH = 40 * _BINS_PER_SIGMA
# A quarter, half and four fifths of a normal distribution lie within this many sigmas.
_NORMAL_25, _NORMAL_50, _NORMAL_80 = 0.3186, 0.6745, 1.2816


def quantile(points: Floats, share: float) -> float:
    # np.quantile and np.median cost ten times as much on short arrays.
    return float(np.sort(points)[int(share * (len(points) - 1))])


def median(points: Floats) -> float:
    ordered = np.sort(points)
    low, high = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    return float(low + (high - low) / 2)


def core_spread(residuals: Floats) -> float:
    """The standard deviation of the main mode, from the median absolute residual."""
    return median(np.abs(residuals)) / _NORMAL_50


def spread(residuals: Floats) -> float:
    """A standard deviation that outliers do not move, but a second mode does."""
    ordered = np.sort(residuals)
    cut = len(ordered) // 10
    return float(ordered[-1 - cut] - ordered[cut]) / (2 * _NORMAL_80)


@dataclass(frozen=True)
class Noise:
    """A density of residuals, as a table of its negative logarithm."""

    sigma: float
    costs: Floats

    @classmethod
    def guess(cls, sigma: float) -> Self:
        """Student's t with 4 degrees of freedom, for when no residual is known yet."""
        return cls._with_outliers(_student_t(4, 1), sigma)

    @classmethod
    def learn(cls, residuals: Floats, sigma: float) -> Self:
        """A kernel estimate, so that skew and a second mode count as noise."""
        width = max(0.5, 1.5 * len(residuals) ** -0.2) * _BINS_PER_SIGMA
        kernel = np.exp(-0.5 * (np.arange(-math.ceil(4 * width), math.ceil(4 * width) + 1) / width) ** 2)
        counts = np.bincount(_bins(residuals, sigma), minlength=2 * _REACH + 1)
        # Less one point's own weight: a point is no evidence that values like it are usual.
        others = np.maximum(np.convolve(counts, kernel, mode="same") - 1, 0)
        return cls._with_outliers(others / (kernel.sum() * len(residuals)), sigma)

    @classmethod
    def _with_outliers(cls, density: Floats, sigma: float) -> Self:
        return cls(sigma, -np.log((1 - OUTLIER_SHARE) * density + OUTLIER_SHARE * _student_t(1, 5)))

    def cost(self, residuals: Floats) -> Floats:
        return self.costs[_bins(residuals, self.sigma)]


@cache
def _student_t(degrees: int, width_in_sigmas: int) -> Floats:
    centres = np.arange(-_REACH, _REACH + 1, dtype=np.float64) / (_BINS_PER_SIGMA * width_in_sigmas)
    density = (1 + centres**2 / degrees) ** (-(degrees + 1) / 2)
    return density / density.sum()


def _bins(residuals: Floats, sigma: float) -> NDArray[np.intp]:
    bins = residuals * (_BINS_PER_SIGMA / sigma) + (_REACH + 0.5)
    return np.minimum(np.maximum(bins, 0, out=bins), 2 * _REACH, out=bins).astype(np.intp)


@dataclass(frozen=True)
class Model:
    """What any stretch of the points costs at any level. Segment i is bounds[i] up to bounds[i + 1]."""

    points: Floats
    candidates: Floats  # The levels on offer.
    spacing: float  # The least distance between two of them.
    totals: Floats  # [points + 1, candidates]: the cost of the first points at each level.
    inflation: float  # How many correlated points are worth one independent point.

    def cost(self, start: int, stop: int) -> float:
        return float((self.totals[stop] - self.totals[start]).min())

    def level(self, start: int, stop: int) -> float:
        return float(self.candidates[(self.totals[stop] - self.totals[start]).argmin()])

    def residuals(self, bounds: list[int]) -> Floats:
        residuals = self.points.copy()
        for start, stop in pairwise(bounds):
            residuals[start:stop] -= self.level(start, stop)
        return residuals

    def confidence(self, start: int, split: int, stop: int) -> float:
        """The odds of a change at `split` against none, by Schwarz's approximation, as a probability."""
        gain = self.cost(start, stop) - self.cost(start, split) - self.cost(split, stop)
        return 1 / (1 + len(self.points) * math.exp(-gain / self.inflation))

    def best_split(self, start: int, stop: int) -> int:
        """Where the one change in a stretch is, however near an end: the median of its posterior, over all levels."""
        inside = self.totals[start + 1 : stop]
        evidence = _log_sum_exp(self.totals[start] - inside) + _log_sum_exp(inside - self.totals[stop])
        odds = np.cumsum(np.exp(evidence - evidence.max()))
        return start + 1 + int(np.searchsorted(odds, odds[-1] / 2))


def _log_sum_exp(rows: Floats) -> Floats:
    peaks = rows.max(axis=1)
    return peaks + np.log(np.exp(np.maximum(rows - peaks[:, None], -50)).sum(axis=1))


def fit_levels(points: Floats, min_sigma: float) -> tuple[Model, list[int]]:
    """Alternates between the best segments under the noise, and the noise that those segments leave."""
    # Differences of neighbours do not depend on the levels.
    jumps = np.abs(np.diff(points)) / math.sqrt(2)
    broad = max(quantile(jumps, 0.8) / _NORMAL_80, min_sigma)
    narrow = max(quantile(jumps, 0.25) / _NORMAL_25, min_sigma)
    # Noise with several modes is broad at first sight, which hides steps smaller than the gap between the modes.
    sigmas = [broad, narrow] if broad > 2 * narrow else [broad]
    candidates, spacing = _candidate_levels(points, sigmas[-1] / 3)
    lenient, strict, final, proof = (one * math.log(len(points)) for one in (*PENALTIES, MODE_PENALTY))

    def segment(noise: Noise, penalty: float, inflation: float = 1) -> tuple[Model, list[int]]:
        totals = np.zeros((len(points) + 1, len(candidates)))
        np.cumsum(noise.cost(points[:, None] - candidates), axis=0, out=totals[1:])
        return Model(points, candidates, spacing, totals, inflation), _partition(totals, penalty * inflation)

    def learn(sigma: float) -> tuple[float, Noise, Floats]:
        noise = Noise.guess(max(sigma, spacing))
        for penalty in (lenient, strict):
            model, bounds = segment(noise, penalty)
            residuals = model.residuals(bounds)
            noise = Noise.learn(residuals, max(core_spread(residuals), min_sigma, spacing))
        cost = float(noise.cost(residuals).sum()) + len(points) * math.log(noise.sigma) + proof * len(bounds)
        return cost, noise, residuals

    _, noise, residuals = min(map(learn, sigmas), key=lambda attempt: attempt[0])
    # Only now: a change not yet found looks like correlation, and would raise the bar against itself.
    return segment(noise, final, _inflation(residuals, min_sigma))


def _candidate_levels(points: Floats, spacing: float) -> tuple[Floats, float]:
    """The marks of a grid that a median of three neighbours falls on, coarsened until there are few enough."""
    smooth = np.sort([points[:-2], points[1:-1], points[2:]], axis=0)[1]
    while len(marks := np.unique(np.rint((smooth - smooth[0]) / spacing))) > _MAX_LEVELS:
        spacing *= 1.5
    return smooth[0] + marks * spacing, spacing


def _inflation(residuals: Floats, min_sigma: float) -> float:
    """(1 + r) / (1 - r) for the lag-one rank correlation r: noise that wanders needs more evidence."""
    ordered = np.sort(residuals)
    ranks = np.searchsorted(ordered, residuals - min_sigma) + np.searchsorted(ordered, residuals + min_sigma)
    centred = ranks - ranks.sum() / len(ranks)
    variance = float(centred @ centred)
    correlation = min(max(float(centred[1:] @ centred[:-1]) / variance, 0), MAX_CORRELATION) if variance else 0
    return (1 + correlation) / (1 - correlation)


def _partition(totals: Floats, penalty: float) -> list[int]:
    """The bounds that minimise cost plus a penalty a segment: optimal partitioning, exact over the candidate levels.

    best[t] is the least cost of the first t points. A sweep allows one more segment at every t at once, so a block is
    done after as many sweeps as it has changes. Working in blocks keeps the whole linear however many there are.
    """
    count = len(totals) - 1
    best = totals.min(axis=1) + penalty
    best[0], best[1:MIN_SEGMENT] = 0, np.inf
    cheapest_start = np.full(totals.shape[1], np.inf)
    for first in range(MIN_SEGMENT, count + 1, _BLOCK_POINTS):
        stops = slice(first, min(first + _BLOCK_POINTS, count + 1))
        starts = slice(stops.start - MIN_SEGMENT, stops.stop - MIN_SEGMENT)
        while True:
            opened = best[starts, None] - totals[starts]
            np.minimum(opened[0], cheapest_start, out=opened[0])
            np.minimum.accumulate(opened, axis=0, out=opened)
            swept = (opened + totals[stops]).min(axis=1) + penalty
            if (swept == best[stops]).all():
                break
            best[stops] = swept
        cheapest_start = opened[-1]
    return [0, count] if best[-1] == totals[-1].min() + penalty else _trace_back(totals, best, penalty)


def _trace_back(totals: Floats, best: Floats, penalty: float) -> list[int]:
    bounds = [len(totals) - 1]
    while stop := bounds[-1]:
        latest, reach = stop - MIN_SEGMENT + 1, _BLOCK_POINTS
        while True:
            starts = slice(max(latest - reach, 0), latest)
            costs = best[starts] + (totals[stop] - totals[starts]).min(axis=1) + penalty
            if not starts.start or math.isclose(costs.min(), best[stop], rel_tol=1e-10):
                break
            reach *= 4
        bounds.append(starts.start + int(costs.argmin()))
    return bounds[::-1]
