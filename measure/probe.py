"""Times fixed work that no commit can change, to tell a slow machine from a slow commit.

It runs as a script on the standard library alone: no upgrade moves it, and its memory is not the asv process's.
"""

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable

VERSION = "1"
NUM_SAMPLES = 5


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


if __name__ == "__main__":
    print(json.dumps(_measure()))
