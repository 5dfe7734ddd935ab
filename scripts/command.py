"""Runs `longwatch` in a fresh process, as a user would."""

import os
import subprocess
import sys
import time
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

LONGWATCH = (sys.executable, "-m", "longwatch.cli")


@dataclass(frozen=True)
class Finished:
    exit_code: int
    output: str
    messages: str
    elapsed_s: float


def longwatch(*arguments: str | Path, cwd: Path | None = None, exit_codes: Container[int] = (0, 1)) -> Finished:
    """Ends the script with the command's messages if its exit code is another, or if it crashed."""
    # None of the caller's settings may leak in: least of all the database.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("LONGWATCH_")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # which would cost every process a third of a second
    started = time.perf_counter()
    done = subprocess.run([*LONGWATCH, *arguments], cwd=cwd, env=variables, capture_output=True, text=True)
    if done.returncode not in exit_codes or (done.returncode and not done.stdout):
        sys.exit(done.stderr)
    return Finished(done.returncode, done.stdout, done.stderr, time.perf_counter() - started)
