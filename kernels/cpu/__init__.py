"""The CPU back end: Numba kernels that add in float32. `ops.Backend` documents each function."""

import torch
from torch import Tensor

from longwatch.kernels.cpu.buffers import empty, step_memory
from longwatch.kernels.cpu.decode import attend_singles
from longwatch.kernels.cpu.experts import mix_experts, route
from longwatch.kernels.cpu.matmul import embed, gated_linear, grouped_linear, linear, pack_weight
from longwatch.kernels.cpu.pointwise import (
    add_rms_norm,
    apply_sinks,
    centre_keys,
    gated_clamped,
    gated_gelu,
    gated_silu,
    rms_norm,
    rope,
    write_kv,
)
from longwatch.kernels.cpu.prefill import attend_tiles, score_key_blocks
from longwatch.kernels.cpu.recording import MAX_CAPTURED_ROWS, MAX_GRAPHS, STEPS_BEFORE_CAPTURE, capture, captured_shape
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex


def activation_dtype(dtype: torch.dtype) -> torch.dtype:
    """A 16-bit `dtype` rounds the weights and the cache. Products in bf16 round their own inputs as they read them."""
    return torch.float32


def attention(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, index: SparseIndex | None = None
) -> tuple[Tensor, Tensor]:
    out, log_sum = empty(*q.shape), empty(*q.shape[:2])
    if layout.dense.count:
        attend_tiles(q, kv, layout, scale, layout.dense, None, out, log_sum)
    if layout.sparse.count:
        assert index is not None
        attend_tiles(q, kv, layout, scale, layout.sparse, index, out, log_sum)
    if layout.decode.count:
        attend_singles(q, kv, layout, scale, out, log_sum)
    return out, log_sum
