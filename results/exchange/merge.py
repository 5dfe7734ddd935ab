"""Copies what another Longwatch database holds into this one: runs, proofs, decisions and webhook deliveries."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from longwatch.results.alerts.deliveries import record_deliveries, stored_deliveries
from longwatch.results.proof import Proof
from longwatch.results.records import Measurement, Run, Seen, Series, Triage
from longwatch.results.spelling import scaled
from longwatch.results.store import Store, list_projects
from longwatch.results.store.backend import LOCK_TIMEOUT_S, VERSION_TABLE, explained_errors
from longwatch.results.store.backup import back_up
from longwatch.results.store.database import Database, open_copy
from longwatch.results.store.matching import counterparts, factor_between
from longwatch.results.store.sqlite import SqliteFile
from longwatch.results.store.undated import last_commit_id, place_undated
from longwatch.results.store.writer import Writer

SUFFIXES = (".db", ".sqlite", ".sqlite3")
_SQLITE_HEADER = b"SQLite format 3\0"
_RUN_SIZES = """
    SELECT r.key, r.status, (SELECT COUNT(*) FROM measurements m WHERE m.run_id = r.id)
    FROM runs r JOIN projects p ON p.id = r.project_id WHERE p.name = :project
"""


@dataclass(frozen=True)
class Merged:
    project: str
    num_added: int
    num_known: int
    # The runs that were new here, and those of the source's last invocation.
    recent_runs: tuple[Run, ...]


def is_sqlite_file(path: Path) -> bool:
    """By its name, or else by its first bytes. A pipe is not read, since that would use them up."""
    if not path.is_file() or path.suffix.lower() in SUFFIXES:
        return path.is_file()
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


@contextmanager
def snapshot(path: Path) -> Iterator[Database | None]:
    """A copy in today's format, so that the file is never upgraded and may be in use. None if it is not Longwatch's."""
    source = SqliteFile(Path(os.path.abspath(path)), LOCK_TIMEOUT_S)
    with explained_errors(source):
        is_ours = VERSION_TABLE in source.tables()
    with tempfile.TemporaryDirectory() as folder:
        yield open_copy(back_up(source, os.path.join(folder, "copy.db"))) if is_ours else None


def merge(source: Database, target: Database, project: str | None = None) -> list[Merged]:
    """Merging again, or in another order, changes nothing. `project` replaces the source's names."""
    return [_merge_project(Store(source, name), target, project or name) for name in list_projects(source)]


def _merge_project(source: Store, target: Database, project: str) -> Merged:
    writer, runs = Writer(target), source.runs()[::-1]
    theirs = {key: size for key, _, size in source.database.query(_RUN_SIZES, project=source.project)}
    ours = {key: (status, size) for key, status, size in target.query(_RUN_SIZES, project=project)}
    # A shard starts from the whole history, so nearly all its runs are here already.
    changed = [run for run in runs if ours.get(run.key) != (run.status.ended, theirs[run.key])]
    last_old_id = last_commit_id(target)
    counts = writer.import_runs(
        ((replace(run, project=project, status=run.status.ended), _measurements(source, run)) for run in changed),
        any_spelling=True,
    )
    writer.record_commits(project, source.ancestry.ordered, source.main_branch)
    place_undated(target, project, [[commit.hash for commit in source.ancestry.ordered]], last_old_id)
    for decision in _new_decisions(source, target, project):
        writer.add_triage(project, decision)
    if proofs := _new_proofs(source, target, project):
        writer.add_proofs(project, proofs)
    if deliveries := stored_deliveries(source.database, source.project):
        with target.transaction() as connection:
            record_deliveries(connection, project, deliveries)
    new_keys = {run.key for run in changed}
    recent = tuple(run for run in runs if run.key in new_keys or (run.batch and run.batch == runs[-1].batch))
    return Merged(project, counts.num_added, sum(theirs.values()) - counts.num_added, recent)


def _measurements(store: Store, run: Run) -> Iterator[Measurement]:
    for one in store.observations(run_ids=[run.id]):
        yield Measurement(store.series[one.series_id], one.value, one.samples, one.status, one.reason, one.details)


def _new_decisions(source: Store, target: Database, project: str) -> list[Triage]:
    """With the target's ids for their series."""
    if not (decisions := source.triage()):
        return []
    store = Store(target, project)
    known = {(one.commit, one.created_at) for one in store.triage()}
    new = counterparts(source.series.values(), store.series.values())
    return [
        replace(
            one,
            series_ids=frozenset(new[old].id for old in one.series_ids),
            sizes=one.sizes and tuple(_carried(seen, source.series[seen.series_id], new) for seen in one.sizes),
        )
        for one in decisions
        if (one.commit, one.created_at) not in known
    ]


def _new_proofs(source: Store, target: Database, project: str) -> list[Proof]:
    if not source.proofs:
        return []
    store = Store(target, project)
    new = counterparts(source.series.values(), store.series.values())

    def carried(proof: Proof) -> Proof:
        series = new[proof.series_id]
        factor = factor_between(source.series[proof.series_id].unit, series.unit)
        base, head = (one and scaled(one, factor) for one in (proof.base_value, proof.head_value))
        return replace(proof, series_id=series.id, base_value=base, head_value=head)

    known = {(one.question, one.created_at) for one in store.proofs}
    return [one for one in map(carried, source.proofs) if (one.question, one.created_at) not in known]


def _carried(seen: Seen, old: Series, new: dict[int, Series]) -> Seen:
    factor = factor_between(old.unit, new[old.id].unit)
    before, after, budget = (one and scaled(one, factor) for one in (seen.before, seen.after, seen.budget))
    return seen._replace(series_id=new[old.id].id, before=before, after=after, budget=budget)
