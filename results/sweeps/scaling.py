"""One benchmark's cells at one commit: the curves to show, what each setting buys, and other engines' curves."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from longwatch.results.goals import GOALS, executed_cell
from longwatch.results.params import baseline, differences, is_number
from longwatch.results.project import PEERS_PROJECT
from longwatch.results.records import Commit, Kind, Params, Point, Series, Status, canonical_json
from longwatch.results.settings import category
from longwatch.results.store import Store, list_projects
from longwatch.results.sweeps.curves import (
    AXES,
    FEATURES,
    Curve,
    CurvePoint,
    Effect,
    find_axes,
    find_curves,
    find_effects,
)
from longwatch.results.sweeps.groups import machine_labels
from longwatch.results.text import reason_summary

_CATEGORIES = ("latency", "throughput", "memory", "accuracy", "other")
_LENGTH = AXES[0]
_PEERS_SUITE = "inference"  # whose metrics `longwatch peers` shares


class SweepKey(NamedTuple):
    """What must be equal for cells to lie on one chart."""

    suite: str
    model: str
    machine: str


@dataclass(frozen=True)
class Sweep:
    """`points` and `metrics` are keyed by benchmark. `metrics` holds one series of each, for its name and unit."""

    key: SweepKey
    commit: Commit
    metrics: Mapping[str, Series]
    points: Mapping[str, Sequence[CurvePoint]]
    axes: Sequence[str]
    base: Params

    @cached_property
    def cells(self) -> dict[str, Params]:
        """Each one's parameters, by their JSON."""
        return {canonical_json(point.params): point.params for found in self.points.values() for point in found}

    @property
    def leading_metrics(self) -> list[str]:
        """The first of each category."""
        leaders = {category(series): name for name, series in reversed(list(self.metrics.items()))}
        return [name for name in self.metrics if name in leaders.values()]

    def main_metrics(self, count: int) -> list[str]:
        """The leading ones, and as many others as there is room for."""
        chosen = list(dict.fromkeys([*self.leading_metrics, *self.metrics]))[:count]
        return [name for name in self.metrics if name in chosen]

    def curves(self, metric: str, axis: str) -> dict[str, Curve]:
        """By their settings."""
        return {canonical_json(curve.settings): curve for curve in find_curves(self.points.get(metric, ()), axis)}

    def variants(self, axis: str) -> dict[str, Params]:
        """The settings whose curves are worth showing, nearest to the baseline first. Keyed as `curves` is."""
        curves = {key: curve for metric in self.points for key, curve in self.curves(metric, axis).items()}

        def rank(key: str) -> tuple[int, int, list[float], str]:
            settings = curves[key].settings
            unusual = differences(settings, self.base)
            sizes = [settings[name] for name in self.axes if is_number(settings.get(name))]
            minor = [name for name in unusual if name not in (*FEATURES, _LENGTH)]
            return len(minor), len(unusual.keys() - {_LENGTH}), sizes, canonical_json(unusual)

        # Beside real curves, a lone point counts only if it shows sparsity or fp8 against length.
        lone = {key for key, one in curves.items() if len(one.points) == 1}
        hidden = {key for key in lone if axis != _LENGTH or rank(key)[0]} if len(lone) < len(curves) else set()
        return {key: curves[key].settings for key in sorted(curves.keys() - hidden, key=rank)}

    def has_crossover(self, metric: str, effect: Effect) -> bool:
        """Sparsity is about prefill, so only the first latency can have one. The others differ by noise."""
        is_prefill = metric == next(iter(self.metrics)) and self.metrics[metric].kind is Kind.LATENCY
        return is_prefill and "attn_type" in effect.switched and effect.curve.axis == _LENGTH

    def crossover(self, metric: str, curves: Sequence[Curve]) -> float | None:
        """The length from which sparse attention wins, for the first of these curves of the metric that has one."""
        effects = (one for one in find_effects(curves, self.base) if self.has_crossover(metric, one))
        return next(filter(None, (effect.crossover for effect in effects)), None)

    def effects(self, metrics: Iterable[str]) -> list[dict[str, Effect]]:
        """For each setting that was varied alone, its effect on each metric.

        Settings take turns, sparsity and fp8 first, so that many patterns cannot crowd the others out.
        """
        found: dict[str, dict[str, Effect]] = defaultdict(dict)
        for metric in metrics:
            for effect in find_effects(find_curves(self.points[metric], self.axes[0]), self.base):
                found[canonical_json([effect.switched, effect.curve.settings])][metric] = effect
        firsts = {key: next(iter(by_metric.values())) for key, by_metric in found.items()}

        def fullest_first(key: str) -> tuple[int, int]:
            return -len(firsts[key].pairs), len(differences(firsts[key].curve.settings, self.base))

        ranks, turns = {}, Counter[tuple[str, ...]]()
        for key in sorted(found, key=fullest_first):
            switched = firsts[key].switched
            ranks[key] = turns[switched], switched[0] not in FEATURES, switched
            turns[switched] += 1
        return [found[key] for key in sorted(found, key=ranks.__getitem__)]


def find_sweeps(store: Store, latest: Container[int]) -> dict[SweepKey, list[Series]]:
    """The series that have an axis. The first group is the default: among the `latest`, a real model, the largest."""
    groups, machines = defaultdict(list), machine_labels(store)
    for one in store.series.values():
        if category(one) in _CATEGORIES and any(map(is_number, one.params.values())) and not is_by_goals(one):
            groups[SweepKey(one.cell.suite, str(one.params.get("model", "")), machines[one.id])].append(one)

    def rank(key: SweepKey) -> tuple[bool, bool, bool, int]:
        series = groups[key]
        is_old = not any(one.id in latest for one in series)
        return is_old, _LENGTH not in series[0].params, key.model.startswith("builtin:"), -len(series)

    keys = [key for key, series in groups.items() if find_axes(one.params for one in series)]
    return {key: groups[key] for key in sorted(keys, key=rank)}


def is_by_goals(series: Series) -> bool:
    """Such a figure of a load test would give its cell a second row."""
    return GOALS in series.params and GOALS not in executed_cell(series).params


def read_sweep(key: SweepKey, series: Sequence[Series], commit: Commit, at_commit: Mapping[int, Point]) -> Sweep:
    metrics: dict[str, Series] = {}
    cells: dict[str, dict[str, CurvePoint]] = defaultdict(dict)
    # Where a commit was measured with two versions of a workload, the newer wins.
    for one in sorted(series, key=lambda one: (_CATEGORIES.index(category(one)), one.kind is Kind.COUNTER, one.id)):
        if (point := at_commit.get(one.id)) and point.status is not Status.SKIPPED:
            metrics.setdefault(one.benchmark, one)
            params = {name: value for name, value in one.params.items() if name != "model"}
            failure = reason_summary(point.reason) if point.value is None else ""
            cells[one.benchmark][canonical_json(params)] = CurvePoint(params, point.value, one.id, failure, one.version)
    points = {name: list(found.values()) for name, found in cells.items()}
    all_params = [point.params for found in points.values() for point in found]
    axes = find_axes(all_params) or find_axes(one.params for one in series)
    return Sweep(key, commit, metrics, points, axes, baseline(all_params))


def peer_curves(store: Store, like: Series) -> dict[str, list[Curve]]:
    """By metric, each peer's latest values against context length, for the model and hardware of this series."""
    if like.suite != _PEERS_SUITE or PEERS_PROJECT not in list_projects(store.database):
        return {}
    peers, wanted = Store(store.database, PEERS_PROJECT), (like.machine.fingerprint, like.params.get("model"), 1)
    points: dict[str, list[CurvePoint]] = defaultdict(list)
    run_ids = [run_id for ids in peers.run_ids.values() for run_id in ids]  # without working-tree runs
    for one in peers.series.values():
        found = (one.machine.fingerprint, one.params.get("model"), one.params.get("batch_size"))
        if found == wanted and one.params.get("engine") != "longwatch":
            settings = [one.params.get(name) for name in ("engine", "dtype", "quantization", "attn_type")]
            label = ", ".join(str(word) for word in (*settings, one.environment) if word not in (None, "dense"))
            params = {"engine": label, _LENGTH: one.params.get(_LENGTH)}
            latest = peers.observations(run_ids=run_ids, series_ids=[one.id])[-1:]
            for each in (each for each in latest if each.status is not Status.SKIPPED):
                failure = reason_summary(each.reason) if each.value is None else ""
                points[f"{_PEERS_SUITE}.{one.name}"].append(CurvePoint(params, each.value, one.id, failure))
    return {name: find_curves(found, _LENGTH) for name, found in points.items()}
