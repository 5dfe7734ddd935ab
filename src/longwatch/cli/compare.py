"""`longwatch compare`."""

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
    Shard,
    ShowAll,
    Threshold,
)
from longwatch.cli.settings import warn_of_patterns
from longwatch.results.errors import ResultsError


def compare(
    base: Annotated[str, Argument(metavar="BASE", help="Any git revision, or BASE...HEAD for the merge base.")],
    head: Annotated[
        str | None,
        Argument(
            metavar="[HEAD]", help="Default: HEAD. WORKTREE is the working tree with --run, and else its last run."
        ),
    ] = None,
    run: Annotated[bool, Option("--run", help="Measure both sides now, interleaved, and judge only that.")] = False,
    between: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=A,B",
            help="Compare two values of a parameter, or of machine, at the commit BASE. Repeatable.",
        ),
    ] = None,
    bench: Bench = None,
    threshold: Threshold = None,
    output_format: Format = ReportFormat.TABLE,
    show_all: ShowAll = False,
    profile: Profile = None,
    model: Model = None,
    jobs: Jobs = None,
    shard: Shard = None,
    machine: MachineName = None,
    pins: Pins = None,
    project: Project = None,
    db: Db = None,
) -> None:
    """Compare two commits, or two configurations at one commit. Exits 1 on a regression or a new failure.

    --profile, --model, --jobs, --shard, --machine and --pins apply to --run. With --run, the Markdown report also
    names the function behind a regression.
    """
    from longwatch.results.compare.between import Configurations
    from longwatch.results.compare.next_step import with_next_step
    from longwatch.results.compare.stored import compare_commits
    from longwatch.results.reports.comparison import render_comparison
    from longwatch.results.settings import Settings
    from longwatch.results.store import Store
    from longwatch.results.store.commands import Commands
    from longwatch.results.store.revisions import project_repository, resolve, resolve_pair

    settings = Settings.load(threshold=threshold)
    if between:
        if run or head or ".." in base:
            raise ResultsError("--between compares the stored results of one commit; name just that one, without --run")
        store = Store.open(db, project)
        measured = Configurations(store, resolve(store, base, project_repository(store)))
        comparison = measured.compare(list(map(measured.parse, between)), settings, bench)
        comparison = with_next_step(comparison, store, Commands.of(store))
    elif run:
        from longwatch.measure.explain.commands import name_culprits
        from longwatch.measure.runner.options import RunOptions
        from longwatch.measure.runner.side_by_side.rounds import compare_now

        selection = {"profile": profile, "model": model, "jobs": jobs, "shard": shard}
        options = RunOptions.from_flags(bench, machine=machine, pins=pins, project=project, db=db, **selection)
        annotate = name_culprits if output_format is ReportFormat.MARKDOWN else None
        comparison = compare_now(options, base, head, settings, annotate)
    else:
        store = Store.open(db, project)
        commits = resolve_pair(store, base, head, project_repository(store))
        commands = Commands.of(store, threshold=threshold)
        comparison = with_next_step(compare_commits(store, *commits, settings, bench), store, commands)
    warn_of_patterns(db if run else store.database)
    print(render_comparison(comparison, output_format, show_all=show_all))
    if comparison.exit_code == 2:
        where = "on both sides, with one workload" if between else "at both commits; measure both on one machine"
        raise ResultsError(comparison.obstacle or f"nothing to judge: no series has a value {where}")
    raise Exit(comparison.exit_code)
