"""How things stand: the last run's health, and what it measured."""

from collections import Counter
from datetime import UTC, datetime

from dash import html

from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node
from longwatch.dashboard.widgets.blocks import notice, tag, tile, tiles, with_code
from longwatch.results.alerts.health import Health, check_health
from longwatch.results.records import RunStatus, Status
from longwatch.results.reports.patterns import pattern_warnings
from longwatch.results.text import counted
from longwatch.results.wording import ago, day, minute, span

_MAX_MACHINE_NOTES = 2


def status(snapshot: Snapshot, view: View | None) -> list[Node]:
    """Warnings, then a row of tiles. Without a view they are for the report, which is read at an unknown time."""
    health, now = check_health(snapshot.store, snapshot.stale_after), datetime.now(UTC)
    if health is None:
        return []
    run, seen, regressions = health.run, health.last_seen, snapshot.regressions
    opened = [alert for alert in regressions.alerts if alert.state.is_open]
    categories = Counter(category for alert in opened for category in alert.categories)
    cells = Counter(outcome.status for outcome in snapshot.cell_outcomes(run))
    words = {Status.FAILED: "failed", Status.SKIPPED: "skipped"}
    absent = "to go" if run.status is RunStatus.RUNNING else "missing"
    trouble = [f"{count:,} {words[one] if one else absent}" for one, count in cells.items() if one is not Status.OK]
    runs_link = view.link("runs", run=run.id) if view else None
    row = tiles(
        tile(
            "Open alerts",
            f"{len(opened):,}",
            " · ".join(f"{count} {category}" for category, count in categories.most_common()) or "Nothing to triage",
        ),
        tile(
            "Last run",
            (ago(seen, now).capitalize() if view else day(seen)) if seen else "Undated",
            [tag(run.status), " ", html.Span(run.commit.short, className="hash")],
            runs_link,
        ),
        tile(
            "Cells done in that run",
            f"{cells[Status.OK]:,} of {cells.total():,}",
            " · ".join(trouble) or "None failed",
            runs_link,
        ),
        tile(
            "Tracked",
            counted(len(snapshot.store.measured), "commit"),
            counted(len(snapshot.store.series), "series"),
            view.link("history") if view else None,
        ),
    )
    unmatched = snapshot.remember("patterns", lambda: pattern_warnings(snapshot.settings, snapshot.store.database))
    return [*_warnings(health, now), *(notice(text, "warning") for text in unmatched), row]


def machine_notes(snapshot: Snapshot) -> list[Node]:
    position = snapshot.store.line_position
    changes = sorted(snapshot.regressions.machine_changes, key=lambda change: -position[change.commit.hash])
    unjudged = [notice(with_code(note), "warning") for note in snapshot.regressions.notes[:_MAX_MACHINE_NOTES]]
    return [*(notice(str(change)) for change in changes[:_MAX_MACHINE_NOTES]), *unjudged]


def _warnings(health: Health, now: datetime) -> list[Node]:
    warnings = []
    if health.is_stale and health.last_seen:
        remedy = "Check the job that runs `longwatch run` or `longwatch import`."
        text = f"Stale: no run for {span(now - health.last_seen)}, since {minute(health.last_seen)}. {remedy}"
        warnings.append(notice(with_code(text), "warning"))
    if health.run.status is RunStatus.INCOMPLETE:
        text = "The last run stopped before its end. Measure the rest with `longwatch run --resume`."
        warnings.append(notice(with_code(text), "warning"))
    return warnings
