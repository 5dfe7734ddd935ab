"""Keeps an engine loaded in a process of its own, which sleeps on a pipe while the others are timed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

import numpy as np

from longwatch.benchmarks.workloads.resident_memory import peak_resident_bytes
from longwatch.measure.peers.engines import ENGINES
from longwatch.measure.peers.setup import Prompts, Setup
from longwatch.process import Child, ChildFailed


class PeerFailure(Exception):
    """An engine crashed or gave other answers than ours, so there is nothing fair to time."""


class TimedEngine:
    """The side of a worker that holds the engine. Times are taken here, so the pipe is no part of them."""

    def load(self, setup: Setup) -> None:
        self._engine: Any = None  # frees the last one first
        self._engine = ENGINES[setup.engine](setup)

    def prefill_s(self, prompts: Prompts) -> float:
        self._engine.forget()
        start = perf_counter()
        self._engine.prefill(prompts)
        return perf_counter() - start

    def decode_s(self, num_steps: int) -> list[float]:
        times = [perf_counter()]
        for _ in range(num_steps):
            self._engine.decode()
            times.append(perf_counter())
        return np.diff(times).tolist()

    def first_logits(self, prompts: Prompts, next_tokens: list[int]) -> np.ndarray:
        return self._engine.first_logits(prompts, next_tokens)

    def logits_at(self, prompt: list[int], positions: range) -> np.ndarray:
        return self._engine.logits_at(prompt, positions)

    def density(self) -> float:
        return self._engine.density

    def peak_bytes(self) -> int:
        return peak_resident_bytes()

    def close(self) -> None:
        self._engine = None


class Worker:
    """Has the methods of a `TimedEngine`, which it runs in the other process."""

    def __init__(self, name: str) -> None:
        self._name, self._child = name, Child(_serve, shows_output=True)

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def close(self) -> None:
        self._child.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            problem, result = self._child.ask((method, arguments))
        except ChildFailed as failure:
            problem, result = f"its process ended with code {failure.exit_code}", None
        if problem:
            raise PeerFailure(f"{self._name} failed: {problem}")
        return result


@contextmanager
def busy_process() -> Iterator[None]:
    """Another process computes meanwhile, on whichever core the system gives it."""
    with Child(_spin) as child:
        child.receive()
        yield


def _spin(pipe: Connection) -> None:
    pipe.send(None)
    while True:
        pass


def _serve(pipe: Connection) -> None:
    engine = TimedEngine()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(engine, method)(*arguments)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {' '.join(str(error).split())}", None))
