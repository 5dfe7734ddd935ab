"""`longwatch run`."""

from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Bench, Db, Jobs, MachineName, Model, Profile, Shard

_ASV_RANGES = ("ALL", "EXISTING", "NEW", "TAGS")


def run(
    commits: Annotated[
        str | None,
        Argument(metavar="[RANGE]", help="One commit, OLD..NEW, or asv's NEW, ALL, EXISTING or TAGS. Default: HEAD."),
    ] = None,
    bench: Bench = None,
    resume: Annotated[bool, Option("--resume", help="Leave out the cells that are stored already.")] = False,
    profile: Profile = None,
    model: Model = None,
    jobs: Jobs = None,
    shard: Shard = None,
    machine: MachineName = None,
    db: Db = None,
) -> None:
    """Measure commits with `asv run`, store the results and print them. Exits 1 if a benchmark failed."""
    from longwatch.results.asv_plugin.commands import asv_run
    from longwatch.results.asv_plugin.launch import launched
    from longwatch.results.reports.runs import render_runs

    variables = {"profile": profile, "model": model, "jobs": jobs, "shard": shard, "machine": machine, "db": db}
    with launched(variables, bench, "asv") as session:
        range_spec: str | list[str] | None = commits
        # To asv a lone name means the commit with all its ancestors, which nobody expects.
        if commits and commits not in _ASV_RANGES and not commits.startswith("^") and session.repository:
            full_hash = session.repository.resolve(commits)
            range_spec = [full_hash] if full_hash else commits
        has_failed = asv_run(session, range_spec=range_spec, bench=[bench] if bench else None, resume=resume) != 0
        store = session.store() if session.runs else None
    if store:
        print(render_runs(store, session.runs))
    raise Exit(int(has_failed))
