"""`longwatch explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longwatch.cli.options import Db, Jobs, Model, Pins, Profile, ShortFormat, TableOrJson


def explain(
    base: Annotated[str, Argument(metavar="BASE", help="Any git revision, or BASE...HEAD for the merge base.")],
    bench: Annotated[
        str, Option("--bench", "-b", metavar="REGEX", help="A latency or memory. Of several, the one that grew most.")
    ],
    head: Annotated[str | None, Argument(metavar="[HEAD]", help="Default: HEAD. WORKTREE is the working tree.")] = None,
    output_format: ShortFormat = TableOrJson.TABLE,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.html", dir_okay=False, help="Also write a flame graph.")
    ] = None,
    profile: Profile = None,
    model: Model = None,
    jobs: Jobs = None,
    pins: Pins = None,
    db: Db = None,
) -> None:
    """Profile two commits on one cell, and list the functions and lines that grew most."""
    from longwatch.measure.explain.commands import explain_commits
    from longwatch.measure.runner.options import RunOptions
    from longwatch.results.reports.hotspots import render_hotspots

    options = RunOptions.from_flags(bench, profile=profile, model=model, jobs=jobs, pins=pins, db=db)
    hotspots = explain_commits(options, base, head)
    print(render_hotspots(hotspots, output_format))
    if output:
        from longwatch.dashboard.report import write_flame_graph

        write_flame_graph(hotspots, output)
