"""What is particular to SQLite. Queries go straight to the driver: importing SQLAlchemy outlasts a comparison."""

import os
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longwatch.results.errors import DatabaseError, LockedError

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

_DAMAGED = "is damaged and was left as it is; restore a backup, or try sqlite3's .recover"
_ADVICE = {
    sqlite3.SQLITE_NOTADB: "is not a SQLite database; name another file with --db",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full; free some space and try again",
    # A full disk reads like this too when it is the write-ahead log's index that cannot be made.
    sqlite3.SQLITE_IOERR: "met a disk error, most often a full disk or quota; free some space and try again",
    sqlite3.SQLITE_READONLY: "is read-only; make the file and its folder writable, or work on a copy",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check that it is a file, and that its folder is writable and has room",
}


class SqliteFile:
    def __init__(self, path: Path, lock_timeout_s: float, shown_as: Path | None = None) -> None:
        self.path = path
        self._shown_as = shown_as or path
        self._lock_timeout_s = lock_timeout_s

    def __str__(self) -> str:
        return str(self._shown_as)

    @cached_property
    def engine(self) -> "Engine":
        from sqlalchemy import NullPool, create_engine

        return create_engine("sqlite://", creator=self.connect, poolclass=NullPool)

    def connect(self, mode: str = "rw") -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=self._lock_timeout_s, isolation_level=None)

    def query(self, sql: str, params: Mapping[str, Any]) -> list[Any]:
        with closing(self.connect()) as driver:
            return driver.execute(sql, params).fetchall()

    def tables(self) -> list[str]:
        if not os.path.exists(self.path):
            return []
        return [name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'", {})]

    def create(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DatabaseError(f"cannot create {self}: {error.strerror}; name another with --db") from error
        # SQLite does not wait for this one lock, so writers that create a file at the same moment must.
        deadline = time.monotonic() + self._lock_timeout_s
        while True:
            try:
                with closing(self.connect("rwc")) as driver:
                    driver.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def check(self) -> None:
        """Reads every page. SQLite by itself notices only the damage that a statement happens to touch."""
        if self.query("PRAGMA quick_check(1)", {}) != [("ok",)]:
            raise DatabaseError(f"{self} {_DAMAGED}")

    def lock(self, connection: "Connection", timeout_s: float) -> None:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {round(1000 * timeout_s)}")
        connection.exec_driver_sql("PRAGMA foreign_keys = ON")
        connection.exec_driver_sql("PRAGMA cache_size = -65536")
        # Take the lock now: a transaction that reads first cannot wait for it later.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {round(1000 * self._lock_timeout_s)}")

    def freeze(self, connection: "Connection") -> None:
        """From here on, the connection reads the database as it stands at one moment."""
        connection.exec_driver_sql("BEGIN")

    def explain(self, error: BaseException) -> DatabaseError:
        if _code(error) == sqlite3.SQLITE_BUSY:
            return LockedError(self)
        return DatabaseError(f"{self} {_ADVICE.get(_code(error), f'cannot be used: {error}')}")


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
