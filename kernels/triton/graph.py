"""Captures a decode step as a CUDA graph. Without a card, a `Tape` stands in for the graph."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from longwatch.kernels.counting import READS, Watch, launch
from longwatch.kernels.triton.plan import ceil_div, power_of_two

logger = logging.getLogger(__name__)

MAX_CAPTURED_ROWS = 256
MAX_GRAPHS = 68  # every shape; they share their memory
STEPS_BEFORE_CAPTURE = 1  # capturing costs several steps, and a batch that drains has some shapes only once
# The shorter a context, the fewer splits decoding launches programs for. From 32,768 tokens on it needs them all.
_LENGTHS = (512, 2048, 8192, 2**31 - 1)
_TOLERANCE = 1 / 32  # of a row's norm: under capture, cuBLAS may choose a product that rounds differently


def captured_shape(num_rows: int, length: int) -> tuple[int, int]:
    step = min(power_of_two(num_rows), 8 if num_rows <= 64 else 32)
    return ceil_div(num_rows, step) * step, next(limit for limit in _LENGTHS if length <= limit)


def capture(
    step: Callable[[], Tensor], *, check: bool, changed: Sequence[Tensor] = (), beside: Any = None
) -> tuple[Tensor, "CudaGraph | Tape | None"]:
    """Always checks, which waits for the device, since the step must run first anyway to compile its kernels."""
    originals = [tensor.clone() for tensor in changed]

    def restore() -> None:
        for tensor, original in zip(changed, originals, strict=True):
            tensor.copy_(original)

    graph = CudaGraph(changed[0].device, beside) if changed[0].is_cuda else Tape()
    expected = graph.warm_up(step)
    try:
        result = graph.record(step)
        restore()
        graph.replay()
        if result.is_meta or _agree(result, expected):
            return result, graph
        cause = "its graph's first replay gave another result"
    except RuntimeError as error:
        cause = f"it cannot be captured ({' '.join(str(error).split())[:200]})"
    logger.warning(
        "A decode step of %d rows runs eagerly, and so more slowly: %s. enforce_eager=True turns graphs off.",
        len(expected),
        cause,
    )
    restore()
    return step(), None  # once more, as the replay may have stored wrong keys


def _agree(result: Tensor, expected: Tensor) -> bool:
    """A row that is not finite either way is its request's own fault."""
    errors, sizes = (result.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    return bool(((errors <= _TOLERANCE * sizes) | ~(sizes.isfinite() | result.isfinite().all(1))).all())


class CudaGraph:
    def __init__(self, device: torch.device, beside: "CudaGraph | None") -> None:
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        self._pool: Any = beside._graph.pool() if beside else None

    def warm_up(self, step: Callable[[], Tensor]) -> Tensor:
        """On the capturing stream, so that cuBLAS has a workspace for it."""
        with self._on_side_stream():
            return step()

    def record(self, step: Callable[[], Tensor]) -> Tensor:
        """Not `torch.cuda.graph`, which empties the allocators' caches, and stays on its stream after a failure."""
        with self._on_side_stream():
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return step()
            finally:
                self._graph.capture_end()

    def replay(self) -> dict[str, float]:
        launch(self._graph.replay)
        return {}

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """CUDA cannot capture the default stream."""
        usual, side = torch.cuda.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(usual)
        with torch.cuda.stream(side):
            yield
        usual.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since memory that one stream has freed serves no other."""
    return torch.cuda.Stream(device)


class Tape(Watch):
    """Keeps a graph's rules: recording runs no kernel and may read no result, and a replay runs none of the step's
    Python, but only the same calls, with the same tensors and numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], Any, Any, Any]] = []  # with their arguments, keywords and results
        self._computes = True

    def warm_up(self, step: Callable[[], Tensor]) -> Tensor:
        return step()

    def record(self, step: Callable[[], Tensor]) -> Tensor:
        with self:
            result = step()
        self._computes = not result.is_meta
        return result

    def replay(self) -> dict[str, float]:
        launch(self._play)
        return {}

    def on_launch(self, func: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.calls.append((func, args, {}, None))

    def on_operation(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name in READS or (name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device):
            raise RuntimeError(f"{name} needs the host, which a graph cannot wait for")
        self.calls.append((func, args, kwargs, result := func(*args, **kwargs)))
        return result

    def _play(self) -> None:
        for func, args, kwargs, results in self.calls if self._computes else ():
            for fixed, fresh in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=True):
                if fixed is not fresh:
                    fixed.copy_(fresh)
