"""Each run, and how its cells fared."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

import dash_mantine_components as dmc
from dash import html

from longwatch.dashboard.pages.overview import health_of
from longwatch.dashboard.pages.selection import in_other_projects
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table, params_entry
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.errors import ResultsError
from longwatch.results.params import is_number, told_apart
from longwatch.results.records import Cell, CellOutcome, Run, RunStatus, Status
from longwatch.results.text import reason_summary
from longwatch.results.wording import ago, day, describe, joined, minute, shorten, size, span, split_shared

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
    *(Column(name, hidden=True) for name in ("commit", "machine", "environment")),
)


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Runs", "What each run measured, and what it did not.")
    ids, commit = _run_ids(snapshot, view), snapshot.commit(view.get("commit"))
    if not ids and commit:
        everything = blocks.link_button("All runs", view.link("runs"))
        return [top, blocks.empty_state(f"{commit.short} was never measured", "Other commits were.", everything)]
    if not ids:
        return [top, blocks.empty_state("No runs yet", blocks.with_code("Start one with `longwatch run`."))]
    chosen = _chosen_id(snapshot, view, ids)
    shown, pages = controls.paginate(
        view, "page", len(ids), _RUNS_A_PAGE, ids.index(chosen or ids[0]) // _RUNS_A_PAGE + 1
    )
    listed = snapshot.store.runs(ids[shown])
    places = split_shared([joined(one.source, one.machine.name, one.environment) for one in listed])[1]
    items = [_item(snapshot, view, one, place, one.id == chosen) for one, place in zip(listed, places, strict=True)]
    choose = controls.commit_select(
        "commit", "Commit", snapshot.store.commits, commit, resets="run", blank="All commits"
    )
    side = html.Div(
        [choose, html.Nav(items, className="card run-list", **{"aria-label": "Runs"}), pages], className="stack"
    )
    if chosen is None:
        missing = f"There is no run {view.get('run')} {f'at {commit.short}' if commit else 'in this project'}"
        details = [
            *in_other_projects(snapshot, view, lambda store: view.number("run") in store.run_machines),
            blocks.empty_state(missing, "Choose one from the list.", tone="warning"),
        ]
    else:
        details = _details(snapshot, view, snapshot.store.runs([chosen])[0])
    return [top, html.Div([side, html.Div(details, className="stack")], className="split")]


def table(snapshot: Snapshot, view: View) -> Table:
    if not (ids := _run_ids(snapshot, view)):
        return Table(_COLUMNS, ())
    if (chosen := _chosen_id(snapshot, view, ids)) is None:
        raise ResultsError(f"there is no run {view.get('run')!r}; the Runs page lists them")
    run = snapshot.store.runs([chosen])[0]
    return cells_of_run(snapshot, run, snapshot.cell_outcomes(run), view.get("show"))


def cells_of_run(snapshot: Snapshot, run: Run, outcomes: Sequence[CellOutcome], only: str = "") -> Table:
    order = list(_STATES)
    chosen = [one for one in outcomes if only not in _STATES or _state(run, one) == only]
    captions = _captions(snapshot, [one.cell for one in outcomes])
    rows = [
        {
            "status": tables.tag_entry(_state(run, one)),
            "benchmark": Entry(one.cell.suite),
            "params": params_entry(one.cell.params, captions[one.cell]),
            "reason": Entry(one.reason, _reason(run, one)),
            "commit": Entry(run.commit.hash),
            "machine": Entry(run.machine.name),
            "environment": Entry(run.environment),
        }
        for one in sorted(chosen, key=lambda one: order.index(_state(run, one)))
    ]
    return Table(_COLUMNS, rows)


def _captions(snapshot: Snapshot, cells: Sequence[Cell]) -> dict[Cell, str]:
    suites: dict[str, dict[Cell, str]] = defaultdict(dict)
    for cell in cells:
        suites[cell.suite][cell] = snapshot.captions.of_cell(cell) or describe(cell.params)
    params = {cell: cell.params for cell in cells}
    return {cell: text for own in suites.values() for cell, text in told_apart(own, params).items()}


def _run_ids(snapshot: Snapshot, view: View) -> list[int]:
    """Newest first."""
    if commit := snapshot.commit(view.get("commit")):
        return snapshot.store.run_ids.get(commit.hash, [])[::-1]
    return list(snapshot.store.run_machines)[::-1]


def _chosen_id(snapshot: Snapshot, view: View, ids: Sequence[int]) -> int | None:
    """By default the newest run, unless another of its command went wrong: a range ends with its oldest commit."""
    if view.get("run"):
        return wanted if (wanted := view.number("run")) in ids else None
    health = None if view.get("commit") else health_of(snapshot)
    failed = health.telling_run.id if health and health.state == Status.FAILED else None
    return failed if failed in ids else ids[0]


def _state(run: Run, outcome: CellOutcome) -> str:
    if outcome.status is None:
        return "pending" if run.status is RunStatus.RUNNING else "missing"
    return "done" if outcome.status is Status.OK else outcome.status.value


def _reason(run: Run, outcome: CellOutcome) -> str:
    if _state(run, outcome) == "missing":
        return "the run stopped before this cell" if run.status is RunStatus.INCOMPLETE else "no result was stored"
    return reason_summary(outcome.reason) if outcome.reason else ""


def _item(snapshot: Snapshot, view: View, run: Run, place: str, is_chosen: bool) -> Node:
    when = ago(run.started_at, datetime.now(UTC)) if run.started_at else day(run.commit.date)
    part = joined(run.profile, run.jobs and f"jobs {run.jobs}", run.shard)
    about = joined(f"Run {run.id}", when, "uncommitted edits" * run.working_tree, part, place)
    parts = [
        html.Span(run.commit.short, className="hash"),
        _run_tag(snapshot, run),
        html.B(run.commit.subject),
        html.Small(about),
    ]
    href = view.changed(run=run.id, show=None, q=None, page=None, rows=None)
    return html.A(parts, href=href, **{"aria-current": "true" if is_chosen else "false"})


def _run_tag(snapshot: Snapshot, run: Run) -> Node:
    """A run that came to its end is green only if its results are."""
    if run.status is not RunStatus.COMPLETE:
        return blocks.tag(run.status)
    counts = Counter(one.status for one in snapshot.cell_outcomes(run))
    if counts[Status.FAILED]:
        return blocks.tag("failed", "Failures")
    if counts[None]:
        return blocks.tag("missing", "Cells missing")
    return blocks.tag(run.status) if counts[Status.OK] else blocks.tag("missing", "Nothing measured")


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
    about = [blocks.commit_link(run.commit), " ", _run_tag(snapshot, run)]
    offered = {one: one.capitalize() for one in _STATES if counts[one] or one == view.get("show")}
    show = controls.filter_menu(view, "show", "Status", {"all": "All cells", **offered})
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
    cards = [
        blocks.card(
            html.Pre(shorten(reason, _MAX_REASON_LENGTH), tabIndex=0),
            title=f"{cell.suite} failed",
            note=describe(cell.params),
        )
        for reason, cell in list(failures.items())[:_MAX_REASONS]
    ]
    rest = f"The whole text is shown for {_MAX_REASONS} of {len(failures):,} errors. The CSV of the run has them all."
    return cards + [html.P(rest, className="muted small")] * (len(failures) > _MAX_REASONS)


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
    # Only a run of a whole range tells their numbers: any other may have left lengths out.
    ends = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", run.jobs)
    first = int(ends[1]) if ends and int(ends[2]) - int(ends[1]) == len(lengths) else None
    jobs = [
        html.Div(
            [
                None if first is None else html.Small(f"Job {first + index}"),
                html.B(f"{size(length)} tokens"),
                *(blocks.tag(state, f"{counts[state]} {state}") for state in _STATES if counts[state]),
            ]
        )
        for index, (length, counts) in enumerate(sorted(lengths.items()))
    ]
    return blocks.card(html.Div(jobs, className="jobs"), title=f"Jobs {run.jobs}" if run.jobs else "By length")
