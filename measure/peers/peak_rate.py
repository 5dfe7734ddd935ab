"""The rate of the processor's best multiply-add instruction, run back to back on registers alone."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int64
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np
from numba.core import cgutils

from longwatch.kernels.cpu.product import BLOCK, Arithmetic, compile_function, emit_multiply_add
from longwatch.kernels.cpu.simd import LANES, emit_address, emit_load, emit_store

_NUM_SUMS = BLOCK.rows * BLOCK.panels  # enough to hide the instruction's latency, and few enough to stay in registers
_ROUNDS = 4_000_000  # ten milliseconds or more, beside which starting a thread is nothing
_TRIES = 3


def peak_flops_per_s(num_threads: int, arithmetic: Arithmetic) -> float:
    """All threads run at once, since two of them may share a core."""
    loop, vectors = _compile(arithmetic), np.zeros((num_threads, _NUM_SUMS + 1, LANES), np.float32)
    times = []
    with ThreadPoolExecutor(num_threads) as threads:
        for _ in range(_TRIES):
            start = perf_counter()
            list(threads.map(lambda own: loop(own.ctypes.data, _ROUNDS), vectors))
            times.append(perf_counter() - start)
    products = LANES if arithmetic == Arithmetic.FLOAT32 else 2 * LANES
    return 2 * products * _NUM_SUMS * _ROUNDS * num_threads / min(times)


@cache
def _compile(arithmetic: Arithmetic) -> Callable[[int, int], None]:
    return CFUNCTYPE(None, c_int64, c_int64)(compile_function(f"peak_{arithmetic.name}", 2, partial(_emit, arithmetic)))


def _emit(arithmetic: Arithmetic, builder: Any, vectors: Any, rounds: Any) -> None:
    """The factor and the sums come from memory, so that the compiler cannot tell that the sums are alike."""
    factor_place, *places = (emit_address(builder, vectors, (number, 4 * LANES)) for number in range(_NUM_SUMS + 1))
    factor = emit_load(builder, factor_place)
    sums = [cgutils.alloca_once_value(builder, emit_load(builder, place)) for place in places]
    with cgutils.for_range(builder, rounds):
        for total in sums:
            builder.store(emit_multiply_add(builder, arithmetic, factor, factor, builder.load(total)), total)
    for place, total in zip(places, sums, strict=True):
        emit_store(builder, place, builder.load(total))
