"""Finds the steps and slow drifts in a history of one value per commit. docs/detection.md gives the method."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from longwatch.results.detect_fit import MAD_TO_SIGMA, MIN_SEGMENT, Fit, Floats, fit_levels, median

MIN_CHANGE = 0.02
MIN_SIGMAS = 1.5  # Real noise wanders by about this much, however long one looks.
SUSPECT_SIGMAS = 5.0
BLIND_CHANGE = 0.10  # Decides while a history is too short to show its noise.
POINTS_FOR_NOISE = 5


@dataclass(frozen=True)
class Change:
    index: int
    """The first point at the new level. For a drift, the first that has measurably left the old one."""
    last_before: int
    """The measured point before `index`."""
    before: float
    after: float
    confidence: float
    """From 0 to 1: the odds of this change against none under the fitted noise."""
    end: int | None = None
    """For a drift, the point at which it arrives. None for a step."""
    suspected: bool = False
    """Only the newest point or two show it."""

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


def detect_changes(
    values: Iterable[float | None], *, min_change: float = MIN_CHANGE, exact: bool = False, suspects: bool = False
) -> list[Change]:
    """The changes of level in `values`, oldest first. See `analyse_history` for the arguments."""
    return analyse_history(values, min_change=min_change, exact=exact, suspects=suspects).changes


def analyse_history(
    values: Iterable[float | None], *, min_change: float = MIN_CHANGE, exact: bool = False, suspects: bool = False
) -> History:
    everything = np.array(list(values), dtype=np.float64)
    positions = np.flatnonzero(np.isfinite(everything))
    measured = everything[positions]
    if not len(measured):
        return History([], [])
    points = _relative_scale(measured)
    threshold = math.log1p(min_change)
    bounds = [0, len(points)]
    fit = None
    if exact:
        bounds = [0, *(np.flatnonzero(np.abs(np.diff(points)) > threshold) + 1).tolist(), len(points)]
    elif len(points) >= 2 * MIN_SEGMENT:
        fit = fit_levels(points, max(threshold / 8, 1e-6))
        bounds = _drop_small(fit, max(threshold, MIN_SIGMAS * fit.noise.sigma))
    suspect = False
    if suspects and not exact:
        for count in (2, 1):
            base = points[bounds[-2] : -count]
            if len(base):
                limit = max(threshold, SUSPECT_SIGMAS * fit.noise.sigma) if fit else math.log1p(BLIND_CHANGE)
                moved = points[-count:] - median(base)
                if (moved > limit).all() or (moved < -limit).all():
                    bounds.insert(-1, len(points) - count)
                    suspect = True
                    break
    edges = [0, *positions[bounds[1:-1]].tolist(), len(everything)]
    levels = []
    for (start, stop), span in zip(pairwise(bounds), pairwise(edges), strict=True):
        value = median(measured[start:stop])
        levels.append(Level(*span, value, value, 2 * MAD_TO_SIGMA * median(np.abs(measured[start:stop] - value))))
    changes = [
        Change(new.start, int(positions[bound - 1]), old.value, new.value, 1.0, None, suspect and new is levels[-1])
        for bound, (old, new) in zip(bounds[1:-1], pairwise(levels), strict=True)
    ]
    return History(changes, levels)


def _relative_scale(values: Floats) -> Floats:
    if (values > 0).all():
        return np.log(values)
    sizes = np.abs(values[values != 0])
    return np.arcsinh(values / median(sizes)) if len(sizes) else values


def _drop_small(fit: Fit, smallest: float) -> list[int]:
    bounds = list(fit.bounds)
    levels = [fit.level(*segment) for segment in pairwise(bounds)]
    while len(levels) > 1:
        sizes = np.abs(np.diff(levels))
        weakest = int(sizes.argmin())
        if sizes[weakest] >= smallest:
            break
        del bounds[weakest + 1]
        levels[weakest : weakest + 2] = [fit.level(bounds[weakest], bounds[weakest + 1])]
    return bounds
