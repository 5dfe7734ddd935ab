"""What each configuration saves in time or memory, and what that costs in quality."""

from collections.abc import Sequence

from longwatch.dashboard.figures.tradeoffs import Chart, format_figure, tradeoffs_figure
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.params import baseline, differences
from longwatch.results.records import Series, ratio_of
from longwatch.results.scores import is_within_error_bars, num_questions
from longwatch.results.sweeps.scaling import newest_commit
from longwatch.results.sweeps.tradeoffs import (
    COSTS,
    KL,
    PERPLEXITY,
    Configuration,
    TradeOffs,
    Workload,
    find_workloads,
    read_tradeoffs,
)
from longwatch.results.text import counted
from longwatch.results.wording import describe, joined, param_value, percent, title

_TOLERANCES = ("1", "0.5", "2", "5", "10")  # in percent, the default first
_TITLES = {KL: "KL from dense", PERPLEXITY: "Perplexity", "kv_bytes": "KV cache"}
_NOTES = {
    KL: "KL is how far the predictions are from those of dense attention, in nats, on a square-root scale.",
    PERPLEXITY: "Perplexity is relative to dense attention, on a square-root scale. It also moves by luck.",
}
_WORKLOAD_LABELS = {"model": "Model", "context_length": "Tokens", "batch_size": "Batch", "machine": "Machine"}


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Trade-offs", "What sparse attention, fp8 and rounded weights save, and what they cost.")
    if (chosen := _choose(snapshot, view)) is None:
        advice = "This page needs the `inference` suite, and `quality` or a needle test, on one model and length."
        command = controls.command(snapshot.commands.step("To measure them", "run", profile="tradeoffs"))
        return [top, blocks.empty_state("No trade-offs yet", blocks.with_code(advice), command)]
    workload, shown, overlay = chosen
    page = [top, _toolbar(snapshot, workload, shown, overlay)]
    if (chart := _chart(view, shown, overlay)) is None:
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"Cost and quality were not both measured at {shown.commit.short}."
        return [*page, blocks.empty_state("No trade-offs at this commit", advice, newest)]
    choices = controls.toolbar(
        controls.select("cost", "Cost", {one: _title(shown, one) for one in shown.costs}, chart.cost),
        controls.select("quality", "Quality", {one: _title(shown, one) for one in shown.qualities}, chart.quality),
        controls.select("within", "Within", {one: f"{one}% of dense" for one in _offered()}, _tolerance(view)),
    )
    return [
        *page,
        choices,
        *_omissions(chart),
        *_answer(chart, view),
        blocks.section("All configurations", None, controls.table_tools(view, "Search configurations")),
        tables.grid(view, _table(chart, view)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    chart = _chart(view, *chosen[1:]) if (chosen := _choose(snapshot, view)) else None
    return _table(chart, view) if chart else Table((), ())


def _workloads(snapshot: Snapshot) -> dict[Workload, list[Series]]:
    return snapshot.remember("trade-offs", lambda: find_workloads(snapshot.store))


def _choose(snapshot: Snapshot, view: View) -> tuple[Workload, TradeOffs, TradeOffs | None] | None:
    keys = view.narrowed(workloads := _workloads(snapshot), Workload._fields)
    if not keys:
        return None
    series = workloads[keys[0]]
    qualities = [one for one in series if one.name not in COSTS]
    commit = snapshot.commit(view.get("commit")) or snapshot.remember(
        ("newest", keys[0]), lambda: newest_commit(snapshot.store, qualities, snapshot.points_at)
    )
    versus = snapshot.commit(view.get("versus"))
    overlay = read_tradeoffs(series, versus, snapshot.points_at(versus.hash)) if versus else None
    return keys[0], read_tradeoffs(series, commit, snapshot.points_at(commit.hash)), overlay


def _offered() -> list[str]:
    return sorted(_TOLERANCES, key=float)


def _tolerance(view: View) -> str:
    return view.choice("within", _TOLERANCES)


def _chart(view: View, shown: TradeOffs, overlay: TradeOffs | None) -> Chart | None:
    if not (shown.costs and shown.qualities):
        return None
    cost, quality = view.choice("cost", shown.costs), view.choice("quality", shown.qualities)
    labels = _labels([*shown.configurations, *(overlay.configurations if overlay else ())])
    # Numbered by name, so that a configuration keeps its number under other axes.
    ordered = sorted(shown.configurations, key=lambda one: (not one.is_reference, labels[one.key]))
    numbers = {one.key: number for number, one in enumerate(ordered, 1)}
    return Chart(shown, overlay, cost, quality, shown.limit(quality, float(_tolerance(view)) / 100), numbers, labels)


def _labels(configurations: Sequence[Configuration]) -> dict[str, str]:
    """Attention is always named. Chunk size and the like are named only where they are unusual."""
    usual = baseline(
        {name: one.settings.get(name) for name in ("chunk_size", "output_tokens")} for one in configurations
    )
    usual |= {"kv_cache_dtype": "auto"}
    files = {
        one.settings["pattern"]: one.settings.get("pattern_path") for one in configurations if "pattern" in one.settings
    }
    has_twins = len(set(files.values())) < len(files)

    def label(one: Configuration) -> str:
        return describe(
            {name: value for name, value in differences(one.settings, usual).items() if name != "pattern" or has_twins}
        )

    return {one.key: label(one) or "dense" for one in configurations}


def _title(source: TradeOffs, measure: str) -> str:
    series = source.measures[measure]
    if measure in (*COSTS, KL, PERPLEXITY):
        return _TITLES.get(measure) or title(measure)
    count = num_questions(series)
    task = title(str(series.params.get("task", "needle")))
    return f"{task} score, {counted(count, 'question')}" if count else f"{task} score"


def _omissions(chart: Chart) -> list[Node]:
    notices, shown, overlay = [], chart.shown, chart.overlay
    drawn = {one.key for _, _, one in shown.placed(chart.cost, chart.quality)}
    left_out = [one for one in shown.configurations if one.key not in drawn]
    failed = [
        one
        for one in left_out
        if any(one.value(name) is None for name in one.figures.keys() & {chart.cost, chart.quality})
    ]
    if failed:
        notices.append(
            blocks.notice(f"Failed, and not drawn: {'; '.join(chart.labels[one.key] for one in failed)}.", "warning")
        )
    if count := len(left_out) - len(failed):
        notices.append(
            blocks.notice(
                f"The chart leaves out {counted(count, 'configuration')} for lack of one of these two figures."
            )
        )
    if overlay and not overlay.placed(chart.cost, chart.quality):
        notices.append(
            blocks.notice(f"These figures were not measured at {overlay.commit.short}; overlay another commit.")
        )
    return notices


def _answer(chart: Chart, view: View) -> list[Node]:
    shown, cost, quality = chart.shown, chart.cost, chart.quality
    if not shown.placed(cost, quality):
        return []

    def link(one: Configuration) -> str | None:
        series = one.figures[cost].series
        return view.link("history", series=series.id) if series else None

    titles = _title(shown, cost), _title(shown, quality)
    note = _NOTES.get(quality, "The bars are 95% intervals.")
    note += " The line is the frontier: nothing else is both cheaper and better. The numbers are the table's."
    note += f" Hollow points are at {chart.overlay.commit.short}." if chart.overlay else ""
    figure = blocks.chart("trade-offs", tradeoffs_figure(chart, titles, link), " against ".join(titles), 420)
    return [blocks.card(figure, title=_verdict(chart, _tolerance(view)), note=note)]


def _verdict(chart: Chart, tolerance: str) -> str:
    shown, cost, quality = chart.shown, chart.cost, chart.quality
    if chart.limit is None:
        return "Dense has no such score here, so nothing can be held against it."
    if (best := shown.cheapest_within(cost, quality, float(tolerance) / 100)) is None:
        return f"Nothing that was measured is within {tolerance}% of dense."
    is_time = shown.measures[cost].unit == "seconds"
    text = (
        f"The {'fastest' if is_time else 'smallest'} within {tolerance}% of dense is number {chart.numbers[best.key]}, "
    )
    text += f"{chart.labels[best.key]}: {format_figure(shown, cost, best.value(cost))}"
    if (dense := shown.reference(cost)) and dense is not best:
        text += f", against {format_figure(shown, cost, dense.value(cost))} for dense"
    worse = [y for x, y, _ in shown.placed(cost, quality) if x < (best.value(cost) or 0)]
    is_unsure = any(is_within_error_bars(shown.measures[quality], chart.limit, value) for value in worse)
    return f"{text}." + " The error bars cannot rule out a cheaper one." * is_unsure


def _table(chart: Chart, view: View) -> Table:
    shown, chosen = chart.shown, [chart.cost, chart.quality]
    measures = list(dict.fromkeys([*chosen, *shown.costs, *shown.qualities]))
    frontier = {one.key for one in shown.frontier(*chosen)}
    before = {one.key: one for one in chart.overlay.configurations} if chart.overlay else {}

    def row(one: Configuration) -> Row:
        entries = {"number": Entry(chart.numbers[one.key]), "configuration": Entry(chart.labels[one.key])}
        entries["frontier"] = Entry("yes", "Frontier", tone="gain") if one.key in frontier else Entry(None)
        for measure, (value, series) in one.figures.items():
            href = view.link("history", series=series.id, point=shown.commit.short) if series else None
            entries[measure] = Entry(
                value, format_figure(shown, measure, value), href, "broken" if value is None else None
            )
        for measure in chosen if one.key in before else ():
            if (old := before[one.key].value(measure)) is not None and (new := one.value(measure)) is not None:
                change = f"now {percent(ratio_of(old, new))}" if measure in COSTS else ""
                entries[f"base {measure}"] = Entry(old, joined(format_figure(shown, measure, old), change))
        return entries

    columns = [
        Column("number", "#", numeric=True),
        Column("configuration", "Configuration"),
    ]
    for measure in measures:
        columns.append(Column(measure, _title(shown, measure), numeric=True))
        if chart.overlay and measure in chosen:
            columns.append(Column(f"base {measure}", f"At {chart.overlay.commit.short}", numeric=True))
    columns.insert(4 + 2 * bool(chart.overlay), Column("frontier", ""))
    return Table(columns, list(map(row, shown.configurations))).sorted(chart.cost)


def _toolbar(snapshot: Snapshot, workload: Workload, shown: TradeOffs, overlay: TradeOffs | None) -> Node:
    selects = []
    for depth, (name, label) in enumerate(_WORKLOAD_LABELS.items()):
        values = sorted({one[depth] for one in _workloads(snapshot) if one[:depth] == workload[:depth]})
        if len(values) > 1 or depth < 2:
            options = {str(value): param_value(name, value) for value in values}
            selects.append(controls.select(name, label, options, str(workload[depth]), resets="commit sort q"))
    commits = controls.commit_selects(snapshot.store.commits, shown.commit, overlay.commit if overlay else None)
    return controls.toolbar(*selects, *commits)
