"""Joins what each configuration costs to how good its answers are, and finds the frontier."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

from longwatch.results.params import is_number
from longwatch.results.records import Commit, Params, Point, Series, Status, canonical_json
from longwatch.results.scores import num_questions
from longwatch.results.store import Store
from longwatch.results.sweeps.groups import commits_of, machine_labels

COSTS = ("time_to_first_token", "time_per_output_token", "peak_memory", "kv_bytes")
KL, PERPLEXITY = "kl_divergence", "perplexity_ratio"
# The `quality` suite measures against the engine's defaults, so those have these values by definition.
OF_REFERENCE = {KL: 0.0, PERPLEXITY: 1.0}
_SCORES = ("needle.score", "needle_job.accuracy")
_SPARSE_PREFIX = "sparse_config."
# Besides `sparse_config`, what can change an answer, with its default. Chunks, blocks, ranks and offload cannot.
_DECIDES_ANSWERS = {"attn_type": "dense", "kv_cache_dtype": "auto"} | dict.fromkeys(
    ("quantization", "dtype", "pattern", "backend", "load_format")
)
_DECIDES_QUESTIONS = ("task", "rounds", "depths", "haystack", "together", "max_tokens")


class Workload(NamedTuple):
    """What must be equal for costs to lie on one chart."""

    model: str
    context_length: int
    batch_size: int
    machine: str


class Figure(NamedTuple):
    """`value` is None where the cell failed, and `series` where the value holds by definition."""

    value: float | None
    series: Series | None = None
    reason: str = ""


@dataclass(frozen=True)
class Configuration:
    """`figures` are by measure: one of `COSTS`, `KL`, `PERPLEXITY`, or a score's key."""

    settings: Params
    figures: Mapping[str, Figure]

    @property
    def key(self) -> str:
        return canonical_json(self.settings)

    @property
    def is_reference(self) -> bool:
        return not _answer_settings(self.settings)

    def value(self, measure: str) -> float | None:
        return self.figures[measure].value if measure in self.figures else None


@dataclass(frozen=True)
class TradeOffs:
    """`measures` has one series of each that was measured, for its name and unit."""

    commit: Commit
    configurations: Sequence[Configuration]
    measures: Mapping[str, Series]

    @property
    def costs(self) -> list[str]:
        return [name for name in COSTS if name in self.measures]

    @property
    def qualities(self) -> list[str]:
        scores = sorted(name for name in self.measures if name not in (*COSTS, *OF_REFERENCE))
        return [*(name for name in OF_REFERENCE if name in self.measures), *scores]

    def placed(self, cost: str, quality: str) -> list[tuple[float, float, Configuration]]:
        """Those that have both, cheapest first."""
        found = [(one.value(cost), one.value(quality), one) for one in self.configurations]
        sign = _loss_sign(quality)
        complete = [(x, y, one) for x, y, one in found if x is not None and y is not None]
        return sorted(complete, key=lambda one: (one[0], sign * one[1]))

    def frontier(self, cost: str, quality: str) -> list[Configuration]:
        """Each is better than all that are cheaper."""
        frontier, best, sign = [], math.inf, _loss_sign(quality)
        for _, value, one in self.placed(cost, quality):
            if sign * value < best:
                frontier.append(one)
                best = sign * value
        return frontier

    def reference(self, measure: str) -> Configuration | None:
        """Dense and unquantised, with the fewest other settings."""
        found = (one for one in self.configurations if one.is_reference and one.value(measure) is not None)
        return min(found, key=lambda one: len(one.settings), default=None)

    def limit(self, quality: str, tolerance: float) -> float | None:
        """The worst value that is within this share of dense. A KL of k raises dense's own perplexity by exp(k)."""
        if quality in OF_REFERENCE:
            return math.log1p(tolerance) if quality == KL else 1 + tolerance
        reference = self.reference(quality)
        return None if reference is None else (reference.value(quality) or 0) * (1 - tolerance)

    def cheapest_within(self, cost: str, quality: str, tolerance: float) -> Configuration | None:
        if (limit := self.limit(quality, tolerance)) is None:
            return None
        sign = _loss_sign(quality)
        return next((one for _, value, one in self.placed(cost, quality) if sign * value <= sign * limit), None)


def find_workloads(store: Store) -> dict[Workload, list[Series]]:
    """The series of each workload that has both costs and qualities, the one with the most of those first."""
    costs, qualities, machines = defaultdict(list), defaultdict(list), machine_labels(store)
    for one in store.series.values():
        model, length, batch_size = (one.params.get(name) for name in Workload._fields[:3])
        if not (isinstance(model, str) and is_number(length)) or not (measure := _measure_of(one)):
            continue
        if measure not in COSTS:
            qualities[model, length, one.machine.fingerprint].append(one)
        elif is_number(batch_size):
            costs[Workload(model, int(length), int(batch_size), machines[one.id])].append(one)
    joined = {key: qualities[key.model, key.context_length, own[0].machine.fingerprint] for key, own in costs.items()}

    def rank(key: Workload) -> tuple[bool, int, int]:
        return key.model.startswith("builtin:"), -len(joined[key]), key.batch_size

    return {key: costs[key] + joined[key] for key in sorted(costs, key=rank) if joined[key]}


def workload_commits(store: Store, series: Sequence[Series]) -> list[Commit]:
    """Those that have both costs and qualities or, if none has, those that have either."""
    with_costs = set(commits_of(store, (one for one in series if one.name in COSTS)))
    with_qualities = commits_of(store, (one for one in series if one.name not in COSTS))
    return [commit for commit in with_qualities if commit in with_costs] or commits_of(store, series)


def read_tradeoffs(series: Iterable[Series], commit: Commit, points: Mapping[int, Point]) -> TradeOffs:
    cells: dict[str, tuple[Params, dict[str, Figure]]] = {}
    qualities: dict[str, dict[str, Figure]] = defaultdict(dict)
    measures: dict[str, Series] = {}
    # Where a commit was measured with two versions of a workload, the newer wins.
    for one in sorted(series, key=lambda one: one.id):
        if (point := points.get(one.id)) and point.status is not Status.SKIPPED:
            measures[measure := _measure_of(one)] = one
            settings = {name: value for name, value in one.params.items() if name not in Workload._fields}
            if measure in COSTS:
                figures = cells.setdefault(canonical_json(settings), (settings, {}))[1]
            else:
                figures = qualities[canonical_json(_answer_settings(settings))]
            figures[measure] = Figure(point.value, one, point.reason)
    defined = {name: Figure(value) for name, value in OF_REFERENCE.items() if name in measures}
    qualities["{}"] = defined | qualities["{}"]
    configurations = [
        Configuration(settings, figures | qualities[canonical_json(_answer_settings(settings))])
        for settings, figures in cells.values()
    ]
    return TradeOffs(commit, configurations, measures)


def questions_of(series: Series) -> Params:
    """What decides the questions behind a score."""
    return {"suite": series.suite} | {name: series.params[name] for name in _DECIDES_QUESTIONS if name in series.params}


def _loss_sign(quality: str) -> int:
    """The factor that makes lower better: KL and perplexity are losses, and a score is not."""
    return 1 if quality in OF_REFERENCE else -1


def _measure_of(series: Series) -> str:
    """Scores share a key only if they are of the same questions. Empty for what is neither cost nor quality."""
    if series.benchmark in _SCORES and "endpoint" not in series.params:
        questions = canonical_json([series.suite, *map(series.params.get, _DECIDES_QUESTIONS), num_questions(series)])
        return f"{series.params.get('task', 'single')}-{sha256(questions.encode()).hexdigest()[:6]}"
    names = {"inference": COSTS, "quality": OF_REFERENCE}.get(series.suite, ())
    return series.name if series.name in names else ""


def _answer_settings(params: Params) -> dict[str, Any]:
    """In one spelling, whether from a profile or from `longwatch needle`, whose `sparse_config` is JSON."""
    flat = dict(params)
    with suppress(ValueError, TypeError, AttributeError):
        flat |= {_SPARSE_PREFIX + name: value for name, value in json.loads(params.get("sparse_config", "{}")).items()}
    if flat.get("kv_cache_dtype") == "fp8_e4m3":
        flat["kv_cache_dtype"] = "fp8"
    sparse = {
        name: float(value) for name, value in flat.items() if name.startswith(_SPARSE_PREFIX) and is_number(value)
    }
    named = {name: flat[name] for name, default in _DECIDES_ANSWERS.items() if flat.get(name, default) != default}
    return named | (sparse if "attn_type" in named else {})
