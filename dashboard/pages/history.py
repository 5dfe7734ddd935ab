"""A series over commits, or the list of all series."""

from collections.abc import Sequence
from urllib.parse import quote

from dash import html

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.history import Annotation, Line, history_figure
from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.pages.point import point_panel
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import ORIGIN_COLUMNS, Column, Entry, LazyRows, Row, Table, series_entries
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit, Kind, Point, Series
from longwatch.results.settings import UNJUDGED_KINDS, category
from longwatch.results.store.revisions import line_notes
from longwatch.results.sweeps.groups import machine_label
from longwatch.results.sweeps.history import MACHINE, find_siblings, judge_history, other_versions
from longwatch.results.text import counted
from longwatch.results.units import format_value
from longwatch.results.wording import day, describe, metric_title, param_phrases, percent, title

_LOOKS = {"better": (style.BETTER, "▼"), "worse": (style.WORSE, "▲"), "machine": (style.NEUTRAL, "◆")}
_KIND_ORDER = {kind: index for index, kind in enumerate(Kind)}
_INDEX_COLUMNS = (
    Column("benchmark", "Benchmark"),
    Column("value", "Latest", numeric=True),
    Column("unit", "Unit", hidden=True),
    Column("params", "Configuration"),
    ORIGIN_COLUMNS[0],
    Column("kind", "Kind"),
    Column("alert", "Alert"),
    *ORIGIN_COLUMNS[1:],
)
_POINT_COLUMNS = [Column(name, name) for name in ("commit", "date", "subject", "status", "value", "unit", "reason")]


def draw(snapshot: Snapshot, view: View) -> Node:
    if not view.get("series"):
        return _draw_index(snapshot, view)
    series = _chosen(snapshot, view)
    points = snapshot.history(series.id)
    about = [series.benchmark] if series.benchmark != metric_title(series) else []
    about += [*param_phrases(series.params), series.machine.name]
    actions = [blocks.link_button("All series", view.link("history")), controls.download(view)]
    top = [blocks.heading(metric_title(series), " · ".join(about), actions), _toolbar(snapshot, view, series)]
    if not points:
        advice = "It was measured only on other branches, merged or not, or from a working tree."
        return [
            *top,
            blocks.empty_state("No points on this branch", advice, blocks.link_button("Runs", view.link("runs"))),
        ]
    wanted = snapshot.commit(view.get("point"))
    wanted = wanted and snapshot.shown_at(series.id, wanted)
    point = next((one for one in points if one.commit == wanted), points[-1])
    figure = series_figure(snapshot, view, series, point.commit)
    direction = "Higher" if snapshot.settings.rule(series).higher_is_better else "Lower"
    hint = [f"{direction} is better. Click a point for its details, or drag to zoom. "]
    hint += [f"{note} " for note in line_notes(snapshot.store)]
    if view.get("from"):
        hint.append(html.A("Show all commits", href=view.changed(**{"from": None, "to": None})))
    chart = blocks.chart("history", figure, f"{metric_title(series)} over commits", 380)
    return [*top, blocks.card(chart, html.P(hint, className="muted small")), point_panel(snapshot, view, series, point)]


def table(snapshot: Snapshot, view: View) -> Table:
    if not view.get("series"):
        return series_table(snapshot, view)
    series = _chosen(snapshot, view)
    rows = [
        {
            "commit": Entry(point.commit.hash),
            "date": Entry(point.commit.date.isoformat() if point.commit.date else None, day(point.commit.date)),
            "subject": Entry(point.commit.subject),
            "status": Entry(point.status),
            "value": _point_entry(point, series.unit),
            "unit": Entry(series.unit),
            "reason": Entry(point.reason),
        }
        for point in snapshot.history(series.id)
    ]
    return Table(_POINT_COLUMNS, rows)


def series_table(snapshot: Snapshot, view: View) -> Table:
    """Series with an open alert come first. Phases and probes are listed on request, or when they are searched for."""
    latest = snapshot.latest
    states = {
        shift.series.id: shift.state
        for alert in reversed(snapshot.regressions.alerts)
        for shift in alert.shifts
        if shift.state.is_open
    }
    everything = snapshot.store.series.values()
    chosen = [one for one in everything if category(one) == view.get("show")] or [
        one for one in everything if one.kind not in UNJUDGED_KINDS or view.get("q")
    ]
    first_seen = {one.benchmark: one.id for one in reversed(chosen)}
    chosen.sort(
        key=lambda one: (one.id not in states, one.id not in latest, _KIND_ORDER[one.kind], first_seen[one.benchmark])
    )
    rows = LazyRows(chosen, lambda one: _index_row(snapshot, view, one, latest.get(one.id), states.get(one.id)))
    return Table(_INDEX_COLUMNS, rows)


def series_figure(snapshot: Snapshot, view: View, series: Series, selected: Commit | None) -> Figure:
    points, overlay = snapshot.history(series.id), view.get("overlay")
    levels, changes = judge_history(
        series, points, snapshot.settings.rule(series), snapshot.regressions, snapshot.store
    )
    annotations = [Annotation(commit, f"{percent(ratio)} {word}", *_LOOKS[word]) for commit, ratio, word in changes]
    if others := find_siblings(snapshot.store, series).get(overlay):
        name = machine_label if overlay == MACHINE else lambda one: describe({overlay: one.params[overlay]})
        lines = [Line(name(series), series.id, points, levels)]
        lines += [
            Line(name(one), one.id, snapshot.history(one.id), (), index)
            for index, one in enumerate(others[: style.MAX_LINES - 1], 1)
        ]
    else:
        lines = [Line("Measured", series.id, points, levels)]
        for one in other_versions(snapshot.store, series):
            if other_points := snapshot.history(one.id):
                lines.append(Line("Other workload", one.id, other_points, (), 4))
        starts = sorted((line.points[0].commit.hash for line in lines), key=snapshot.store.line_position.__getitem__)
        annotations += [Annotation(commit, "Workload changed", style.NEUTRAL) for commit in starts[1:]]
    stems = {line.series_id: view.changed(series=line.series_id, point=None) for line in lines}
    return history_figure(
        _visible_commits(snapshot, view, lines),
        lines,
        annotations,
        series.unit,
        (series.id, selected.hash) if selected else None,
        lambda series_id, commit: f"{stems[series_id]}&point={quote(commit.short)}",
        [snapshot.budget(line.series_id) for line in lines],
    )


def _chosen(snapshot: Snapshot, view: View) -> Series:
    if (series := snapshot.store.series.get(view.number("series") or 0)) is None:
        raise ResultsError(f"{snapshot.store.project} has no series {view.get('series')!r}")
    return series


def _draw_index(snapshot: Snapshot, view: View) -> Node:
    series = snapshot.store.series.values()
    kinds = {name: name.capitalize() for name in sorted(set(map(category, series)))}
    show = controls.filter_menu(view, "show", "Kind", {"main": "Main metrics", **kinds})
    return [
        blocks.heading("History", f"Choose one of {counted(len(series), 'series')} to see it over time."),
        controls.toolbar(*controls.table_tools(view, "Search benchmarks", show)),
        tables.grid(view, series_table(snapshot, view)),
    ]


def _index_row(snapshot: Snapshot, view: View, series: Series, point: Point | None, state: str | None) -> Row:
    return {
        **series_entries(series, snapshot.captions, view.link("history", series=series.id)),
        "value": _point_entry(point, series.unit),
        "kind": Entry(category(series).capitalize()),
        "alert": tables.tag_entry(state) if state else Entry(None),
    }


def _point_entry(point: Point | None, unit: str) -> Entry:
    if point is None:
        return Entry(None, "–")
    if point.value is None:
        return Entry(None, point.status.capitalize(), tone=blocks.tone_of(point.status))
    return Entry(point.value, format_value(point.value, unit))


def _visible_commits(snapshot: Snapshot, view: View, lines: Sequence[Line]) -> list[Commit]:
    position = snapshot.store.line_position
    commits = sorted({point.commit for line in lines for point in line.points}, key=lambda one: position[one.hash])
    names = [commit.short for commit in commits]
    first = names.index(view.get("from")) if view.get("from") in names else 0
    last = names.index(view.get("to")) if view.get("to") in names else len(names) - 1
    return commits[first : last + 1] or commits


def _toolbar(snapshot: Snapshot, view: View, series: Series) -> Node:
    nearby = [one for one in snapshot.store.series.values() if machine_label(one) == machine_label(series)]
    current = [one for one in nearby if one.version == series.version]
    metrics = {
        str(one.id): metric_title(one)
        for one in current
        if one.params == series.params and one.cell.suite == series.cell.suite
    }
    cells = {
        str(one.id): snapshot.captions.of(one) or describe(one.params)
        for one in current
        if one.benchmark == series.benchmark
    }
    overlays = {name: "Machine" if name == MACHINE else title(name) for name in find_siblings(snapshot.store, series)}
    overlay = view.choice("overlay", ("", *overlays))
    return controls.toolbar(
        controls.select("series", "Metric", metrics, str(series.id)) if len(metrics) > 1 else None,
        controls.select("series", "Configuration", cells, str(series.id), grow=2) if len(cells) > 1 else None,
        controls.select("overlay", "Overlay", overlays, overlay, blank="Nothing") if overlays else None,
    )
