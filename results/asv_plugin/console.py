"""Progress and warnings, on standard error."""

import sys

from asv.console import log


def say(message: str) -> None:
    log.flush()  # asv leaves its last line open
    # A benchmark's output is quoted here, and must not steer the terminal.
    text = "".join(character if character.isprintable() or character == "\n" else " " for character in message)
    print(text, file=sys.stderr, flush=True)
