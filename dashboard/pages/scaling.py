"""How cost grows with context length and batch size, and what sparsity and fp8 buy."""

from collections.abc import Mapping, Sequence

from longwatch.dashboard.figures.curves import Line, scaling_figure
from longwatch.dashboard.figures.style import MAX_LINES
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.params import differences
from longwatch.results.records import Commit, Kind, Params, Series, canonical_json
from longwatch.results.sweeps.curves import AXES, FEATURES, Curve, Effect
from longwatch.results.sweeps.scaling import Sweep, SweepKey, find_sweeps, newest_commit, peer_curves, read_sweep
from longwatch.results.wording import (
    describe,
    joined,
    metric_title,
    param_phrases,
    param_value,
    percent,
    size,
    title,
)

_MAX_CHARTS = 4
_MAX_EFFECTS = 4
_KEY_LABELS = {"suite": "Benchmark", "model": "Model", "machine": "Machine"}


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Scaling", "How cost grows with the size of the work. Both axes are logarithmic.")
    sweep = choose_sweep(snapshot, view)
    if sweep is None:
        advice = "Scaling needs a benchmark with a numeric parameter, such as a context length or a batch size."
        history = blocks.link_button("See the histories", view.link("history"))
        return [top, blocks.empty_state("Nothing here has a size to vary", advice, history)]
    series, versus = _sweeps(snapshot)[sweep.key], snapshot.commit(view.get("versus"))
    overlay = read_sweep(sweep.key, series, versus, snapshot.points_at(versus.hash)) if versus else None
    page = [top, _toolbar(snapshot, sweep, versus)]
    if not sweep.points or not sweep.axes:
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"This benchmark was not measured over several sizes at {sweep.commit.short}."
        return [*page, blocks.empty_state("No curves at this commit", advice, newest)]
    if overlay and not overlay.points:
        page.append(blocks.notice(f"This benchmark was not measured at {overlay.commit.short}; overlay another."))
    axis = view.choice("axis", sweep.axes)
    axes = {name: title(name) for name in sweep.axes}
    note = "In the legends, nᵏ is the fitted growth: n¹ is linear, n² quadratic. Click a point for its history."
    if peers := peer_curves(snapshot.store, series[0]):
        note += " Other engines, in grey, are as “make peers” last measured them on this hardware."
    switch = controls.segments("axis", "Axis", axes, axis) if len(axes) > 1 else None
    return [
        *page,
        blocks.section(f"Against {title(axis).lower()}", note, switch),
        blocks.columns(charts(snapshot, sweep, view, axis, list(sweep.metrics)[:_MAX_CHARTS], overlay, peers)),
        *effects(sweep),
        blocks.section("All cells", None, controls.table_tools(view, "Search cells")),
        tables.grid(view, cells_table(sweep, view)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    sweep = choose_sweep(snapshot, view)
    return cells_table(sweep, view) if sweep else Table((), ())


def choose_sweep(snapshot: Snapshot, view: View) -> Sweep | None:
    keys = view.narrowed(sweeps := _sweeps(snapshot), SweepKey._fields)
    if not keys:
        return None
    key, series = keys[0], sweeps[keys[0]]
    commit = snapshot.commit(view.get("commit")) or snapshot.remember(
        ("newest", key), lambda: newest_commit(snapshot.store, series, snapshot.points_at)
    )
    return read_sweep(key, series, commit, snapshot.points_at(commit.hash))


def describe_sweep(sweep: Sweep) -> str:
    return joined(sweep.key.suite, param_value("model", sweep.key.model), f"commit {sweep.commit.short}")


def charts(
    snapshot: Snapshot,
    sweep: Sweep,
    view: View | None,
    axis: str,
    metrics: Sequence[str],
    overlay: Sweep | None = None,
    peers: Mapping[str, Sequence[Curve]] | None = None,
) -> Node:
    """A card for each metric. A variant has the same colour and marker in all of them."""
    variants = list(sweep.variants(axis).items())[:MAX_LINES]

    def lines_of(source: Sweep, metric: str, overlay_commit: str = "") -> list[Line]:
        curves, own = source.curves(metric, axis), sweep.curves(metric, axis)
        return [
            Line(_variant_label(settings, sweep.base), index, curves[key], overlay_commit)
            for index, (key, settings) in enumerate(variants)
            if key in curves and key in own
        ]

    def link(series_id: int) -> str | None:
        return view.link("history", series=series_id) if view else None

    cards = []
    for name in metrics:
        if not (lines := lines_of(sweep, name)):
            continue
        series, crossover = sweep.metrics[name], sweep.crossover(name, [line.curve for line in lines])
        lines += lines_of(overlay, name, overlay.commit.short) if overlay else []
        others = [curve for curve in (peers or {}).get(name, ()) if curve.axis == axis]
        figure = scaling_figure(lines, series.unit, link, crossover, others, snapshot.budget)
        chart = blocks.chart(f"{axis} {name}", figure, f"{metric_title(series)} against {title(axis).lower()}")
        cards.append(blocks.card(chart, title=metric_title(series)))
    return cards


def cells_table(sweep: Sweep, view: View | None) -> Table:
    """A row for each cell, and a column for each metric."""
    rows: dict[str, dict[str, Entry]] = {}
    for name, points in sweep.points.items():
        for params, value, series_id, _ in points:
            settings = {key: one for key, one in params.items() if key not in sweep.axes}
            row = rows.setdefault(
                canonical_json(params), {"settings": Entry(_variant_label(settings, sweep.base), params=params)}
            )
            row |= {axis: Entry(params[axis], param_value(axis, params[axis])) for axis in sweep.axes if axis in params}
            href = view.link("history", series=series_id, point=sweep.commit.short) if view else None
            row[_column_name(sweep.metrics[name])] = tables.value_entry(value, sweep.metrics[name].unit, href)
    columns = [
        *(Column(axis, title(axis), numeric=True) for axis in sweep.axes),
        Column("settings", "Settings"),
        *(Column(_column_name(one), metric_title(one), numeric=True) for one in sweep.metrics.values()),
    ]
    plain_first = sorted(rows.values(), key=lambda row: (row["settings"].shown.count("·"), row["settings"].shown))
    table = Table(columns, plain_first)
    for axis in sweep.axes:
        table = table.sorted(axis)
    return table


def effects(sweep: Sweep) -> list[Node]:
    """Sparse against dense, fp8 against unquantised, and the other settings that were varied alone."""
    cards = [_effect_card(sweep, one) for one in sweep.effects(list(sweep.metrics)[:_MAX_CHARTS])[:_MAX_EFFECTS]]
    note = "The change in each metric when a setting is switched and all else stays equal."
    return [blocks.section("What each setting buys", note), blocks.columns(cards)] if cards else []


def _sweeps(snapshot: Snapshot) -> dict[SweepKey, list[Series]]:
    return snapshot.remember("sweeps", lambda: find_sweeps(snapshot.store, snapshot.latest))


def _variant_label(settings: Params, base: Params) -> str:
    """Attention and KV type are always named, since they are the point; other settings only where unusual."""
    always = {name: settings[name] for name in ("engine", *FEATURES, AXES[0]) if name in settings}
    if always.get("kv_cache_dtype") == "auto":
        del always["kv_cache_dtype"]
    return describe(always | differences(settings, base)) or "baseline"


def _column_name(metric: Series) -> str:
    return f"{metric.benchmark} ({metric.unit})"


def _effect_card(sweep: Sweep, by_metric: Mapping[str, Effect]) -> Node:
    first = next(iter(by_metric.values()))
    sides = [
        " and ".join(param_phrases({name: curve.settings[name] for name in first.switched}))
        for curve in (first.curve, first.reference)
    ]
    pair = " against ".join(sides)
    positions = sorted({x for effect in by_metric.values() for x in effect.ratios})[-5:]
    columns = [Column("metric", title(first.curve.axis)), *(Column(str(x), size(x), numeric=True) for x in positions)]
    rows = [
        {"metric": Entry(metric_title(sweep.metrics[name]))}
        | {str(x): Entry(ratio, percent(ratio)) for x, ratio in effect.ratios.items()}
        for name, effect in by_metric.items()
    ]
    name = next(iter(by_metric))
    shared = describe(differences(first.reference.settings, sweep.base))
    remarks = [f"Both with {shared}." if shared else "", _crossover(sweep.metrics[name], first)]
    return blocks.card(
        tables.plain_table(Table(columns, rows)),
        title=pair if pair.startswith("fp8") else pair[0].upper() + pair[1:],
        note=" ".join(filter(None, remarks)),
    )


def _crossover(metric: Series, effect: Effect) -> str:
    if metric.kind is not Kind.LATENCY or "attn_type" not in effect.switched:
        return ""
    if effect.crossover:
        rounded = describe({effect.curve.axis: float(f"{effect.crossover:.2g}")})
        return f"Crossover: faster from about {rounded} on, by {metric_title(metric).lower()}."
    if effect.wins_clearly:
        return "No crossover: it is faster wherever both were measured."
    return "No crossover yet: it is not clearly faster where both were measured."


def _toolbar(snapshot: Snapshot, sweep: Sweep, versus: Commit | None) -> Node:
    selects = []
    for depth, (name, label) in enumerate(_KEY_LABELS.items()):
        values = [one[depth] for one in _sweeps(snapshot) if one[:depth] == sweep.key[:depth] and one[depth]]
        if len(options := {value: param_value(name, value) for value in values}) > 1 or (values and name != "machine"):
            selects.append(controls.select(name, label, options, sweep.key[depth], resets="commit sort q"))
    commits = snapshot.store.commits
    return controls.toolbar(
        *selects, *controls.commit_selects(commits, sweep.commit, versus if len(commits) > 1 else None)
    )
