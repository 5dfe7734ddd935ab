"""What the machine can do at best, and so the least time that a case could take."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from time import perf_counter

import torch

from longwatch.engine.models.architecture import ModelConfig
from longwatch.kernels.cpu.product import Arithmetic, has_bf16
from longwatch.measure.peers.cases import BFLOAT16, DECODE, INT4, PREFILL, Case
from longwatch.measure.peers.peak_rate import peak_flops_per_s

_MATRIX_SIZE = 1024
_STREAM_BYTES = 2**29  # well past any cache
_INT4_BYTES = 0.5


@dataclass(frozen=True)
class Limits:
    flops_per_s: float = 0.0
    bytes_per_s: float = 0.0
    bf16_flops_per_s: float = 0.0

    def least_time_s(self, case: Case, model: ModelConfig, density: float) -> float | None:
        """For the products that Longwatch needs at the peak rate or, if longer, for reading its memory once."""
        _, length, batch_size = case.load
        is_bf16 = case.precision == BFLOAT16
        flops_per_s = self.bf16_flops_per_s if is_bf16 else self.flops_per_s
        q_size, kv_size = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
        qkv = model.hidden_size * (q_size + 2 * kv_size)
        layer = qkv + model.hidden_size * (q_size + 3 * model.mlp_size(model.experts.per_token))
        if case.metric == PREFILL:  # the last layer needs only K and V
            attention = density * q_size * length  # for each token, two products with half of the keys
            return 2 * batch_size * length * ((model.num_layers - 1) * (layer + attention) + qkv) / flops_per_s
        if case.metric != DECODE:
            return None
        weights = model.num_layers * layer + model.vocab_size * model.hidden_size
        vectors = 2 * batch_size * length * model.num_layers
        vector_bytes = kv_size + 4 * model.num_kv_heads if case.sparse_fp8 else (2 if is_bf16 else 4) * kv_size
        item_bytes = 4 if model.checkpoint_dtype == "float32" and not is_bf16 else 2
        packed = model.num_layers * layer if case.precision == INT4 else 0
        num_bytes = (weights - packed) * item_bytes + packed * _INT4_BYTES + vectors * vector_bytes
        return max(num_bytes / self.bytes_per_s, 2 * (batch_size * weights + vectors * q_size) / flops_per_s)


class LimitMeter:
    """Measures the best instructions' rates and torch's sum of a large array, and keeps the top ones."""

    def __init__(self) -> None:
        self._matrices = torch.ones(3, _MATRIX_SIZE, _MATRIX_SIZE, dtype=torch.bfloat16)
        self._stream = torch.ones(_STREAM_BYTES // 4)
        self.best = Limits()

    def measure(self) -> None:
        num_threads, bf16_flops_per_s = torch.get_num_threads(), 0.0
        flops_per_s = peak_flops_per_s(num_threads, Arithmetic.FLOAT32)
        if has_bf16():
            bf16_flops_per_s = peak_flops_per_s(num_threads, Arithmetic.BF16)
            left, right, out = self._matrices  # with AMX, torch's product is faster than any vector instruction
            torch_rate = 2 * _MATRIX_SIZE**3 / _shortest_s(lambda: torch.mm(left, right, out=out))
            bf16_flops_per_s = max(bf16_flops_per_s, torch_rate)
        rates = (flops_per_s, _STREAM_BYTES / _shortest_s(self._stream.sum), bf16_flops_per_s)
        self.best = Limits(*map(max, rates, astuple(self.best)))


def _shortest_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)
