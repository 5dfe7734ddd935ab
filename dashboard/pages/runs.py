"""Each run, and how its cells fared."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

import dash_mantine_components as dmc
from dash import html

from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table, params_entry
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.errors import ResultsError
from longwatch.results.params import is_number
from longwatch.results.records import CellOutcome, Run, RunStatus, Status
from longwatch.results.text import reason_summary
from longwatch.results.wording import ago, day, describe, joined, minute, shorten, size, span

_RUNS_A_PAGE = 8
_MAX_REASONS = 3
_MAX_REASON_LENGTH = 20_000
# The worst first, each with its colour in the progress bar.
_STATES = {"failed": "broken", "missing": "warning", "pending": "track", "skipped": "plain", "done": "good"}
_COLUMNS = (
    Column("status", "Status"),
    Column("benchmark", "Benchmark"),
    Column("params", "Configuration"),
    Column("reason", "Reason"),
)


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Runs", "What each run measured, and what it did not.")
    ids = _run_ids(snapshot, view)
    if not ids:
        return [top, blocks.empty_state("No runs yet", blocks.with_code("Start one with `longwatch run`."))]
    run = _chosen(snapshot, view, ids)
    shown, pages = controls.paginate(view, "page", len(ids), _RUNS_A_PAGE, ids.index(run.id) // _RUNS_A_PAGE + 1)
    runs = snapshot.store.runs(ids[shown])
    counts = snapshot.store.run_counts(ids[shown])
    items = [_item(view, one, counts[one.id][Status.FAILED] > 0, one.id == run.id) for one in runs]
    commits, commit = snapshot.store.commits, snapshot.commit(view.get("commit"))
    choose = controls.commit_select("commit", "Commit", commits, commit, resets="run", blank="All commits")
    side = html.Div(
        [choose, html.Nav(items, className="card run-list", **{"aria-label": "Runs"}), pages], className="stack"
    )
    return [top, html.Div([side, html.Div(_details(snapshot, view, run), className="stack")], className="split")]


def table(snapshot: Snapshot, view: View) -> Table:
    ids = _run_ids(snapshot, view)
    if not ids:
        return Table(_COLUMNS, ())
    run = _chosen(snapshot, view, ids)
    return cells_of_run(snapshot, run, snapshot.cell_outcomes(run), view.get("show"))


def cells_of_run(snapshot: Snapshot, run: Run, outcomes: Sequence[CellOutcome], only: str = "") -> Table:
    order = list(_STATES)
    chosen = [one for one in outcomes if _state(run, one) == only] or outcomes
    rows = [
        {
            "status": tables.tag_entry(_state(run, one)),
            "benchmark": Entry(one.cell.suite),
            "params": params_entry(one.cell.params, snapshot.captions.of_cell(one.cell) or describe(one.cell.params)),
            "reason": Entry(one.reason, _reason(run, one)),
        }
        for one in sorted(chosen, key=lambda one: order.index(_state(run, one)))
    ]
    return Table(_COLUMNS, rows)


def _run_ids(snapshot: Snapshot, view: View) -> list[int]:
    """Newest first."""
    if commit := snapshot.commit(view.get("commit")):
        return snapshot.store.run_ids.get(commit.hash, [])[::-1]
    return list(snapshot.store.run_machines)[::-1]


def _chosen(snapshot: Snapshot, view: View, ids: Sequence[int]) -> Run:
    wanted = view.number("run") if view.get("run") else ids[0]
    if wanted is None or wanted not in ids:
        raise ResultsError(f"there is no run {view.get('run')!r} here; choose one from the list")
    return snapshot.store.runs([wanted])[0]


def _state(run: Run, outcome: CellOutcome) -> str:
    if outcome.status is None:
        return "pending" if run.status is RunStatus.RUNNING else "missing"
    return "done" if outcome.status is Status.OK else outcome.status.value


def _reason(run: Run, outcome: CellOutcome) -> str:
    if _state(run, outcome) == "missing":
        return "the run stopped before this cell" if run.status is RunStatus.INCOMPLETE else "no result was stored"
    return reason_summary(outcome.reason) if outcome.reason else ""


def _item(view: View, run: Run, has_failures: bool, is_chosen: bool) -> Node:
    when = ago(run.started_at, datetime.now(UTC)) if run.started_at else day(run.commit.date)
    about = joined(when, run.profile, run.jobs and f"jobs {run.jobs}", run.shard)
    state = (
        blocks.tag("failed", "Failures")
        if has_failures and run.status is RunStatus.COMPLETE
        else blocks.tag(run.status)
    )
    parts = [html.Span(run.commit.short, className="hash"), state, html.B(run.commit.subject), html.Small(about)]
    href = view.changed(run=run.id, show=None, q=None, page=None, rows=None)
    return html.A(parts, href=href, **{"aria-current": "true" if is_chosen else "false"})


def _details(snapshot: Snapshot, view: View, run: Run) -> list[Node]:
    outcomes = snapshot.cell_outcomes(run)
    counts = Counter(_state(run, one) for one in outcomes)
    states = [state for state in _STATES if counts[state]]
    bar = dmc.ProgressRoot(
        [
            dmc.ProgressSection(
                value=100 * counts[state] / len(outcomes), color=f"var(--{_STATES[state]})", withAria=False
            )
            for state in reversed(states)
        ],
        size="md",
    )
    tags = html.Div([blocks.tag(state, f"{counts[state]:,} {state}") for state in reversed(states)], className="tags")
    about = [blocks.commit_link(run.commit), " ", blocks.tag(run.status)]
    show = controls.filter_menu(
        view, "show", "Status", {"all": "All cells"} | {one: one.capitalize() for one in states}
    )
    return [
        blocks.card(bar, tags, _facts(run), title=run.commit.subject or f"Run {run.id}", note=about),
        _jobs(run, outcomes),
        controls.toolbar(*controls.table_tools(view, "Search cells", show)),
        tables.grid(view, cells_of_run(snapshot, run, outcomes, view.get("show"))) if outcomes else None,
        *error_cards(outcomes),
    ]


def error_cards(outcomes: Sequence[CellOutcome]) -> list[Node]:
    """The whole text of the first few distinct failures."""
    failures = {one.reason: one.cell for one in outcomes if one.status is Status.FAILED and "\n" in one.reason.strip()}
    return [
        blocks.card(
            html.Pre(shorten(reason, _MAX_REASON_LENGTH), tabIndex=0),
            title=f"{cell.suite} failed",
            note=describe(cell.params),
        )
        for reason, cell in list(failures.items())[:_MAX_REASONS]
    ]


def _facts(run: Run) -> Node:
    took = span(run.finished_at - run.started_at) if run.finished_at and run.started_at else None
    checkout = "the working tree, so it stays out of the history" if run.working_tree else "had uncommitted edits"
    return blocks.facts(
        [
            ("Started", minute(run.started_at)),
            ("Took", took),
            ("Machine", joined(run.machine.name, run.environment)),
            ("Source", joined(run.source, run.profile and f"profile {run.profile}")),
            ("Jobs", run.jobs),
            ("Shard", run.shard),
            ("Checkout", checkout if run.dirty or run.working_tree else None),
        ]
    )


def _jobs(run: Run, outcomes: Sequence[CellOutcome]) -> Node:
    """A job is one of the profile's context lengths, and `--jobs A-B` runs a slice of them."""
    lengths: dict[float, Counter[str]] = defaultdict(Counter)
    for one in outcomes:
        if is_number(length := one.cell.params.get("context_length")):
            lengths[length][_state(run, one)] += 1
    if not lengths:
        return None
    start = run.jobs.partition("-")[0]
    jobs = [
        html.Div(
            [
                html.Small(f"Job {number}"),
                html.B(f"{size(length)} tokens"),
                *(blocks.tag(state, f"{counts[state]} {state}") for state in _STATES if counts[state]),
            ]
        )
        for number, (length, counts) in enumerate(sorted(lengths.items()), int(start) if start.isdecimal() else 0)
    ]
    return blocks.card(html.Div(jobs, className="jobs"), title=f"Jobs {run.jobs}".strip())
