"""Notes the kernels that some Python code launches, so that one native call can run them all again.

It is what a CUDA graph is on a GPU. A replay reads and writes the same addresses, so the caller keeps the inputs alive
and changes them in place. Only kernels are replayed: `TorchWatch` tells whether the code computed anything else.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from longwatch.kernels.cpu.buffers import Buffers
from longwatch.kernels.cpu.launch import CLOCK, run_program

_ACTIVE: ContextVar["Recording | None"] = ContextVar("recording", default=None)
_QUERIES = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
_VIEWS = {"__getitem__", "chunk", "flatten", "narrow", "reshape", "split", "split_with_sizes", "unflatten", "view"}


class TorchWatch(TorchFunctionMode):
    """Notices when torch does more than describe or view a tensor. A replay would skip that, and read freed memory."""

    has_computed = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in _VIEWS and args:  # some of them copy where they cannot view
            first = result[0] if isinstance(result, tuple | list) else result
            self.has_computed |= first.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr()
        elif name not in _QUERIES:
            self.has_computed = True
        return result


class Recording:
    def __init__(self) -> None:
        self._program = bytearray()
        self._kernels: dict[str, list[int]] = defaultdict(list)  # the numbers of each kernel's stages
        self._num_stages = self._work = self._num_scratch = 0
        self._buffers = Buffers()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, this thread's kernels run as usual, and are noted."""
        token = _ACTIVE.set(self)
        try:
            with self._buffers.active():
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


def active_recording() -> Recording | None:
    return _ACTIVE.get()
