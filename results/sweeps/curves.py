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
_LEVEL = 0.95  # A ratio between this and 1 is no gain yet.
# What only sparse attention has, so that a dense cell lacks it.
_ATTENTION_SETTINGS = ("sparse_config", "pattern")


class CurvePoint(NamedTuple):
    """One metric of one cell at one commit.

    A failed cell has no `value`, except under load: there it covers the requests that succeeded, beside a `failure`.
    """

    params: Params
    value: float | None
    series_id: int
    failure: str = ""
    version: str = ""  # of the workload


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
    def failures(self) -> dict[float, str]:
        return {one.params[self.axis]: one.failure for one in self.points if one.failure or one.value is None}

    @property
    def exponent(self) -> float | None:
        """The k of the least-squares fit of value = c × x^k, on logarithmic axes. A curve through 0 has none."""
        xs, ys = list(self.values), list(self.values.values())
        if len(xs) < 2 or min(*xs, *ys) <= 0:
            return None
        return linear_regression(list(map(math.log, xs)), list(map(math.log, ys))).slope


@dataclass(frozen=True)
class Effect:
    """What switching some settings does: `curve` ÷ `reference` wherever both were measured."""

    switched: tuple[str, ...]
    curve: Curve
    reference: Curve

    @property
    def pairs(self) -> dict[float, tuple[float, float]]:
        """The reference's value and the curve's, wherever both have one."""
        reference = self.reference.values
        return {x: (reference[x], y) for x, y in self.curve.values.items() if x in reference}

    @property
    def ratios(self) -> dict[float, float]:
        return {x: y / reference for x, (reference, y) in self.pairs.items() if y >= 0 and reference > 0}

    @property
    def failed_at(self) -> list[float]:
        """Where either side failed. No claim about the effect holds there."""
        return sorted({*self.curve.failures, *self.reference.failures})

    @property
    def clear_wins(self) -> list[float]:
        return [x for x, ratio in self.ratios.items() if ratio <= _CLEAR_GAIN]

    @property
    def wins_clearly(self) -> bool:
        """At the largest size that both curves have."""
        return max(self.ratios, default=None) in self.clear_wins

    @property
    def crossover(self) -> float | None:
        """Where the ratio falls below 1 and stays there up to the last of `ratios`, interpolated on logarithmic axes.

        Curves that run level part at their last level point. None without a clear win, or with a failure on the way.
        """
        ratios = [(x, ratio) for x, ratio in self.ratios.items() if x > 0 and ratio > 0]
        last = max((at for at, (_, ratio) in enumerate(ratios) if ratio > _LEVEL), default=None)
        if last is None or last == len(ratios) - 1 or not self.wins_clearly:
            return None
        (left, above), (right, below) = ratios[last : last + 2]
        if any(left < x < ratios[-1][0] for x in self.failed_at):
            return None
        return float(left * (right / left) ** (math.log(above) / math.log(above / below)) if above > 1 else left)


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
        unusual = [name for name in differences(curve.settings, base) if name not in AXES]
        both = [FEATURES] if set(FEATURES) <= set(unusual) else []
        for switched in [*((name,) for name in unusual), *both]:
            if reference := by_settings.get(canonical_json(_switched_back(curve.settings, switched, base))):
                effects.append(Effect(switched, curve, reference))
    return [effect for effect in effects if effect.pairs]


def _switched_back(settings: Params, names: Sequence[str], base: Params) -> Params:
    dropped = _ATTENTION_SETTINGS if "attn_type" in names else ()
    kept = {name: value for name, value in settings.items() if name not in names and not name.startswith(dropped)}
    return kept | {name: base[name] for name in names if name in base}


def _without(params: Params, name: str) -> dict[str, Any]:
    return {other: value for other, value in params.items() if other != name}
