"""A script that times one sample of fixed work for each line that it reads.

The work is shaped like a step of a model: a product with large weights on all cores, and some Python.
"""

import sys
import time

import numpy as np


def main() -> None:
    rows, weights = np.ones((32, 1024), np.float32), np.ones((1024, 4096), np.float32)
    for _ in sys.stdin:
        started = time.perf_counter()
        rows @ weights
        sum(number * number % 7 for number in range(50_000))
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
