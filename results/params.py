"""What is usual among cells' parameters, and what departs from it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, TypeGuard

from longwatch.results.records import Params, canonical_json

# What a feature is held against, wherever that was measured.
_PLAIN_SETTINGS: Params = {"attn_type": "dense", "kv_cache_dtype": "auto", "batch_size": 1, "engine": "longwatch"}


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def baseline(cells: Iterable[Params]) -> dict[str, Any]:
    """For each parameter its plain value where that occurs, or else the commonest."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    decoded = {}
    for params in cells:
        for name, value in params.items():
            decoded[key := canonical_json(value)] = value
            counts[name][key] += 1
    plain = {name: value for name, value in _PLAIN_SETTINGS.items() if canonical_json(value) in counts.get(name, ())}
    return {name: decoded[count.most_common(1)[0][0]] for name, count in counts.items()} | plain


def differences(settings: Params, base: Params) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in base or value != base[name]}
