"""What the commands that read `[tool.longwatch]` share."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from longwatch.results.errors import ResultsError

if TYPE_CHECKING:
    from longwatch.results.store.database import Database


def warn_of_patterns(db: "Database | str | None") -> None:
    """Names the patterns that match nothing. Bad settings and a bad database are for the command itself to report.

    Pass the database if it is open already: opening it again would check it again.
    """
    from longwatch.results.settings import Settings

    with suppress(ResultsError):
        if (settings := Settings.load()).metrics:
            from longwatch.results.reports.patterns import pattern_warnings
            from longwatch.results.store.database import Database

            for warning in pattern_warnings(settings, db if isinstance(db, Database) else Database(db)):
                print(f"Warning: {warning}", file=sys.stderr)
