"""Store a step's keys and values in their slots, quantised if the cache is."""

import triton
import triton.language as tl
from torch import Tensor

from longwatch.kernels.fp8 import MIN_SCALE
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.triton.codes import encode
from longwatch.kernels.triton.plan import cache_pointers, ceil_div, spec_of, stride_multiple
from longwatch.kernels.triton.target import Target, target_of

_MIN_SCALE = tl.constexpr(MIN_SCALE)
_ELEMENTS = 1024  # of K, and of V, for one program


def write_kv(k: Tensor, v: Tensor, kv: PagedKV, slots: Tensor, target: Target | None = None) -> None:
    target = target or target_of(k.device)
    spec = spec_of(target, k, kv)
    num_vectors, rows = len(k) * spec.num_kv_heads, _ELEMENTS // spec.padded_dim
    target.launch(
        write_vectors,
        ceil_div(num_vectors, rows),
        *(k, k.stride(0), v, v.stride(0), *cache_pointers(kv), slots.contiguous(), num_vectors),
        *(rows, stride_multiple(k, v), kv.fp8.max_value if kv.fp8 else 0.0, spec),
    )


@triton.jit(do_not_specialize=("k_stride", "v_stride", "num_vectors"), do_not_specialize_on_alignment=("slots",))
def write_vectors(
    k: tl.tensor,
    k_stride: tl.int64,
    v: tl.tensor,
    v_stride: tl.int64,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    slots: tl.tensor,
    num_vectors: tl.int64,
    rows: tl.constexpr,
    multiple: tl.constexpr,
    max_value: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    vectors = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    real = vectors < num_vectors
    tokens = vectors // spec.num_kv_heads
    heads = vectors % spec.num_kv_heads
    slot = tl.load(slots + tokens, real, 0)
    real &= slot >= 0  # a row that is `NOWHERE` stores nothing
    targets = (slot // spec.block_size * spec.num_kv_heads + heads) * spec.block_size + slot % spec.block_size
    _write(k, tokens * k_stride, heads, keys, key_scales, targets, real, multiple, max_value, spec)
    _write(v, tokens * v_stride, heads, values, value_scales, targets, real, multiple, max_value, spec)


@triton.jit
def _write(
    fresh: tl.tensor,
    token_starts: tl.tensor,
    heads: tl.tensor,
    pool: tl.tensor,
    pool_scales: tl.tensor,
    targets: tl.tensor,
    real: tl.tensor,
    multiple: tl.constexpr,
    max_value: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    dims = tl.arange(0, spec.padded_dim)[None, :]
    mask = real[:, None] & (dims < spec.head_dim)
    starts = tl.multiple_of((token_starts + heads * spec.head_dim)[:, None], [multiple, multiple])
    vectors = tl.load(fresh + starts + dims, mask, 0.0)
    if spec.fp8 != "":
        # Exact division, where `/` is approximate: the codes are then the same on every back end.
        wide = vectors.to(tl.float32)
        scales = tl.maximum(tl.div_rn(tl.max(tl.abs(wide), 1), max_value), _MIN_SCALE)
        vectors = encode(tl.div_rn(wide, scales[:, None]), tl.constexpr(spec.fp8), spec.native_fp8)
        tl.store(pool_scales + targets, scales, real)
    tl.store(pool + targets[:, None] * spec.head_dim + dims, vectors, mask)
