"""What explains a comparison: one series across the cells, its phases, and the counters that changed."""

from collections import defaultdict

from longwatch.dashboard.figures.compare import heatmap_figure, phases_figure
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.dashboard.widgets.cells import metric_options
from longwatch.results.compare import Comparison, Row
from longwatch.results.compare.estimate import Basis
from longwatch.results.compare.verdict import Verdict
from longwatch.results.params import is_number
from longwatch.results.records import Kind, Series
from longwatch.results.settings import EXACT_KINDS
from longwatch.results.text import counted
from longwatch.results.units import format_change
from longwatch.results.wording import joined, metric_title, percent

_ACROSS, _DOWN = "context_length", "batch_size"
_MAX_COUNTERS = 8
_MOVED = (Verdict.REGRESSED, Verdict.IMPROVED)
_COUNTER_COLUMNS = (
    Column("benchmark", "Counter"),
    Column("params", "Configuration"),
    Column("change", "Base → head", numeric=True),
    Column("ratio", "Change", numeric=True),
)


def focus_section(snapshot: Snapshot, view: View, comparison: Comparison) -> list[Node]:
    """The heatmap and the phases of one series: the one in the URL, or else the worst."""
    rows = [row for row in comparison.rows if row.series.kind is not Kind.CHECK]
    asked = [row for row in rows if row.series.id == view.number("series")]
    worst = [row for row in rows if row.verdict is Verdict.REGRESSED and row.series.kind not in EXACT_KINDS]
    timed = [row for row in rows if row.series.kind is Kind.LATENCY and row.ratio and _has_both_axes(row)]
    row = next(iter(asked or worst or timed or rows), None)
    if row is None:
        return []
    cards = [card for card in (_heatmap(view, comparison, row), _phases(snapshot, comparison, row)) if card is not None]
    if not cards:
        return []
    mates = metric_options(row.series, (one.series for one in rows))
    note = [
        blocks.tag(row.verdict, row.verdict.words.capitalize()),
        None if row.base is None or row.head is None else f" {format_change(row.base, row.head, row.series.unit)}",
    ]
    note += [f" · {text}" for text in (snapshot.captions.of(row.series), str(row.explanation or "")) if text]
    choose = controls.menu("series", "Metric", mates, str(row.series.id)) if len(mates) > 1 else None
    return [blocks.section(metric_title(row.series), note, choose), blocks.columns(cards)]


def _has_both_axes(row: Row) -> bool:
    return is_number(row.series.params.get(_ACROSS)) and is_number(row.series.params.get(_DOWN))


def _heatmap(view: View, comparison: Comparison, focus: Row) -> Node:
    def subject(series: Series) -> object:
        return series.benchmark, series.machine, series.environment, series.params.get("model")

    rows = [row for row in comparison.rows if subject(row.series) == subject(focus.series) and _has_both_axes(row)]
    if len(rows) < 2:
        return None
    figure = heatmap_figure(rows, _ACROSS, _DOWN, lambda row: view.changed(series=row.series.id))
    note = "The worst change in each square: ▲ regressed, ▼ improved, ? inconclusive."
    chart = blocks.chart("heatmap", figure, "The change by context length and batch size", 280)
    return blocks.card(chart, title="By context length and batch size", note=note)


def _phases(snapshot: Snapshot, comparison: Comparison, focus: Row) -> Node:
    series = focus.series
    phases = [
        move
        for move in comparison.phases
        if move.series.name.rpartition(".")[0] == series.name
        and (move.series.cell, move.series.machine) == (series.cell, series.machine)
    ]
    if not phases:
        return None
    figure = phases_figure(phases, *comparison.sides)
    chart = blocks.chart("phases", figure, "Time in each phase on both sides", 280)
    return blocks.card(chart, title="Where the time went", note=snapshot.captions.of(series))


def counters_card(snapshot: Snapshot, comparison: Comparison) -> Node:
    counters = [row for row in comparison.rows if row.series.kind in EXACT_KINDS and row.basis is Basis.EXACT]
    moved = [row for row in counters if row.verdict in _MOVED and row.base != row.head]
    if not moved:
        extent = counted(len(counters), "exact counter")
        if count := sum(row.base != row.head for row in counters):
            return blocks.notice(f"Of {extent}, {count:,} changed, but by too little for a verdict.")
        return blocks.notice(f"No change in the {extent} that both sides have.") if counters else None
    by_counter = defaultdict(list)
    for row in moved:
        by_counter[row.series.benchmark].append(row)
    rows = [
        {
            "benchmark": Entry(metric_title(row.series)),
            "params": Entry(joined(snapshot.captions.of(row.series), counted(len(others), "more cell") * bool(others))),
            "change": Entry(format_change(row.base, row.head, row.series.unit)),
            "ratio": Entry(percent(row.ratio), tone=blocks.tone_of(row.verdict)),
        }
        for row, *others in by_counter.values()
    ]
    body = tables.plain_table(Table(_COUNTER_COLUMNS, rows), _MAX_COUNTERS)
    return blocks.card(body, title="Counters that changed", note="They are exact, so one run is proof.")
