"""Memory for kernels' results, which a step's layers pass on to each other.

malloc gives large buffers back to the system, and faulting their pages in again would cost a twentieth of a prefill.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

ACTIVE: ContextVar["Buffers | None"] = ContextVar("buffers", default=None)
_ALIGNMENT_BYTES = 64


class Buffers:
    """Keeps all that it has lent at the same address, for as long as it lives."""

    def __init__(self) -> None:
        self._loans: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []  # some memory, and its latest view

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, this thread's calls of `empty` borrow from here."""
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    def lend(self, shape: tuple[int, ...]) -> Tensor:
        """The memory is lent again once the tensor and all its views are dropped."""
        size, loans = math.prod(shape), self._loans
        free = [(len(memory), place) for place, (memory, view) in enumerate(loans) if view() is None]
        fitting = [entry for entry in free if size <= entry[0] <= 2 * size]
        memory = loans.pop(min(fitting)[1])[0] if fitting else _aligned_floats(size)
        view = np.ndarray(shape, np.float32, memory)
        loans.append((memory, weakref.ref(view)))
        return torch.from_numpy(view)


def step_memory() -> AbstractContextManager[None]:
    return Buffers().active()


def empty(*shape: int) -> Tensor:
    """Where a kernel's float32 results go."""
    buffers = ACTIVE.get()
    return buffers.lend(shape) if buffers else torch.empty(shape, dtype=torch.float32)


def _aligned_floats(count: int) -> np.ndarray:
    """Not `torch.empty`, which a capture would take for computing."""
    memory = np.empty(4 * count + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[start : start + 4 * count].view(np.float32)
