"""What can go wrong with results. Each message is one line that names the cause and the fix."""


class ResultsError(ValueError):
    """Bad input, or nothing to judge."""


class NoResultsError(ResultsError):
    """There is no database yet, or it holds nothing."""


class DatabaseError(ResultsError):
    """The database is locked, damaged, full, unwritable or from a newer Longwatch."""
