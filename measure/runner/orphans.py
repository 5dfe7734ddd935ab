"""Ends the processes that a run leaves behind, even after kill -9.

asv gives each benchmark a process group of its own, and a benchmark may start more. All of them inherit a variable
that names the run. This file is also the guard, a process that outlives the run to end whatever has that variable.
"""

import contextlib
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator

_ALL_IS_WELL = b"."
_MAX_SWEEPS = 100


@contextlib.contextmanager
def no_orphans() -> Iterator[None]:
    """Unless the block ends normally, every process that it started is killed. A build's daemon may stay otherwise."""
    mark = f"LONGWATCH_RUN_{uuid.uuid4().hex}"
    with subprocess.Popen(
        [sys.executable, "-P", __file__, mark],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of Ctrl-C, and of a signal to the run's process group
    ) as guard:
        assert guard.stdin
        os.environ[mark] = "1"
        try:
            yield
            with contextlib.suppress(BrokenPipeError):
                guard.stdin.write(_ALL_IS_WELL)
        finally:
            os.environ.pop(mark, None)


def _kill_marked(mark: str) -> None:
    import psutil

    killed: set[psutil.Process] = set()
    for _ in range(_MAX_SWEEPS):  # again, for those that were forked meanwhile
        marked = {one for one in psutil.process_iter(["environ"]) if mark in (one.info["environ"] or {})} - killed
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        killed |= marked


if __name__ == "__main__" and os.read(0, 1) != _ALL_IS_WELL:
    _kill_marked(sys.argv[1])
