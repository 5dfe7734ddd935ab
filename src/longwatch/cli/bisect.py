"""`longwatch bisect`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Db, Jobs, MachineName, Model, Profile, Project, Threshold


class BisectFormat(StrEnum):
    TABLE = "table"
    JSON = "json"


def bisect(
    good: Annotated[str, Argument(metavar="GOOD", help="A commit from before the regression.")],
    bad: Annotated[str, Argument(metavar="BAD", help="A commit that has it.")],
    bench: Annotated[str, Option("--bench", "-b", metavar="REGEX", help="The benchmarks that got worse.")],
    threshold: Threshold = None,
    output_format: Annotated[
        BisectFormat, Option("--format", case_sensitive=False, help="How to print the result.")
    ] = BisectFormat.TABLE,
    profile: Profile = None,
    model: Model = None,
    jobs: Jobs = None,
    machine: MachineName = None,
    project: Project = None,
    db: Db = None,
) -> None:
    """Find the first bad commit by measuring. Exits 1 if there is a regression."""
    from longwatch.measure.asv.launch import launched
    from longwatch.measure.runner.bisection import find_culprit
    from longwatch.measure.runner.culprit_report import culprit_json, culprit_text
    from longwatch.results.settings import Settings

    settings = Settings.load(threshold=threshold)
    variables = {"profile": profile, "model": model, "jobs": jobs, "machine": machine, "db": db}
    with launched(variables, bench, "bisect", project) as session:
        culprit = find_culprit(session, good, bad, bench, settings)
    print(culprit_json(culprit) if output_format is BisectFormat.JSON else culprit_text(culprit))
    raise Exit(int(culprit.row is not None))
