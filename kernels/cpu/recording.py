"""Notes the kernels that some Python code launches, so that one native call can run them all again.

It is what a CUDA graph is on a GPU. Only kernels are replayed: `TorchWatch` tells whether the code did anything else.
"""

import time
from array import array
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from longwatch.kernels.cpu.buffers import Buffers
from longwatch.kernels.cpu.launch import CLOCK, run_program

MAX_CAPTURED_ROWS = 64  # in a larger step Python's share is slight
MAX_GRAPHS, STEPS_BEFORE_CAPTURE = 1, 0  # recording costs little more than a step, and each one holds its buffers
_LENGTH_STEP = 1024
_PHASES = {"_write_kv": "kv_write", "_attend_split": "attention", "_merge_splits": "attention"}
_PHASES |= dict.fromkeys(("_linear", "_gated_linear"), "linear")
_PHASES |= dict.fromkeys(("_choose_experts", "_sort_rows", "_grouped_linear", "_mix_experts"), "experts")
_NANOSECONDS = np.array([10**9, 1])  # in each field of a `timespec`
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


class Recording(Buffers):
    """While it is active, this thread's kernels run as usual, in its buffers, and are noted."""

    def __init__(self) -> None:
        super().__init__()
        self._program = bytearray()
        self._phases: dict[str, int] = {}  # numbered as they first occur
        self._stage_phases = array("q")
        self._work = self._num_scratch = 0

    def replay(self) -> dict[str, float]:
        times = np.zeros((1 + len(self._stage_phases), 2), np.int64)
        times[0] = divmod(time.clock_gettime_ns(CLOCK), 10**9)
        run_program(bytes(self._program), self._work, self._num_scratch, times[1:].ctypes.data)
        # A thread can be held up between the end of a stage and its look at the clock.
        ends_ns = np.maximum.accumulate(times @ _NANOSECONDS)
        seconds = np.bincount(self._stage_phases, ends_ns[1:] - ends_ns[:-1]) / 1e9
        return dict(zip(self._phases, seconds.tolist(), strict=True))

    def add(self, kernel: str, stage: bytes, work: int, num_scratch: int) -> None:
        self._program += stage
        self._stage_phases.append(self._phases.setdefault(_PHASES.get(kernel, "other"), len(self._phases)))
        self._work, self._num_scratch = max(self._work, work), max(self._num_scratch, num_scratch)


def captured_shape(num_rows: int, length: int) -> tuple[int, int]:
    return num_rows, -(-length // _LENGTH_STEP) * _LENGTH_STEP


def capture(step: Callable[[], Tensor], *, check: bool, **unneeded: object) -> tuple[Tensor, Recording | None]:
    recording, watch = Recording(), TorchWatch()
    with recording.active(), watch if check else nullcontext():
        result = step()
    return result, None if watch.has_computed else recording
