"""`longwatch doctor`."""

import sys
from typing import Annotated

from typer import Exit, Option

from longwatch.cli.options import Db, ShortFormat, TableOrJson
from longwatch.measure.doctor.finding import Level


def doctor(
    seconds: Annotated[
        int, Option(metavar="N", min=0, max=86_400, help="How long to measure the noise. 0 leaves that out.")
    ] = 20,
    output_format: ShortFormat = TableOrJson.TABLE,
    db: Db = None,
) -> None:
    """Check the set-up, and say what size of regression this machine can show. Exits 2 if it finds a problem."""
    from longwatch.measure.doctor.checks import check_setup
    from longwatch.measure.doctor.report import finding_text, noise_text, report_json
    from longwatch.measure.doctor.sensitivity import measure_noise

    findings, noise = [], None
    for finding in check_setup(db):
        findings.append(finding)
        if output_format is TableOrJson.TABLE:
            print(finding_text(finding), flush=True)
    if seconds:
        print(f"Measuring the machine's noise for {seconds} s.", file=sys.stderr)
        noise = measure_noise(seconds)
    if output_format is TableOrJson.JSON:
        print(report_json(findings, noise))
    elif noise:
        print(f"\n{noise_text(noise)}")
    raise Exit(2 if any(finding.level is Level.PROBLEM for finding in findings) else 0)
