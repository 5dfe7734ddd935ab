"""Imports files and folders. A file goes in whole or not at all, and a broken one does not stop the others."""

import gc
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from longwatch.results.errors import DatabaseError, NoResultsError
from longwatch.results.exchange import merge
from longwatch.results.exchange.missing import Gap, find_gaps
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.formats import read_source
from longwatch.results.importers.options import ImportOptions
from longwatch.results.importers.source import BrokenFile, UnknownFormat, open_source, unzipped_name
from longwatch.results.project import folder_project
from longwatch.results.records import Commit, Run
from longwatch.results.spelling import ambiguity
from longwatch.results.store import Store, list_projects
from longwatch.results.store.database import Database
from longwatch.results.store.undated import last_commit_id, place_undated
from longwatch.results.store.writer import Writer
from longwatch.results.text import counted

FALLBACK_PROJECT = "imported"
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_NOT_RESULTS = (".git", "node_modules", "__MACOSX")
# Small files are held back and stored together, since each transaction looks every series up afresh.
_MAX_HELD = 200_000
_PROGRESS_EVERY = 250_000


@dataclass
class ImportReport:
    num_added: int = 0
    num_known: int = 0
    num_files: int = 0
    num_broken: int = 0
    projects: set[str] = field(default_factory=set)
    gaps: list[Gap] = field(default_factory=list)  # of the databases that were merged

    def __str__(self) -> str:
        added, files = counted(self.num_added, "new measurement"), counted(self.num_files, "file")
        known = f"; {self.num_known:,} already stored" if self.num_known else ""
        return f"Imported {added} from {files} into {', '.join(sorted(self.projects))}{known}."


def import_paths(
    location: str | None, paths: Iterable[Path], options: ImportOptions, say: Callable[[str], None]
) -> ImportReport:
    """Imports into the database at `location`, which is made only if there is something to store.

    `say` is told of each file that is refused or left out, and of progress.
    """
    importer = _Importer(location, options, say)
    for note in filter(None, (ambiguity(f"--param {name}", value) for name, value in options.params.items())):
        say(note)
    # Millions of short-lived rows would set off collections that find nothing, for a tenth of the time.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        for path in paths:
            importer.import_path(path)
        importer.flush()
    finally:
        gc.set_threshold(*thresholds)
    if options.repository:
        for project in sorted(importer.report.projects):
            Writer(importer.database()).record_ancestry(project, options.repository)
    importer.place_commits()
    for project, runs in importer.merged_runs.items():
        importer.report.gaps += find_gaps(Store(importer.database(), project), runs)
    return importer.report


class _Importer:
    def __init__(self, location: str | None, options: ImportOptions, say: Callable[[str], None]) -> None:
        self.report = ImportReport()
        self.merged_runs: dict[str, list[Run]] = defaultdict(list)
        self._location, self._options, self._say = location, options, say
        self._held: list[Piece] = []
        self._held_runs: set[tuple[str, str]] = set()
        self._num_held = 0
        self._contexts: dict[str, Context] = {}
        try:
            self._database: Database | None = Database(location)
        except NoResultsError:
            self._database = None
        self._last_old_id = last_commit_id(self._database) if self._database else 0
        # For each project and file, the commits in the order in which they appear.
        self._listed: dict[str, list[dict[str, Commit]]] = defaultdict(list)

    def database(self) -> Database:
        self._database = self._database or Database(self._location, create=True)
        return self._database

    def import_path(self, path: Path) -> None:
        context, is_folder = self._context(path), path.is_dir()
        for file in _walk(path, self._refuse) if is_folder else [path]:
            self._import_file(file, context, is_named=not is_folder)

    def flush(self) -> None:
        if self._held:
            self._write(self._held)
        self._held, self._held_runs, self._num_held = [], set(), 0

    def place_commits(self) -> None:
        """Last of all, when the files and git have given every date that they know."""
        for project in sorted(self.report.projects):
            database, files = self.database(), self._listed[project]
            undated = {one for (one,) in database.query("SELECT hash FROM commits WHERE date IS NULL")}
            if late := [one for file in files for one in file.values() if one.date and one.hash in undated]:
                Writer(database).record_commits(project, late)
            if placed := place_undated(database, project, map(list, files), self._last_old_id):
                names = ", ".join(Commit(one).short for one in placed[:3]) + ", …" * (len(placed) > 3)
                self._say(
                    f"{counted(len(placed), 'commit')} with no date ({names}) went where the order of the rows and "
                    "files puts them; if that is wrong, add the dates and import again"
                )

    def _context(self, path: Path) -> Context:
        options = self._options
        stored = list_projects(self._database) if self._database else []
        project = (
            options.project
            or _asv_project(path)
            or folder_project(options.repository.root if options.repository else None)
            or (stored[0] if len(stored) == 1 else FALLBACK_PROJECT)
        )
        if project not in self._contexts:
            sql = "SELECT c.hash FROM commits c JOIN projects p ON p.id = c.project_id WHERE p.name = :project"
            rows = self._database.query(sql, project=project) if self._database else []
            self._contexts[project] = Context(options, project, (commit_hash for (commit_hash,) in rows))
        return self._contexts[project]

    def _refuse(self, message: str) -> None:
        self.report.num_broken += 1
        self._say(message)

    def _import_file(self, path: Path, context: Context, *, is_named: bool) -> None:
        if _is_asv_companion(path):
            return
        try:
            if merge.is_sqlite_file(path):
                self._merge(path, is_named=is_named)
                return
            with open_source(path, context.options.encoding) as source:
                try:
                    self._store(self._listing(read_source(source, context)))
                except BrokenFile as fault:
                    if isinstance(fault, UnknownFormat) and not is_named:
                        self._say(f"{path}: left out, as it holds no benchmark results in a known format")
                    else:
                        self._refuse(source.describe(fault))
                    return
        except OSError as error:
            self._refuse(f"{path}: {error.strerror or error}")
            return
        self.report.num_files += 1
        for graph in source.graphs:
            self.flush()
            Writer(self.database()).record_commits(*graph)
        for note in source.notes:
            self._say(f"{path}: {note}")

    def _merge(self, path: Path, *, is_named: bool) -> None:
        own_path = self._database and self._database.path
        if own_path and path.samefile(own_path):
            self._say(f"{path}: left out, as it is the database that is imported into")
            return
        with ExitStack() as stack:
            try:
                source = stack.enter_context(merge.snapshot(path))
            except DatabaseError as error:
                self._refuse(str(error))
                return
            if source is None:
                (self._refuse if is_named else self._say)(f"{path}: left out, as it is not a Longwatch database")
                return
            self.flush()
            for merged in merge.merge(source, self.database(), self._options.project):
                self.report.num_added += merged.num_added
                self.report.num_known += merged.num_known
                self.report.projects.add(merged.project)
                self.merged_runs[merged.project] += merged.recent_runs
        self.report.num_files += 1

    def _listing(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        listed: dict[str, dict[str, Commit]] = defaultdict(dict)
        for run, measurements in pieces:
            if measurements and (run.commit.date or run.commit.hash not in listed[run.project]):
                listed[run.project][run.commit.hash] = run.commit
            yield run, measurements
        for project, commits in listed.items():
            self._listed[project].append(commits)

    def _store(self, pieces: Iterator[Piece]) -> None:
        first, count = [], 0
        for piece in pieces:
            first.append(piece)
            count += len(piece[1])
            if count > _MAX_HELD:
                # Too large to hold: it streams into a transaction of its own, which a fault rolls back.
                self.flush()
                self._write(chain(first, pieces))
                return
        runs = {(run.project, run.key) for run, _ in first}
        # The store recognises what is known only from earlier transactions, so a file's copy must wait for one.
        if self._num_held + count > _MAX_HELD or not runs.isdisjoint(self._held_runs):
            self.flush()
        self._held += [piece for piece in first if piece[1]]
        self._held_runs |= runs
        self._num_held += count

    def _write(self, pieces: Iterable[Piece]) -> None:
        projects = set()

        def watched() -> Iterator[Piece]:
            count = self.report.num_added + self.report.num_known
            for run, measurements in pieces:
                projects.add(run.project)
                if (count + len(measurements)) // _PROGRESS_EVERY > count // _PROGRESS_EVERY:
                    self._say(f"read {count + len(measurements):,} measurements so far")
                count += len(measurements)
                yield run, measurements

        counts = Writer(self.database()).import_runs(watched(), any_spelling=True)
        self.report.num_added += counts.num_added
        self.report.num_known += counts.num_known
        self.report.projects |= projects


def _asv_project(path: Path) -> str | None:
    """asv keeps its results one or two folders below its configuration, which names the project."""
    path = path.absolute()
    results = next((one for one in (path, *path.parents[:2]) if (one / "benchmarks.json").is_file()), None)
    folders = [path, *(results.parents[:2] if results else ())]
    return next((folder_project(one) for one in folders if (one / "asv.conf.json").is_file()), None)


def _is_asv_companion(path: Path) -> bool:
    """`benchmarks.json` is also a natural name for any tool's output, so the name alone does not tell."""
    if (name := unzipped_name(path.name)) == "benchmarks.json":
        return any(path.parent.glob("*/machine.json*"))
    return name in ("machine.json", "asv.conf.json") and path.is_file()


def _holds_requests(path: Path) -> bool:
    """inference-perf and AIPerf save every prompt beside their results, in one document that is often too large."""
    name = unzipped_name(path.name)
    is_aiperfs = name == "inputs.json" and any(path.parent.glob("*_aiperf.json*"))
    return is_aiperfs or name.endswith("per_request_lifecycle_metrics.json")


def _walk(folder: Path, refuse: Callable[[str], None]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=lambda error: refuse(f"{error.filename}: {error.strerror}")):
        # Environments and asv's published site are full of JSON that is not results.
        if "pyvenv.cfg" in names or "asv-env-info.json" in names or "conda-meta" in folders or "asv.js" in names:
            folders.clear()
            continue
        folders[:] = sorted((name for name in folders if name not in _NOT_RESULTS), key=_natural)
        for name in sorted(names, key=_natural):
            path = Path(parent, name)
            may_be_results = unzipped_name(name).lower().endswith(_SUFFIXES) or name.lower().endswith(merge.SUFFIXES)
            if may_be_results and not name.startswith(".") and path.is_file() and not _holds_requests(path):
                yield path


def _natural(name: str) -> str:
    """night-9 before night-10: commits that have no date are ordered as they first appear."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
