"""Opens a database, checks its format, and turns its errors into messages.

Queries are plain, portable SQL. On SQLite they go straight to the driver, because importing SQLAlchemy takes longer
than a whole comparison. Writes, migrations and every other database go through SQLAlchemy.
"""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longwatch.results.errors import DatabaseError, NoResultsError

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

DEFAULT_LOCATION = "longwatch.db"
FORMAT_VERSION = "0001"
VERSION_TABLE = "longwatch_version"

_SQLITE_ADVICE = {
    sqlite3.SQLITE_BUSY: "is locked by another process; try again when that has finished",
    sqlite3.SQLITE_NOTADB: "is not a SQLite database; name another file with --db",
    sqlite3.SQLITE_CORRUPT: "is damaged and was left as it is; restore a backup, or try sqlite3's .recover",
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full; free some space and try again",
    sqlite3.SQLITE_READONLY: "is read-only; make the file and its folder writable, or work on a copy",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check that it is a file, and that its folder is writable",
}


class Database:
    """A Longwatch database, by path or SQLAlchemy URL. Threads can share it, and it needs no closing."""

    def __init__(
        self, location: str | os.PathLike[str] | None = None, *, create: bool = False, lock_timeout_s: float = 60
    ) -> None:
        self._location = os.fspath(location or os.environ.get("LONGWATCH_DB") or DEFAULT_LOCATION)
        self._lock_timeout_s = lock_timeout_s
        self.path = _sqlite_path(self._location)
        version = self._stored_version()
        if version is None and not create:
            raise NoResultsError(
                f"no results in {self}; measure with `longwatch run`, load some with `longwatch import`, "
                "or name another database with --db"
            )
        if version is not None and version > FORMAT_VERSION:
            raise DatabaseError(
                f"{self} has format {version} and this Longwatch reads up to {FORMAT_VERSION}; upgrade Longwatch"
            )
        if version != FORMAT_VERSION:
            self._migrate()

    def __str__(self) -> str:
        return str(self.path) if self.path else self._engine.url.render_as_string(hide_password=True)

    def query(self, sql: str, **params: Any) -> list[Any]:
        """The rows of a SELECT whose parameters are written `:name`."""
        with self._explained_errors():
            if self.path:
                with closing(self._connect_sqlite("rw")) as driver:
                    return driver.execute(sql, params).fetchall()
            from sqlalchemy import text

            with self._engine.connect() as connection:
                return list(connection.execute(text(sql), params))

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator["Connection"]:
        """All or nothing. Without `wait`, another writer's lock is an error at once."""
        with self._explained_errors(), self._engine.begin() as connection:
            if self.path:
                if not wait:
                    connection.exec_driver_sql("PRAGMA busy_timeout = 0")
                connection.exec_driver_sql("PRAGMA foreign_keys = ON")
                connection.exec_driver_sql("PRAGMA cache_size = -65536")
                # Take the lock now: a transaction that reads first cannot wait for it later.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def _connect_sqlite(self, mode: str) -> sqlite3.Connection:
        assert self.path
        uri = f"{self.path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=self._lock_timeout_s, isolation_level=None)

    @cached_property
    def _engine(self) -> "Engine":
        from sqlalchemy import NullPool, create_engine
        from sqlalchemy.exc import ArgumentError

        if self.path:
            return create_engine("sqlite://", creator=lambda: self._connect_sqlite("rw"), poolclass=NullPool)
        try:
            return create_engine(self._location, pool_pre_ping=True)
        except ImportError as error:
            raise DatabaseError(f"the database URL needs a driver; install {error.name}") from error
        except (ArgumentError, ValueError) as error:
            raise DatabaseError(f"--db is neither a path nor a SQLAlchemy URL: {error}") from error

    def _stored_version(self) -> str | None:
        if self.path is None:
            from sqlalchemy import inspect

            with self._explained_errors():
                tables = inspect(self._engine).get_table_names()
        elif os.path.exists(self.path):
            tables = [name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'")]
        else:
            tables = []
        if not tables:
            return None
        versions = self.query(f"SELECT version_num FROM {VERSION_TABLE}") if VERSION_TABLE in tables else []
        if not versions:
            raise DatabaseError(f"{self} holds another program's tables; name another database with --db")
        return str(versions[0][0])

    def _migrate(self) -> None:
        from longwatch.results.migrations.upgrade import upgrade

        if self.path:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise DatabaseError(f"cannot create {self}: {error.strerror}; name another with --db") from error
            with self._explained_errors():
                self._enable_wal()
        with self.transaction() as connection:
            upgrade(connection)

    def _enable_wal(self) -> None:
        # SQLite does not wait for this one lock, so writers that create a file at the same moment must.
        deadline = time.monotonic() + self._lock_timeout_s
        while True:
            try:
                with closing(self._connect_sqlite("rwc")) as driver:
                    driver.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    @contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # SQLAlchemy keeps the driver's error in `orig`.
            cause = getattr(error, "orig", error)
            if cause is error and not isinstance(error, sqlite3.Error):
                raise
            advice = _SQLITE_ADVICE.get(_sqlite_code(cause), f"cannot be used: {' '.join(str(cause).split())}")
            raise DatabaseError(f"{self} {advice}") from error


def id_list(ids: Iterable[int]) -> str:
    """Integers as the operand of IN, which has no portable form as a parameter."""
    return f"({','.join(str(int(one)) for one in ids) or 'NULL'})"


def _sqlite_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _sqlite_path(location: str) -> Path | None:
    scheme, is_url, rest = location.partition("://")
    if is_url and scheme not in ("sqlite", "sqlite+pysqlite"):
        return None
    path = rest[1:].partition("?")[0] if is_url else location
    if path in ("", ":memory:"):
        raise DatabaseError("a database in memory would keep nothing; give --db the path of a file")
    return Path(os.path.abspath(os.path.expanduser(path)))
