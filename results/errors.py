"""What can go wrong with results. Each message is one line that names the cause and the fix."""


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
