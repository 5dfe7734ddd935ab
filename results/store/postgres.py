"""What is particular to PostgreSQL. As on SQLite, writers take turns and readers never wait."""

import re
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from longwatch.results.errors import DatabaseError, LockedError
from longwatch.results.extras import require
from longwatch.results.store.location import bad_url

# Any number will do that every version of Longwatch agrees on.
WRITERS_LOCK = int.from_bytes(b"longwtch")

_DEFAULT_OPTIONS = {"connect_timeout": "10", "client_encoding": "utf8", "application_name": "longwatch"}
_LOCK_NOT_AVAILABLE = "55P03"
_DAMAGED = "is damaged and was left as it is; restore a backup"
_ADVICE = {
    "25006": "is read-only; name the primary server",
    "42501": "refuses this user; have its owner grant the user the right to create, read and write tables",
    "53100": "cannot grow because the server's disk is full; free some space and try again",
    "XX001": _DAMAGED,
    "XX002": _DAMAGED,
}


class PostgresDatabase:
    path = None

    def __init__(self, location: str) -> None:
        self._given = _parse(location)
        self._url = self._given.set(query={**_DEFAULT_OPTIONS, **self._given.query})
        if self._url.get_driver_name() == "psycopg":
            require("postgres", "psycopg")
        self.name = self._url.database or "postgres"
        self.engine = _engine(self._url, pool_pre_ping=True)
        weakref.finalize(self, self.engine.dispose)

    def __str__(self) -> str:
        secrets = [name for name in self._given.query if "password" in name.lower()]
        return self._given.difference_update_query(secrets).render_as_string(hide_password=True)

    def query(self, sql: str, params: Mapping[str, Any]) -> list[Any]:
        with self.engine.connect() as connection:
            return list(map(tuple, connection.execute(text(sql), params)))

    def tables(self) -> list[str]:
        return inspect(self.engine).get_table_names() if self._exists() else []

    def create(self) -> None:
        if self._exists():
            return
        try:
            with self._server().connect() as connection:
                name = connection.dialect.identifier_preparer.quote_identifier(self.name)
                connection.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'UTF8'")
        except DBAPIError as error:
            # Another runner may have made it in the same moment.
            if not self._exists():
                cause = _first_line(error.orig)
                raise DatabaseError(f"cannot create {self} ({cause}); have it made with createdb") from error

    def check(self) -> None:
        """The server looks after its own pages."""

    def lock(self, connection: Connection, timeout_s: float) -> None:
        """One lock for all rows, so writers cannot deadlock, and ids grow in the order in which they commit."""
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = {max(round(1000 * timeout_s), 1)}")
        # A runner that loses its network in the middle of a write would otherwise hold the lock for hours.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})")

    def freeze(self, connection: Connection) -> None:
        """From here on, the connection reads the database as it stands at one moment."""
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def explain(self, error: BaseException) -> DatabaseError:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        if state == _LOCK_NOT_AVAILABLE:
            return LockedError(self)
        fix = "" if state else "; check the URL, the password, and that the server is running"
        return DatabaseError(f"{self} {_ADVICE.get(state or '', f'cannot be used: {_first_line(error)}{fix}')}")

    def _exists(self) -> bool:
        try:
            with self.engine.connect():
                return True
        except DBAPIError as error:
            # A refused connection has no code, and its text is in the server's language. So ask the catalogue.
            if self.name in str(error.orig):
                with suppress(DBAPIError), self._server().connect() as connection:
                    if not connection.scalar(text("SELECT 1 FROM pg_database WHERE datname = :n"), {"n": self.name}):
                        return False
                    with self.engine.connect():  # it has been made since
                        return True
            raise

    def _server(self) -> Engine:
        return _engine(self._url.set(database="postgres"), poolclass=NullPool, isolation_level="AUTOCOMMIT")


def _parse(location: str) -> URL:
    # After a bare @ in a password, the rest of it would be taken for a host's name, looked up and printed.
    if re.search(r"://[^:/]*:[^@]*(@.*|[?&]password=.*)@", location, re.DOTALL):
        raise bad_url()
    try:
        return make_url(re.sub(r"^postgres(?!ql)", "postgresql", location))
    except (ArgumentError, ValueError):
        raise bad_url() from None


def _engine(url: URL, **options: Any) -> Engine:
    try:
        return create_engine(url, **options)
    except ImportError as error:
        raise DatabaseError(f"the database URL needs a driver; install {error.name or error}") from error
    except (ArgumentError, ValueError):
        raise bad_url() from None


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]
