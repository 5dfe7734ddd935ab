"""`longwatch bisect`."""

from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import (
    Db,
    Jobs,
    MachineName,
    Model,
    Pins,
    Profile,
    Project,
    ShortFormat,
    TableOrJson,
    Threshold,
)
from longwatch.cli.settings import warn_of_patterns


def bisect(
    good: Annotated[str, Argument(metavar="GOOD", help="A commit from before the regression.")],
    bad: Annotated[str, Argument(metavar="BAD", help="A commit that has it.")],
    bench: Annotated[str, Option("--bench", "-b", metavar="REGEX", help="The benchmarks that got worse.")],
    threshold: Threshold = None,
    output_format: ShortFormat = TableOrJson.TABLE,
    profile: Profile = None,
    model: Model = None,
    jobs: Jobs = None,
    machine: MachineName = None,
    pins: Pins = None,
    project: Project = None,
    db: Db = None,
) -> None:
    """Find the first bad commit by measuring. Exits 1 if there is a regression."""
    from longwatch.measure.runner.options import RunOptions
    from longwatch.measure.runner.side_by_side.bisection import find_culprit
    from longwatch.measure.runner.side_by_side.report import culprit_json, culprit_text
    from longwatch.results.settings import Settings

    options = RunOptions.from_flags(
        bench, profile=profile, model=model, jobs=jobs, machine=machine, pins=pins, project=project, db=db
    )
    culprit = find_culprit(options, good, bad, Settings.load(threshold=threshold))
    warn_of_patterns(db)
    print(culprit_json(culprit) if output_format is TableOrJson.JSON else culprit_text(culprit))
    raise Exit(int(culprit.row is not None))
