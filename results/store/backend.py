"""Chooses SQLite or PostgreSQL for a location, reads its format, and turns its errors into messages.

Queries are plain SQL that suits both alike. `sqlite` and `postgres` hold what differs.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from longwatch.results.errors import DatabaseError, NoResultsError
from longwatch.results.store.location import chosen_location, sqlite_path
from longwatch.results.store.sqlite import SqliteFile

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from longwatch.results.store.postgres import PostgresDatabase

# Every format that was ever released, oldest first.
FORMAT_VERSIONS = ("0001", "0002", "0003")
FORMAT_VERSION = FORMAT_VERSIONS[-1]
VERSION_TABLE = "longwatch_version"
LOCK_TIMEOUT_S = 60

Backend: TypeAlias = "SqliteFile | PostgresDatabase"


def open_backend(location: str | os.PathLike[str] | None, lock_timeout_s: float = LOCK_TIMEOUT_S) -> Backend:
    """Touches nothing yet."""
    location = chosen_location(location)
    if path := sqlite_path(location):
        return SqliteFile(path, lock_timeout_s)
    from longwatch.results.store.postgres import PostgresDatabase

    return PostgresDatabase(location)


def stored_version(backend: Backend) -> str | None:
    """A format that this Longwatch knows, or None where the database is absent or empty."""
    with explained_errors(backend):
        tables = backend.tables()
        if not tables:
            return None
        versions = backend.query(f"SELECT version_num FROM {VERSION_TABLE}", {}) if VERSION_TABLE in tables else []
    if not versions:
        raise DatabaseError(f"{backend} holds another program's tables; name another database with --db")
    version = str(versions[0][0])
    if version not in FORMAT_VERSIONS:
        raise DatabaseError(
            f"{backend} has format {version} and this Longwatch reads up to {FORMAT_VERSION}; upgrade Longwatch"
        )
    return version


def no_results(backend: Backend) -> NoResultsError:
    return NoResultsError(
        f"no results in {backend}; measure with `longwatch run`, load some with `longwatch import`, "
        "or name another database with --db"
    )


@contextmanager
def locked(backend: Backend, timeout_s: float) -> Iterator["Connection"]:
    """A transaction that holds the writers' lock."""
    with explained_errors(backend), backend.engine.begin() as connection:
        backend.lock(connection, timeout_s)
        yield connection


@contextmanager
def explained_errors(backend: Backend) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # SQLAlchemy keeps the driver's error in `orig`.
        cause = getattr(error, "orig", error)
        if cause is error and not isinstance(error, sqlite3.Error):
            raise
        raise backend.explain(cause) from error
