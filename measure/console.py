"""Progress and warnings, on standard error."""

import os
import sys
from contextlib import nullcontext

from longwatch.results.text import printable


def say(message: str) -> None:
    if asv_console := sys.modules.get("asv.console"):
        asv_console.log.flush()  # asv leaves its last line open
    tqdm = sys.modules.get("tqdm") if is_live() else None
    with tqdm.tqdm.external_write_mode(sys.stderr) if tqdm else nullcontext():  # above the bar, if one is drawn
        # What a benchmark, a model or a server wrote is quoted here, and must not steer the terminal.
        print(printable(message, keep="\n"), file=sys.stderr, flush=True)


def is_live() -> bool:
    """Whether a line can be redrawn. Some CI services give a job a terminal, and keep every redrawing in its log."""
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("CI")
