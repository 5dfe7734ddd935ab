"""What each configuration saves in time or memory, and what that costs in quality."""

from collections.abc import Sequence

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.tradeoffs import Chart, format_figure, tradeoffs_figure
from longwatch.dashboard.pages.selection import Grouping, Selection
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, cells, controls, tables
from longwatch.results.params import baseline, differences, told_apart
from longwatch.results.records import Commit, Params, Series
from longwatch.results.scores import is_within_error_bars, num_questions
from longwatch.results.sweeps.tradeoffs import (
    COSTS,
    KL,
    PERPLEXITY,
    Configuration,
    Figure,
    TradeOffs,
    Workload,
    find_workloads,
    questions_of,
    read_tradeoffs,
    workload_commits,
)
from longwatch.results.text import counted, reason_summary
from longwatch.results.wording import describe, title

_TOLERANCES = ("1", "0.5", "2", "5", "10")  # in percent, the default first
_TITLES = {KL: "KL from dense", PERPLEXITY: "Perplexity", "kv_bytes": "KV cache"}
_NOTES = {
    KL: "KL is how far the predictions are from those of dense attention, in nats, on a square-root scale.",
    PERPLEXITY: "Perplexity is relative to dense attention, on a square-root scale. It also moves by luck.",
}
_PARAMS = {"model": "Model", "context_length": "Tokens", "batch_size": "Batch", "machine": "Machine"}
_WORKLOADS = Grouping("workload", _PARAMS, lambda store, _: find_workloads(store), "cost quality", workload_commits)


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Trade-offs", "What sparse attention, fp8 and rounded weights save, and what they cost.")
    if (chosen := _WORKLOADS.choose(snapshot, view)) is None:
        advice = "This page needs the `inference` suite, and `quality` or a needle test, on one model and length."
        command = controls.command(snapshot.commands.step("To measure them", "run", profile="tradeoffs"))
        empty = blocks.empty_state("No trade-offs in this project", blocks.with_code(advice), command)
        return [top, *_WORKLOADS.elsewhere(snapshot, view), empty]
    page = [top, controls.toolbar(*chosen.group_selects(), *chosen.commit_selects())]
    if (chart := _chart(chosen, view)) is None:
        view, pinned = chosen.pin(view)
        advice = f"Cost and quality were not both measured at {chosen.commit.short}."
        return [*page, pinned, *chosen.notices(view), chosen.unmeasured(view, "No trade-offs at this commit", advice)]
    view, pinned = chosen.pin(view, cost=chart.cost, quality=chart.quality, within=_tolerance(view))
    within = {one: f"{one}% of dense" for one in sorted(_TOLERANCES, key=float)}
    choices = controls.toolbar(
        controls.select("cost", "Cost", _titles(chart.shown, chart.shown.costs), chart.cost),
        controls.select("quality", "Quality", _titles(chart.shown, chart.shown.qualities), chart.quality),
        controls.select("within", "Within", within, _tolerance(view)),
    )
    return [
        *page,
        choices,
        pinned,
        *_omissions(chosen, chart),
        *chosen.notices(view),
        *_answer(snapshot, chart, view),
        blocks.section("All configurations", None, controls.table_tools(view, "Search configurations")),
        tables.grid(view, _table(chart, view)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    chart = _chart(chosen, view) if (chosen := _WORKLOADS.choose(snapshot, view)) else None
    return _table(chart, view) if chart else Table((), ())


def _tolerance(view: View) -> str:
    return view.choice("within", _TOLERANCES)


def _chart(chosen: Selection[Workload], view: View) -> Chart | None:
    shown, versus = read_tradeoffs(chosen.series, chosen.commit, chosen.points), chosen.versus
    overlay = read_tradeoffs(chosen.series, versus, chosen.snapshot.points_at(versus.hash)) if versus else None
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
    settings = {one.key: one.settings for one in configurations}

    def label(own: Params) -> str:
        return describe({name: value for name, value in differences(own, usual).items() if name != "pattern"})

    return told_apart({key: label(own) or "dense" for key, own in settings.items()}, settings)


def _titles(source: TradeOffs, measures: Sequence[str]) -> dict[str, str]:
    def words(measure: str, series: Series) -> str:
        if measure in (*COSTS, KL, PERPLEXITY):
            return _TITLES.get(measure) or title(measure)
        count, task = num_questions(series), title(str(series.params.get("task", "needle")))
        return f"{task} score, {counted(count, 'question')}" if count else f"{task} score"

    titles = {measure: words(measure, series) for measure, series in source.measures.items()}
    titles = told_apart(titles, {measure: questions_of(series) for measure, series in source.measures.items()})
    return {measure: titles[measure] for measure in measures}


def _omissions(chosen: Selection[Workload], chart: Chart) -> list[Node]:
    shown, overlay, measures = chart.shown, chart.overlay, (chart.cost, chart.quality)
    failures = [
        (chart.labels[one.key], reason_summary(figure.reason))
        for one in shown.configurations
        for measure, figure in one.figures.items()
        if measure in measures and figure.value is None
    ]
    notices = cells.failure_notices(failures, lead="Failed, and not drawn")
    for measure, words in _titles(shown, measures).items():
        if names := [chart.labels[one.key] for one in shown.configurations if measure not in one.figures]:
            count = counted(len(names), "configuration")
            notices.append(blocks.notice(f"The chart leaves out {count} without “{words}”: {cells.listed(names)}."))
    if overlay and not overlay.placed(*measures):
        notices.append(chosen.no_overlay())
    return notices


def _answer(snapshot: Snapshot, chart: Chart, view: View) -> list[Node]:
    shown, cost, quality = chart.shown, chart.cost, chart.quality
    if not shown.placed(cost, quality):
        return []

    def link(one: Configuration) -> str | None:
        series = one.figures[cost].series
        commit = (chart.overlay if chart.overlay and one not in shown.configurations else shown).commit
        return view.link("history", series=series.id, point=commit.short) if series else None

    across, up = _titles(shown, [cost, quality]).values()
    note = _NOTES.get(quality, "The bars are 95% intervals.")
    note += " The line is the frontier: nothing else is both cheaper and better. The numbers are the table's."
    note += " The green band is within the tolerance." * (chart.limit is not None)
    note += f" Hollow points are at {chart.overlay.commit.short}." if chart.overlay else ""
    figure = tradeoffs_figure(chart, (across, up), snapshot.palette, link)
    drawing = blocks.chart("trade-offs", figure, f"{across} against {up}", style.height(figure, 420))
    return [blocks.card(drawing, title=_verdict(chart, _tolerance(view)), note=note)]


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
    shown, overlay, chosen = chart.shown, chart.overlay, [chart.cost, chart.quality]
    titles = _titles(shown, [*chosen, *shown.costs, *shown.qualities])
    frontier = {one.key for one in shown.frontier(*chosen)}
    before = {one.key: one.figures for one in overlay.configurations} if overlay else {}
    versus = overlay.commit if overlay else None

    def entry(measure: str, figure: Figure, commit: Commit) -> Entry:
        href = view.link("history", series=figure.series.id, point=commit.short) if figure.series else None
        text = format_figure(shown, measure, figure.value)
        return Entry(figure.value, text, href, "broken" if figure.value is None else None)

    def row(one: Configuration) -> Row:
        entries = {"number": Entry(chart.numbers[one.key]), "configuration": Entry(chart.labels[one.key])}
        entries["frontier"] = Entry("yes", "Frontier", tone="gain") if one.key in frontier else Entry(None)
        entries |= {measure: entry(measure, figure, shown.commit) for measure, figure in one.figures.items()}
        reasons = [reason_summary(figure.reason) for figure in one.figures.values() if figure.value is None]
        entries["failure"] = Entry("; ".join(dict.fromkeys(reasons)) or None)
        for measure in chosen if overlay else ():
            old, new = before.get(one.key, {}).get(measure), one.figures.get(measure)
            base = entry(measure, old, overlay.commit)._replace(href=None) if old and overlay else cells.NOT_MEASURED
            if old and new and old.series and new.series and old.series.version != new.series.version:
                base = cells.OTHER_WORKLOAD
            entries |= cells.base_entries(measure, base, one.value(measure), shown.measures[measure].unit)
        series = next(figure.series for figure in one.figures.values() if figure.series)
        return entries | cells.origin_entries(series, series.params, shown.commit, versus)

    columns = [Column("number", "#", numeric=True), Column("configuration", "Configuration")]
    for measure, words in titles.items():
        columns.append(Column(measure, words, numeric=True))
        if overlay and measure in chosen:
            columns += cells.base_columns(measure, f"{words} at {overlay.commit.short}")
        columns += [Column("frontier")] if measure == chart.quality else []
    rows = list(map(row, shown.configurations))
    return Table([*columns, cells.FAILURE, *cells.origin_columns(versus)], rows).sorted(chart.cost)
