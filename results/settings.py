"""How large a change must be to count, which way is better, and budgets: `[tool.longwatch]` in `pyproject.toml`."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Self

from longwatch.results.errors import ResultsError
from longwatch.results.project import nearest_pyproject
from longwatch.results.records import Kind, Metric
from longwatch.results.units import format_metric, format_value

EXACT_KINDS = (Kind.COUNTER, Kind.DATA_COUNTER)
TIMED_KINDS = (Kind.LATENCY, Kind.THROUGHPUT)
NOISY_KINDS = (*TIMED_KINDS, Kind.MEMORY, Kind.ACCURACY, Kind.OTHER)
UNJUDGED_KINDS = (Kind.PHASE, Kind.PROBE)

# Smallest change, tolerance and blind threshold, as in `Rule`.
_DEFAULTS = {
    Kind.MEMORY: (0.02, 0.05, 0.10),
    Kind.ACCURACY: (0.01, 0.02, 0.01),
    Kind.COUNTER: (0.0, 0.0, 0.0),
    Kind.DATA_COUNTER: (0.01, 0.01, 0.01),
}
_NOISY_DEFAULT = (0.05, 0.10, 0.10)
# For Longwatch's own benchmarks. Here and not in our pyproject.toml, so that they hold outside the checkout too.
_OWN_METRICS: Mapping[str, Mapping[str, Any]] = {
    # It should be near zero, where a ratio means nothing. Less than 1,000 bytes a request is the allocator's own doing.
    "soak.memory_growth_per_1000_requests": {"floor": 1e6},
    # Another order of summation rounds some fp8 codes the other way, which moves it a little and means nothing.
    "quality.kl_divergence": {"threshold": 10, "floor": 0.001},
}
_METRIC_KEYS = ("threshold", "floor", "better", "ignore", "max", "min")


class Budget(NamedTuple):
    """The values that a series may take, in its unit. The limits themselves are allowed."""

    min: float | None = None
    max: float | None = None

    @property
    def limits(self) -> dict[str, float]:
        """Those that are set, each under the words that introduce it."""
        return {words: one for words, one in (("at least", self.min), ("at most", self.max)) if one is not None}

    def passed(self, value: float | None) -> float | None:
        """The limit that the value is past, if any."""
        if value is not None and self.max is not None and value > self.max:
            return self.max
        return self.min if value is not None and self.min is not None and value < self.min else None


def describe_breach(value: float, limit: float, unit: str) -> str:
    shown = [format_value(one, unit) for one in (value, limit)]
    if shown[0] == shown[1]:
        shown = [f"{one:,.12g} {unit}".rstrip() for one in (value, limit)]
    return (
        f"{shown[0]} is {'over the budget of at most' if value > limit else 'under the budget of at least'} {shown[1]}"
    )


class Rule(NamedTuple):
    """How one series is judged. The first three are fractions, and a threshold that a user sets is all three."""

    smallest: float  # A smaller change is never reported, however certain.
    tolerance: float  # `unchanged` says that a change of this size has been ruled out.
    blind: float  # Decides where nothing tells the noise.
    higher_is_better: bool
    is_custom: bool = False
    floor: float = 0.0  # Like `smallest`, in the series' own unit.
    ignore: bool = False
    budget: Budget = Budget()

    def offset(self, lowest: float) -> float:
        """What to add to a series whose floor outweighs its threshold, so that ratios of the sums follow differences.

        A ratio of values near zero is mostly noise. This is 0 for any other series.
        """
        return max(self.floor / max(self.smallest, 0.01) - lowest, 0) if self.floor else 0


@dataclass(frozen=True)
class Settings:
    """Thresholds are in percent. `metrics` maps a pattern to its keys, and later patterns win."""

    threshold: float | None = None
    metrics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    forced_threshold: float | None = None

    @classmethod
    def load(cls, folder: Path | None = None, threshold: float | None = None) -> Self:
        """Reads the nearest `pyproject.toml`. `threshold`, from the command line, overrides it."""
        path, document = nearest_pyproject(folder)
        where = f"{path}: [tool.longwatch]"
        table = _table(_table(document.get("tool", {}), f"{path}: [tool]").get("longwatch", {}), where)
        _check_keys(table, ("threshold", "metrics", "branch"), where)
        metrics = _table(table.get("metrics", {}), f"{where} metrics")
        for pattern, keys in metrics.items():
            place = f"{where} metrics.{pattern!r}"
            _check_keys(_table(keys, place), _METRIC_KEYS, place)
            _budget(keys, place)
        if threshold is not None:
            _check_size(threshold, "--threshold")
        return cls(table.get("threshold"), metrics, threshold)

    def rule(self, metric: Metric) -> Rule:
        rule = Rule(*_DEFAULTS.get(metric.kind, _NOISY_DEFAULT), metric.higher_is_better)
        keys = dict(_OWN_METRICS.get(metric.benchmark, {}))
        for pattern, given in self.metrics.items():
            if matches(pattern, metric):
                keys |= given
        # A general threshold allows for noise, and counters have none.
        general = (None, None) if metric.kind in EXACT_KINDS else (self.forced_threshold, self.threshold)
        percent = next((one for one in (general[0], keys.get("threshold"), general[1]) if one is not None), None)
        if percent is not None:
            rule = Rule(percent / 100, percent / 100, percent / 100, rule.higher_is_better, is_custom=True)
        if not keys:
            return rule
        higher_is_better = keys["better"] == "higher" if "better" in keys else rule.higher_is_better
        rule = rule._replace(
            higher_is_better=higher_is_better, floor=keys.get("floor", 0), ignore=keys.get("ignore", False)
        )
        if rule.ignore or metric.kind in UNJUDGED_KINDS:
            return rule
        return rule._replace(budget=_budget(keys, f"[tool.longwatch.metrics], for {format_metric(metric)},"))


def matches(pattern: str, metric: Metric) -> bool:
    """A pattern is a kind, a metric's name or a benchmark, and may go on with some parameters: `name(a=1, b=x*)`."""
    if pattern in (metric.kind, metric.name, metric.benchmark) or fnmatchcase(metric.benchmark, pattern):
        return True
    if "=" not in pattern:
        return False
    name, wanted = split_pattern(pattern)
    if wanted and matches(name or "*", metric) and all(has_param(metric, *one) for one in wanted.items()):
        return True
    return _is_like(format_metric(metric), pattern)


def split_pattern(pattern: str) -> tuple[str, dict[str, str]]:
    if not (found := re.fullmatch(r"(.*?)\(([^=()]+=.*)\)", pattern)):
        return pattern, {}
    # A value may have commas of its own, as a shape has.
    pairs = (part.partition("=") for part in re.split(r",(?=[^=,]+=)", found[2]))
    return found[1].strip(), {name.strip(): value.strip() for name, _, value in pairs}


def has_param(metric: Metric, name: str, value: str) -> bool:
    return name in metric.params and _is_like(str(metric.params[name]), value)


def _is_like(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)


def category(metric: Metric) -> str:
    """The word for what got worse: latency, memory, throughput, accuracy, counter, output or other."""
    if metric.kind in EXACT_KINDS:
        return "memory" if metric.unit == "bytes" else "counter"
    return "output" if metric.kind is Kind.CHECK else metric.kind.value


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ResultsError(f"{where} must be a table, such as {{ threshold = 5 }}, not {value!r}")
    return value


def _check_keys(table: Mapping[str, Any], allowed: tuple[str, ...], where: str) -> None:
    for key, value in table.items():
        if key not in allowed:
            hint = " (a name with dots needs quotes)" if isinstance(value, dict) else ""
            raise ResultsError(f"{where} has the unknown key {key!r}{hint}; the keys are {', '.join(allowed)}")
        if key in ("threshold", "floor"):
            _check_size(value, f"{where} {key}")
        if key in ("max", "min") and not _is_number(value):
            raise ResultsError(
                f"{where} {key} must be a number in the series' unit, such as 0.25 or 2e9, not {value!r}"
            )
        if key == "better" and value not in ("higher", "lower"):
            raise ResultsError(f'{where} better must be "higher" or "lower", not {value!r}')
        if key == "branch" and not (isinstance(value, str) and value):
            raise ResultsError(f'{where} branch must be a name, such as "develop", not {value!r}')
        if key == "ignore" and not isinstance(value, bool):
            raise ResultsError(f"{where} ignore must be true or false, not {value!r}")


def _check_size(value: Any, where: str) -> None:
    if not _is_number(value) or value < 0:
        raise ResultsError(f"{where} must be a number of at least 0, such as 5, not {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _budget(keys: Mapping[str, Any], where: str) -> Budget:
    low, high = keys.get("min"), keys.get("max")
    if low is not None and high is not None and low > high:
        raise ResultsError(f"{where} has min = {low} above max = {high}, which no value can meet; correct one of them")
    return Budget(low, high)
