"""Records the machine's noise as `compare --run` meets it: in rounds of two fresh processes that take turns."""

import os
import time
from contextlib import ExitStack

from longwatch.measure.doctor.fixed_work import time_fixed_work
from longwatch.measure.runner.side_by_side.rounds import MAX_ROUNDS, MIN_SAMPLING_S
from longwatch.measure.runner.worker.fork_server import MAX_SAMPLES
from longwatch.process import Child, ChildFailed
from longwatch.results.errors import ResultsError

# The samples of two processes, in seconds.
Round = tuple[tuple[float, ...], tuple[float, ...]]

SAMPLES_A_RUN = 5


def record_rounds(duration_s: float) -> list[Round]:
    """However short the time, there are as many rounds as a comparison may need."""
    deadline = time.monotonic() + duration_s
    rounds: list[Round] = []
    while len(rounds) < MAX_ROUNDS or time.monotonic() < deadline:
        rounds.append(_round(min(MIN_SAMPLING_S, duration_s / MAX_ROUNDS)))
    return rounds


def _round(sampling_s: float) -> Round:
    # OpenBLAS's idle threads would otherwise go on spinning far into the other process's turn.
    variables = os.environ | {"OPENBLAS_THREAD_TIMEOUT": "18"}
    with ExitStack() as stack:
        processes = [stack.enter_context(Child(time_fixed_work, variables=variables)) for _ in range(2)]
        for process in 2 * processes:  # to warm up
            _sample(process)
        pairs: list[list[float]] = []
        deadline = time.monotonic() + sampling_s
        while len(pairs) < SAMPLES_A_RUN or (len(pairs) < MAX_SAMPLES and time.monotonic() < deadline):
            pairs.append(list(map(_sample, processes)))
    first, second = zip(*pairs, strict=True)
    return first, second


def _sample(process: Child[None, float]) -> float:
    try:
        return process.ask(None)
    except ChildFailed as error:
        raise ResultsError(f"the process that times fixed work has died ({error.summary}): run this again") from None
