"""How things stand: the last run's health, and what it measured."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from dash import html

from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node
from longwatch.dashboard.widgets.blocks import notice, tag, tile, tiles, with_code
from longwatch.results.alerts.health import Health, check_health, commit_outcomes
from longwatch.results.records import CellOutcome, Run, RunStatus, Status
from longwatch.results.reports.patterns import pattern_warnings
from longwatch.results.text import counted
from longwatch.results.wording import ago, day, minute, span

_MAX_MACHINE_NOTES = 2
_MAX_COMMITS = 3


def health_of(snapshot: Snapshot) -> Health | None:
    """Not remembered: a run ends or dies, and a history grows stale, with no new result."""
    return check_health(snapshot.store, snapshot.stale_after)


def newest_cells(snapshot: Snapshot) -> list[CellOutcome]:
    """Of the branch's newest measured commit, which need not be the one that was measured last."""
    store = snapshot.store
    return snapshot.remember(
        "newest cells", lambda: commit_outcomes(store, store.measured[-1]) if store.measured else []
    )


def status(snapshot: Snapshot, view: View | None) -> list[Node]:
    """Warnings, then a row of tiles. Without a view they are for the report, which is read at an unknown time."""
    health, now, store = health_of(snapshot), datetime.now(UTC), snapshot.store
    if health is None:
        return []
    seen, opened = health.last_seen, [alert for alert in snapshot.regressions.alerts if alert.state.is_open]
    categories = Counter(category for alert in opened for category in alert.categories)
    commits = {run.commit.short for run in health.runs}
    extent = (
        html.Span(min(commits), className="hash") if len(commits) == 1 else html.Span(counted(len(commits), "commit"))
    )
    row = tiles(
        tile(
            "Open alerts",
            f"{len(opened):,}",
            " · ".join(f"{count} {category}" for category, count in categories.most_common()) or "Nothing to triage",
        ),
        tile(
            "Last run",
            (ago(seen, now).capitalize() if view else day(seen)) if seen else "Undated",
            [tag("missing", "Nothing measured") if health.state == "empty" else tag(health.state), " ", extent],
            view.link("runs", run=health.telling_run.id) if view else None,
        ),
        _cells_tile(snapshot, view, health),
        tile(
            "Tracked",
            counted(len(store.measured), "commit"),
            counted(len(store.series), "series"),
            view.link("history") if view else None,
        ),
    )
    unmatched = snapshot.remember("patterns", lambda: pattern_warnings(snapshot.settings, store.database))
    return [
        *(notice(with_code(text), "warning") for text in _warnings(snapshot, health, now)),
        *(notice(text, "warning") for text in unmatched),
        row,
    ]


def is_all_well(snapshot: Snapshot) -> bool:
    """Whether having no open alert deserves a green tick."""
    health = health_of(snapshot)
    is_sound = health is not None and health.state == RunStatus.COMPLETE and not health.is_stale
    is_whole = all(one.status in (Status.OK, Status.SKIPPED) for one in newest_cells(snapshot))
    return is_sound and is_whole and snapshot.regressions.num_commits > 1 and not snapshot.regressions.notes


def notes(snapshot: Snapshot) -> list[Node]:
    """What the alerts leave out."""
    regressions, position = snapshot.regressions, snapshot.store.line_position
    changes = [str(one) for one in sorted(regressions.machine_changes, key=lambda one: -position[one.commit.hash])]
    if (count := len(changes) - _MAX_MACHINE_NOTES) > 0:
        changes[_MAX_MACHINE_NOTES:] = [f"Not shown: {counted(count, 'earlier change')} of a machine's speed."]
    if regressions.line_notes:
        changes.append(" ".join(regressions.line_notes))
    return [*(notice(with_code(note), "warning") for note in regressions.notes), *map(notice, map(with_code, changes))]


def _cells_tile(snapshot: Snapshot, view: View | None, health: Health) -> Node:
    store = snapshot.store
    if not store.measured:
        return tile("Cells at the newest commit", "None", "No commit is measured yet")
    tip, cells = store.measured[-1], Counter(outcome.status for outcome in newest_cells(snapshot))
    is_going = any(run.status is RunStatus.RUNNING and run.commit == tip for run in health.runs)
    words = {Status.FAILED: "failed", Status.SKIPPED: "skipped", None: "to go" if is_going else "not measured"}
    trouble = " · ".join(f"{cells[one]:,} {word}" for one, word in words.items() if cells[one])
    detail = (
        tag("failed", trouble) if cells[Status.FAILED] else trouble or ("None failed" if cells else "None measured")
    )
    return tile(
        "Cells at the newest commit",
        f"{cells[Status.OK]:,} of {cells.total():,} done",
        [detail, " at ", html.Span(tip.short, className="hash")],
        view.link("runs", run=store.run_ids[tip.hash][-1]) if view else None,
    )


def _warnings(snapshot: Snapshot, health: Health, now: datetime) -> Iterator[str]:
    if health.is_stale and health.last_seen:
        remedy = "Check the job that runs `longwatch run` or `longwatch import`."
        yield f"Stale: no run for {span(now - health.last_seen)}, since {minute(health.last_seen)}. {remedy}"
    if failed := [run for run in reversed(health.runs) if run.id in health.failures]:
        where = ", ".join(_place(run) for run in failed[:_MAX_COMMITS])
        where += f" and {counted(count, 'more commit')}" if (count := len(failed) - _MAX_COMMITS) > 0 else ""
        yield f"In the last run, {counted(len(set().union(*health.failures.values())), 'cell')} failed at {where}."
    elif health.state == "empty":
        yield "The last run measured nothing: it had no cells, or skipped them all."
    if stopped := [run for run in health.runs if run.status is RunStatus.INCOMPLETE]:
        remedy = " To measure the rest, repeat it as `longwatch run --resume`, with the arguments that it had."
        yield f"The last run stopped before its end, at {_place(stopped[0])}." + remedy * (stopped[0].source == "asv")


def _place(run: Run) -> str:
    return ("the working tree on " * run.working_tree + run.commit.short).replace("`", "'")
