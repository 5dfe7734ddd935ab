"""Copies a database as it stands at one moment, while runs go on writing to it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from longwatch.files import cause_and_fix
from longwatch.results.errors import DatabaseError
from longwatch.results.store.backend import (
    LOCK_TIMEOUT_S,
    VERSION_TABLE,
    Backend,
    explained_errors,
    locked,
    no_results,
    open_backend,
    stored_version,
)
from longwatch.results.store.sqlite import SqliteFile

if TYPE_CHECKING:
    from sqlalchemy import Connection, MetaData, Row, Table

_ROWS_PER_BATCH = 10_000


def back_up(source: Backend, destination: str | None = None) -> Backend:
    """Copies into a new SQLite file, or into an empty PostgreSQL database. The source is only read.

    A folder gets a file with a dated name. By default that is the source's folder, or else the current one.
    """
    version = stored_version(source)
    if version is None:
        raise no_results(source)
    with explained_errors(source):
        source.check()
    target = _target(source, destination)
    if not isinstance(target, SqliteFile):
        _copy_rows(source, target, version)
        return target
    with _whole_or_absent(target) as draft:
        if isinstance(source, SqliteFile):
            with explained_errors(draft), closing(source.connect()) as old, closing(draft.connect("rwc")) as new:
                old.backup(new)  # in one step, which is one read transaction
        else:
            _copy_rows(source, draft, version)
    return target


def _target(source: Backend, destination: str | None) -> Backend:
    destination = destination or (str(source.path.parent) if source.path else ".")
    target = open_backend(destination)
    if target.path is None or not (target.path.is_dir() or destination.endswith(os.sep)):
        return target
    name = source.path.name if isinstance(source, SqliteFile) else f"{source.name.replace(os.sep, '-')}.db"
    dated = f"{name}.{datetime.now(UTC):%Y%m%d-%H%M%S}"
    path, number = target.path / f"{dated}.backup", 1
    while os.path.lexists(path):
        number += 1
        path = target.path / f"{dated}-{number}.backup"
    return SqliteFile(path, LOCK_TIMEOUT_S)


@contextmanager
def _whole_or_absent(target: SqliteFile) -> Iterator[SqliteFile]:
    """A backup that was cut short must never pass for one."""
    path = target.path
    # SQLite would apply a log that another database has left behind to the copy.
    if taken := [name for name in (str(path), f"{path}-wal") if os.path.lexists(name)]:
        raise DatabaseError(f"{taken[0]} exists, and a backup overwrites nothing; move it away, or name a new file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{path.name}.", path.parent) as folder:
            draft = SqliteFile(Path(folder, path.name), LOCK_TIMEOUT_S, shown_as=path)
            yield draft
            draft.path.rename(path)
    except OSError as error:
        raise DatabaseError(f"cannot write {path}: {cause_and_fix(error, 'name another place for it')}") from error


def _copy_rows(source: Backend, target: Backend, version: str) -> None:
    from sqlalchemy import MetaData, inspect

    from longwatch.results.store.migrations.upgrade import upgrade

    with explained_errors(target):
        target.create()
    with locked(target, LOCK_TIMEOUT_S) as connection:
        if inspect(connection).get_table_names():
            raise DatabaseError(f"{target} has tables, and a backup overwrites nothing; name a new database")
        # Today's schema would not do: the copy has the source's format, which before a migration is an older one.
        upgrade(connection, version)
        metadata = MetaData()
        metadata.reflect(connection, only=lambda name, _: name != VERSION_TABLE)
        for table, rows in _read(source, metadata):
            connection.execute(table.insert(), [row._asdict() for row in rows])
        if target.path is None:
            _continue_ids(connection, metadata)


def _read(source: Backend, metadata: "MetaData") -> Iterator[tuple["Table", list["Row"]]]:
    with explained_errors(source), source.engine.connect() as connection:
        source.freeze(connection)
        for table in metadata.sorted_tables:
            result = connection.execute(table.select(), execution_options={"yield_per": _ROWS_PER_BATCH})
            for rows in result.partitions():
                yield table, list(rows)


def _continue_ids(connection: "Connection", metadata: "MetaData") -> None:
    """Rows that bring their own ids leave PostgreSQL's counters at 1."""
    for name, table in metadata.tables.items():
        if "id" in table.c:
            connection.exec_driver_sql(f"SELECT setval(pg_get_serial_sequence('{name}', 'id'), MAX(id)) FROM {name}")
