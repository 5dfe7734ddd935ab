"""Finds the curves in a set of cells. A profile varies its settings one at a time, so most combinations are absent."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import linear_regression
from typing import Any, NamedTuple

from longwatch.results.params import differences, is_number
from longwatch.results.records import Params, canonical_json

# The parameters that make an x-axis, in the order in which they are shown.
AXES = ("context_length", "batch_size", "concurrency", "request_rate")
FEATURES = ("attn_type", "kv_cache_dtype")
# One commit's times can differ by this much by chance.
_CLEAR_GAIN = 0.9


class CurvePoint(NamedTuple):
    """One metric of one cell at one commit.

    A failed cell has no `value`, except under load: there it covers the requests that succeeded, beside a `failure`.
    """

    params: Params
    value: float | None
    series_id: int
    failure: str = ""


@dataclass(frozen=True)
class Curve:
    """The points that differ only along `axis`, in its order. `settings` are their other parameters."""

    axis: str
    settings: Params
    points: Sequence[CurvePoint]

    @property
    def values(self) -> dict[float, float]:
        return {one.params[self.axis]: one.value for one in self.points if one.value is not None}

    @property
    def exponent(self) -> float | None:
        """The k of the least-squares fit of value = c × x^k, on logarithmic axes."""
        logs = [(math.log(x), math.log(y)) for x, y in self.values.items() if x > 0 and y > 0]
        return linear_regression([x for x, _ in logs], [y for _, y in logs]).slope if len(logs) > 1 else None


@dataclass(frozen=True)
class Effect:
    """What switching some settings does: `curve` ÷ `reference` wherever both were measured."""

    switched: tuple[str, ...]
    curve: Curve
    reference: Curve

    @property
    def ratios(self) -> dict[float, float]:
        reference = self.reference.values
        return {x: y / reference[x] for x, y in self.curve.values.items() if y > 0 and reference.get(x, 0) > 0}

    @property
    def wins_clearly(self) -> bool:
        """At the largest size that both curves have."""
        return self.ratios[max(self.ratios)] <= _CLEAR_GAIN

    @property
    def crossover(self) -> float | None:
        """Where the ratio falls below 1 for good, interpolated on logarithmic axes. None without a clear win."""
        ratios = [(x, ratio) for x, ratio in self.ratios.items() if x > 0]
        last_loss = max((index for index, (_, ratio) in enumerate(ratios) if ratio >= 1), default=None)
        if last_loss is None or last_loss == len(ratios) - 1 or not self.wins_clearly:
            return None
        (left, above), (right, below) = ratios[last_loss : last_loss + 2]
        return float(left * (right / left) ** (math.log(above) / math.log(above / below)))


def find_axes(cells: Iterable[Params]) -> list[str]:
    """The known axes that the cells have or, in another project's benchmarks, the numbers that vary."""
    values = defaultdict(set)
    for params in cells:
        for name, value in params.items():
            if is_number(value):
                values[name].add(value)
    known = [name for name in AXES if name in values]
    varied = [name for name in known or values if len(values[name]) > 1]
    return varied or known[:1]


def find_curves(points: Iterable[CurvePoint], axis: str) -> list[Curve]:
    groups = defaultdict(list)
    for point in points:
        if is_number(point.params.get(axis)):
            groups[canonical_json(_without(point.params, axis))].append(point)
    return [
        Curve(axis, _without(group[0].params, axis), sorted(group, key=lambda one: one.params[axis]))
        for group in groups.values()
    ]


def find_effects(curves: Sequence[Curve], base: Params) -> list[Effect]:
    """Each curve against the one that has the baseline's value for one setting, or for both features at once."""
    by_settings: Mapping[str, Curve] = {canonical_json(curve.settings): curve for curve in curves}
    effects = []
    for curve in curves:
        unusual = [name for name in differences(curve.settings, base) if name in base and name not in AXES]
        both = [FEATURES] if set(FEATURES) <= set(unusual) else []
        for switched in [*((name,) for name in unusual), *both]:
            settings = {**curve.settings, **{name: base[name] for name in switched}}
            if reference := by_settings.get(canonical_json(settings)):
                effects.append(Effect(switched, curve, reference))
    return [effect for effect in effects if effect.ratios]


def _without(params: Params, name: str) -> dict[str, Any]:
    return {other: value for other, value in params.items() if other != name}
