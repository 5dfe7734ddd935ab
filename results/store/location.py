"""Reads what `--db` names, and keeps its password out of every message."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from longwatch.results.errors import DatabaseError

DEFAULT_LOCATION = "longwatch.db"

_POSTGRES_URL = re.compile(r"postgres(ql)?(\+\w+)?://")
# A URL with a slip in it, or libpq's "host=... password=...", which must not become the name of a file.
_MEANT_AS_URL = re.compile(r"://|^\s*postgres(ql)?(\+\w+)?(:|//)|password\s*=", re.IGNORECASE)


def chosen_location(location: str | os.PathLike[str] | None) -> str:
    return os.fspath(location or os.environ.get("LONGWATCH_DB") or DEFAULT_LOCATION)


def sqlite_path(location: str) -> Path | None:
    """None for the URL of a PostgreSQL database."""
    if _POSTGRES_URL.match(location):
        return None
    if url := re.match(r"sqlite(?:\+pysqlite)?:///?([^?]*)", location):
        location = url[1]
    elif _MEANT_AS_URL.search(location):
        raise bad_url()
    if location in ("", ":memory:"):
        raise DatabaseError("a database in memory would keep nothing; give --db the path of a file")
    return Path(os.path.abspath(os.path.expanduser(location)))


def bad_url() -> DatabaseError:
    """It quotes nothing, since in a malformed URL any part may be the password."""
    return DatabaseError(
        "--db is neither a path nor a URL of SQLite or PostgreSQL; write postgresql://USER@HOST:PORT/DATABASE, "
        "with any password after USER and a colon, and any @ in it as %40"
    )


def without_password(url: str) -> str:
    """A URL that still connects, where PGPASSWORD or ~/.pgpass has the password."""
    address, _, query = re.sub(r"(://[^:/]*):[^@]*@", r"\1@", url, count=1).partition("?")
    kept = [part for part in query.split("&") if part and "password" not in unquote(part.partition("=")[0]).lower()]
    return address + f"?{'&'.join(kept)}" * bool(kept)


def hide_passwords(text: str) -> str:
    """For text that may quote a URL, even one that has been through `Path`, which drops a slash."""
    text = re.sub(r"(?i)(password=)[^&\s]*", r"\1***", text)
    return re.sub(r"(\w:/{1,2}[^:/\s]*:)\S*@", r"\1***@", text)
