"""A series over commits, or the list of all series."""

from collections.abc import Sequence
from urllib.parse import quote

from dash import html

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.history import Mark, Track, history_figure
from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.pages.page import Page
from longwatch.dashboard.pages.point import point_panel
from longwatch.dashboard.pages.series_index import draw_index, point_entry, series_table
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import blocks, controls
from longwatch.dashboard.widgets.blocks import Node
from longwatch.dashboard.wording import day, describe, metric_title, param_phrases, percent, title
from longwatch.results.alerts.analysis import POINTS_TO_DETECT, fit_history
from longwatch.results.detect import History
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit, Series, ratio_of
from longwatch.results.settings import EXACT_KINDS
from longwatch.results.store.revisions import resolve

_MACHINES = "@machine"
_COLUMNS = [Column(name, name) for name in ("commit", "date", "subject", "status", "value", "unit", "reason")]


def draw(snapshot: Snapshot, view: View) -> Node:
    if not view.get("series"):
        return draw_index(snapshot, view)
    series = _chosen(snapshot, view)
    points = snapshot.history(series.id)
    about = [series.benchmark] if series.benchmark != metric_title(series) else []
    about += [*param_phrases(series.params), series.machine.name]
    actions = [blocks.link_button("All series", view.link("history")), controls.download(view)]
    top = [blocks.heading(metric_title(series), " · ".join(about), actions), _toolbar(snapshot, view, series)]
    if not points:
        advice = "It was measured only on another branch, or from a working tree."
        return [
            *top,
            blocks.empty_state("No points on this branch", advice, blocks.link_button("Runs", view.link("runs"))),
        ]
    wanted = resolve(snapshot.store, view.get("point")) if view.get("point") else None
    point = next((one for one in points if one.commit == wanted), points[-1])
    figure = series_figure(snapshot, view, series, point.commit)
    direction = "Higher" if snapshot.settings.rule(series).higher_is_better else "Lower"
    hint = [f"{direction} is better. Click a point for its details, or drag to zoom. "]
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
            "value": point_entry(point, series.unit),
            "unit": Entry(series.unit),
            "reason": Entry(point.reason),
        }
        for point in snapshot.history(series.id)
    ]
    return Table(_COLUMNS, rows)


def series_figure(snapshot: Snapshot, view: View, series: Series, selected: Commit | None) -> Figure:
    fit = _fit(snapshot, series)
    marks = _change_marks(snapshot, series, fit)
    overlay = view.get("overlay")
    if others := _overlays(snapshot, series).get(overlay):
        name = _place if overlay == _MACHINES else lambda one: describe({overlay: one.params[overlay]})
        tracks = [Track(name(series), series.id, snapshot.history(series.id), fit.levels)]
        tracks += [
            Track(name(one), one.id, snapshot.history(one.id), (), index)
            for index, one in enumerate(others[: style.MAX_LINES - 1], 1)
        ]
    else:
        tracks = [Track("Measured", series.id, snapshot.history(series.id), fit.levels)]
        versions = [
            Track("Other workload", one.id, snapshot.history(one.id), (), 4) for one in _versions(snapshot, series)
        ]
        tracks += [track for track in versions if track.points]
        starts = sorted((track.points[0].commit.hash for track in tracks), key=snapshot.store.line_position.__getitem__)
        marks += [Mark(commit, "Workload changed", style.NEUTRAL) for commit in starts[1:]]
    stems = {track.series_id: view.changed(series=track.series_id, point=None) for track in tracks}
    return history_figure(
        _visible_commits(snapshot, view, tracks),
        tracks,
        marks,
        series.unit,
        (series.id, selected.hash) if selected else None,
        lambda series_id, commit: f"{stems[series_id]}&point={quote(commit.short)}",
    )


def _chosen(snapshot: Snapshot, view: View) -> Series:
    if (series := snapshot.store.series.get(view.number("series") or 0)) is None:
        raise ResultsError(f"{snapshot.store.project} has no series {view.get('series')!r}; choose one from the list")
    return series


def _fit(snapshot: Snapshot, series: Series) -> History:
    points = snapshot.history(series.id)
    if series.kind not in EXACT_KINDS and sum(point.value is not None for point in points) < POINTS_TO_DETECT:
        return History([], [])
    return fit_history(series, points, snapshot.settings.rule(series))


def _change_marks(snapshot: Snapshot, series: Series, fit: History) -> list[Mark]:
    """The detector's changes, and those that alerts found by comparing neighbours in a short history."""
    points, regressions = snapshot.history(series.id), snapshot.regressions
    changes = {points[change.index].commit.hash: (change.before, change.after) for change in fit.changes}
    changes |= {
        shift.commit.hash: (shift.before, shift.after)
        for alert in regressions.alerts
        for shift in alert.shifts
        if shift.series.id == series.id and shift.before is not None and shift.after is not None
    }
    excused = {
        shift.commit.hash
        for note in regressions.machine_changes
        for shift in note.shifts
        if shift.series.id == series.id
    }
    marks = []
    for commit in sorted(changes, key=snapshot.store.line_position.__getitem__):
        before, after = changes[commit]
        amount = percent(ratio_of(before, after))
        if commit in excused:
            marks.append(Mark(commit, f"{amount} machine", style.NEUTRAL))
        elif (after > before) == snapshot.settings.rule(series).higher_is_better:
            marks.append(Mark(commit, f"{amount} better", style.BETTER, "▼"))
        else:
            marks.append(Mark(commit, f"{amount} worse", style.WORSE, "▲"))
    return marks


def _visible_commits(snapshot: Snapshot, view: View, tracks: Sequence[Track]) -> list[Commit]:
    position = snapshot.store.line_position
    commits = sorted({point.commit for track in tracks for point in track.points}, key=lambda one: position[one.hash])
    names = [commit.short for commit in commits]
    first = names.index(view.get("from")) if view.get("from") in names else 0
    last = names.index(view.get("to")) if view.get("to") in names else len(names) - 1
    return commits[first : last + 1] or commits


def _toolbar(snapshot: Snapshot, view: View, series: Series) -> Node:
    nearby = [one for one in snapshot.store.series.values() if _place(one) == _place(series)]
    current = [one for one in nearby if one.version == series.version]
    metrics = {
        str(one.id): metric_title(one)
        for one in current
        if one.params == series.params and (one.suite or one.benchmark) == series.cell.suite
    }
    cells = {
        str(one.id): snapshot.captions.of(one) or describe(one.params)
        for one in current
        if one.benchmark == series.benchmark
    }
    overlays = {name: "Machine" if name == _MACHINES else title(name) for name in _overlays(snapshot, series)}
    overlay = view.choice("overlay", overlays, "")
    return controls.toolbar(
        controls.select("series", "Metric", metrics, str(series.id)) if len(metrics) > 1 else None,
        controls.select("series", "Configuration", cells, str(series.id), grow=2) if len(cells) > 1 else None,
        controls.select("overlay", "Overlay", overlays, overlay, blank="Nothing") if overlays else None,
    )


def _overlays(snapshot: Snapshot, series: Series) -> dict[str, list[Series]]:
    """For each parameter, and for the machine, the series that differ from this one in that alone."""
    found: dict[str, list[Series]] = {}
    for one in snapshot.store.series.values():
        if (one.benchmark, one.unit, one.params.keys()) != (series.benchmark, series.unit, series.params.keys()):
            continue
        differences = [name for name, value in one.params.items() if value != series.params[name]]
        differences += [_MACHINES] if (one.machine, one.environment) != (series.machine, series.environment) else []
        if len(differences) == 1 and (one.version == series.version or differences == ["model"]):
            found.setdefault(differences[0], []).append(one)
    return found


def _versions(snapshot: Snapshot, series: Series) -> list[Series]:
    """The same benchmark before or after a change to its workload."""
    identity = series.benchmark, series.unit, series.params, series.machine, series.environment
    return [
        one
        for one in snapshot.store.series.values()
        if one.id != series.id and (one.benchmark, one.unit, one.params, one.machine, one.environment) == identity
    ]


def _place(series: Series) -> str:
    return " · ".join(filter(None, [series.machine.name, series.environment]))


PAGE = Page("history", "History", draw, table)
