"""One benchmark's cells at one commit: the curves to show, what each setting buys, and other engines' curves."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from longwatch.results.sweeps.groups import machine_label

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

    @property
    def leading_metrics(self) -> list[str]:
        """The first of each category."""
        leaders = {category(series): name for name, series in reversed(list(self.metrics.items()))}
        return [name for name in self.metrics if name in leaders.values()]

    def curves(self, metric: str, axis: str) -> dict[str, Curve]:
        """Those that have a value, by their settings."""
        found = find_curves(self.points.get(metric, ()), axis)
        return {canonical_json(curve.settings): curve for curve in found if curve.values}

    def variants(self, axis: str) -> dict[str, Params]:
        """The settings whose curves are worth showing, nearest to the baseline first. Keyed as `curves` is."""
        curves = {key: curve for metric in self.points for key, curve in self.curves(metric, axis).items()}

        def rank(key: str) -> tuple[int, int, list[float], str]:
            settings = curves[key].settings
            unusual = differences(settings, self.base)
            sizes = [settings[name] for name in self.axes if is_number(settings.get(name))]
            minor = [name for name in unusual if name not in (*FEATURES, _LENGTH)]
            return len(minor), len(unusual.keys() - {_LENGTH}), sizes, canonical_json(unusual)

        # A lone point makes no curve, so it counts only if it shows sparsity or fp8 against length.
        shown = [key for key, one in curves.items() if len(one.points) > 1 or (axis == _LENGTH and rank(key)[0] == 0)]
        return {key: curves[key].settings for key in sorted(shown or curves, key=rank)}

    def crossover(self, metric: str, curves: Sequence[Curve]) -> float | None:
        """The length from which sparse attention wins, among these curves of the metric."""
        # Sparsity is about prefill, so only the first latency has a crossover. The others differ by noise.
        if metric != next(iter(self.metrics)) or self.metrics[metric].kind is not Kind.LATENCY:
            return None
        effects = find_effects([curve for curve in curves if curve.axis == _LENGTH], self.base)
        return next((effect.crossover for effect in effects if "attn_type" in effect.switched), None)

    def effects(self, metrics: Iterable[str]) -> list[dict[str, Effect]]:
        """For each setting that was varied alone, its effect on each metric. Sparsity and fp8 come first."""
        found: dict[str, dict[str, Effect]] = defaultdict(dict)
        for metric in metrics:
            for effect in find_effects(find_curves(self.points[metric], self.axes[0]), self.base):
                found[canonical_json([effect.switched, effect.curve.settings])][metric] = effect

        def rank(by_metric: Mapping[str, Effect]) -> tuple[bool, int, tuple[str, ...]]:
            first = next(iter(by_metric.values()))
            num_unusual = len(differences(first.reference.settings, self.base))
            return first.switched[0] not in FEATURES, num_unusual, first.switched

        return sorted(found.values(), key=rank)


def find_sweeps(store: Store, latest: Container[int]) -> dict[SweepKey, list[Series]]:
    """The series that have an axis. The first group is the default: among the `latest`, a real model, the largest."""
    groups = defaultdict(list)
    for one in store.series.values():
        if category(one) in _CATEGORIES and any(map(is_number, one.params.values())):
            groups[SweepKey(one.cell.suite, str(one.params.get("model", "")), machine_label(one))].append(one)

    def rank(key: SweepKey) -> tuple[bool, bool, bool, int]:
        series = groups[key]
        is_old = not any(one.id in latest for one in series)
        return is_old, _LENGTH not in series[0].params, key.model.startswith("builtin:"), -len(series)

    keys = [key for key, series in groups.items() if find_axes(one.params for one in series)]
    return {key: groups[key] for key in sorted(keys, key=rank)}


def newest_commit(store: Store, series: Sequence[Series], points_at: Callable[[str], Container[int]]) -> Commit:
    """The newest that measured the sweep. `points_at` is `Store.snapshot`, or a cache of it."""
    newest = (store.measured or store.commits or [store.runs(limit=1)[0].commit])[-1]
    measured = points_at(newest.hash)
    if any(one.id in measured for one in series):
        return newest
    ends = {point.commit for one in series[-20:] for point in store.history(one.id)[-1:]}
    return max(ends, key=lambda commit: store.line_position[commit.hash], default=newest)


def read_sweep(key: SweepKey, series: Sequence[Series], commit: Commit, at_commit: Mapping[int, Point]) -> Sweep:
    metrics: dict[str, Series] = {}
    cells: dict[str, dict[str, CurvePoint]] = defaultdict(dict)
    # Where a commit was measured with two versions of a workload, the newer wins.
    for one in sorted(series, key=lambda one: (_CATEGORIES.index(category(one)), one.kind is Kind.COUNTER, one.id)):
        if (point := at_commit.get(one.id)) and point.status is not Status.SKIPPED:
            metrics.setdefault(one.benchmark, one)
            params = {name: value for name, value in one.params.items() if name != "model"}
            cells[one.benchmark][canonical_json(params)] = CurvePoint(params, point.value, one.id)
    points = {name: list(found.values()) for name, found in cells.items()}
    all_params = [point.params for found in points.values() for point in found]
    return Sweep(key, commit, metrics, points, find_axes(all_params), baseline(all_params))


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
            points[f"{_PEERS_SUITE}.{one.name}"] += [CurvePoint(params, each.value, one.id) for each in latest]
    return {name: find_curves(found, _LENGTH) for name, found in points.items()}
