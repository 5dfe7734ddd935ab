"""Any two commits, or two configurations at one: what moved, by how much, and in which phase."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from dash import html

from longwatch.dashboard.figures.compare import heatmap_figure, phases_figure
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import ORIGIN_COLUMNS, Column, Entry, LazyRows, Table, series_entries
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.dashboard.widgets.cells import metric_options
from longwatch.results.compare import Comparison, Row
from longwatch.results.compare.estimate import Basis
from longwatch.results.compare.next_step import another_commit, with_next_step
from longwatch.results.compare.sides import Between
from longwatch.results.compare.verdict import Verdict
from longwatch.results.errors import ResultsError
from longwatch.results.params import is_number, told_apart
from longwatch.results.records import Commit, Kind, Series
from longwatch.results.reports.summaries import summarise_comparison
from longwatch.results.settings import EXACT_KINDS
from longwatch.results.store.revisions import resolve
from longwatch.results.text import counted, reason_summary
from longwatch.results.units import format_change, format_ratio, format_value
from longwatch.results.wording import joined, metric_title, param_value, percent, title

_ACROSS, _DOWN = "context_length", "batch_size"
_MAX_COUNTERS = 8
_UNSET = "(not set)"  # A URL drops an empty value.
_SHOWN = ("all", *Verdict)
_MOVED = (Verdict.REGRESSED, Verdict.IMPROVED)
_COLUMNS = (
    Column("verdict", "Verdict"),
    Column("benchmark", "Benchmark"),
    Column("params", "Configuration"),
    Column("base", "Base", numeric=True),
    Column("head", "Head", numeric=True),
    Column("unit", hidden=True),
    Column("ratio", "Head ÷ base", numeric=True),
    Column("interval", "95% interval", numeric=True, sorts_by="interval_low"),
    Column("why", "Why"),
    *(Column(name, hidden=True) for name in ("interval_low", "interval_high", "base_side", "head_side")),
    *ORIGIN_COLUMNS,
)
_COUNTER_COLUMNS = (
    Column("benchmark", "Counter"),
    Column("params", "Configuration"),
    Column("change", "Base → head", numeric=True),
    Column("ratio", "Change", numeric=True),
)


def draw(snapshot: Snapshot, view: View) -> Node:
    page = [blocks.heading("Compare", "What changed between two commits or two configurations, and how sure that is.")]
    if view.get("between"):
        return [*page, *_two_configurations(snapshot, view)]
    pair, commit = chosen_pair(snapshot, view), _chosen_commit(snapshot, view)
    subject = _subject_select(_choices(snapshot, commit), "")
    if pair is None:
        advice, line = "Measure or import another one.", controls.command(another_commit(snapshot.commands))
        page += [] if subject is None else [controls.toolbar(subject)]
        return [*page, blocks.empty_state("A comparison needs two measured commits", advice, line)]
    (base, head), commits = pair, snapshot.store.commits
    is_first = base == head and not view.get("base")
    view, pinned = controls.pin(view, project=snapshot.store.project, base=None if is_first else base, head=head)
    toolbar = controls.toolbar(
        subject,
        controls.commit_select("base", "Base", commits, None if is_first else base),
        controls.commit_select("head", "Head", commits, head),
        blocks.link_button("Swap", view.changed(base=head.short, head=base.short)) if base != head else None,
    )
    page += [pinned, toolbar]
    if base == head:
        why = f"No commit before {head.short} was measured" if is_first else f"Both sides are {head.short}"
        return [*page, blocks.empty_state("Nothing to compare", f"{why}. Choose another base or head.")]
    if head in _before(snapshot, base):
        warning = "The head is older than the base, so a regression reads as an improvement. Swap reverses them."
        page.append(blocks.notice(warning, "warning"))
    return [*page, *_results(snapshot, view, snapshot.comparison(base, head))]


def table(snapshot: Snapshot, view: View) -> Table:
    if not view.get("between"):
        if (pair := chosen_pair(snapshot, view)) and pair[0] != pair[1]:
            return _shown_table(snapshot, view, snapshot.comparison(*pair))
    elif (commit := _chosen_commit(snapshot, view)) and (between := _chosen_values(snapshot, view, commit)):
        with suppress(ResultsError):  # The page says why there is nothing.
            return _shown_table(snapshot, view, snapshot.comparison_between(commit, between))
    return Table(_COLUMNS, ())


def _shown_table(snapshot: Snapshot, view: View, comparison: Comparison) -> Table:
    show = view.choice("show", _SHOWN)
    rows = [row for row in comparison.rows if show in ("all", row.verdict)]
    return comparison_table(snapshot, view, comparison, rows)


def _two_configurations(snapshot: Snapshot, view: View) -> list[Node]:
    name, commit = view.get("between"), _chosen_commit(snapshot, view)
    choices, between = _choices(snapshot, commit), commit and _chosen_values(snapshot, view, commit)
    tools = [
        _subject_select(choices, name),
        controls.commit_select("head", "Commit", snapshot.store.commits, commit, resets="series"),
    ]
    if not (commit and between):
        advice = f"No two results at this commit differ only in {name}. Choose another commit, or something else."
        return [controls.toolbar(*tools), blocks.empty_state("Nothing to compare", advice)]
    labels = {value or _UNSET: _value_label(name, value) for value in (*choices[name], *between[1:])}
    labels = told_apart(labels, {value: {name: value} for value in labels})
    base, head = between.base or _UNSET, between.head or _UNSET
    view, pinned = controls.pin(view, project=snapshot.store.project, head=commit, a=base, b=head)
    toolbar = controls.toolbar(
        *tools,
        controls.select("a", "Base", labels, base, resets="series"),
        controls.select("b", "Head", labels, head, resets="series"),
        blocks.link_button("Swap", view.changed(a=head, b=base, series=None)),
    )
    try:
        comparison = snapshot.comparison_between(commit, between)
    except ResultsError:
        advice = "Choose two different values, with which some benchmark was measured while all else was equal."
        return [toolbar, blocks.empty_state("Nothing to compare", advice)]
    return [pinned, toolbar, *_results(snapshot, view, comparison)]


def _chosen_commit(snapshot: Snapshot, view: View) -> Commit | None:
    commits = snapshot.store.measured or snapshot.store.commits
    return snapshot.commit(view.get("head")) or (commits[-1] if commits else None)


def _choices(snapshot: Snapshot, commit: Commit | None) -> Mapping[str, Sequence[str]]:
    return snapshot.choices(commit) if commit and commit.hash in snapshot.store.run_ids else {}


def _chosen_values(snapshot: Snapshot, view: View, commit: Commit) -> Between | None:
    """Those in the URL, or else the first two."""
    name = view.get("between")
    if not (values := [value or _UNSET for value in _choices(snapshot, commit).get(name, ())]):
        return None
    base = view.get("a") or next(value for value in values if value != view.get("b"))
    head = view.get("b") or next(value for value in values if value != base)
    return Between(name, *("" if value == _UNSET else value for value in (base, head)))


def _subject_select(choices: Mapping[str, Sequence[str]], chosen: str) -> Node:
    options = {name: title(name) for name in (*choices, chosen) if name}
    if not options:
        return None
    return controls.select("between", "Between", options, chosen, resets="a b series show", blank="Two commits")


def _value_label(name: str, value: str) -> str:
    return param_value(name, int(value) if value.isdecimal() and len(value) < 19 else value) if value else "Not set"


def _results(snapshot: Snapshot, view: View, comparison: Comparison) -> list[Node]:
    counts = comparison.counts
    offered = [one for one in Verdict if counts[one] or one == view.get("show")]
    verdicts = {one.value: f"{one.words.capitalize()} {counts[one]:,}" for one in offered}
    show = controls.filter_menu(view, "show", "Verdict", {"all": "All verdicts", **verdicts})
    note = "Worst first. The bar is the 95% interval, on a scale from half to double."
    return [
        *summary(snapshot, comparison),
        *_focus(snapshot, view, comparison),
        _counters(snapshot, comparison),
        blocks.section("All series", note, controls.table_tools(view, "Search results", show)),
        tables.grid(view, _shown_table(snapshot, view, comparison)),
    ]


def chosen_pair(snapshot: Snapshot, view: View) -> tuple[Commit, Commit] | None:
    """By default, the newest measured commit and the one before it. The very first has only itself."""
    store = snapshot.store
    commits = store.measured if len(store.measured) > 1 else store.commits
    if len(commits) < 2 and not view.get("base"):
        return None
    head = snapshot.commit(view.get("head")) or (commits[-1] if commits else resolve(store, "HEAD"))
    return snapshot.commit(view.get("base")) or [head, *_before(snapshot, head)][-1], head


def _before(snapshot: Snapshot, commit: Commit) -> list[Commit]:
    """The measured commits that lead up to it, on its own branch."""
    store = snapshot.store
    if commit in store.measured:
        return store.measured[: store.measured.index(commit)]
    line = store.graph_of(commit.hash).line if commit.hash in store.ancestry.commits else store.measured
    return [one for one in line if one.hash in store.run_ids and one != commit]


def summary(snapshot: Snapshot, comparison: Comparison, *, is_live: bool = True) -> list[Node]:
    """The verdict, and the notes on it."""
    comparison = with_next_step(comparison, snapshot.store, snapshot.commands)
    found = summarise_comparison(comparison, snapshot.summaries.headlines)
    base, head = comparison.base, comparison.head
    tags = [blocks.tag(one, f"{count:,} {one.words}") for one, count in _verdicts(comparison).items()]
    ends, commits = [blocks.commit_link(base), " → ", blocks.commit_link(head), " ", head.subject], [base, head]
    if comparison.between:
        ends[:2], commits = [" → ".join(comparison.sides), " at "], [head]
    between = ",".join(map(str, comparison.between))  # A page has at most one.
    same = snapshot.commands.step(
        "To see this in a terminal", "compare", *(one.short for one in commits), between=between
    )
    words = [html.H2(found.headline), html.P(ends, className="muted small"), html.Div(tags, className="tags")]
    # The dashboard itself shows what the commands that only read would.
    onward = found.steps if snapshot.commands.can_measure() or not is_live else ()
    steps = [controls.command(step, is_live=is_live) for step in (*onward, *[same] * is_live)]
    card = html.Section(
        [html.Div(words), blocks.facts(found.facts) if found.facts else None, *steps], className="card verdict"
    )
    return [card, *map(blocks.notice, comparison.notes)]


def comparison_table(snapshot: Snapshot, view: View | None, comparison: Comparison, rows: Sequence[Row]) -> Table:
    sides = [joined(side, comparison.head.short if comparison.between else "") for side in comparison.sides]

    def entries(row: Row) -> dict[str, Entry]:
        series, tone = row.series, blocks.tone_of(row.verdict)
        interval = f"{row.interval[0]:.2f} – {row.interval[1]:.2f}" if row.interval else None
        why = reason_summary(row.note) if row.verdict is Verdict.FAILED else row.note
        href = view.link("history", series=series.id, point=view.get("head")) if view else None
        reach = row.interval or (row.ratio, row.ratio) if row.ratio is not None else None
        low, high = reach if reach and (row.interval or row.basis is Basis.EXACT) else (None, None)
        return {
            "verdict": tables.tag_entry(row.verdict)._replace(text=row.verdict.words.capitalize()),
            **series_entries(series, snapshot.captions, href),
            "base": Entry(row.base, format_value(row.base, series.unit)),
            "head": Entry(row.head, format_value(row.head, series.unit)),
            "ratio": Entry(row.ratio, format_ratio(row.ratio), None, tone if reach else None, reach),
            "interval": Entry("exact" if row.basis is Basis.EXACT else interval),
            "interval_low": Entry(low, ""),
            "interval_high": Entry(high, ""),
            "base_side": Entry(sides[0]),
            "head_side": Entry(sides[1]),
            "why": Entry("; ".join(filter(None, [str(row.explanation or ""), why]))),
        }

    return Table(_COLUMNS, LazyRows(rows, entries))


def _verdicts(comparison: Comparison) -> dict[Verdict, int]:
    counts = comparison.counts
    return {verdict: counts[verdict] for verdict in Verdict if counts[verdict]}


def _focus(snapshot: Snapshot, view: View, comparison: Comparison) -> list[Node]:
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


def _counters(snapshot: Snapshot, comparison: Comparison) -> Node:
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
