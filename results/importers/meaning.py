"""What a unit says about a measurement: its kind and its direction."""

import re

from longwatch.results.records import Kind
from longwatch.results.spelling import without_prefixes

_RATE = re.compile(r"[kmgtp]? ?(hz|flops|iops|ops|[bfqrt]ps)|throughput")
_GAIN = re.compile(r"speed-?up|score|hit[ _]rate")
_ACCURACY = re.compile(r"accuracy|precision|recall|f1")


def meaning_of(unit: str) -> tuple[Kind, bool]:
    """The kind, and whether higher is better. Lower is better wherever the unit does not say otherwise."""
    base, *divisors = without_prefixes(unit)[0].split("/")
    unit = unit.lower()
    if _RATE.fullmatch(unit) or divisors[-1:] == ["seconds"]:
        return Kind.THROUGHPUT, True
    if _ACCURACY.fullmatch(unit):
        return Kind.ACCURACY, True
    return {"seconds": Kind.LATENCY, "bytes": Kind.MEMORY}.get(base, Kind.OTHER), bool(_GAIN.fullmatch(unit))
