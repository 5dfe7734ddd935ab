"""Student's t distribution. SciPy has it, but takes longer to import than a comparison may take."""

import math
from functools import cache

# Beyond this the distribution hardly changes, and no real noise is known that well.
_MAX_DEGREES = 60


def t_quantile(tail: float, degrees: float) -> float:
    """The value that t exceeds with probability `tail`. Degrees of freedom are rounded down."""
    return _quantile(tail, int(max(1, min(degrees, _MAX_DEGREES))))


@cache
def _quantile(tail: float, degrees: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(40):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, degrees) < 1 - 2 * tail else (low, angle)
    return math.sqrt(degrees) * math.tan(high)


def _central_mass(angle: float, degrees: int) -> float:
    """P(|t| < sqrt(degrees) · tan(angle)), which is a finite series for whole degrees."""
    odd, cosine = degrees % 2, math.cos(angle)
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    mass = math.sin(angle) * total
    return (angle + mass) * 2 / math.pi if odd else mass
