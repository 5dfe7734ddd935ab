"""Tells a worker that hangs from one that is slow."""

from collections.abc import Callable
from contextlib import suppress

import psutil

TICK_S = 0.25
_QUIET_S = 1.0  # a shorter silence is not worth a look at the process table
_MIN_WORK_S = 0.03
_SLOWDOWN_FACTOR = 10


class Watchdog:
    """Time is counted in ticks and never read from a clock, so that a paused machine loses one tick at most.

    A long step and a compilation are silent but use the processor, as does a wait for a GPU. So silence without
    work has a short limit, and silence with work a long one, which grows as the steps of a long prompt do.
    """

    def __init__(self, hang_timeout_s: float, step_timeout_s: float, cpu_s: Callable[[], float]) -> None:
        self._hang_timeout_s, self._step_timeout_s, self._cpu_s = hang_timeout_s, step_timeout_s, cpu_s
        self._silent_s = self._idle_s = 0.0
        self._last_cpu_s: float | None = None

    def heard(self) -> None:
        if self._silent_s > _QUIET_S:
            self._step_timeout_s = max(self._step_timeout_s, _SLOWDOWN_FACTOR * self._silent_s)
        self._silent_s, self._idle_s, self._last_cpu_s = 0.0, 0.0, None

    def tick(self) -> str | None:
        """What is wrong with the worker, if anything is."""
        self._silent_s += TICK_S
        self._idle_s += TICK_S
        if self._silent_s < _QUIET_S:
            return None
        cpu_s = self._cpu_s()
        if self._last_cpu_s is None:
            self._last_cpu_s = cpu_s
        elif abs(cpu_s - self._last_cpu_s) >= _MIN_WORK_S:
            self._last_cpu_s, self._idle_s = cpu_s, 0.0
        if self._idle_s > self._hang_timeout_s:
            return f"hung: it did no work for {self._hang_timeout_s:g} s (see --hang-timeout)"
        if self._silent_s > self._step_timeout_s:
            return f"hung: it was busy for {self._step_timeout_s:g} s without finishing a step (see --step-timeout)"
        return None


def cpu_seconds(pid: int) -> float:
    """Of a process and its descendants, such as a kernel compiler or a rank."""
    total = 0.0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        total += sum(root.cpu_times()[:4])
        for process in root.children(recursive=True):
            total += _main_thread_s(process) if psutil.LINUX else sum(process.cpu_times()[:4])
    return total


def _main_thread_s(process: psutil.Process) -> float:
    """Even in an idle rank, gloo's thread wakes a hundred times a second, which would pass for work."""
    return sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id == process.pid)
