"""What the machine can do at best, and so the least time that a case could take."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import torch

from longwatch.engine.models.architecture import ModelConfig
from longwatch.measure.peers.cases import DECODE, PREFILL, Case

_MATRIX_SIZE = 1024
_STREAM_BYTES = 2**29  # well past any cache


@dataclass(frozen=True)
class Limits:
    flops_per_s: float = 0.0
    bytes_per_s: float = 0.0

    def least_time_s(self, case: Case, model: ModelConfig, density: float) -> float | None:
        """For the products that Longwatch needs at the matmul rate or, if longer, for reading its memory once."""
        _, length, batch_size = case.load
        q_size, kv_size = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
        qkv = model.hidden_size * (q_size + 2 * kv_size)
        layer = qkv + model.hidden_size * (q_size + 3 * model.intermediate_size)
        if case.metric == PREFILL:  # the last layer needs only K and V
            attention = density * q_size * length  # for each token, two products with half of the keys
            return 2 * batch_size * length * ((model.num_layers - 1) * (layer + attention) + qkv) / self.flops_per_s
        if case.metric != DECODE:
            return None
        weights = model.num_layers * layer + model.vocab_size * model.hidden_size
        vectors = 2 * batch_size * length * model.num_layers
        vector_bytes = kv_size + 4 * model.num_kv_heads if case.sparse_fp8 else 4 * kv_size
        num_bytes = weights * (4 if model.checkpoint_dtype == "float32" else 2) + vectors * vector_bytes
        return max(num_bytes / self.bytes_per_s, 2 * (batch_size * weights + vectors * q_size) / self.flops_per_s)


class LimitMeter:
    """Measures torch's float32 matmul and its sum of a large array, again and again. `best` keeps the top rates."""

    def __init__(self) -> None:
        self._matrices = torch.ones(3, _MATRIX_SIZE, _MATRIX_SIZE)
        self._stream = torch.ones(_STREAM_BYTES // 4)
        self.best = Limits()

    def measure(self) -> None:
        left, right, out = self._matrices
        flops_per_s = 2 * _MATRIX_SIZE**3 / _shortest_s(lambda: torch.mm(left, right, out=out))
        bytes_per_s = _STREAM_BYTES / _shortest_s(self._stream.sum)
        self.best = Limits(max(flops_per_s, self.best.flops_per_s), max(bytes_per_s, self.best.bytes_per_s))


def _shortest_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)
