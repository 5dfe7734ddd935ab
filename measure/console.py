"""Progress and warnings, on standard error."""

import sys

from longwatch.results.text import printable


def say(message: str) -> None:
    if asv_console := sys.modules.get("asv.console"):
        asv_console.log.flush()  # asv leaves its last line open
    # What a benchmark, a model or a server wrote is quoted here, and must not steer the terminal.
    print(printable(message, keep="\n"), file=sys.stderr, flush=True)
