"""What the commands that read `[tool.longwatch]` share."""

import sys
from contextlib import suppress

from longwatch.results.errors import ResultsError


def warn_of_patterns(db: str | None) -> None:
    """Names the patterns that match nothing. Bad settings and a bad database are for the command itself to report."""
    from longwatch.results.settings import Settings

    with suppress(ResultsError):
        if (settings := Settings.load()).metrics:
            from longwatch.results.reports.patterns import pattern_warnings
            from longwatch.results.store.database import Database

            for warning in pattern_warnings(settings, Database(db)):
                print(f"Warning: {warning}", file=sys.stderr)
