"""Finds steps that follow each other too closely for the fit, which takes a level of one or two points for a spike."""

import math
from statistics import NormalDist

import numpy as np

from longwatch.results.detect.fit import MIN_SEGMENT, Floats

STAIR_SIGMAS = 4.0
_SPARE_JUMPS = 4  # So many of the largest jumps may be changes, however short the history.


def find_stairs(points: Floats, threshold: float) -> dict[int, float]:
    """The index and confidence of each clean jump that has another within two points, or is twice as tall.

    A jump is clean if the three points after it all lie well beyond the three before it, which no spike does.
    """
    jumps = np.diff(points)
    sizes = np.abs(jumps)
    sigma = max(_usual_sigma(np.sort(sizes)), threshold / STAIR_SIGMAS, 1e-9)
    large = (np.flatnonzero(sizes > STAIR_SIGMAS * sigma) + 1).tolist()
    gaps = {}
    for index in large:
        before, after = points[max(index - MIN_SEGMENT, 0) : index], points[index : index + MIN_SEGMENT]
        gap = float(max(after.min() - before.max(), before.min() - after.max())) / sigma
        if gap > STAIR_SIGMAS:
            gaps[index] = gap
    return {
        index: 1 / (1 + len(points) * math.exp(-gap * gap / 4))  # As `Model.confidence`, for one point a side.
        for index, gap in gaps.items()
        if gaps.keys() & {index - 2, index - 1, index + 1, index + 2} or (index > 1 and gap > 2 * STAIR_SIGMAS)
    }


def _usual_sigma(sizes: Floats) -> float:
    """From a high quantile of the sorted jumps, so that outliers and modes count. Wider where they are few."""
    count = len(sizes)
    kept = count - min(_SPARE_JUMPS + count // 20, max(count // 2, 2))
    if kept < 1:
        return 0.0
    expected = NormalDist(0, math.sqrt(2)).inv_cdf((1 + kept / (count + 1)) / 2)
    return float(sizes[kept - 1]) / expected * (1 + 1 / kept)
