"""Where a thread's time goes. pyinstrument samples Python from inside the process, so nothing needs ptrace."""

import ctypes
import signal
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

from longwatch.measure.explain.stacks import Costs, Frame, Stack, stack_of

_INTERVAL_S = 50e-6
_INTERRUPT_EVERY_S = 200e-6
_OVERHEAD: Frame = (__file__, 0, "profiler")
_STAGE_HEADER = struct.Struct("qqq")  # as kernels/cpu/launch.py reads it: address, work items, size of the job


def is_overhead(stack: Stack) -> bool:
    return any(file == __file__ for file, _, _ in stack)


@contextmanager
def time_costs() -> Iterator[Costs]:
    """The block's wall time, the profiler's own included."""
    from pyinstrument.low_level.stat_profile import setstatprofile

    costs: Costs = defaultdict(float)
    since_s = time.perf_counter()

    def charge(frame: FrameType, event: str, called: Any) -> None:
        nonlocal since_s
        now_s = time.perf_counter()
        # Numba reports its functions in frames of its own making, which have no caller.
        stack = stack_of((frame.f_back if event == "call" else frame) if frame.f_back else sys._getframe(1))
        native = (("<built-in>", 0, called.__qualname__),) if event in ("c_return", "c_exception") else ()
        costs[*stack, *native] += now_s - since_s
        since_s = time.perf_counter()
        costs[*stack, _OVERHEAD] += since_s - now_s

    # pyinstrument looks only at calls and returns. Calling a handler gives a loop without calls its own line.
    handler = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, _INTERRUPT_EVERY_S, _INTERRUPT_EVERY_S)
    try:
        with _kernels_timed(costs):
            setstatprofile(charge, _INTERVAL_S)
            yield costs
    finally:
        setstatprofile(None)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@contextmanager
def _kernels_timed(costs: Costs) -> Iterator[None]:
    """Our CPU kernels all run behind one native launcher, a whole decode step at a time. It can time each of them.

    The launcher is wrapped from outside, because the measured commit may be older than this file.
    """
    launch: Any = sys.modules.get("longwatch.kernels.cpu.launch")
    run: Callable[..., None] | None = getattr(launch, "_run", None)
    if run is None:
        yield
        return

    def run_timed(program: bytes, num_threads: int, num_scratch: int, end_times: int) -> None:
        kernels, stack = _kernels_of(program), stack_of(sys._getframe(1))
        timespecs = (ctypes.c_int64 * 2) * len(kernels)
        ends = timespecs.from_address(end_times) if end_times else timespecs()
        started_ns = last_ns = time.clock_gettime_ns(launch.CLOCK)
        run(program, num_threads, num_scratch, ctypes.addressof(ends))
        for kernel, (seconds, nanoseconds) in zip(kernels, ends, strict=True):
            end_ns = max(seconds * 10**9 + nanoseconds, last_ns)
            costs[*stack, kernel] += (end_ns - last_ns) / 1e9
            last_ns = end_ns
        costs[*stack, _OVERHEAD] -= (last_ns - started_ns) / 1e9  # the sampler charges it to this wrapper as well

    launch._run = run_timed
    try:
        yield
    finally:
        launch._run = run


def _kernels_of(program: bytes) -> list[Frame]:
    kernels, offset = [], 0
    while offset < len(program):
        address, _, job_bytes = _STAGE_HEADER.unpack_from(program, offset)
        if address not in _compiled_kernels():
            _compiled_kernels.cache_clear()  # it has been loaded since
        kernels.append(_compiled_kernels()[address])
        offset += _STAGE_HEADER.size + job_bytes
    return kernels


@cache
def _compiled_kernels() -> dict[int, Frame]:
    """Each kernel's source, by the address of its machine code."""
    kernel_class = sys.modules["longwatch.kernels.cpu.jit"].Kernel
    modules = [module for name, module in sys.modules.items() if name.startswith("longwatch.kernels.cpu.")]
    members = (one for module in modules for one in vars(module).values())
    kernels = [one for one in members if type(one) is kernel_class and "_compiled" in vars(one)]
    codes = {kernel._compiled.address: kernel._body.__code__ for kernel in kernels}
    return {address: (code.co_filename, code.co_firstlineno, code.co_name) for address, code in codes.items()}
