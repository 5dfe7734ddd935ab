"""The one way from a measurement into the database. Each run gets its commit, ancestry, marks and machine here."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from typing import TYPE_CHECKING, Any

from longwatch.measure.console import say
from longwatch.measure.target import Target
from longwatch.results.proof import Proof
from longwatch.results.records import Cell, Machine, Measurement, Run, RunStatus, Status
from longwatch.results.store import Store, list_projects
from longwatch.results.store.commands import Commands
from longwatch.results.store.database import Database

if TYPE_CHECKING:
    from longwatch.results.store.writer import Writer


class Recorder:
    """One invocation's runs. `source` says which command made them. The database is opened on first use."""

    def __init__(self, db: str | None, source: str, machine: Machine) -> None:
        self.source, self.machine = source, machine
        self.runs: list[Run] = []
        self.has_failed = False
        self.db = db
        self._batch = uuid.uuid4().hex

    @cached_property
    def database(self) -> Database:
        return Database(self.db, create=True)

    @cached_property
    def writer(self) -> "Writer":
        from longwatch.results.store.writer import Writer  # slow to import, and bad input should be refused at once

        return Writer(self.database)

    def check(self) -> None:
        """Call it before long work: it refuses a database that cannot be used."""
        self.database.check()

    def store(self, project: str) -> Store | None:
        """What is stored by now, if anything."""
        return Store(self.database, project) if project in list_projects(self.database) else None

    def describe(self, target: Target, **fields: Any) -> Run:
        """`fields` are those of `Run`, such as `environment`, `packages` and the `planned` cells."""
        run = Run(target.project, target.commit, self.machine, source=self.source, batch=self._batch)
        return replace(run, dirty=target.dirty, working_tree=target.working_tree, **fields)

    @contextmanager
    def recording(self, target: Target, **fields: Any) -> Iterator["Recording"]:
        """A run that is stored as it goes. If the block raises or the process is killed, it reads as incomplete."""
        run, status = self.writer.start_run(self.describe(target, **fields)), RunStatus.INCOMPLETE
        self.runs.append(run)
        try:
            self._record_ancestry(target)
            yield Recording(self, run)
            status = RunStatus.COMPLETE
        finally:
            self.writer.finish_run(run, status)

    def record_finished(self, runs: Sequence[tuple[Target, Run, Sequence[Measurement]]]) -> None:
        """For runs that a file has kept meanwhile. Each has a `key`, so storing it again adds only what is new."""
        self.writer.import_runs((run, measurements) for _, run, measurements in runs)
        for target in {target.project: target for target, _, _ in runs}.values():
            self._record_ancestry(target)

    def record_proofs(self, project: str, proofs: Iterable[Proof]) -> None:
        self.writer.add_proofs(project, proofs)

    def _record_ancestry(self, target: Target) -> None:
        if target.repository:
            self.writer.record_ancestry(target.project, target.repository)


@dataclass(frozen=True)
class Recording:
    recorder: Recorder
    run: Run

    def add(self, measurements: Sequence[Measurement]) -> None:
        """One transaction, so give it a whole cell."""
        self.recorder.writer.add(self.run, measurements)
        self.recorder.has_failed |= any(one.checked().status is Status.FAILED for one in measurements)

    def replan(self, cells: Iterable[Cell]) -> None:
        self.recorder.writer.replan(self.run, cells)


def say_if_working_tree(target: Target, recorder: Recorder) -> None:
    if target.working_tree:
        command = Commands(recorder.db, target.project).line("compare", "HEAD", "WORKTREE")
        say(f"This is a working-tree run, which stays out of the history: see `{command}`.")


def package_versions(names: Iterable[str]) -> dict[str, str]:
    """For a run's `packages`. Those that are not installed are left out."""
    return {name: found.version for name in names for found in list(metadata.distributions(name=name))[:1]}
