"""Times fixed work that no commit can change, to tell a slow machine from a slow commit.

It runs in a child, on the standard library alone: no upgrade moves it, and its memory is not the runner's.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable

from longwatch.process import call
from longwatch.results.records import Kind, Measurement, Metric

VERSION = "1"
NUM_SAMPLES = 5


def time_probe() -> list[Measurement]:
    return [
        Measurement(
            Metric(f"probe.{name}", kind=Kind.PROBE, version=VERSION, suite="probe", name=name),
            min(samples),  # a hiccup during these few milliseconds says nothing about the rest of the run
            tuple(samples),
        )
        for name, samples in call(_measure).items()
    ]


def _interpret() -> None:
    total = 0
    for number in range(200_000):
        total += number * number % 7


def _compute_on(core: int | None) -> None:
    if core is not None:
        os.sched_setaffinity(0, {core})  # or two new threads may share a core for the whole of a sample
    hashlib.blake2b(bytes(8 << 20))


def _compute_on_all_cores() -> None:
    cores = list(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None] * (os.cpu_count() or 1)
    # hashlib releases the interpreter's lock, so a neighbour on any core shows.
    threads = [threading.Thread(target=_compute_on, args=(core,)) for core in cores]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _samples(work: Callable[[], object]) -> list[float]:
    work()
    samples = []
    for _ in range(NUM_SAMPLES):
        started = time.perf_counter()
        work()
        samples.append(time.perf_counter() - started)
    return samples


def _measure() -> dict[str, list[float]]:
    source, target = b"x" * (64 << 20), memoryview(bytearray(64 << 20))
    return {
        "interpreter": _samples(_interpret),
        "compute": _samples(_compute_on_all_cores),
        "memory": _samples(lambda: target.__setitem__(slice(None), source)),
    }
