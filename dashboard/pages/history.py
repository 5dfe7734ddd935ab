"""A series over commits, or the list of all series."""

from collections.abc import Iterable, Sequence
from urllib.parse import quote

from dash import html

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.history import Annotation, history_figure
from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.pages.overlay import (
    Overlay,
    choose_overlay,
    overlay_lines,
    overlay_section,
    point_entry,
    points_table,
    trait_title,
)
from longwatch.dashboard.pages.point import point_panel
from longwatch.dashboard.pages.selection import in_other_projects
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import ORIGIN_COLUMNS, Column, Entry, LazyRows, Row, Table, series_entries
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.dashboard.widgets.cells import metric_options
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit, Kind, Point, Series, Status
from longwatch.results.settings import UNJUDGED_KINDS, category
from longwatch.results.store.revisions import line_notes
from longwatch.results.sweeps.history import MACHINE, JudgedChange, Span, find_siblings, judge_history
from longwatch.results.text import counted
from longwatch.results.wording import describe, joined, metric_title, percent, split_shared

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


def draw(snapshot: Snapshot, view: View) -> Node:
    if not view.get("series"):
        return _draw_index(snapshot, view)
    number = view.number("series")
    if number not in snapshot.store.series and (
        elsewhere := in_other_projects(snapshot, view, lambda store: number in store.revisions)
    ):
        return [blocks.heading("History", f"{snapshot.store.project} has no series {number}."), *elsewhere]
    series = _chosen(snapshot, view)
    points, overlay, span = snapshot.history(series.id), choose_overlay(snapshot, view, series), _span(snapshot, view)
    wanted = snapshot.commit(view.get("point"))
    point = _point(snapshot, series, wanted, span) if points else None
    chosen = {
        "overlay": overlay.trait,
        "point": wanted or (point and point.commit),
        "from": span.first,
        "to": span.last,
    }
    view, pinned = controls.pin(view, project=snapshot.store.project, **chosen)
    top = [_heading(snapshot, view, series), _toolbar(snapshot, overlay), pinned]
    if point is None:
        advice = "It was measured only on other branches, merged or not, or from a working tree."
        runs = blocks.link_button("Runs", view.link("runs"))
        return [*top, blocks.empty_state("No points on this branch", advice, runs)]
    figure = series_figure(snapshot, view, series, point.commit)
    chart = blocks.chart("history", figure, f"{metric_title(series)} over commits", style.height(figure, 380))
    unmet = [*_span_notes(snapshot, span, overlay), *_point_notes(snapshot, series, wanted, point)]
    return [
        *top,
        *(blocks.notice(text, "warning") for text in unmet),
        blocks.card(chart, html.P(_hint(snapshot, view, series, span), className="muted small")),
        *overlay_section(snapshot, view, overlay, point.commit),
        point_panel(snapshot, view, series, point),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    if not view.get("series"):
        return series_table(snapshot, view)
    overlay = choose_overlay(snapshot, view, _chosen(snapshot, view))
    return points_table(snapshot, overlay, set(_span(snapshot, view).narrow(_commits(snapshot, overlay.members))))


def series_table(snapshot: Snapshot, view: View | None) -> Table:
    """Series with an open alert come first. Phases and probes are listed on request, or when they are searched for."""
    latest, asked = snapshot.latest, view or View()
    states = {
        shift.series.id: shift.state
        for alert in reversed(snapshot.regressions.alerts)
        for shift in alert.shifts
        if shift.state.is_open
    }
    everything = snapshot.store.series.values()
    chosen = [one for one in everything if category(one) == asked.get("show")] or [
        one for one in everything if one.kind not in UNJUDGED_KINDS or asked.get("q")
    ]
    first_seen = {one.benchmark: one.id for one in reversed(chosen)}
    chosen.sort(
        key=lambda one: (one.id not in states, one.id not in latest, _KIND_ORDER[one.kind], first_seen[one.benchmark])
    )
    rows = LazyRows(chosen, lambda one: _index_row(snapshot, view, one, latest.get(one.id), states.get(one.id)))
    return Table(_INDEX_COLUMNS, rows)


def series_figure(snapshot: Snapshot, view: View, series: Series, selected: Commit | None) -> Figure:
    points, overlay = snapshot.history(series.id), choose_overlay(snapshot, view, series)
    levels, changes = judge_history(
        series, points, snapshot.settings.rule(series), snapshot.regressions, snapshot.store
    )
    annotations = [Annotation(one.commit, _change_label(one), *_LOOKS[one.verdict]) for one in changes]
    lines = overlay_lines(snapshot, overlay, levels)
    if not overlay.trait:
        starts = sorted((line.points[0].commit.hash for line in lines), key=snapshot.store.line_position.__getitem__)
        annotations += [Annotation(commit, "Workload changed", style.NEUTRAL) for commit in starts[1:]]
    stems = {line.series_id: view.changed(series=line.series_id, point=None) for line in lines}
    return history_figure(
        _span(snapshot, view).narrow(_commits(snapshot, overlay.drawn)),
        lines,
        annotations,
        series.unit,
        (series.id, selected.hash) if selected else None,
        lambda series_id, commit: f"{stems[series_id]}&point={quote(commit.short)}",
        [snapshot.budget(line.series_id) for line in lines],
    )


def _change_label(change: JudgedChange) -> str:
    if change.verdict == "machine":
        return f"Machine changed: {percent(change.ratio)}"
    if change.ratio is None:
        return f"No longer 0: {change.verdict}"
    return f"{percent(change.ratio).lstrip('+−')} {change.verdict}"


def _chosen(snapshot: Snapshot, view: View) -> Series:
    if (series := snapshot.store.series.get(view.number("series") or 0)) is None:
        raise ResultsError(f"{snapshot.store.project} has no series {view.get('series')!r}")
    return series


def _draw_index(snapshot: Snapshot, view: View) -> Node:
    series = snapshot.store.series.values()
    kinds = {name: name.capitalize() for name in sorted(set(map(category, series)))}
    show = controls.filter_menu(view, "show", "Kind", {"main": "Main metrics", **kinds})
    about = "Choose a series to see it over time."
    if newest := snapshot.store.measured[-1:]:
        about += f" The latest values are those of {newest[0].short}. A dash marks a series that it did not measure."
    if view.get("show") not in kinds and (count := sum(one.kind in UNJUDGED_KINDS for one in series)):
        about += f" A search or the menu also finds {counted(count, 'series')} of phases and probes."
    is_known = view.get("show") in ("", "main", *kinds)
    return [
        blocks.heading("History", about),
        controls.toolbar(*controls.table_tools(view, "Search benchmarks", show)),
        None if is_known else controls.pin(view, show="")[1],
        tables.grid(view, series_table(snapshot, view)),
    ]


def _index_row(snapshot: Snapshot, view: View | None, series: Series, point: Point | None, state: str | None) -> Row:
    return {
        **series_entries(series, snapshot.captions, view.link("history", series=series.id) if view else None),
        "value": point_entry(point, series.unit) if point else Entry(None, "–"),
        "kind": Entry(category(series).capitalize()),
        "alert": tables.tag_entry(state) if state else Entry(None),
    }


def _span(snapshot: Snapshot, view: View) -> Span:
    return Span(snapshot.store.line_position, snapshot.commit(view.get("from")), snapshot.commit(view.get("to")))


def _commits(snapshot: Snapshot, series: Sequence[Series]) -> list[Commit]:
    found = {point.commit for one in series for point in snapshot.history(one.id)}
    return sorted(found, key=lambda commit: snapshot.store.line_position[commit.hash])


def _point(snapshot: Snapshot, series: Series, wanted: Commit | None, span: Span) -> Point:
    """The first that holds the wanted commit, or else the newest on the chart."""
    points = {point.commit: point for point in snapshot.history(series.id)}
    if wanted:
        return points.get(snapshot.shown_at(series.id, wanted)) or list(points.values())[-1]
    return points[span.narrow(list(points))[-1]]


def _span_notes(snapshot: Snapshot, span: Span, overlay: Overlay) -> Iterable[str]:
    for end in filter(None, (span.first, span.last)):
        if end.hash not in span.places:
            yield f"{end.short} is not on this branch, so it does not limit the chart."
    if not any(map(span.holds, _commits(snapshot, overlay.drawn))):
        yield "There are no results among the commits that this link asks for, so the chart shows all."


def _point_notes(snapshot: Snapshot, series: Series, wanted: Commit | None, point: Point) -> Iterable[str]:
    if wanted is None or wanted.hash == point.commit.hash:
        return
    which = "the first after it" if snapshot.shown_at(series.id, wanted) == point.commit else "the newest"
    instead = f"The panel shows {point.commit.short}, {which} with a result."
    if own := snapshot.points_at(wanted.hash).get(series.id):
        branch = "a merged" if wanted.hash in snapshot.store.line_position else "another"
        result = point_entry(own, series.unit).shown
        yield f"{wanted.short} is on {branch} branch, so its result ({result}) is not on the chart. {instead}"
    else:
        yield f"This series was not measured at {wanted.short}. {instead}"


def _heading(snapshot: Snapshot, view: View, series: Series) -> Node:
    name = series.benchmark if series.benchmark != metric_title(series) else ""
    elsewhere = find_siblings(snapshot.store, series).get(MACHINE, ())
    has_twin = any(one.environment != series.environment for one in elsewhere)
    about = joined(name, describe(series.params), series.machine.name, series.environment if has_twin else "")
    actions = [blocks.link_button("All series", view.link("history")), controls.download(view)]
    return blocks.heading(metric_title(series), about, actions)


def _hint(snapshot: Snapshot, view: View, series: Series, span: Span) -> list[Node]:
    points = snapshot.history(series.id)
    direction = "Higher" if snapshot.settings.rule(series).higher_is_better else "Lower"
    notes = [f"{direction} is better. Click a point for its details, or drag to zoom.", *line_notes(snapshot.store)]
    if count := sum(point.status is Status.SKIPPED for point in points):
        notes.append(f"It was skipped at {counted(count, 'commit')}, where it has no point.")
    if not (span.first or span.last):
        return [*blocks.with_code(" ".join(notes))]
    num_shown = len(span.narrow([point.commit for point in points]))
    notes.append(f"The chart shows {num_shown:,} of its {counted(len(points), 'commit')}. ")
    return [
        *blocks.with_code(" ".join(notes)),
        html.A("Show all commits", href=view.changed(**{"from": None, "to": None})),
    ]


def _toolbar(snapshot: Snapshot, overlay: Overlay) -> Node:
    series, everything = overlay.series, snapshot.store.series.values()
    nearby = [one for one in everything if (one.machine, one.environment) == (series.machine, series.environment)]
    current = [one for one in nearby if one.version == series.version]
    metrics, alike = metric_options(series, current), [one for one in current if one.benchmark == series.benchmark]
    captions = [snapshot.captions.of(one) or describe(one.params) for one in alike]
    # A select has little room, and the heading says what they share.
    rests = zip(alike, split_shared(captions)[1], captions, strict=True)
    cells = {str(one.id): rest or caption for one, rest, caption in rests}
    overlays = {trait: trait_title(trait) for trait in find_siblings(snapshot.store, series)}
    return controls.toolbar(
        controls.select("series", "Metric", metrics, str(series.id)) if len(metrics) > 1 else None,
        controls.select("series", "Configuration", cells, str(series.id), grow=2) if len(cells) > 1 else None,
        controls.select("overlay", "Overlay", overlays, overlay.trait, blank="Nothing") if overlays else None,
    )
