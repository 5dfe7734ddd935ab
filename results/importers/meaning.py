"""What a unit says about a measurement: its kind, its direction, and its size in seconds or bytes."""

import re
from unicodedata import normalize

from longwatch.results.records import Kind

# Each is (multiplier, divisor): dividing by 1,000 is exact where multiplying by 0.001 is not.
_TIMES = {
    r"s|secs?|seconds?": (1, 1),
    r"ms|msecs?|millis|milliseconds?": (1, 10**3),
    r"[uμ]s|[uμ]secs?|microseconds?": (1, 10**6),
    r"ns|nsecs?|nanoseconds?": (1, 10**9),
    r"mins?|minutes?": (60, 1),
    r"h|hours?": (3600, 1),
}
_SIZES = {
    r"b|bytes?": (1, 1),
    **{rf"{prefix}b": (1000**power, 1) for power, prefix in enumerate("kmgt", 1)},
    **{rf"{prefix}ib": (1024**power, 1) for power, prefix in enumerate("kmgt", 1)},
}
_RATE = re.compile(
    r".*(/ ?|per[ _])(s|sec|second|min|minute|h|hour)|[kmgt]?(hz|bps|flops|iops)|ops|[fqrt]ps|throughput"
)
_GAIN = re.compile(r"speed-?up|score|hit[ _]rate")
_ACCURACY = re.compile(r"accuracy|precision|recall|f1")


def to_base_unit(unit: str) -> tuple[str, int, int]:
    """The unit that is stored, and the multiplier and divisor that lead to it. Other units stay as they are."""
    for base, spellings in (("seconds", _TIMES), ("bytes", _SIZES)):
        for pattern, (multiplier, divisor) in spellings.items():
            if re.fullmatch(pattern, normalize("NFKC", unit).lower().rstrip(".")):
                return base, multiplier, divisor
    return unit, 1, 1


def meaning_of(unit: str) -> tuple[Kind, bool]:
    """The kind, and whether higher is better. Lower is better wherever the unit does not say otherwise."""
    unit = unit.lower()
    if _RATE.fullmatch(unit):
        return Kind.THROUGHPUT, True
    if _ACCURACY.fullmatch(unit):
        return Kind.ACCURACY, True
    base = to_base_unit(re.split(r" ?/| per ", unit)[0])[0]
    return {"seconds": Kind.LATENCY, "bytes": Kind.MEMORY}.get(base, Kind.OTHER), bool(_GAIN.fullmatch(unit))
