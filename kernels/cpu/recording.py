"""Notes the kernels that some Python code launches, so that one native call can run them all again.

It is what a CUDA graph is on a GPU. A replay reads and writes the same addresses, so the caller keeps the inputs alive
and changes them in place. Only kernels are replayed: the recorded code must not compute anything with torch.
"""

import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.cpu.launch import CLOCK, run_program

_ACTIVE: ContextVar["Recording | None"] = ContextVar("recording", default=None)


class Recording:
    def __init__(self) -> None:
        self.is_complete = True  # False if an operation had to fall back on torch
        self._program = bytearray()
        self._kernels: dict[str, list[int]] = defaultdict(list)  # the numbers of each kernel's stages
        self._num_stages = self._work = self._num_scratch = 0
        self._free: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, this thread's kernels run as usual, and are noted."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def replay(self) -> dict[str, float]:
        """Returns the seconds that each kernel took."""
        times = np.zeros((1 + self._num_stages, 2), np.int64)
        times[0] = divmod(time.clock_gettime_ns(CLOCK), 10**9)
        run_program(bytes(self._program), self._work, self._num_scratch, times[1:].ctypes.data)
        # A thread can be held up between the end of a stage and its look at the clock.
        seconds = np.diff(np.maximum.accumulate(times[:, 0] * 10**9 + times[:, 1])) / 1e9
        return {kernel: float(seconds[stages].sum()) for kernel, stages in self._kernels.items()}

    def add(self, kernel: str, stage: bytes, work: int, num_scratch: int) -> None:
        self._program += stage
        self._kernels[kernel].append(self._num_stages)
        self._num_stages += 1
        self._work, self._num_scratch = max(self._work, work), max(self._num_scratch, num_scratch)

    def lend(self, shape: tuple[int, ...]) -> Tensor:
        """Memory that lasts as long as the recording. Once dropped it is lent again, so the layers share theirs."""
        free = self._free[shape]
        memory = free.pop() if free else torch.empty(shape, dtype=torch.float32).numpy()
        view = memory.view()
        weakref.finalize(view, free.append, memory)
        return torch.from_numpy(view)


def active_recording() -> Recording | None:
    return _ACTIVE.get()


def empty(*shape: int) -> Tensor:
    """Where a kernel's float32 results go."""
    recording = _ACTIVE.get()
    return recording.lend(shape) if recording else torch.empty(shape, dtype=torch.float32)
