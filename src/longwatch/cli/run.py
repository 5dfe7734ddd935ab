"""`longwatch run`."""

import re
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Bench, Db, Jobs, MachineName, Model, Profile, Shard
from longwatch.results.errors import ResultsError
from longwatch.results.extras import require

_ASV_RANGES = ("ALL", "EXISTING", "NEW", "TAGS")


def run(
    commits: Annotated[
        str | None,
        Argument(metavar="[RANGE]", help="One commit, OLD..NEW, or asv's NEW, ALL, EXISTING or TAGS. Default: HEAD."),
    ] = None,
    bench: Bench = None,
    resume: Annotated[bool, Option("--resume", help="Leave out the cells that are stored already.")] = False,
    pool: Annotated[
        bool,
        Option("--pool", help="For NEW on runners whose hardware varies: any machine's runs count. Implies --resume."),
    ] = False,
    time_budget: Annotated[
        str | None,
        Option(
            envvar="LONGWATCH_TIME_BUDGET",
            metavar="TIME",
            help="Stop after this long, such as 90m. The most useful cells go first, and --resume measures the rest.",
        ),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="[ADDRESS]", help="Spread the cells over a Ray cluster: HOST:PORT, auto, or else a local one."),
    ] = None,
    profile: Profile = None,
    model: Model = None,
    jobs: Jobs = None,
    shard: Shard = None,
    machine: MachineName = None,
    db: Db = None,
) -> None:
    """Measure commits with `asv run`, store the results and print them. Exits 1 if a benchmark failed."""
    from longwatch.measure.asv.launch import launched
    from longwatch.measure.asv.plugin import asv_run
    from longwatch.results.reports.runs import render_runs

    variables = {"profile": profile, "model": model, "jobs": jobs, "shard": shard, "machine": machine, "db": db}
    if pool and commits != "NEW":
        raise ResultsError("--pool only changes what NEW means: run `longwatch run NEW --pool`.")
    if ray:
        require("ray", "ray")
    with launched(variables | {"time_budget": time_budget}, bench, "asv") as session:
        range_spec: str | list[str] | None = commits
        # To asv a lone name means the commit with all its ancestors, which nobody expects.
        if commits and commits not in _ASV_RANGES and not commits.startswith("^") and session.repository:
            full_hash = session.repository.resolve(commits)
            range_spec = [full_hash] if full_hash else commits
        patterns = [bench] if bench else None
        has_failed = asv_run(session, range_spec=range_spec, bench=patterns, resume=resume, pool=pool, ray=ray) != 0
        store = session.store() if session.runs else None
    if store:
        print(render_runs(store, session.runs))
    raise Exit(int(has_failed))


def with_ray_address(arguments: Sequence[str]) -> list[str]:
    """Gives a bare --ray its default, as Typer has no option with an optional value. A git range has no colon."""
    return [
        "--ray=local" if argument == "--ray" and not re.fullmatch(r"auto|local|[^-].*:.*", following) else argument
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=True)
    ]
