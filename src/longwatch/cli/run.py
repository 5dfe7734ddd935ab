"""`longwatch run`."""

import re
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Bench, Db, Jobs, MachineName, Model, Pins, Profile, Shard
from longwatch.cli.settings import warn_of_patterns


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
    pins: Pins = None,
    db: Db = None,
) -> None:
    """Measure commits, store the results and say what they show. Exits 1 if a benchmark failed."""
    from longwatch.measure.runner import run as runner
    from longwatch.measure.runner.options import RunOptions

    selection = {"profile": profile, "model": model, "jobs": jobs, "shard": shard}
    options = RunOptions.from_flags(
        bench,
        resume=resume,
        pool=pool,
        time_budget=time_budget,
        ray=ray,
        machine=machine,
        pins=pins,
        db=db,
        **selection,
    )
    report, has_failed = runner.run(options, commits)
    if time_budget:  # The settings then help to choose the cells that go first.
        warn_of_patterns(db)
    if report:
        print(report)
    raise Exit(int(has_failed))


def with_ray_address(arguments: Sequence[str]) -> list[str]:
    """Gives a bare --ray its default, as Typer has no option with an optional value. A git range has no colon."""
    return [
        "--ray=local" if argument == "--ray" and not re.fullmatch(r"auto|local|[^-].*:.*", following) else argument
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=True)
    ]
