"""`longwatch regressions`, and the commands that act on its alerts."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import (
    Bench,
    Db,
    Format,
    Jobs,
    MachineName,
    Model,
    Pins,
    Profile,
    Project,
    ReportFormat,
    ShowAll,
    Threshold,
)
from longwatch.cli.settings import warn_of_patterns
from longwatch.results.errors import ResultsError
from longwatch.results.text import one_line

Branch = Annotated[
    str | None,
    Option(
        metavar="REVISION",
        help="The branch to follow. Default: the current one if it has results, or else main.",
    ),
]
AlertCommit = Annotated[str, Argument(metavar="COMMIT", help="The commit that the alert names.")]
Note = Annotated[str, Option(metavar="TEXT", help="Why, for whoever reads the alert next.")]
Kinds = Annotated[
    list[str] | None,
    Option(
        "--kind", metavar="KIND", help="Only this kind, such as memory or failure. Repeat it for more. Default: all."
    ),
]
Confirm = Annotated[
    bool, Option("--confirm", help="First measure each open alert's commits side by side, to prove or refute it.")
]
TimeBudget = Annotated[
    str | None, Option(metavar="TIME", help="Stop confirming after this long, such as 30m. The worst alerts go first.")
]

_SERIES_WORTH_A_BAR = 200


def regressions(
    bench: Bench = None,
    threshold: Threshold = None,
    branch: Branch = None,
    output_format: Format = ReportFormat.TABLE,
    show_all: ShowAll = False,
    project: Project = None,
    db: Db = None,
    confirm: Confirm = False,
    time_budget: TimeBudget = None,
    profile: Profile = None,
    model: Model = None,
    jobs: Jobs = None,
    machine: MachineName = None,
    pins: Pins = None,
) -> None:
    """List the regressions in the history. Exits 1 while a confirmed one is open."""
    from longwatch.results.alerts import explain_alert, find_regressions
    from longwatch.results.reports.regressions import render_regressions
    from longwatch.results.reports.summaries import AlertSummaries
    from longwatch.results.settings import Settings
    from longwatch.results.store.commands import Commands
    from longwatch.results.store.revisions import open_branch

    if time_budget and not confirm:
        raise ResultsError("--time-budget limits the measuring that --confirm does; add --confirm, or leave it out")
    settings = Settings.load(threshold=threshold)
    store = open_branch(db, project, branch)
    warn_of_patterns(store.database)
    found = find_regressions(store, settings, bench=bench, progress=_progress)
    if not found.num_series:
        raise ResultsError(f"nothing to judge: project {store.project} has no measurements that can alert")
    if confirm:
        from longwatch.measure.confirm.run import confirm_alerts
        from longwatch.measure.runner.options import RunOptions

        selection = {"profile": profile, "model": model, "jobs": jobs, "machine": machine, "pins": pins}
        options = RunOptions.from_flags(None, time_budget=time_budget, db=db, **selection)
        notes = confirm_alerts(store, options, settings, bench)
        store = store.reopened()
        found = find_regressions(store, settings, bench=bench)
        found = replace(found, notes=(*found.notes, *notes))
    commands = Commands.of(store, threshold=threshold, branch=branch)
    summaries = AlertSummaries(store, commands, is_whole=not bench and threshold is None)
    print(
        render_regressions(found, partial(explain_alert, store), output_format, show_all=show_all, summaries=summaries)
    )
    raise Exit(found.exit_code)


def accept(
    commit: AlertCommit,
    note: Note = "",
    branch: Branch = None,
    project: Project = None,
    db: Db = None,
    kinds: Kinds = None,
) -> None:
    """Accept an alert at its present size, so that it no longer fails `regressions`."""
    _decide(db, project, branch, commit, note, kinds, accepted=True)


def reopen(
    commit: AlertCommit,
    note: Note = "",
    branch: Branch = None,
    project: Project = None,
    db: Db = None,
    kinds: Kinds = None,
) -> None:
    """Reopen an accepted alert."""
    _decide(db, project, branch, commit, note, kinds, accepted=False)


def notify(
    suspected: Annotated[bool, Option("--suspected", help="Send an alert before it is confirmed.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the messages that are due, and send none.")] = False,
    project: Project = None,
    db: Db = None,
) -> None:
    """Post each new or grown alert, once, to the webhook in LONGWATCH_WEBHOOK_URL. Without one it does nothing."""
    from longwatch.results.reports.webhook import due_messages, send_due

    warn_of_patterns(db)
    if dry_run:
        for message in due_messages(db, project, suspected=suspected):
            print(json.dumps(message))
    else:
        send_due(db, project, lambda line: print(one_line(line), file=sys.stderr), suspected=suspected)


def _decide(
    db: str | None, project: str | None, branch: str | None, commit: str, note: str, kinds: Kinds, *, accepted: bool
) -> None:
    from longwatch.results.alerts.grouping import find_alert
    from longwatch.results.alerts.triage import decide
    from longwatch.results.reports.regressions import describe_kinds
    from longwatch.results.store.revisions import open_branch

    store = open_branch(db, project, branch)
    warn_of_patterns(store.database)
    alert = find_alert(store, commit, _progress)
    decision = decide(store, alert, accepted=accepted, note=note, kinds=[kind.lower() for kind in kinds or ()])
    done = "Accepted" if accepted else "Reopened"
    lines = [f"{done} the alert at {alert.commit.short} ({len(decision.series_ids)} series)."]
    lines.append(f"This covers {describe_kinds(decision.sizes or ())}.")
    print(*map(one_line, lines), file=sys.stderr)


def _progress(series_ids: Sequence[int]) -> Iterable[int]:
    if len(series_ids) < _SERIES_WORTH_A_BAR:
        return series_ids
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    console.print(f"Analysing {len(series_ids)} series that have new results")
    return track(series_ids, "", console=console, transient=True, disable=not console.is_terminal)
