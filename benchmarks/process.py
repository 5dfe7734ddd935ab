"""A cell's own process, forked from the worker. It stops before each sample until it is given its turn."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import median
from typing import Any

from .execution import Checkout, execute
from .profile import Cell
from .suite import Bench, Reading, Unsupported

OUTPUT_TAIL_BYTES = 4000
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Abandoned(Exception):
    """Whoever asked for the cell is gone."""


class CellProcess:
    def __init__(self, cell: Cell, checkout: Checkout | None, num_samples: int, timeout_s: float) -> None:
        self.outcome: dict[str, Any] | None = None  # set when the process has ended
        self.has_compiled = False
        self._timeout_s = self._left_s = timeout_s
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = (cell, checkout, num_samples, theirs, self._output.fileno())
        self._process = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
        self._process.start()
        theirs.close()

    def take_turn(self, lifeline: int, *, wants_sample: bool) -> None:
        with contextlib.suppress(ConnectionError):  # `wait` reports how it died
            self._pipe.send(wants_sample)
        self.wait(lifeline)

    def wait(self, lifeline: int) -> None:
        """Until the process wants its next turn, ends or runs out of time. `lifeline` reads as EOF to give up."""
        started = time.monotonic()
        ready = wait([self._pipe, self._process.sentinel, lifeline], max(self._left_s, 0))
        self._left_s -= time.monotonic() - started
        if lifeline in ready:
            raise Abandoned
        if not ready:
            self._end({"status": "failed", "reason": f"timed out after {self._timeout_s:g} s"})
        elif (message := self._receive()) is None:
            self._process.join()
            self._end({"status": "failed", "reason": _death(self._process.exitcode or 0)})
        elif "status" in message:
            self._end(message)
        else:
            self.has_compiled = message["has_compiled"]

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._output.close()

    def _receive(self) -> dict[str, Any] | None:
        try:
            return self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, ConnectionError):
            return None

    def _end(self, outcome: dict[str, Any]) -> None:
        self._process.kill()
        self._process.join()
        if outcome["status"] == "failed":
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - OUTPUT_TAIL_BYTES))
            outcome["reason"] = f"{outcome['reason']}\n{self._output.read().decode(errors='replace')}".strip()
        self.outcome = outcome


def _death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code} and no result"
    name = {int(known): known.name for known in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    return f"killed by {name}" + (", perhaps for lack of memory" if -exit_code == signal.SIGKILL else "")


def _child(cell: Cell, checkout: Checkout | None, num_samples: int, pipe: Connection, output: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _steady_the_allocator()
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(2, all_threads=False)
    has_compiled = _watch_compiler()

    # Of the samples alone: warming up shares the cores with the other commit's process by design.
    turns: list[tuple[float, float]] = []
    started: list[tuple[float, float]] = []

    def wait_turn() -> bool:
        turns.extend((time.monotonic() - at, _queued_s() - queued_s) for at, queued_s in started)
        pipe.send({"has_compiled": has_compiled()})
        wants_sample = bool(pipe.recv())
        started[:] = [(time.monotonic(), _queued_s())]
        return wants_sample

    outcome: dict[str, Any]
    try:
        readings = execute(cell, Bench(num_samples, wait_turn), checkout)
        outcome = {"status": "ok", "readings": {name: _plain(reading) for name, reading in readings.items()}}
        outcome["cpu_wait"] = median(queued_s / elapsed_s for elapsed_s, queued_s in turns) if turns else 0.0
    except Unsupported as error:
        outcome = {"status": "skipped", "reason": str(error)}
    except Exception as error:
        traceback.print_exc()
        outcome = {"status": "failed", "reason": f"{type(error).__name__}: {error}".partition("\n")[0]}
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(outcome)


def _steady_the_allocator() -> None:
    """glibc raises these two limits as a process runs; set them to where it stops.

    Left alone, about half of all processes hand their working memory back after each step and fault it in again,
    and the others never do. That luck moved a short prefill by 10% between processes of the same code.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _queued_s() -> float:
    """How long this process's threads have been ready to run without a core. 0 where the system does not say."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def _plain(reading: Reading) -> dict[str, Any]:
    phases = {phase: list(map(float, samples)) for phase, samples in reading.phases.items()}
    return {"samples": list(map(float, reading.samples)), "phases": phases}


def _watch_compiler() -> Callable[[], bool]:
    """Whether Numba has compiled anything since now. Loading from its disk cache does not count."""
    if "numba" not in sys.modules:
        return lambda: False
    from numba.core import event

    listener = event.TimingListener()
    event.register("numba:run_pass", listener)  # "numba:compile" leaves out C callbacks
    return lambda: bool(listener.done)
