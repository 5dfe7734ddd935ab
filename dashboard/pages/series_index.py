"""Every series, with its newest value."""

from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, LazyRows, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import blocks, controls
from longwatch.dashboard.widgets.blocks import Node
from longwatch.dashboard.widgets.grid import grid
from longwatch.dashboard.wording import metric_title
from longwatch.results.records import Kind, Point, Series
from longwatch.results.reports.text import counted
from longwatch.results.settings import UNJUDGED_KINDS, category
from longwatch.results.units import format_params, format_value

_KIND_ORDER = {kind: index for index, kind in enumerate(Kind)}
_COLUMNS = (
    Column("benchmark", "Benchmark", 210, grow=3),
    Column("value", "Latest", 130, numeric=True),
    Column("unit", "Unit", hidden=True),
    Column("params", "Configuration", 200, grow=3),
    Column("machine", "Machine", hidden=True),
    Column("kind", "Kind", 130),
    Column("alert", "Alert", 130),
)


def draw_index(snapshot: Snapshot, view: View) -> Node:
    kinds = {name: name.capitalize() for name in sorted({category(one) for one in snapshot.store.series.values()})}
    options = {"main": "Main metrics", **kinds}
    return [
        blocks.heading(
            "History", f"Choose one of {counted(len(snapshot.store.series), 'series')} to see it over time."
        ),
        controls.toolbar(
            controls.search(view, "Search benchmarks"),
            controls.menu("show", "Kind", options, view.choice("show", options, "main")),
            controls.download(view),
        ),
        grid(view, series_table(snapshot, view)),
    ]


def series_table(snapshot: Snapshot, view: View) -> Table:
    """Series with an open alert come first. Phases and probes are listed on request."""
    latest = snapshot.points_at(snapshot.measured[-1].hash) if snapshot.measured else {}
    states = {
        shift.series.id: shift.state
        for alert in reversed(snapshot.regressions.alerts)
        for shift in alert.shifts
        if shift.state.is_open
    }
    everything = snapshot.store.series.values()
    chosen = [one for one in everything if category(one) == view.get("show")] or [
        one for one in everything if one.kind not in UNJUDGED_KINDS
    ]
    first_seen = {one.benchmark: one.id for one in reversed(chosen)}
    chosen.sort(
        key=lambda one: (one.id not in states, one.id not in latest, _KIND_ORDER[one.kind], first_seen[one.benchmark])
    )
    rows = LazyRows(chosen, lambda one: _row(snapshot, view, one, latest.get(one.id), states.get(one.id)))
    return Table(_COLUMNS, rows)


def point_entry(point: Point | None, unit: str, href: str | None = None) -> Entry:
    if point is None:
        return Entry(None, "–")
    if point.value is None:
        return Entry(None, point.status.capitalize(), href, blocks.tone_of(point.status))
    return Entry(point.value, format_value(point.value, unit), href)


def _row(snapshot: Snapshot, view: View, series: Series, point: Point | None, state: str | None) -> Row:
    return {
        "benchmark": Entry(series.benchmark, metric_title(series), view.link("history", series=series.id)),
        "value": point_entry(point, series.unit),
        "unit": Entry(series.unit),
        "params": Entry(format_params(series.params), snapshot.captions.of(series)),
        "machine": Entry(series.machine.name),
        "kind": Entry(category(series).capitalize()),
        "alert": blocks.tag_entry(state) if state else Entry(None),
    }
