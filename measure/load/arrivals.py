"""When requests arrive, and whether a server kept up with them."""

import math
import random
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

_CANDIDATE_ARRIVALS = 400_000  # in all the schedules that one is chosen from
_UTILISATIONS = (0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.82)
_MIN_TREND_REQUESTS = 6
_TREND_ERRORS = 2


def poisson_arrivals(num_requests: int, request_rate: float, seed: int) -> list[float]:
    """Seconds from the start. Scaled so that the mean rate is exactly the one asked for, however few they are."""
    generator = random.Random(seed)
    times = list(accumulate(generator.expovariate(1) for _ in range(num_requests)))
    return [one / times[-1] * num_requests / request_rate for one in times]


def typical_arrivals(num_requests: int, request_rate: float, seed: int) -> list[float]:
    """Of many Poisson schedules, the one whose bursts fill a queue most nearly as endless traffic does.

    The slowest 1% of a few hundred requests belong to one burst, whose size in a random schedule is luck.
    """
    return list(map(float, _typical_schedule(num_requests, seed) / request_rate))


@cache
def _typical_schedule(num_requests: int, seed: int) -> Any:
    generator = np.random.RandomState(seed % 2**32)  # Unlike `Generator`, it draws the same in every release.
    times = generator.exponential(size=(max(_CANDIDATE_ARRIVALS // num_requests, 8), num_requests)).cumsum(axis=1)
    times *= num_requests / times[:, -1:]
    endless = _tail_times(generator.exponential(size=(1, _CANDIDATE_ARRIVALS)).cumsum(axis=1))
    return times[np.square(np.log(_tail_times(times) / endless)).sum(axis=0).argmin()].copy()


def _tail_times(times: Any) -> Any:
    """[utilisation, schedule]: the p99 of the time in a queue that serves one request after another (Lindley)."""
    tails = []
    for service in _UTILISATIONS:
        slack = times - service * np.arange(times.shape[1])
        tails.append(np.percentile(np.maximum.accumulate(slack, axis=1) - slack, 99, axis=1) + service)
    return np.array(tails)


def unserved_share(arrivals: Sequence[float], latencies: Sequence[float]) -> float:
    """The share of the offered rate by which a server fell behind, or 0 where chance could explain it.

    A server that serves 1 ÷ (1 + g) of the rate makes latencies grow by g seconds a second. Throughput would not tell:
    it is also below the rate where answers are merely long.
    """
    count = len(arrivals)
    if count < _MIN_TREND_REQUESTS or min(arrivals) == max(arrivals):
        return 0.0
    x, y = np.array(arrivals) - np.mean(arrivals), np.array(latencies) - np.mean(latencies)
    growth = float(x @ y / (x @ x))
    error = math.sqrt(np.square(y - growth * x).sum() / (count - 2) / (x @ x))
    least = max(growth - _TREND_ERRORS * error, 0)
    # Bursts alone leave up to about √count requests behind.
    return growth / (1 + growth) if least / (1 + least) > 1 / math.sqrt(count) else 0.0
