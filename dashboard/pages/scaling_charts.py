"""One benchmark's cells at one commit, as charts and as a table. Home, Scaling and the report share them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from longwatch.dashboard.figures.scaling import Line, scaling_figure
from longwatch.dashboard.figures.style import MAX_LINES
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import blocks
from longwatch.dashboard.widgets.blocks import Node
from longwatch.dashboard.wording import describe, metric_title, param_value, title
from longwatch.results.records import Commit, Kind, Params, Series, Status, canonical_json
from longwatch.results.settings import category
from longwatch.results.store.revisions import resolve
from longwatch.results.sweeps.curves import (
    AXES,
    FEATURES,
    Curve,
    Reading,
    baseline,
    departures,
    find_axes,
    find_curves,
    find_effects,
    is_number,
)
from longwatch.results.units import format_value

_CATEGORIES = ("latency", "throughput", "memory", "accuracy", "other")


class Subject(NamedTuple):
    """What must be equal for cells to lie on one chart."""

    suite: str
    model: str
    machine: str


@dataclass(frozen=True)
class Sweep:
    """`readings` and `metrics` are keyed by benchmark. `metrics` holds one series of each, for its name and unit."""

    subject: Subject
    commit: Commit
    metrics: Mapping[str, Series]
    readings: Mapping[str, Sequence[Reading]]
    axes: Sequence[str]
    base: Params

    @property
    def description(self) -> str:
        parts = [self.subject.suite, param_value("model", self.subject.model), f"commit {self.commit.short}"]
        return " · ".join(filter(None, parts))

    @property
    def leading_metrics(self) -> list[str]:
        """The first of each category."""
        leaders = {category(series): name for name, series in reversed(list(self.metrics.items()))}
        return [name for name in self.metrics if name in leaders.values()]


def find_subjects(snapshot: Snapshot) -> dict[Subject, list[Series]]:
    """The subjects that have an axis. The first is the default: recently measured, a real model, and the largest."""
    return snapshot.remember("subjects", lambda: _rank_subjects(snapshot))


def _rank_subjects(snapshot: Snapshot) -> dict[Subject, list[Series]]:
    grouped = defaultdict(list)
    for one in snapshot.store.series.values():
        if category(one) in _CATEGORIES and any(map(is_number, one.params.values())):
            place = " · ".join(filter(None, [one.machine.name, one.environment]))
            grouped[Subject(one.suite or one.benchmark, str(one.params.get("model", "")), place)].append(one)
    latest = snapshot.points_at(snapshot.measured[-1].hash) if snapshot.measured else {}

    def rank(subject: Subject) -> tuple[bool, bool, bool, int]:
        series = grouped[subject]
        is_old = not any(one.id in latest for one in series)
        return is_old, AXES[0] not in series[0].params, subject.model.startswith("builtin:"), -len(series)

    subjects = [subject for subject, series in grouped.items() if find_axes(one.params for one in series)]
    return {subject: grouped[subject] for subject in sorted(subjects, key=rank)}


def choose_sweep(snapshot: Snapshot, view: View) -> Sweep | None:
    subjects = find_subjects(snapshot)
    candidates = list(subjects)
    for name in Subject._fields:
        candidates = [one for one in candidates if getattr(one, name) == view.get(name)] or candidates
    if not candidates:
        return None
    series = subjects[candidates[0]]
    commit = resolve(snapshot.store, view.get("commit")) if view.get("commit") else _newest_commit(snapshot, series)
    return read_sweep(snapshot, candidates[0], series, commit)


def read_sweep(snapshot: Snapshot, subject: Subject, series: Sequence[Series], commit: Commit) -> Sweep:
    points = snapshot.points_at(commit.hash)
    metrics: dict[str, Series] = {}
    cells: dict[str, dict[str, Reading]] = defaultdict(dict)
    # Where a commit was measured with two versions of a workload, the newer wins.
    for one in sorted(series, key=lambda one: (_CATEGORIES.index(category(one)), one.kind is Kind.COUNTER, one.id)):
        if one.id in points and points[one.id].status is not Status.SKIPPED:
            metrics.setdefault(one.benchmark, one)
            params = {name: value for name, value in one.params.items() if name != "model"}
            cells[one.benchmark][canonical_json(params)] = Reading(params, points[one.id].value, one.id)
    readings = {name: list(found.values()) for name, found in cells.items()}
    all_params = [reading.params for found in readings.values() for reading in found]
    return Sweep(subject, commit, metrics, readings, find_axes(all_params), baseline(all_params))


def charts(
    sweep: Sweep,
    view: View | None,
    axis: str,
    metrics: Sequence[str],
    overlay: Sweep | None = None,
    peers: Mapping[str, Sequence[Curve]] | None = None,
) -> Node:
    """A card for each metric. A variant has the same colour and marker in all of them."""
    variants = _variants(sweep, axis)
    link = (lambda series_id: view.link("history", series=series_id)) if view else None
    cards = []
    for name in metrics:
        series, curves = sweep.metrics[name], _by_settings(find_curves(sweep.readings[name], axis))
        second = _by_settings(find_curves(overlay.readings.get(name, ()), axis)) if overlay else {}
        lines = [
            Line(label, index, curves[key], second.get(key))
            for index, (key, label) in enumerate(variants.items())
            if key in curves
        ]
        if not lines:
            continue
        # Sparsity is about prefill, so only the first latency has a crossover. The others differ by noise.
        has_crossover = series.kind is Kind.LATENCY and name == next(iter(sweep.metrics)) and axis == AXES[0]
        effects = find_effects([line.curve for line in lines], sweep.base) if has_crossover else []
        crossover = next((one.crossover for one in effects if "attn_type" in one.switched), None)
        others = [curve for curve in (peers or {}).get(name, ()) if curve.axis == axis]
        figure = scaling_figure(lines, series.unit, link, overlay.commit.short if overlay else "", crossover, others)
        chart = blocks.chart(f"{axis} {name}", figure, f"{metric_title(series)} against {title(axis).lower()}")
        cards.append(blocks.card(chart, title=metric_title(series)))
    return cards


def cells_table(sweep: Sweep, view: View | None) -> Table:
    """A row for each cell, and a column for each metric."""
    rows: dict[str, dict[str, Entry]] = {}
    for name, readings in sweep.readings.items():
        for params, value, series_id in readings:
            settings = {key: one for key, one in params.items() if key not in sweep.axes}
            row = rows.setdefault(canonical_json(params), {"settings": Entry(variant_label(settings, sweep.base))})
            row |= {axis: Entry(params[axis], param_value(axis, params[axis])) for axis in sweep.axes if axis in params}
            href = view.link("history", series=series_id, point=sweep.commit.short) if view else None
            shown = "Failed" if value is None else format_value(value, sweep.metrics[name].unit)
            row[_column_name(sweep.metrics[name])] = Entry(value, shown, href, "broken" if value is None else None)
    columns = [
        *(Column(axis, title(axis), 40 + 7 * len(axis), numeric=True) for axis in sweep.axes),
        Column("settings", "Settings", 170, grow=2),
        *(
            Column(_column_name(one), metric_title(one), 50 + 7 * min(len(metric_title(one)), 24), 1, numeric=True)
            for one in sweep.metrics.values()
        ),
    ]
    table = Table(columns, _plain_first(list(rows.values())))
    for axis in sweep.axes:
        table = table.sorted(axis)
    return table


def variant_label(settings: Params, base: Params) -> str:
    """Attention and KV type are always named, since they are the point; other settings only where unusual."""
    always = {name: settings[name] for name in ("engine", *FEATURES, AXES[0]) if name in settings}
    if always.get("kv_cache_dtype") == "auto":
        del always["kv_cache_dtype"]
    return describe(always | departures(settings, base)) or "baseline"


def _column_name(metric: Series) -> str:
    return f"{metric.benchmark} ({metric.unit})"


def _plain_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row["settings"].shown.count("·"), row["settings"].shown))


def _by_settings(curves: Sequence[Curve]) -> dict[str, Curve]:
    return {canonical_json(curve.settings): curve for curve in curves if curve.points}


def _variants(sweep: Sweep, axis: str) -> dict[str, str]:
    """The curves worth drawing, nearest to the baseline first, by their settings."""
    curves = _by_settings([curve for found in sweep.readings.values() for curve in find_curves(found, axis)])

    def rank(curve: Curve) -> tuple[int, int, list[float], str]:
        unusual = departures(curve.settings, sweep.base)
        places = [curve.settings[name] for name in sweep.axes if is_number(curve.settings.get(name))]
        minor = [name for name in unusual if name not in (*FEATURES, AXES[0])]
        return len(minor), len(unusual.keys() - {AXES[0]}), places, canonical_json(unusual)

    # A lone point draws no curve, so it is left to the table unless it shows sparsity or fp8 against length.
    drawn = [one for one in curves.values() if len(one.readings) > 1 or (axis == AXES[0] and rank(one)[0] == 0)]
    drawn = drawn or list(curves.values())
    chosen = sorted(drawn, key=rank)[:MAX_LINES]
    return {canonical_json(curve.settings): variant_label(curve.settings, sweep.base) for curve in chosen}


def _newest_commit(snapshot: Snapshot, series: Sequence[Series]) -> Commit:
    newest = (snapshot.measured or snapshot.store.commits or [snapshot.store.runs(limit=1)[0].commit])[-1]
    if not snapshot.points_at(newest.hash).keys().isdisjoint(one.id for one in series):
        return newest
    ends = Counter(point.commit for one in series[-20:] for point in snapshot.history(one.id)[-1:])
    return max(ends, key=lambda commit: snapshot.store.line_position[commit.hash], default=newest)
