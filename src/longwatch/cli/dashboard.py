"""`longwatch dashboard` and `longwatch report`."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Option

from longwatch.cli.options import Db, Project
from longwatch.cli.settings import warn_of_patterns
from longwatch.results.errors import ResultsError

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8050

StaleAfter = Annotated[
    int, Option(metavar="HOURS", min=1, max=1_000_000, help="Warn when the last run is older than this.")
]


def dashboard(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Beyond this machine, it is read-only unless LONGWATCH_TOKEN is set.")
    ] = DEFAULT_HOST,
    port: Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 takes a free one.")] = DEFAULT_PORT,
    prefix: Annotated[str, Option(metavar="PATH", help="Serve under this path, such as /perf behind a proxy.")] = "/",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A proxy's public host name. May be repeated.")
    ] = None,
    stale_after: StaleAfter = 36,
    project: Project = None,
    db: Db = None,
) -> None:
    """Serve the dashboard: regressions, histories, scaling, comparisons and runs."""
    from longwatch.dashboard.server import serve
    from longwatch.dashboard.snapshot import SnapshotCache
    from longwatch.measure.console import say
    from longwatch.results.settings import Settings

    parts = [part for part in prefix.split("/") if part]
    if not all(re.fullmatch(r"[\w~-][\w.~-]*", part, re.ASCII) for part in parts):
        raise ResultsError(f"--prefix {prefix!r} is not a plain URL path; give one such as /perf")
    snapshots = SnapshotCache(db, project, Settings.load(), timedelta(hours=stale_after))
    warn_of_patterns(db)
    serve(snapshots, host, port, "/".join(["", *parts, ""]), allow_host or (), say)


def report(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.html", help="The file to write.")],
    stale_after: StaleAfter = 36,
    project: Project = None,
    db: Db = None,
) -> None:
    """Write the alerts, the newest comparison and the latest results as one HTML file that needs nothing else."""
    from longwatch.dashboard.snapshot import Snapshot
    from longwatch.measure.console import say
    from longwatch.results.settings import Settings
    from longwatch.results.store.revisions import open_branch

    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise ResultsError(f"--output {str(output)!r} is not the name of an HTML file; give one such as report.html")
    snapshot = Snapshot(open_branch(db, project, None), Settings.load(), timedelta(hours=stale_after))
    warn_of_patterns(snapshot.store.database)

    from longwatch.dashboard.report import write_report  # Late, so that bad input need not wait for Dash.

    write_report(snapshot, output)
    say(f"Wrote {output}.")
