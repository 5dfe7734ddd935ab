"""Stands in for the runner when there are several ranks: it gives each the same step, and watches them.

This process is no rank. So it can end a rank that hangs, and Ctrl-C cannot stop a rank in the middle of a step.
"""

import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from longwatch.engine.config import EngineConfig
from longwatch.engine.core import rank
from longwatch.engine.core.memory import MemoryPlan, free_for_ranks
from longwatch.engine.core.runner import Usage
from longwatch.engine.core.sampler import Sample, SampleSpec
from longwatch.engine.core.scheduler import Step
from longwatch.engine.errors import EngineDeadError, EngineError
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.phases import PhaseClock
from longwatch.process import Child, ChildFailed

HANG_TIMEOUT_S = 30
_TICK_S = 0.25  # time is counted in ticks, so that a paused program is not taken for a hang
# NCCL stays on loopback, and does not look into the file in which the ranks met.
_VARIABLES = {"NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
# glibc keeps the memory of a gathered result for the next, where it would fault the pages in again.
_VARIABLES |= {"MALLOC_MMAP_THRESHOLD_": str(2**26), "MALLOC_TRIM_THRESHOLD_": str(2**27)}


class Executor:
    def __init__(
        self,
        source: ModelSource,
        config: EngineConfig,
        make_plan: Callable[[int], MemoryPlan],
        clock: PhaseClock,
        use_events: bool,
    ) -> None:
        """`make_plan` takes the free bytes. It is called once, so all ranks have the same number of blocks."""
        size = config.tensor_parallel_size
        num_threads = max(torch.get_num_threads() // size, 1)
        self._clock = clock
        self._relay = _Relay([partial(rank.serve, config, number, num_threads, use_events) for number in range(size)])
        self._close = weakref.finalize(self, self._relay.close)
        try:
            self.plan = make_plan(free_for_ranks(config, self._ask("load", source)))
            self._usages: list[Usage] = self._ask("allocate", self.plan)
        except BaseException as error:
            self._close()
            if isinstance(error, RuntimeError):
                raise EngineError(f"The {size} ranks did not start. {error}") from None
            raise

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(child.pid for child in self._relay.children)

    def run(self, step: Step, specs: Sequence[Sequence[SampleSpec]], carried: Mapping[str, Any]) -> list[Sample]:
        """As `Runner.run`. Each rank keeps what its own heads carry."""
        requests = [
            replace(one, block_keys=[], span=None if one.max_hit is None else one.span) for one in step.requests
        ]
        try:
            replies = self._ask("run", replace(step, requests=requests), specs, list(carried))
        except Exception:
            if self.device_is_alive():
                self.ping()  # for what the ranks had counted by then
            raise
        self._usages = [usage for _, _, usage in replies]
        samples, phase_s, _ = replies[0]
        self._clock.charge(phase_s)
        self._clock.lap("communication")
        return samples

    def usage(self) -> Usage:
        return Usage(*map(sum, zip(*self._usages, strict=True)))

    def ping(self) -> None:
        self._usages = self._ask("usage")

    def device_is_alive(self) -> bool:
        return self._close.alive

    def _ask(self, *message: Any) -> list[Any]:
        """Each rank's reply to a method's name and arguments."""
        replies = self._wait(self._relay.submit(pickle.dumps(message)))
        if failures := [reply for reply in replies if isinstance(reply, rank.Failure)]:
            raise min(failures, key=lambda failure: failure.at_s).error
        return replies

    def _wait(self, mailbox: SimpleQueue[list[Any]]) -> list[Any]:
        """A step may take any time, as long as some rank computes, or waits for a core or a disk."""
        idle_s = 0.0
        while idle_s < HANG_TIMEOUT_S:
            with suppress(Empty):
                return mailbox.get(timeout=_TICK_S)
            states = [_state(process) for process in self._relay.processes]
            if psutil.STATUS_ZOMBIE in states:
                self._close()
                number = states.index(psutil.STATUS_ZOMBIE)
                raise EngineDeadError(f"Rank {number} was lost: {self._relay.children[number].ending}.")
            works = psutil.STATUS_RUNNING in states or psutil.STATUS_DISK_SLEEP in states
            idle_s = 0 if works and psutil.STATUS_STOPPED not in states else idle_s + _TICK_S
        self._close()
        raise EngineDeadError(f"A rank hung for {HANG_TIMEOUT_S:g} s (the ranks were {', '.join(states)}).")


class _Relay:
    """The thread that talks to the ranks. Ctrl-C never reaches it, so every rank gets every message whole.

    It also starts them, because the system ends a child when the thread that started it ends.
    """

    def __init__(self, functions: Sequence[Callable[[Any], None]]) -> None:
        self.children: list[Child[bytes, Any]] = []
        self.processes: list[psutil.Process] = []
        self._functions, self._owner_pid, self._is_connected = functions, os.getpid(), False
        self._jobs: SimpleQueue[tuple[bytes, SimpleQueue[list[Any]]] | None] = SimpleQueue()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, message: bytes) -> SimpleQueue[list[Any]]:
        if os.getpid() != self._owner_pid:
            raise EngineDeadError("The ranks belong to the process that made this LLM: make a new one after a fork.")
        mailbox: SimpleQueue[list[Any]] = SimpleQueue()
        self._jobs.put((message, mailbox))
        return mailbox

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # a fork's exit must leave its parent's ranks alone
            return
        self._is_closing = True
        self._jobs.put(None)
        for process in self.processes:
            with suppress(psutil.Error):
                process.kill()
        if threading.current_thread() is not self._thread:  # the garbage collector may run anywhere
            self._thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            message, mailbox = job
            try:
                mailbox.put(self._deliver(message))
            except ChildFailed:
                pass  # whoever waits sees which rank has ended
            except OSError as error:
                mailbox.put([rank.Failure(time.monotonic(), RuntimeError(f"The ranks cannot be reached ({error})."))])
        for child in self.children:
            child.close()

    def _deliver(self, message: bytes) -> list[Any]:
        for function in self._functions[len(self.children) :]:
            self.children.append(Child(function, variables=os.environ | _VARIABLES, shows_output=True))
            self.processes.append(psutil.Process(self.children[-1].pid))
        if not self._is_connected and not self._is_closing:  # at first, and after a failure, which breaks the links
            with TemporaryDirectory() as folder:
                replies = self._exchange(pickle.dumps(("connect", os.path.join(folder, "store"))))
            if not self._is_connected:
                return replies
        return [] if self._is_closing else self._exchange(message)

    def _exchange(self, message: bytes) -> list[Any]:
        for child in self.children:
            child.send(message)
        replies = [child.receive() for child in self.children]
        self._is_connected = not any(isinstance(reply, rank.Failure) for reply in replies)
        return replies


def _state(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE
