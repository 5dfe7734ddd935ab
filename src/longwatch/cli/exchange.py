"""The verbs that move results into and out of a database: `import`, `export`, `pull`, `push` and `db`."""

import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from longwatch.cli.options import Db, Project
from longwatch.results.errors import ResultsError
from longwatch.results.store.location import hide_passwords
from longwatch.results.text import counted, printable

DEFAULT_BRANCH = "longwatch-history"

Remote = Annotated[str, Option(metavar="NAME", help="The git remote that keeps the history.")]
Branch = Annotated[str, Option(metavar="NAME", help="The branch that holds the history, and nothing else.")]

db = Typer(help="Look after the database.", rich_markup_mode=None)


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


def import_(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, or folders to search.", readable=False)],
    commit: Annotated[
        str | None, Option(metavar="SHA", help="The commit that was measured, for a tool that records none.")
    ] = None,
    repo: Annotated[
        Path | None,
        Option(metavar="DIR", help="The project's git repository, which orders commits. Default: the current one."),
    ] = None,
    machine: Annotated[
        str | None,
        Option(envvar="LONGWATCH_MACHINE", metavar="NAME", help="The machine, for files that name none."),
    ] = None,
    param: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A parameter to add to every measurement. Repeatable.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="For text that is not UTF-8, UTF-16 or UTF-32, such as cp1252.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar="MARK", help="A CSV's decimal mark, . or , where its numbers leave that open.")
    ] = None,
    project: Project = None,
    db: Db = None,
) -> None:
    """Store other tools' results.

    It reads asv, vllm bench, SGLang's bench_serving, GuideLLM, AIPerf, inference-perf, trtllm-bench, llama-bench,
    lm-eval, pytest-benchmark, Google Benchmark, export and plain CSV, gzipped or not.

    Another Longwatch database, such as a shard's, is merged, and the cells that are still missing are listed.

    Importing twice changes nothing. A broken file is named and stores nothing, the others go in, and the exit is 2.
    """
    from longwatch.results.exchange.missing import render_gaps
    from longwatch.results.importers.files import import_paths
    from longwatch.results.importers.options import ImportOptions

    options = ImportOptions.parse(project, commit, repo, machine, param or [], encoding, decimal)
    report = import_paths(db, paths, options, lambda message: print(_printable(message), file=sys.stderr))
    if report.projects:
        print(_printable(str(report)))
    if report.gaps:
        print(render_gaps(report.gaps))
    if report.num_broken:
        if report.num_files:
            print(f"longwatch: stored nothing from {counted(report.num_broken, 'file')} named above", file=sys.stderr)
        raise Exit(2)
    if not report.projects:
        raise ResultsError(f"found no measurements in {', '.join(map(str, paths[:3]))}; see `longwatch import --help`")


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


def pull(remote: Remote = "origin", branch: Branch = DEFAULT_BRANCH, db: Db = None) -> None:
    """Merge the history from a git branch into the database. A branch that is not there yet is no error."""
    from longwatch.results.exchange.branch import DataBranch

    num_added = DataBranch(remote, branch).pull(db)
    done = "has no history yet" if num_added is None else f"had {counted(num_added, 'new measurement')}"
    print(f"The branch {branch} {done}.", file=sys.stderr)


def push(remote: Remote = "origin", branch: Branch = DEFAULT_BRANCH, db: Db = None) -> None:
    """Store the database on a git branch, merged with whatever others have pushed there."""
    from longwatch.results.exchange.branch import DataBranch
    from longwatch.results.store.database import Database

    has_changed = DataBranch(remote, branch).push(Database(db))
    print(f"Pushed the history to {branch}." if has_changed else f"The branch {branch} is up to date.", file=sys.stderr)


@db.command()
def backup(
    destination: Annotated[
        str | None,
        Argument(
            metavar="[DESTINATION]",
            help="A new file, a folder, or the URL of a new PostgreSQL database. Default: a dated file.",
        ),
    ] = None,
    db: Db = None,
) -> None:
    """Copy the whole database, also while runs write to it, and print where the copy is.

    It overwrites nothing. The copy is a database like any other, so to restore it, back it up to where it should be.
    """
    from longwatch.results.store.backend import open_backend
    from longwatch.results.store.backup import back_up

    print(back_up(open_backend(db), destination))


def _printable(text: str) -> str:
    """Names from a file must not steer the terminal, and a URL that was given as a path must not show its password."""
    return printable(hide_passwords(text))
