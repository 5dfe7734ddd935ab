"""What can go wrong with results. Each message is one line that names the cause and the fix."""

from longwatch.files import FULL_DISK_FIX, is_disk_full

DAMAGED = "is damaged and was left as it is; restore a backup, or try sqlite3's .recover"


class ResultsError(ValueError):
    """Bad input, or nothing to judge."""


class NoResultsError(ResultsError):
    """There is no database yet, or it holds nothing."""


class DatabaseError(ResultsError):
    """The database is locked, damaged, full, unwritable or from a newer Longwatch."""


class LockedError(DatabaseError):
    """Another writer has held the database's lock for too long."""

    def __init__(self, database: object) -> None:
        super().__init__(f"{database} is locked by another process; try again when that has finished")


def error_line(error: Exception) -> str:
    """The error's message on one line. The system's word for a full disk gets its fix."""
    return " ".join(str(error).split()) + (f"; {FULL_DISK_FIX}" if is_disk_full(error) else "")
