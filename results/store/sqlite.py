"""What is particular to SQLite. Queries go straight to the driver: importing SQLAlchemy outlasts a comparison."""

import os
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longwatch.results.encoding import ZEROED_SAMPLES
from longwatch.results.errors import DAMAGED, DatabaseError, LockedError

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

_ADVICE = {
    sqlite3.SQLITE_NOTADB: "is not a SQLite database, or its start is damaged; name another file, or restore a backup",
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full; free some space and try again",
    # A full disk reads like this too when it is the write-ahead log's index that cannot be made.
    sqlite3.SQLITE_IOERR: "met a disk error, most often a full disk or quota; free some space and try again",
    sqlite3.SQLITE_READONLY: "is read-only; make the file and its folder writable, or work on a copy",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check that it is a file, and that its folder is writable and has room",
}
# SQLite's own check cannot see into the last page of a long row. Zeroed, that page leaves NUL in text, which is
# never stored, or ends the samples with more zeros than any time, rate or size has.
_ZEROED_MEASUREMENT = """
    SELECT 1 FROM measurements m WHERE (length(samples) >= :size AND substr(samples, -:size) = :zeros AND value <> 0
        AND (SELECT kind FROM series WHERE id = m.series_id) IN ('latency', 'throughput', 'memory', 'probe'))
    OR (reason <> '' AND instr(CAST(reason AS BLOB), x'00')) OR (details <> '' AND instr(CAST(details AS BLOB), x'00'))
"""
_TEXT_COLUMNS = """
    SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND c.type = 'TEXT' AND t.name NOT IN ('measurements', 'cache')
"""
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24


class SqliteFile:
    def __init__(self, path: Path, lock_timeout_s: float, shown_as: object = None, *, read_only: bool = False) -> None:
        self.path = path
        self._file = os.path.realpath(path)  # beside which SQLite keeps its log
        self._read_only = read_only
        self._shown_as = shown_as or path
        self._lock_timeout_s = lock_timeout_s

    def __str__(self) -> str:
        return str(self._shown_as)

    @cached_property
    def engine(self) -> "Engine":
        from sqlalchemy import NullPool, create_engine

        return create_engine("sqlite://", creator=self.connect, poolclass=NullPool)

    @property
    def is_read_only(self) -> bool:
        writable = (os.access(one, os.W_OK, effective_ids=True) for one in (self._file, os.path.dirname(self._file)))
        return self._read_only or (os.path.isfile(self._file) and not all(writable))

    def connect(self, mode: str = "rw") -> sqlite3.Connection:
        # Even to read, SQLite makes a log and an index of it. Where it cannot, and no writer has, it must do without.
        if not self.is_read_only:
            options = f"mode={mode}"
        elif not os.path.exists(f"{self._file}-wal"):
            options = "mode=ro&immutable=1"
        else:
            options = "mode=ro" if os.path.exists(f"{self._file}-shm") else "mode=ro&vfs=unix-none"
        uri = f"{self.path.as_uri()}?{options}"
        driver = sqlite3.connect(uri, uri=True, timeout=self._lock_timeout_s, isolation_level=None)
        if "unix-none" in options:
            driver.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in memory
        return driver

    def query(self, sql: str, params: Mapping[str, Any]) -> list[Any]:
        with closing(self.connect()) as driver:
            return driver.execute(sql, params).fetchall()

    def tables(self) -> list[str]:
        if not os.path.exists(self.path):
            return []
        if self._is_cut_short():
            raise DatabaseError(f"{self} {DAMAGED}")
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
        if self.query("PRAGMA quick_check(1)", {}) != [("ok",)] or self._has_zeroed_row():
            raise DatabaseError(f"{self} {DAMAGED}")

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

    def _is_cut_short(self) -> bool:
        """SQLite misses whole pages, but fills a part of one up with zeros.

        The file itself is never opened here: closing it would drop the locks of this process's connections.
        """
        size = os.path.getsize(self._file) if os.path.isfile(self._file) else 0
        with suppress(FileNotFoundError), open(f"{self._file}-wal", "rb") as log:
            # Asking SQLite would copy the log into the file, and hide the cut.
            if page_bytes := int.from_bytes(log.read(_LOG_HEADER_BYTES)[8:12]):
                frames = iter(lambda: log.read(_FRAME_HEADER_BYTES + page_bytes), b"")
                last_page = (size // page_bytes + 1).to_bytes(4)
                return size % page_bytes > 0 and not any(frame.startswith(last_page) for frame in frames)
        return size > 0 and size % self.query("SELECT * FROM pragma_page_size", {})[0][0] > 0

    def _has_zeroed_row(self) -> bool:
        columns = self.query(_TEXT_COLUMNS, {})
        queries = [f"SELECT 1 FROM [{table}] WHERE instr(CAST([{name}] AS BLOB), x'00')" for table, name in columns]
        sql = " UNION ALL ".join([_ZEROED_MEASUREMENT, *queries]) + " LIMIT 1"
        return bool(columns and self.query(sql, {"size": len(ZEROED_SAMPLES), "zeros": ZEROED_SAMPLES}))


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
