"""What is usual among cells' parameters, and what departs from it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard, TypeVar

from longwatch.results.records import Params, canonical_json
from longwatch.results.units import format_params

Key = TypeVar("Key")

# What a feature is held against, wherever that was measured.
_PLAIN_SETTINGS: Params = {"attn_type": "dense", "kv_cache_dtype": "auto", "batch_size": 1, "engine": "longwatch"}


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def baseline(cells: Iterable[Params]) -> dict[str, Any]:
    """For each parameter its plain value where that occurs, or else the commonest.

    One that some cells lack has none: a cell names an optional setting only where that is not the default.
    """
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    decoded, num_cells = {}, 0
    for params in cells:
        num_cells += 1
        for name, value in params.items():
            decoded[key := canonical_json(value)] = value
            counts[name][key] += 1
    plain = {name: value for name, value in _PLAIN_SETTINGS.items() if canonical_json(value) in counts.get(name, ())}
    shared = {name: count for name, count in counts.items() if count.total() == num_cells}
    return {name: decoded[count.most_common(1)[0][0]] for name, count in shared.items()} | plain


def differences(settings: Params, base: Params) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in base or value != base[name]}


def varied_names(cells: Iterable[Params]) -> set[str]:
    """The parameters in which the cells differ, or that some of them lack."""
    first, *others = list(cells) or [{}]
    return {name for one in others for name in (*differences(one, first), *first.keys() - one.keys())}


def told_apart(labels: Mapping[Key, str], traits: Mapping[Key, Params]) -> dict[Key, str]:
    """The labels, of which those that would read alike also spell out the traits in which they differ."""
    twins = defaultdict(list)
    for key, label in labels.items():
        twins[label].append(key)

    def own(key: Key) -> Params:
        others = (traits[other] for other in twins[labels[key]])
        return {name: value for other in others for name, value in differences(traits[key], other).items()}

    return {key: f"{label} ({format_params(some)})" if (some := own(key)) else label for key, label in labels.items()}
