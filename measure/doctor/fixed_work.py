"""Work that is shaped like a step of a model: a product with large weights on all cores, and some Python."""

import time
from multiprocessing.connection import Connection

import numpy as np


def time_fixed_work(pipe: "Connection[float, None]") -> None:
    """One sample for each request."""
    rows, weights = np.ones((32, 1024), np.float32), np.ones((1024, 4096), np.float32)
    while True:
        pipe.recv()
        started = time.perf_counter()
        rows @ weights
        sum(number * number % 7 for number in range(50_000))
        pipe.send(time.perf_counter() - started)
