"""Progress and warnings, on standard error."""

import sys

from asv.console import log

from longwatch.results.reports.text import printable


def say(message: str) -> None:
    log.flush()  # asv leaves its last line open
    # A benchmark's output is quoted here, and must not steer the terminal.
    print(printable(message, keep="\n"), file=sys.stderr, flush=True)
