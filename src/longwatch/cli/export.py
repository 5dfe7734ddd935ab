"""`longwatch export`."""

import io
import sys
from enum import StrEnum
from typing import Annotated

from typer import Option

from longwatch.cli.options import Db


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


def export(
    output_format: Annotated[
        ExportFormat, Option("--format", case_sensitive=False, help="One object or one row a measurement.")
    ] = ExportFormat.JSONL,
    project: Annotated[str | None, Option(metavar="NAME", help="Default: all projects.")] = None,
    db: Db = None,
) -> None:
    """Print every measurement, in a form that `longwatch import` reads back."""
    from longwatch.results.exchange.export import export_rows, write_csv, write_jsonl
    from longwatch.results.store.database import Database

    if isinstance(sys.stdout, io.TextIOWrapper):
        # The output is a file format, whatever the terminal's locale and line ending.
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    write = write_csv if output_format is ExportFormat.CSV else write_jsonl
    write(export_rows(Database(db), project), sys.stdout)
