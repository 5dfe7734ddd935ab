"""Everything that changes the database. Each method is one transaction, and none overwrites a measurement."""

import os
import socket
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from hashlib import sha256

from sqlalchemy import Connection, select, text

from longwatch.results.encoding import sealed, storable, to_epoch, to_json
from longwatch.results.history.git import Repository
from longwatch.results.history.main_branch import MainBranch, find_main_branch
from longwatch.results.proof import Proof
from longwatch.results.records import Cell, Commit, Measurement, Run, RunStatus, Triage, canonical_json
from longwatch.results.store import schema
from longwatch.results.store.database import Database
from longwatch.results.store.ingest import Ingest, cells_json
from longwatch.results.store.reader import stored_branch


@dataclass(frozen=True)
class ImportCounts:
    num_added: int
    num_known: int


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database

    def start_run(self, run: Run) -> Run:
        """Stores the run as running in this process. Hand the result to `add` and `finish_run`."""
        run = replace(
            run,
            key=run.key or uuid.uuid4().hex,
            status=RunStatus.RUNNING,
            started_at=run.started_at or datetime.now(UTC),
            host=socket.gethostname(),
        )
        with self._database.transaction() as connection:
            run = replace(run, id=Ingest(connection).run_id(run))
            _update_run(connection, run, pid=os.getpid(), host=run.host, status=run.status, finished_at=None)
        return run

    def add(self, run: Run, measurements: Iterable[Measurement]) -> None:
        """Adds to a started run. A metric that the run already holds gains another execution."""
        with self._database.transaction() as connection:
            ingest = Ingest(connection)
            ingest.add(run, measurements)
            ingest.finish()
            _update_run(connection, run, updated_at=time.time())

    def finish_run(self, run: Run, status: RunStatus = RunStatus.COMPLETE) -> None:
        now = time.time()
        with self._database.transaction() as connection:
            _update_run(connection, run, status=status, finished_at=now, updated_at=now)

    def replan(self, run: Run, cells: Iterable[Cell]) -> None:
        """Replaces the cells that a run is meant to hold."""
        with self._database.transaction() as connection:
            _update_run(connection, run, planned=cells_json(cells))

    def import_runs(
        self, runs: Iterable[tuple[Run, Iterable[Measurement]]], *, any_spelling: bool = False
    ) -> ImportCounts:
        """Stores the measurements that are not stored yet, or none at all if `runs` raises.

        A run may come in several pieces. Without a key, its source, commit, machine and environment identify it.
        With `any_spelling`, a metric in us/op is converted for its series in ns/op, and "8,000" finds that of 8000.
        """
        with self._database.transaction() as connection:
            ingest = Ingest(connection, skip_known=True, any_spelling=any_spelling)
            for run, measurements in runs:
                ingest.add(run if run.key else replace(run, key=_derived_key(run)), measurements)
            ingest.finish()
        return ImportCounts(ingest.num_added, ingest.num_known)

    def record_commits(self, project: str, commits: Iterable[Commit], tip: str | MainBranch | None = None) -> None:
        """Stores commits, measured or not, and fills in what is missing from known ones. The newest tip holds."""
        with self._database.transaction() as connection:
            Ingest(connection).add_commits(project, commits)
            if tip:
                _move_tip(connection, project, MainBranch(tip, time.time()) if isinstance(tip, str) else tip)

    def record_ancestry(self, project: str, repository: Repository) -> None:
        """Copies from git the main branch's tip and how commits are related, so that reading needs no repository."""
        measured = self._database.query(
            "SELECT DISTINCT c.hash FROM runs r JOIN commits c ON c.id = r.commit_id"
            " JOIN projects p ON p.id = r.project_id WHERE p.name = :project",
            project=project,
        )
        hashes = [commit_hash for (commit_hash,) in measured]
        branch = find_main_branch(repository, stored_branch(self._database, project))
        commits = repository.commits_spanning([*hashes, branch.tip if branch else ""])
        if not {commit.hash for commit in commits}.isdisjoint(hashes):
            self.record_commits(project, reversed(commits), branch)

    def add_triage(self, project: str, decision: Triage) -> None:
        with self._database.transaction() as connection:
            connection.execute(
                schema.triage.insert().values(
                    project_id=Ingest(connection).project_id(project),
                    commit_hash=decision.commit,
                    last_good_hash=decision.last_good,
                    series_ids=to_json(sorted(decision.series_ids)),
                    accepted=decision.accepted,
                    note=storable(decision.note),
                    created_at=to_epoch(decision.created_at),
                    sizes=None if decision.sizes is None else to_json(decision.sizes),
                )
            )

    def add_proofs(self, project: str, proofs: Iterable[Proof]) -> None:
        with self._database.transaction() as connection:
            project_id = Ingest(connection).project_id(project)
            for proof in proofs:
                low, high = proof.interval or (None, None)
                row = {name: value for name, value in vars(proof).items() if name in schema.proofs.c}
                row |= {"project_id": project_id, "low": low, "high": high, "note": storable(proof.note)}
                row["created_at"] = to_epoch(proof.created_at)
                row["hotspots"] = to_json(proof.hotspots.to_dict()) if proof.hotspots else ""
                connection.execute(schema.proofs.insert().values(row))

    def cache(self, project: str, key: str, content: str) -> None:
        """Raises at once if another writer holds the lock: a cache is not worth waiting for."""
        with self._database.transaction(wait=False) as connection:
            statement = text(
                "INSERT INTO cache (project_id, key, content) VALUES (:project_id, :key, :content)"
                " ON CONFLICT (project_id, key) DO UPDATE SET content = excluded.content"
            )
            project_id = Ingest(connection).project_id(project)
            connection.execute(statement, {"project_id": project_id, "key": key, "content": sealed(content)})


def _move_tip(connection: Connection, project: str, branch: MainBranch) -> None:
    """The outcome does not depend on the order in which tips arrive, so databases that merge each other agree."""
    projects, commits = schema.projects, schema.commits
    if (row := connection.execute(projects.select().where(projects.c.name == project)).first()) is None:
        return
    rivals = [branch, *([MainBranch(row.tip, row.tip_at, row.branch or "")] if row.tip else [])]

    def recency(one: MainBranch) -> tuple[float, float, str, str]:
        date = select(commits.c.date).where(commits.c.project_id == row.id, commits.c.hash == one.tip)
        return one.seen_at or 0, connection.scalar(date) or 0, one.tip, one.name

    newest = max(rivals, key=recency)
    past_tips = " ".join(sorted({*(row.past_tips or "").split(), *branch.past_tips, *(one.tip for one in rivals)}))
    values = {"tip": newest.tip, "tip_at": newest.seen_at, "branch": newest.name, "past_tips": past_tips}
    connection.execute(projects.update().where(projects.c.id == row.id).values(values))


def _update_run(connection: Connection, run: Run, **values: object) -> None:
    connection.execute(schema.runs.update().where(schema.runs.c.id == run.id).values(values))


def _derived_key(run: Run) -> str:
    identity = [run.source, run.commit.hash, run.machine.fingerprint, run.environment, run.working_tree]
    return sha256(canonical_json(identity).encode()).hexdigest()[:32]
