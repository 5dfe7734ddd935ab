"""Opens a database, brings it to today's format, and runs its queries and transactions."""

import os
import shutil
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longwatch.results.errors import LockedError
from longwatch.results.store.backend import (
    FORMAT_VERSION,
    LOCK_TIMEOUT_S,
    Backend,
    explained_errors,
    locked,
    no_results,
    open_backend,
    stored_version,
)
from longwatch.results.store.location import chosen_location
from longwatch.results.store.sqlite import SqliteFile

if TYPE_CHECKING:
    from sqlalchemy import Connection

_SILENT_WAIT_S = 3
_QUICKLY_CHECKED_BYTES = 2 << 20


class Database:
    """A Longwatch database, by path or SQLAlchemy URL. Threads can share it, and it needs no closing.

    `create` is for those who will write: it makes a database that is not there, and refuses a damaged one at once.
    Readers check a small file too. In a large one they notice the damage in what they read.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        create: bool = False,
        lock_timeout_s: float = LOCK_TIMEOUT_S,
    ) -> None:
        self.location = chosen_location(location)  # It may hold a password.
        self._backend = open_backend(location, lock_timeout_s)
        self._lock_timeout_s = lock_timeout_s
        self._is_checked = False
        self.path = self._backend.path
        version = stored_version(self._backend)
        if version is None:
            if not create:
                raise no_results(self._backend)
            with explained_errors(self._backend):
                self._backend.create()
        if version != FORMAT_VERSION:
            if isinstance(self._backend, SqliteFile) and self._backend.is_read_only:
                self._backend = self._upgraded_copy(self._backend)
            else:
                self._migrate(version)
        if create or (self.path and self.path.stat().st_size <= _QUICKLY_CHECKED_BYTES):
            self.check()

    def __str__(self) -> str:
        """Without the password."""
        return str(self._backend)

    def query(self, sql: str, **params: Any) -> list[Any]:
        """The rows of a SELECT whose parameters are written `:name`."""
        with explained_errors(self._backend):
            return self._backend.query(sql, params)

    def check(self) -> None:
        """Refuses a damaged database, since writing to one can spread the damage."""
        if not self._is_checked:
            with explained_errors(self._backend):
                self._backend.check()
            self._is_checked = True

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator["Connection"]:
        """All or nothing. Without `wait` it is quick: there is no `check`, and another writer's lock is an error."""
        if wait:
            self.check()
        timeout_s = self._lock_timeout_s if wait else 0
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(locked(self._backend, min(timeout_s, _SILENT_WAIT_S)))
            except LockedError:
                if timeout_s <= _SILENT_WAIT_S:
                    raise
                print(f"Another process is writing to {self}: waiting up to {timeout_s:g} s.", file=sys.stderr)
                connection = stack.enter_context(locked(self._backend, timeout_s - _SILENT_WAIT_S))
            yield connection

    def _upgraded_copy(self, original: SqliteFile) -> SqliteFile:
        """It lasts as long as this object, so it refuses writes as the original does."""
        from tempfile import mkdtemp

        from longwatch.results.store.backup import back_up

        copy = SqliteFile(Path(mkdtemp(), "copy.db"), self._lock_timeout_s)
        weakref.finalize(self, shutil.rmtree, copy.path.parent, ignore_errors=True)
        open_copy(back_up(original, os.fspath(copy.path)))
        return SqliteFile(copy.path, self._lock_timeout_s, original.path, read_only=True)

    def _migrate(self, version: str | None) -> None:
        from longwatch.results.store.backup import back_up

        # Under the lock, so that the backup lacks no row, and only the first of several runners makes one.
        with self.transaction() as connection:
            if version is not None and stored_version(self._backend) != FORMAT_VERSION:
                backup = back_up(self._backend)
                print(f"Upgrading {self} from format {version}, which {backup} keeps.", file=sys.stderr)
            _upgrade(connection, version)


def open_copy(copy: Backend) -> Database:
    """A temporary copy, which is upgraded without the backup and the message that an original gets."""
    if (version := stored_version(copy)) != FORMAT_VERSION:
        with locked(copy, LOCK_TIMEOUT_S) as connection:
            _upgrade(connection, version)
    return Database(copy.path)


def _upgrade(connection: "Connection", version: str | None) -> None:
    from longwatch.results.store.matching import join_split_series
    from longwatch.results.store.migrations.upgrade import upgrade

    upgrade(connection, FORMAT_VERSION)
    if version == "0001":
        join_split_series(connection)


def id_list(ids: Iterable[int]) -> str:
    """Integers as the operand of IN, which has no portable form as a parameter."""
    return f"({','.join(str(int(one)) for one in ids) or 'NULL'})"
