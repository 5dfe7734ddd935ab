"""`longwatch regressions`, and the two commands that triage its alerts."""

import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Bench, Db, Format, Project, ReportFormat, ShowAll, Threshold
from longwatch.results.errors import ResultsError

if TYPE_CHECKING:
    from longwatch.results.store import Store

Branch = Annotated[
    str | None, Option(metavar="REVISION", help="The branch to follow. Default: the one last measured from.")
]
AlertCommit = Annotated[str, Argument(metavar="COMMIT", help="The commit that the alert names.")]
Note = Annotated[str, Option(metavar="TEXT", help="Why, for whoever reads the alert next.")]

_SERIES_WORTH_A_BAR = 200


def regressions(
    bench: Bench = None,
    threshold: Threshold = None,
    branch: Branch = None,
    output_format: Format = ReportFormat.TABLE,
    show_all: ShowAll = False,
    project: Project = None,
    db: Db = None,
) -> None:
    """List the regressions in the history. Exits 1 while a confirmed one is open."""
    from longwatch.results.alerts import explain_alert, find_regressions
    from longwatch.results.reports.regressions import render_regressions
    from longwatch.results.settings import Settings

    settings = Settings.load(threshold=threshold)
    store = _open(db, project, branch)
    found = find_regressions(store, settings, bench=bench, progress=_progress)
    if not found.num_series:
        raise ResultsError(f"nothing to judge: project {store.project} has no measurements that can alert")
    print(render_regressions(found, partial(explain_alert, store), output_format, show_all=show_all))
    raise Exit(found.exit_code)


def accept(commit: AlertCommit, note: Note = "", branch: Branch = None, project: Project = None, db: Db = None) -> None:
    """Accept an alert, so that it no longer fails `regressions`."""
    _decide(_open(db, project, branch), commit, True, note)


def reopen(commit: AlertCommit, note: Note = "", branch: Branch = None, project: Project = None, db: Db = None) -> None:
    """Reopen an accepted alert."""
    _decide(_open(db, project, branch), commit, False, note)


def _open(db: str | None, project: str | None, branch: str | None) -> "Store":
    from longwatch.results.store import Store
    from longwatch.results.store.revisions import project_repository, resolve

    store = Store.open(db, project)
    if branch is None:
        return store
    tip = resolve(store, branch, project_repository(store))
    if tip.hash not in store.ancestry.commits:
        raise ResultsError(f"no results for {tip.short}; give --branch the newest measured commit of that branch")
    return Store(store.database, store.project, tip.hash)


def _decide(store: "Store", revision: str, accepted: bool, note: str) -> None:
    from longwatch.results.alerts import find_regressions
    from longwatch.results.alerts.triage import decide
    from longwatch.results.reports.text import one_line
    from longwatch.results.settings import Settings
    from longwatch.results.store.revisions import project_repository, resolve

    commit = resolve(store, revision, project_repository(store))
    alerts = find_regressions(store, Settings.load(), progress=_progress).alerts
    alert = next((alert for alert in alerts if alert.commit.hash == commit.hash), None)
    if alert is None:
        raise ResultsError(f"there is no alert at {commit.short}; `longwatch regressions` lists them")
    decide(store, alert, accepted=accepted, note=note)
    done = "Accepted" if accepted else "Reopened"
    print(one_line(f"{done} the alert at {commit.short} ({len(alert.shifts)} series)."), file=sys.stderr)


def _progress(series_ids: Sequence[int]) -> Iterable[int]:
    if len(series_ids) < _SERIES_WORTH_A_BAR:
        return series_ids
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    console.print(f"Analysing {len(series_ids)} series that have new results")
    return track(series_ids, "", console=console, transient=True, disable=not console.is_terminal)
