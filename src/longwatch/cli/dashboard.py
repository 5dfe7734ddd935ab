"""`longwatch dashboard` and `longwatch report`."""

import gc
import os
import re
import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Option

from longwatch.cli.options import Db, Project
from longwatch.results.errors import NoResultsError, ResultsError

StaleAfter = Annotated[
    int, Option(metavar="HOURS", min=1, max=1_000_000, help="Warn when the last run is older than this.")
]


def dashboard(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Beyond this machine, it is read-only unless LONGWATCH_TOKEN is set.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 takes a free one.")] = 8050,
    prefix: Annotated[str, Option(metavar="PATH", help="Serve under this path, such as /perf behind a proxy.")] = "/",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A proxy's public host name. May be repeated.")
    ] = None,
    stale_after: StaleAfter = 36,
    project: Project = None,
    db: Db = None,
) -> None:
    """Serve the dashboard: regressions, histories, scaling, comparisons and runs."""
    from longwatch.dashboard.access import TOKEN_VARIABLE, Access
    from longwatch.dashboard.server import address_of, build_server, listen
    from longwatch.dashboard.snapshot import Source
    from longwatch.results.settings import Settings

    parts = [part for part in prefix.split("/") if part]
    if not all(re.fullmatch(r"[\w~-][\w.~-]*", part, re.ASCII) for part in parts):
        raise ResultsError(f"--prefix {prefix!r} is not a plain URL path; give one such as /perf")
    prefix = "/".join(["", *parts, ""])
    source = Source(db, project, Settings.load(), timedelta(hours=stale_after))
    try:
        source.snapshot()
    except NoResultsError as error:
        print(f"longwatch: {error}", file=sys.stderr)

    with listen(host, port) as listener:
        from longwatch.dashboard.app import build_app, warm_up

        access = Access(listener.getsockname()[0], os.environ.get(TOKEN_VARIABLE, ""), tuple(allow_host or ()))
        server = build_server(build_app(source, access, prefix), listener)
        gc.freeze()  # Or the collector walks through every imported module in the middle of a request.
        threading.Thread(target=warm_up, args=[source], daemon=True).start()
        mode = f" It is read-only; set {TOKEN_VARIABLE} to allow triage." if access.read_only else ""
        print(f"The dashboard is at {address_of(listener, prefix)} (Ctrl-C stops it).{mode}", file=sys.stderr)
        server.run()


def report(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.html", help="The file to write.")],
    stale_after: StaleAfter = 36,
    project: Project = None,
    db: Db = None,
) -> None:
    """Write the alerts, the newest comparison and the latest results as one HTML file that needs nothing else."""
    from longwatch.dashboard.snapshot import Snapshot
    from longwatch.results.settings import Settings
    from longwatch.results.store import Store

    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise ResultsError(f"--output {str(output)!r} is not the name of an HTML file; give one such as report.html")
    snapshot = Snapshot(Store.open(db, project), Settings.load(), timedelta(hours=stale_after))

    from longwatch.dashboard.report import render_report

    page = render_report(snapshot)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ResultsError(f"cannot write {output}: {error.strerror}; name another file with --output") from error
    print(f"Wrote {output}.", file=sys.stderr)
