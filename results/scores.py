"""Error bars of a needle test's scores, which rest on a known number of questions."""

import math

from longwatch.results.records import Kind, Metric

_Z = 1.96  # for 95%
JOB_DEPTHS = 3  # of the suite `needle_job`
# Its answers are right by construction, so a wrong one is a fault of the engine and never chance.
_EXACT_MODEL = "builtin:lookup"


def num_questions(metric: Metric) -> int:
    """0 for a series that has no such error bars."""
    params, rounds = metric.params, metric.params.get("rounds", 1)
    if metric.kind is not Kind.ACCURACY or params.get("model") == _EXACT_MODEL or not isinstance(rounds, int):
        return 0
    if metric.suite == "needle":
        return max(rounds, 0) * len(str(params.get("depths", "")).split(","))
    return max(rounds, 0) * (JOB_DEPTHS if metric.name == "accuracy" else 1) if metric.suite == "needle_job" else 0


def interval(score: float, count: int) -> tuple[float, float]:
    """Wilson's. It takes each question for right or wrong, so it is on the wide side where answers are partly right."""
    score, spread = min(max(score, 0), 1), _Z**2 / count
    centre, half_width = score + spread / 2, math.sqrt(spread * score * (1 - score) + spread**2 / 4)
    return max((centre - half_width) / (1 + spread), 0), min((centre + half_width) / (1 + spread), 1)


def difference_interval(before: float, after: float, count: int) -> tuple[float, float]:
    """Newcombe's, for after − before."""
    (low_before, high_before), (low_after, high_after) = interval(before, count), interval(after, count)
    return (
        after - before - math.hypot(after - low_after, high_before - before),
        after - before + math.hypot(high_after - after, before - low_before),
    )


def is_within_error_bars(metric: Metric, before: float, after: float) -> bool:
    if not (count := num_questions(metric)):
        return False
    low, high = difference_interval(before, after, count)
    return low <= 0 <= high


def format_score(score: float, count: int) -> str:
    """Such as "83% (61–94%)"."""
    if not count:
        return f"{score:.0%}"
    low, high = interval(score, count)
    return f"{score:.0%} ({100 * low:.0f}–{high:.0%})"
