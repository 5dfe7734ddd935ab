"""How cost grows with context length and batch size, and what sparsity and fp8 buy."""

from collections.abc import Iterable, Mapping, Sequence

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.curves import Line, scaling_figure
from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.pages.effects import effects_section
from longwatch.dashboard.pages.selection import Grouping, Selection
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, cells, controls, tables
from longwatch.results.params import differences, is_number, told_apart
from longwatch.results.records import Params, canonical_json
from longwatch.results.sweeps.curves import AXES, FEATURES, Curve, CurvePoint, find_axes
from longwatch.results.sweeps.scaling import Sweep, SweepKey, find_sweeps, is_by_goals, peer_curves, read_sweep
from longwatch.results.text import counted
from longwatch.results.wording import describe, joined, metric_title, param_value, title

_MAX_CHARTS, _MAX_CURVES = 4, 8
_MAIN = "main"
_PARAMS = {"suite": "Benchmark", "model": "Model", "machine": "Machine"}
_SWEEPS = Grouping("benchmark", _PARAMS, find_sweeps, "axis metric effects")


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Scaling", "How cost grows with the size of the work.")
    if (chosen := _SWEEPS.choose(snapshot, view)) is None:
        advice = "Scaling needs a benchmark with a numeric parameter, such as a context length or a batch size."
        history = blocks.link_button("See the histories", view.link("history"))
        empty = blocks.empty_state("Nothing here has a size to vary", advice, history)
        return [top, *_SWEEPS.elsewhere(snapshot, view), empty]
    sweep, overlay = _read(chosen)
    axes = {name: title(name) for name in (*sweep.axes, *find_axes(one.params for one in chosen.series))}
    axis, metric = view.choice("axis", axes), view.choice("metric", (_MAIN, *sweep.metrics))
    view, pinned = chosen.pin(view, axis=axis, metric=metric)
    page = [top, controls.toolbar(*chosen.group_selects(), *chosen.commit_selects()), pinned]
    if not sweep.points:
        return [*page, chosen.unmeasured(view, "No curves at this commit")]
    page += [
        *cells.failure_notices(_failures(sweep), "On a chart, a failure is a cross above the curves."),
        *chosen.notices(view),
    ]
    if overlay and not overlay.points:
        page.append(chosen.no_overlay())
    metrics = sweep.main_metrics(_MAX_CHARTS) if metric == _MAIN else [metric]
    peers = peer_curves(snapshot.store, chosen.series[0])
    note = "Both axes are logarithmic, unless a chart says otherwise. Click a point for its history."
    note += " In the legends, nᵏ is the fitted growth: n¹ is linear, n² quadratic."
    note += " Other engines, in grey, are as “make peers” last measured them on this hardware." * bool(peers)
    if len(metrics) < len(sweep.metrics):
        note += f" The charts show {len(metrics)} of the table's {len(sweep.metrics)} metrics."
    switches = [_metric_menu(sweep, metric), controls.segments("axis", "Axis", axes, axis) if len(axes) > 1 else None]
    cards = charts(snapshot, sweep, view, axis, metrics, overlay, peers)
    has_goals = any(is_by_goals(one) for one in snapshot.store.series.values() if one.suite == sweep.key.suite)
    rest = "History also has counts and phases." + " Load has the figures that depend on goals." * has_goals
    return [
        *page,
        blocks.section(f"Against {title(axis).lower()}", note, switches),
        blocks.columns(cards) if cards else blocks.notice(f"No cell here has a number for {title(axis).lower()}."),
        *effects_section(sweep, metrics, view),
        blocks.section("All cells", rest, controls.table_tools(view, "Search cells")),
        tables.grid(view, cells_table(sweep, view, overlay)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    if (chosen := _SWEEPS.choose(snapshot, view)) is None:
        return Table((), ())
    sweep, overlay = _read(chosen)
    return cells_table(sweep, view, overlay)


def choose_sweep(snapshot: Snapshot, view: View) -> Sweep | None:
    return _read(chosen)[0] if (chosen := _SWEEPS.choose(snapshot, view)) else None


def describe_sweep(sweep: Sweep) -> str:
    return joined(sweep.key.suite, param_value("model", sweep.key.model), f"commit {sweep.commit.short}")


def effects(sweep: Sweep) -> list[Node]:
    """For the report."""
    return effects_section(sweep, sweep.main_metrics(_MAX_CHARTS), None)


def charts(
    snapshot: Snapshot,
    sweep: Sweep,
    view: View | None,
    axis: str,
    metrics: Sequence[str],
    overlay: Sweep | None = None,
    peers: Mapping[str, Sequence[Curve]] | None = None,
) -> Node:
    """A card for each metric. The first says which cells the charts leave out."""
    variants = dict(list(sweep.variants(axis).items())[:_MAX_CURVES])
    labels = _labels(variants, sweep.base)
    looks = snapshot.palette.looks(_named(settings, sweep.base) for settings in variants.values())

    def lines_of(source: Sweep, metric: str, overlay_commit: str = "") -> list[Line]:
        curves, own = source.curves(metric, axis), sweep.curves(metric, axis)
        return [
            Line(labels[key], look, curves[key], overlay_commit)
            for key, look in zip(variants, looks, strict=True)
            if key in curves and key in own
        ]

    def link(series_id: int, overlay_commit: str) -> str | None:
        return view.link("history", series=series_id, point=overlay_commit or sweep.commit.short) if view else None

    cards: list[Node] = []
    for name in metrics:
        if not (lines := lines_of(sweep, name)):
            continue
        series, crossover = sweep.metrics[name], sweep.crossover(name, [line.curve for line in lines])
        lines += lines_of(overlay, name, overlay.commit.short) if overlay else []
        others = [curve for curve in (peers or {}).get(name, ()) if curve.axis == axis]
        figure = scaling_figure(lines, series, link, crossover, others, snapshot.budget)
        description = f"{metric_title(series)} against {title(axis).lower()}"
        chart = blocks.chart(f"{axis} {name}", figure, description, style.height(figure))
        notes = [_linear_axes(figure), "" if cards else _left_out(sweep, overlay, axis, variants)]
        cards.append(blocks.card(chart, title=metric_title(series), note=" ".join(notes).strip()))
    return cards


def cells_table(sweep: Sweep, view: View | None, overlay: Sweep | None = None) -> Table:
    """A row for each cell of either commit, and a column for each metric."""
    every = (overlay.cells if overlay else {}) | sweep.cells
    labels = _labels({key: _without(params, sweep.axes) for key, params in every.items()}, sweep.base)
    model = {"model": sweep.key.model} if sweep.key.model else {}
    base = overlay.commit if overlay else None
    rows = {
        key: {axis: Entry(params[axis], param_value(axis, params[axis])) for axis in sweep.axes if axis in params}
        | {"settings": Entry(labels[key])}
        | cells.origin_entries(series, {**model, **params}, sweep.commit, base)
        for series in list(sweep.metrics.values())[:1]
        for key, params in every.items()
    }
    columns = [*(Column(axis, title(axis), numeric=True) for axis in sweep.axes), Column("settings", "Settings")]
    for name, metric in sweep.metrics.items():
        column, own = f"{metric.benchmark} ({metric.unit})", _by_cell(sweep, name)
        columns.append(Column(column, metric_title(metric), numeric=True))
        for key, point in own.items():
            href = view.link("history", series=point.series_id, point=sweep.commit.short) if view else None
            rows[key][column] = tables.value_entry(point.value, metric.unit, href)
            rows[key] |= {"failure": Entry(point.failure)} if point.failure else {}
        if overlay and overlay.points:
            columns += cells.base_columns(column, f"{metric_title(metric)} at {overlay.commit.short}")
            before = _by_cell(overlay, name)
            for key in own.keys() | before.keys():
                rows[key] |= cells.against(column, metric.unit, before.get(key), own.get(key))
    plain_first = sorted(rows.values(), key=lambda row: (row["settings"].shown.count("·"), row["settings"].shown))
    table = Table([*columns, cells.FAILURE, *cells.origin_columns(base)], plain_first)
    for axis in sweep.axes:
        table = table.sorted(axis)
    return table


def _read(chosen: Selection[SweepKey]) -> tuple[Sweep, Sweep | None]:
    versus, points_at = chosen.versus, chosen.snapshot.points_at
    overlay = read_sweep(chosen.key, chosen.series, versus, points_at(versus.hash)) if versus else None
    return read_sweep(chosen.key, chosen.series, chosen.commit, chosen.points), overlay


def _metric_menu(sweep: Sweep, chosen: str) -> Node:
    if len(sweep.metrics) <= _MAX_CHARTS and chosen == _MAIN:
        return None
    titles = {name: metric_title(series) for name, series in sweep.metrics.items()}
    return controls.menu("metric", "Metric", {_MAIN: "The main metrics", **titles}, chosen)


def _by_cell(sweep: Sweep, metric: str) -> dict[str, CurvePoint]:
    return {canonical_json(point.params): point for point in sweep.points.get(metric, ())}


def _named(settings: Params, base: Params) -> Params:
    """Attention and KV type are always named, since they are the point; other settings only where unusual."""
    always = {name: settings[name] for name in ("engine", *FEATURES, AXES[0]) if name in settings}
    if always.get("kv_cache_dtype") == "auto":
        del always["kv_cache_dtype"]
    return _without(always | differences(settings, base), ["pattern"])  # The file's name says more than its digest.


def _labels(settings: Mapping[str, Params], base: Params) -> dict[str, str]:
    def label(own: Params) -> str:
        """With nothing unusual to name, it names what the others have changed."""
        if named := _named(own, base):
            return describe(named)
        changed = {name for other in settings.values() for name in differences(other, own)}
        return describe({name: value for name, value in own.items() if name in changed}) or "baseline"

    return told_apart({key: label(own) for key, own in settings.items()}, settings)


def _without(params: Params, names: Sequence[str]) -> Params:
    return {name: value for name, value in params.items() if name not in names}


def _failures(sweep: Sweep) -> Iterable[tuple[str, str]]:
    labels = _labels(sweep.cells, _without(sweep.base, sweep.axes[:1]))
    failed = (point for points in sweep.points.values() for point in points if point.failure)
    return ((labels[canonical_json(point.params)], point.failure) for point in failed)


def _linear_axes(figure: Figure) -> str:
    axes = figure["layout"]["xaxis"], figure["layout"]["yaxis"]
    across, up = (axis["type"] == "log" or not axis["tickvals"] for axis in axes)
    if across and up:
        return ""
    return f"The {'vertical axis is' if across else 'horizontal axis is' if up else 'axes are'} linear."


def _left_out(sweep: Sweep, overlay: Sweep | None, axis: str, drawn: Mapping[str, Params]) -> str:
    every = (overlay.cells if overlay else {}) | sweep.cells
    curves = {key: _without(params, [axis]) if is_number(params.get(axis)) else params for key, params in every.items()}
    if not (rest := {key: settings for key, settings in curves.items() if canonical_json(settings) not in drawn}):
        return ""
    names = list(dict.fromkeys(_labels(rest, sweep.base).values()))
    return f"Only the table has {counted(len(rest), 'cell')}: {cells.listed(names)}."
