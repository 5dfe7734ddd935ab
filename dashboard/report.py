"""The dashboard's main views, or a flame graph, as one HTML file that loads nothing."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from dash import html
from markupsafe import escape
from plotly.offline import get_plotlyjs

from longwatch.dashboard.markup import to_html
from longwatch.dashboard.pages import compare, history, needle, overview, regressions, runs, scaling
from longwatch.dashboard.pages.alert_card import alert_card
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import ASSETS, Node, blocks
from longwatch.dashboard.widgets.hotspots import flame_card, functions_table
from longwatch.dashboard.widgets.tables import plain_table
from longwatch.files import cause_and_fix, write_whole
from longwatch.results.compare.verdict import Verdict
from longwatch.results.errors import ResultsError
from longwatch.results.hotspots import Hotspots
from longwatch.results.records import Status
from longwatch.results.reports.summaries import leading_shift
from longwatch.results.text import counted
from longwatch.results.wording import metric_title, minute

_MAX_ALERTS = 20
_MAX_HISTORIES = 6
_MAX_ROWS = 200
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
_SCRIPT = """
const dark = matchMedia("(prefers-color-scheme: dark)").matches;
document.documentElement.dataset.mantineColorScheme = dark ? "dark" : "light";
for (const chart of document.querySelectorAll("[data-figure]")) Plotly.newPlot(chart, JSON.parse(chart.dataset.figure));
"""


def write_report(snapshot: Snapshot, output: Path) -> None:
    _write(render_report(snapshot), output)


def write_flame_graph(hotspots: Hotspots, output: Path) -> None:
    content = [
        blocks.heading("What grew", hotspots.title),
        *map(blocks.notice, (hotspots.conclusion, *hotspots.notes)),
        flame_card("flame", hotspots),
        functions_table(hotspots),
    ]
    _write(_page(hotspots.benchmark, content), output)


def _write(page: str, output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_whole(output, page)
    except OSError as error:
        raise ResultsError(f"cannot write {output}: {cause_and_fix(error, 'name another with --output')}") from error


def render_report(snapshot: Snapshot) -> str:
    project = snapshot.store.project
    content = [
        blocks.heading(project, f"Performance report of {minute(datetime.now(UTC))}."),
        *overview.status(snapshot, None),
        *overview.notes(snapshot),
        *_alerts(snapshot),
        *_newest_comparison(snapshot),
        *_latest_results(snapshot),
        *needle.report_section(snapshot),
        *_unfinished_cells(snapshot),
    ]
    return _page(project, content)


def _page(title: str, content: list[Node]) -> str:
    bar = html.Header(html.Div(html.Span("Longwatch", className="brand"), className="frame"), className="bar")
    body = to_html([bar, html.Main(content, className="frame stack")])
    styles = "".join(path.read_text(encoding="utf-8") for path in sorted(ASSETS.glob("*.css")))
    plotly = get_plotlyjs() if "data-figure=" in body else ""
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)} · Longwatch</title><style>{styles}</style></head>"
        f"<body>{body}<script>{plotly}</script><script>{_SCRIPT}</script></body></html>"
    )


def _alerts(snapshot: Snapshot) -> list[Node]:
    alerts = [alert for alert in snapshot.regressions.alerts if alert.state.is_open]
    others = Counter(alert.state for alert in snapshot.regressions.alerts if not alert.state.is_open)
    counts = ", ".join(counted(count, f"{state} alert") for state, count in others.items())
    left_out = [html.P(f"Not shown: {counts}.", className="muted")] * bool(others)
    if not alerts:
        return [regressions.all_clear(snapshot), *left_out]
    note = f"The worst {_MAX_ALERTS} of {len(alerts):,}." if len(alerts) > _MAX_ALERTS else "Worst first."
    histories, worst = [], [leading_shift(alert.shifts) for alert in alerts[:_MAX_HISTORIES]]
    for series, commit in {shift.series: shift.commit for shift in worst}.items():
        figure = history.series_figure(snapshot, View(), series, snapshot.shown_at(series.id, commit))
        figure["layout"]["dragmode"] = False
        chart = blocks.chart(str(series.id), figure, f"{metric_title(series)} over commits", 280)
        histories.append(blocks.card(chart, title=metric_title(series), note=snapshot.captions.of(series)))
    cards = [alert_card(snapshot, None, alert, alert.shifts) for alert in alerts[:_MAX_ALERTS]]
    which = f"each of the worst {_MAX_HISTORIES} alerts" if len(alerts) > _MAX_HISTORIES else "each alert"
    charts = [blocks.section("Their histories", f"The leading series of {which}."), blocks.columns(histories)]
    return [blocks.section("Open alerts", note), *cards, *left_out, *charts]


def _newest_comparison(snapshot: Snapshot) -> list[Node]:
    pair = compare.chosen_pair(snapshot, View())
    if pair is None or pair[0] == pair[1]:
        return []
    comparison = snapshot.comparison(*pair)
    rows = [row for row in comparison.rows if row.verdict not in (Verdict.UNCHANGED, Verdict.ADDED, Verdict.REMOVED)]
    count = len(comparison.rows) - len(rows)
    note = (
        f"The table leaves out {counted(count, 'series')}: unchanged, or measured on one side only." if count else None
    )
    return [
        blocks.section("The newest commit against the one before", note),
        *compare.summary(snapshot, comparison, is_live=False),
        plain_table(compare.comparison_table(snapshot, None, comparison, rows), _MAX_ROWS),
    ]


def _latest_results(snapshot: Snapshot) -> list[Node]:
    sweep = scaling.choose_sweep(snapshot, View())
    everything = plain_table(history.series_table(snapshot, None), _MAX_ROWS)
    if sweep is None or not sweep.points or not sweep.axes:
        return [blocks.section("Latest results"), everything]
    cards = [
        card for axis in sweep.axes[:2] for card in scaling.charts(snapshot, sweep, None, axis, sweep.leading_metrics)
    ]
    return [
        blocks.section("Latest results", scaling.describe_sweep(sweep)),
        blocks.columns(cards),
        plain_table(scaling.cells_table(sweep, None), _MAX_ROWS),
        *scaling.effects(sweep),
        html.Details([html.Summary("All series"), everything]),
    ]


def _unfinished_cells(snapshot: Snapshot) -> list[Node]:
    """Of the newest commit, and of the last run where that went wrong at another."""
    store, health, parts = snapshot.store, overview.health_of(snapshot), []
    groups = [
        (run, overview.newest_cells(snapshot))
        for tip in store.measured[-1:]
        for run in store.runs(store.run_ids[tip.hash], limit=1)
    ]
    if health and ((run := health.telling_run).working_tree or [run.commit] != store.measured[-1:]):
        groups.append((run, snapshot.cell_outcomes(run)))
    for run, cells in groups:
        if outcomes := [one for one in cells if one.status in (Status.FAILED, None)]:
            table = plain_table(runs.cells_of_run(snapshot, run, outcomes), _MAX_ROWS)
            title = f"Cells that did not finish at {run.commit.short}" + ", with uncommitted edits" * run.working_tree
            parts += [blocks.section(title), table, *runs.error_cards(outcomes)]
    return parts
