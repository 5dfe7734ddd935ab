"""Runs a program, a row of compiled kernels, in one native call on torch's number of threads.

A program is its stages end to end. A stage is 8-byte words: a function's address, its number of work items, its job's
size in bytes, and the job. Threads take a stage's items once those of all earlier stages are finished. A waiting thread
holds no item, so on a busy machine it holds nobody up. When its wait gets long it sleeps, and frees its core.
"""

import threading
import time
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from longwatch.kernels.cpu.compiled_cache import DiskCache
from longwatch.kernels.cpu.simd import call, instruction, int64s
from longwatch.kernels.cpu.throttle import Throttle

# Below this many multiply-adds, waking other threads costs more than it saves.
MIN_PARALLEL_WORK = 200_000
CLOCK = time.CLOCK_MONOTONIC
_HEADER_BYTES = 24
_CACHE_LINE_BYTES = 128
_SPIN_NS = 200_000  # far longer than a decode item, and far shorter than a time slice
_SLEEP_US = 50
_WORD, _INT = ir.IntType(64), ir.IntType(32)
_THROTTLE = Throttle()

helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def run_program(program: bytes, work: int, num_scratch: int, end_times: int = 0) -> None:
    """`work` is the largest stage's. `end_times` is 0, or the address of a `timespec` for each stage."""
    wanted = torch.get_num_threads()
    num_threads = _follow_torch(threading.get_ident(), wanted, _THROTTLE.allowed(wanted))
    _run(program, num_threads if work >= MIN_PARALLEL_WORK else 1, num_scratch, end_times)


@lru_cache(maxsize=1)
def _follow_torch(caller: int, num_threads: int, allowed: int) -> int:
    """Numba's thread count is per calling thread, and slow to set."""
    usable = min(allowed, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(usable)
    if torch.get_num_threads() != num_threads:  # Numba's start-up resets the OpenMP runtime that both share
        torch.set_num_threads(num_threads)
    return usable


@instruction(types.int64(types.int64))
def _count_up(builder: Any, counter: Any) -> Any:
    """Add 1 at this address, and return the number that was there."""
    return builder.atomic_rmw("add", builder.inttoptr(counter, _WORD.as_pointer()), _WORD(1), "acq_rel")


@instruction(types.int64(types.int64))
def _read_count(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(counter, _WORD.as_pointer()), "acquire", 8)


def _emit_libc_call(builder: Any, name: str, *arguments: Any) -> None:
    signature = ir.FunctionType(_INT, [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@instruction(types.none())
def _sleep(builder: Any) -> None:
    """Yielding would not do: only an idle core takes over a thread that waits for another core."""
    _emit_libc_call(builder, "usleep", _INT(_SLEEP_US))


@instruction(types.none(types.int64))
def _note_time(builder: Any, target: Any) -> None:
    _emit_libc_call(builder, "clock_gettime", _INT(CLOCK), builder.inttoptr(target, cgutils.voidptr_t))


@helper
def _now_ns(timespec: int) -> int:
    _note_time(timespec)
    return int64s(timespec)[0] * 10**9 + int64s(timespec)[1]


@helper
def _wait_for(counter: int, count: int, scratch: int) -> None:
    if _read_count(counter) < count:
        deadline = _now_ns(scratch) + _SPIN_NS
        while _read_count(counter) < count:
            if _now_ns(scratch) > deadline:
                _sleep()


@helper
def _work(program: np.ndarray, counters: np.ndarray, scratch: np.ndarray, end_times: int) -> None:
    """The counters are the finished items of all stages and, from the next cache line on, each stage's taken items."""
    stage, finished = np.int64(program.ctypes.data), np.int64(counters.ctypes.data)
    end, aligned_scratch = stage + len(program), (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    first = number = 0
    while stage < end:
        header, taken = int64s(stage), finished + _CACHE_LINE_BYTES + 8 * number
        stop = first + header[1]
        item = _count_up(taken)
        while item < header[1]:
            call(header[0], (stage + _HEADER_BYTES, item, aligned_scratch))
            if _count_up(finished) == stop - 1 and end_times:
                _note_time(end_times + 16 * number)
            item = _count_up(taken)
        _wait_for(finished, stop, aligned_scratch)
        stage, first, number = stage + _HEADER_BYTES + header[2], stop, number + 1


@helper
def _zeros(count: int) -> np.ndarray:
    """Inside `_run`, Numba would start its threads for this."""
    return np.zeros(count, np.int64)


@numba.njit(parallel=True, nogil=True)
def _run(program: bytes, num_threads: int, num_scratch: int, end_times: int) -> None:
    words = np.frombuffer(program, np.uint8)
    counters = _zeros(_CACHE_LINE_BYTES // 8 + len(words) // _HEADER_BYTES)
    scratch = np.empty((num_threads, num_scratch + 32), np.float32)
    if num_threads == 1:
        _work(words, counters, scratch[0], end_times)
    else:
        for thread in numba.prange(num_threads):
            _work(words, counters, scratch[thread], end_times)


_run._cache = DiskCache(_run.py_func)
