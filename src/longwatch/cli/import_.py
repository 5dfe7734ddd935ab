"""`longwatch import`."""

import gc
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Db, Project
from longwatch.results.errors import ResultsError
from longwatch.results.reports.text import counted, printable
from longwatch.results.store.location import hide_passwords

if TYPE_CHECKING:
    from longwatch.results.history.git import Repository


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
    """Store the results of asv, vllm bench, llama-bench, pytest-benchmark, Google Benchmark, export or a CSV.

    Another Longwatch database, such as a shard's, is merged, and the cells that are still missing are listed.

    Importing twice changes nothing. A broken file is named and stores nothing, the others go in, and the exit is 2.
    """
    from longwatch.results.exchange.missing import render_gaps
    from longwatch.results.importers.context import ImportOptions
    from longwatch.results.importers.fields import as_text
    from longwatch.results.importers.files import import_paths

    if decimal not in (None, ".", ","):
        raise ResultsError(f"--decimal must be . or , and not {decimal!r}")
    for flag, text in (("--project", project), ("--machine", machine), ("--commit", commit)):
        if text is not None:
            as_text(text.strip(), flag)
    repository = _repository(repo)
    commit = commit and _full_commit(commit.strip(), repository, must_exist=repo is not None)
    options = ImportOptions(project, commit, repository, machine, _params(param or []), _encoding(encoding), decimal)

    # Millions of short-lived rows would set off collections that find nothing, for a tenth of the time.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        report = import_paths(db, paths, options, lambda message: print(_printable(message), file=sys.stderr))
    finally:
        gc.set_threshold(*thresholds)
    if report.projects:
        print(
            f"Imported {counted(report.num_added, 'new measurement')} from {counted(report.num_files, 'file')}"
            f" into {_printable(', '.join(sorted(report.projects)))}"
            + (f"; {report.num_known:,} already stored." if report.num_known else ".")
        )
    if report.gaps:
        print(render_gaps(report.gaps))
    if report.num_broken:
        if report.num_files:
            print(f"longwatch: stored nothing from {counted(report.num_broken, 'file')} named above", file=sys.stderr)
        raise Exit(2)
    if not report.projects:
        raise ResultsError(f"found no measurements in {', '.join(map(str, paths[:3]))}; see `longwatch import --help`")


def _repository(folder: Path | None) -> "Repository | None":
    from longwatch.results.history.git import Repository

    repository = Repository.find(folder or ".")
    if folder and repository is None:
        raise ResultsError(f"--repo {folder} is not a git repository; name the project's clone, or leave it out")
    return repository


def _full_commit(revision: str, repository: "Repository | None", *, must_exist: bool) -> str:
    """Any git revision. What git does not know is kept as a label, unless it could only be meant for git."""
    if repository and (found := repository.resolve(revision)):
        return found
    if must_exist or revision.startswith(("HEAD", "@")):
        raise ResultsError(f"cannot find the commit {revision!r}; give its hash, or name its repository with --repo")
    return revision


def _params(assignments: list[str]) -> dict[str, int | str]:
    from longwatch.results.importers.plain_csv import param_value

    pairs = [assignment.partition("=") for assignment in assignments]
    if bad := ["".join(pair) for pair in pairs if not all(pair)]:
        raise ResultsError(f"--param needs NAME=VALUE, such as context_length=8000, and not {bad[0]!r}")
    return {name: param_value(value) for name, _, value in pairs}


def _encoding(name: str | None) -> str | None:
    try:
        return name and io.TextIOWrapper(io.BytesIO(), name).encoding
    except LookupError:
        raise ResultsError(f"unknown --encoding {name!r}; use a name such as cp1252 or shift_jis") from None


def _printable(text: str) -> str:
    """Names from a file must not steer the terminal, and a URL that was given as a path must not show its password."""
    return printable(hide_passwords(text))
