"""The back end for CUDA devices. `ops.Backend` documents each function, and docs/gpu.md the design.

Each launcher also takes a `target`, to run with another architecture's settings or to compile without a device.
"""

import torch
from torch import Tensor

from longwatch.kernels.counting import Counter
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.reference import activation_dtype, centre_keys, embed, pack_weight, route, step_memory
from longwatch.kernels.sparse import SparseIndex
from longwatch.kernels.triton.choose import choose_keys
from longwatch.kernels.triton.decode import attend_decode
from longwatch.kernels.triton.graph import MAX_CAPTURED_ROWS, MAX_GRAPHS, STEPS_BEFORE_CAPTURE, capture, captured_shape
from longwatch.kernels.triton.plan import spec_of
from longwatch.kernels.triton.pointwise import (
    add_rms_norm,
    apply_sinks,
    gated_clamped,
    gated_gelu,
    gated_silu,
    mix_experts,
    rms_norm,
    rope,
)
from longwatch.kernels.triton.prefill import attend_tiles
from longwatch.kernels.triton.product import gated_linear, grouped_linear, linear
from longwatch.kernels.triton.score import score_key_blocks
from longwatch.kernels.triton.target import Target, target_of
from longwatch.kernels.triton.write import write_kv


def attention(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, index: SparseIndex | None = None, target: Target | None = None
) -> tuple[Tensor, Tensor]:
    """A launch for each kind of tile that the step holds."""
    assert scale > 0, "the kernels take a row's maximum before they scale it"
    target = target or target_of(q.device)
    spec = spec_of(target, q, kv, layout.window)
    results = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    if layout.dense.count:
        attend_tiles(target, spec, q, kv, layout, float(scale), None, results)
    if layout.sparse.count:
        assert index is not None
        attend_tiles(target, spec, q, kv, layout, float(scale), index, results)
    if layout.decode.count:
        attend_decode(target, spec, q, kv, layout, float(scale), results)
    return results
