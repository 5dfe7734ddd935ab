"""Tells a slow drift, for which no single commit is to blame, from steps."""

import math
from dataclasses import dataclass

import numpy as np

from longwatch.results.detect.fit import Floats

MIN_RAMP = 6
RAMP_MARGIN = 4.0  # The log-likelihood by which a ramp must beat steps.
_KNOTS = 17


@dataclass(frozen=True)
class Ramp:
    """`before` up to point `start`, then a straight line, then `after` from point `end` on."""

    start: int
    end: int
    before: float
    after: float
    squared_error: float


@dataclass(frozen=True)
class Drift:
    """A ramp that takes the place of the steps at bounds[first : last + 1]."""

    first: int
    last: int
    ramp: Ramp


def find_drifts(steps: Floats, residuals: Floats, bounds: list[int], min_sigma: float) -> list[Drift]:
    """`steps` holds each point's fitted level, and `residuals` the rest, with outliers clipped."""
    points = steps + residuals
    runs: list[list[tuple[int, float]]] = []
    for number in range(1, len(bounds) - 1):
        start, split, stop = bounds[number - 1 : number + 2]
        if stop - start <= MIN_RAMP:
            continue
        step_error = sum(float(side.var()) * len(side) for side in (points[start:split], points[split:stop]))
        floor = (stop - start) * min_sigma**2
        ramp_error = _fit_ramp(points, start, stop).squared_error
        gain = (stop - start) / 2 * math.log((step_error + floor) / (ramp_error + floor))
        if gain < -RAMP_MARGIN:
            continue
        rising = steps[split] > steps[start]
        if runs and runs[-1][-1][0] == number - 1 and rising == (steps[start] > steps[start - 1]):
            runs[-1].append((number, gain))
        else:
            runs.append([(number, gain)])

    drifts: list[Drift] = []
    for run in runs:
        if sum(gain for _, gain in run) > RAMP_MARGIN:
            first, last = run[0][0], run[-1][0]
            # A drift that turns round shares a segment with the one before it.
            start = max(bounds[first - 1], drifts[-1].ramp.end if drifts else 0)
            if start < bounds[first] and bounds[last + 1] - start > MIN_RAMP:
                ramp = _fit_ramp(points, start, bounds[last + 1])
                if ramp.start < bounds[first] and bounds[last] <= ramp.end:
                    drifts.append(Drift(first, last, ramp))
    return drifts


def _fit_ramp(points: Floats, start: int, stop: int) -> Ramp:
    """Least squares over a grid of both ends, from running sums so that the cost is one pass over the points."""
    count = stop - start
    mean = float(points[start:stop].sum()) / count
    centred = points[start:stop] - mean
    knots = np.arange(_KNOTS) * (count - 1) // (_KNOTS - 1)
    first, last = (knots[which] for which in np.nonzero(knots[:, None] + MIN_RAMP <= knots))
    length, flat = (last - first).astype(np.float64), count - 1 - last
    # The ramp's shape is 0 up to `first` and 1 from `last` on. Summed by parts, its product with the points is the
    # mean of their tail sums along the slope.
    tails = np.cumsum(centred - np.cumsum(centred))
    product = (tails[last] - tails[first]) / length
    total = (length + 1) / 2 + flat
    squares = (length + 1) * (2 * length + 1) / (6 * length) + flat
    rise = product / (squares - total**2 / count)
    best = int((rise * product).argmax())
    before = mean - rise[best] * total[best] / count
    error = max(float(centred @ centred - rise[best] * product[best]), 0)
    return Ramp(start + int(first[best]), start + int(last[best]), float(before), float(before + rise[best]), error)
