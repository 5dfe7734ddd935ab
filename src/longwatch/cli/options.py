"""Options that several commands share. Each defaults to None, which leaves the choice to the code that uses it."""

from enum import StrEnum
from typing import Annotated

from typer import Option


class ReportFormat(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    JSON = "json"


class TableOrJson(StrEnum):
    TABLE = "table"
    JSON = "json"


class PinPolicy(StrEnum):
    FOLLOW = "follow"
    INSTALLED = "installed"


Db = Annotated[
    str | None,
    Option("--db", envvar="LONGWATCH_DB", metavar="PATH", help="A path or PostgreSQL URL. Default: longwatch.db."),
]
Project = Annotated[
    str | None, Option("--project", metavar="NAME", help="Default: the current folder's project, or the only one.")
]
Bench = Annotated[str | None, Option("--bench", "-b", metavar="REGEX", help="Only the benchmarks that match.")]
Format = Annotated[ReportFormat, Option("--format", case_sensitive=False, help="How to print the result.")]
ShortFormat = Annotated[TableOrJson, Option("--format", case_sensitive=False, help="How to print the result.")]
Profile = Annotated[
    str | None,
    Option("--profile", envvar="LONGWATCH_PROFILE", metavar="NAME", help="A profile's name, or a TOML file."),
]
Model = Annotated[
    str | None,
    Option("--model", envvar="LONGWATCH_MODEL", metavar="MODEL", help="A hub name, a folder, or builtin:NAME."),
]
Jobs = Annotated[
    str | None,
    Option("--jobs", envvar="LONGWATCH_JOBS", metavar="A-B", help="A half-open slice of the context lengths."),
]
Shard = Annotated[
    str | None,
    Option("--shard", envvar="LONGWATCH_SHARD", metavar="I/N", help="One of N shares of the cells, counted from 1."),
]
MachineName = Annotated[
    str | None,
    Option("--machine", envvar="LONGWATCH_MACHINE", metavar="NAME", help="Default: derived from the hardware."),
]
Threshold = Annotated[
    float | None,
    Option(
        "--threshold",
        metavar="PERCENT",
        help="Ignore smaller changes. It alone decides where the noise is unknown, and is then 10 by default.",
    ),
]
Pins = Annotated[
    PinPolicy | None,
    Option(
        "--pins",
        envvar="LONGWATCH_PINS",
        help="Measure on each commit's own pinned libraries, or on the installed ones. Default: follow, but for `run`.",
    ),
]
ShowAll = Annotated[bool, Option("--all", help="List every row, however many.")]
