"""Fits piecewise constant levels to a history, under a noise density learnt from the history itself.

Everything here works on gap-free points on a scale where differences are relative changes (logarithms, as a rule).
docs/detection.md explains the method and its constants.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_SEGMENT = 3  # Fewer points than this are a spike.
PENALTY = 2.0  # A change must gain this many times log(points) in log-likelihood.
OUTLIER_SHARE = 0.02
MAX_CORRELATION = 0.6
ROUNDS = 3
MAX_LEVELS = 128
BLOCK_POINTS = 128
MAD_TO_SIGMA = 1.4826


def median(points: Floats) -> float:
    # np.median costs ten times as much on short arrays.
    ordered = np.sort(points)
    return float(ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2)


def running_median(points: Floats, width: int) -> Floats:
    width = min(width, len(points))
    windows = np.arange(len(points) - width + 1)[:, None] + np.arange(width)
    medians = np.sort(points[windows], axis=1)[:, width // 2]
    return medians[np.clip(np.arange(len(points)) - width // 2, 0, len(medians) - 1)]


@dataclass(frozen=True)
class Noise:
    """A density of residuals, as a table of its negative logarithm."""

    sigma: float
    costs: Floats

    BINS_PER_SIGMA = 8
    REACH = 40 * BINS_PER_SIGMA

    @classmethod
    def from_residuals(cls, residuals: Floats, sigma: float) -> Noise:
        """A kernel estimate, so that skew and a second mode are noise, plus a heavy tail for outliers not yet seen."""
        width = max(0.5, 1.5 * len(residuals) ** -0.2) * cls.BINS_PER_SIGMA
        offsets = np.arange(-math.ceil(4 * width), math.ceil(4 * width) + 1)
        kernel = np.exp(-0.5 * (offsets / width) ** 2)
        counts = np.bincount(cls._bins(residuals, sigma), minlength=2 * cls.REACH + 1)
        seen = np.convolve(counts, kernel / kernel.sum(), mode="same") / len(residuals)
        return cls._with_tail(seen, sigma)

    @classmethod
    def bell(cls, sigma: float) -> Noise:
        """Student's t with 4 degrees of freedom: the guess before any residual is known."""
        seen = (1 + (np.arange(-cls.REACH, cls.REACH + 1) / cls.BINS_PER_SIGMA) ** 2 / 4) ** -2.5
        return cls._with_tail(seen / seen.sum(), sigma)

    @classmethod
    def _with_tail(cls, seen: Floats, sigma: float) -> Noise:
        tail = 1 / (1 + (np.arange(-cls.REACH, cls.REACH + 1) / (3 * cls.BINS_PER_SIGMA)) ** 2)
        return cls(sigma, -np.log((1 - OUTLIER_SHARE) * seen + OUTLIER_SHARE * tail / tail.sum()))

    @classmethod
    def _bins(cls, residuals: Floats, sigma: float) -> NDArray[np.intp]:
        bins = residuals * (cls.BINS_PER_SIGMA / sigma) + (cls.REACH + 0.5)
        return np.minimum(np.maximum(bins, 0, out=bins), 2 * cls.REACH, out=bins).astype(np.intp)

    def cost(self, residuals: Floats) -> Floats:
        return self.costs[self._bins(residuals, self.sigma)]


@dataclass(frozen=True)
class Fit:
    bounds: list[int]  # Segment i is points[bounds[i] : bounds[i + 1]].
    noise: Noise
    inflation: float  # How many correlated points are worth one independent point.
    penalty: float
    candidates: Floats  # The levels that were tried.
    totals: Floats  # [points + 1, candidates]: cost of the first points at each level.

    def cost(self, start: int, stop: int) -> float:
        return float((self.totals[stop] - self.totals[start]).min())

    def level(self, start: int, stop: int) -> float:
        return float(self.candidates[(self.totals[stop] - self.totals[start]).argmin()])


def fit_levels(points: Floats, min_sigma: float) -> Fit:
    """Alternates between the best segmentation under the noise and the noise that the segmentation leaves."""
    smooth = running_median(points, MIN_SEGMENT)
    # Differences of neighbours ignore the levels.
    sigma = max(MAD_TO_SIGMA * median(np.abs(np.diff(points))) / math.sqrt(2), min_sigma)
    candidates, spacing = _candidate_levels(smooth, sigma / 3)
    noise, inflation = Noise.bell(max(sigma, spacing)), 1.0
    for remaining in reversed(range(ROUNDS)):
        totals = np.zeros((len(points) + 1, len(candidates)))
        np.cumsum(noise.cost(points[:, None] - candidates), axis=0, out=totals[1:])
        penalty = PENALTY * math.log(len(points)) * inflation
        fit = Fit(_partition(totals, penalty), noise, inflation, penalty, candidates, totals)
        if not remaining:
            break
        levels = [fit.level(start, stop) for start, stop in pairwise(fit.bounds)]
        residuals = points - np.repeat(levels, np.diff(fit.bounds))
        sigma = max(MAD_TO_SIGMA * median(np.abs(residuals)), min_sigma, spacing)
        noise, inflation = Noise.from_residuals(residuals, sigma), _inflation(residuals, min_sigma)
    return fit


def _candidate_levels(smooth: Floats, spacing: float) -> tuple[Floats, float]:
    """The occupied marks of a grid, coarsened until there are few enough of them."""
    while len(marks := np.unique(np.rint((smooth - smooth[0]) / spacing))) > MAX_LEVELS:
        spacing *= 1.5
    return smooth[0] + marks * spacing, spacing


def _inflation(residuals: Floats, min_sigma: float) -> float:
    """(1 + r) / (1 - r) for the lag-one rank correlation r: noise that wanders needs more evidence."""
    ordered = np.sort(residuals)
    ranks = np.searchsorted(ordered, residuals - min_sigma) + np.searchsorted(ordered, residuals + min_sigma)
    centred = ranks - ranks.sum() / len(ranks)
    spread = float(centred @ centred)
    correlation = min(max(float(centred[1:] @ centred[:-1]) / spread, 0), MAX_CORRELATION) if spread else 0
    return (1 + correlation) / (1 - correlation)


def _partition(totals: Floats, penalty: float) -> list[int]:
    """The bounds that minimise cost plus a penalty a segment: optimal partitioning, exact over the candidate levels.

    best[t] is the least cost of the first t points. A sweep allows one more segment at every t at once, so a block is
    done after as many sweeps as it has changes. Working in blocks keeps the whole linear however many there are.
    """
    count = len(totals) - 1
    best = np.full(count + 1, np.inf)
    best[0] = 0
    cheapest_start = np.full(totals.shape[1], np.inf)
    for first in range(MIN_SEGMENT, count + 1, BLOCK_POINTS):
        stops = slice(first, min(first + BLOCK_POINTS, count + 1))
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
    return _trace_back(totals, best, penalty)


def _trace_back(totals: Floats, best: Floats, penalty: float) -> list[int]:
    bounds = [len(totals) - 1]
    while stop := bounds[-1]:
        latest, reach = stop - MIN_SEGMENT + 1, BLOCK_POINTS
        while True:
            starts = slice(max(latest - reach, 0), latest)
            costs = best[starts] + (totals[stop] - totals[starts]).min(axis=1) + penalty
            if not starts.start or math.isclose(costs.min(), best[stop], rel_tol=1e-10):
                break
            reach *= 4
        bounds.append(starts.start + int(costs.argmin()))
    return bounds[::-1]
