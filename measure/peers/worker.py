"""Keeps an engine loaded in a process of its own, which sleeps on a pipe while the others are timed."""

import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from time import perf_counter
from typing import Any

import numpy as np

from longwatch.benchmarks.workloads.resident_memory import peak_resident_bytes
from longwatch.measure.peers.engines import ENGINES, Prompts, Setup


class PeerFailure(Exception):
    """An engine crashed or gave other answers than ours, so there is nothing fair to time."""


class Stopwatch:
    """The side of a worker that holds the engine. Times are taken here, so the pipe is no part of them."""

    def load(self, setup: Setup) -> None:
        self._engine: Any = None  # frees the last one first
        self._engine = ENGINES[setup.engine](setup)

    def prefill_s(self, prompts: Prompts) -> float:
        start = perf_counter()
        self._engine.prefill(prompts)
        return perf_counter() - start

    def decode_s(self, num_steps: int) -> list[float]:
        times = [perf_counter()]
        for _ in range(num_steps):
            self._engine.decode()
            times.append(perf_counter())
        return np.diff(times).tolist()

    def logits(self, prompts: Prompts, next_tokens: list[int]) -> np.ndarray:
        """A peer's logits after the prompts, and after one more token each: [sequences, 2, vocabulary]."""
        self._engine.prefill(prompts)
        first, self._engine.tokens = self._engine.logits, next_tokens
        self._engine.decode()
        return np.stack([first, self._engine.logits], 1)

    def density(self) -> float:
        return self._engine.density

    def peak_bytes(self) -> int:
        return peak_resident_bytes()

    def close(self) -> None:
        self._engine = None


class Worker:
    """Has the methods of a `Stopwatch`, which it runs in the other process."""

    def __init__(self, name: str) -> None:
        self._name, (self._pipe, far_end) = name, Pipe()
        # Not multiprocessing's own start, which would run the main module again. The table has standard output.
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({far_end.fileno()})"]
        self._process = subprocess.Popen(command, pass_fds=[far_end.fileno()], stdout=subprocess.DEVNULL)
        far_end.close()

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            try:
                self._pipe.send((method, arguments))
                problem, result = self._pipe.recv()
            except (EOFError, OSError):
                problem, result = f"its process ended with code {self._process.wait()}", None
            if problem:
                raise PeerFailure(f"{self._name} failed: {problem}")
            return result

        return call

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    pipe, stopwatch = Connection(descriptor), Stopwatch()
    with suppress(EOFError, OSError):  # the parent is gone
        while True:
            method, arguments = pipe.recv()
            try:
                answer = None, getattr(stopwatch, method)(*arguments)
            except Exception as error:
                answer = f"{type(error).__name__}: {' '.join(str(error).split())}", None  # type: ignore[assignment]
            pipe.send(answer)
