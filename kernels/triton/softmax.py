"""The steps of online softmax over the paged cache, shared by the prefill, decode and scoring kernels.

`cache` is (keys, values, key scales, value scales, a sequence's block table, a KV head). `state` is (the weighted
sum of values [M, D], the sum of weights [M], the base-2 logit that has weight 1 [M]). `present` says which keys to
read, and is None for all of them. What is not read counts as zero, so NaN in an unused slot stays there.
"""

import triton
import triton.language as tl

from longwatch.kernels.triton.codes import decode

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NO_LOGIT = tl.constexpr(-1e30)  # finite, so that a row which has seen no key never computes inf - inf
TINY = tl.constexpr(2.0**-60)
WEIGHT_BITS = tl.constexpr(12)


@triton.jit
def load_queries(
    q: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """Queries [M, D] as an operand, and the factors [M] that turn their products into base-2 logits."""
    dims = tl.arange(0, spec.padded_dim)[None, :]
    multiple: tl.constexpr = spec.stride_multiple
    starts = tl.multiple_of((rows * stride + heads * spec.head_dim)[:, None], [multiple, multiple])
    queries = tl.load(q + starts + dims, real[:, None] & (dims < spec.head_dim), 0.0)
    factors = tl.full(real.shape, LOG2_E, tl.float32) * scale
    if spec.operands == "fp32":
        queries = queries.to(tl.float32)
    elif spec.operands == "fp16" and queries.dtype == tl.bfloat16:
        # Dividing each row by a power of two moves it into float16's range and leaves its digits alone.
        peaks = tl.maximum(tl.max(tl.abs(queries.to(tl.float32)), 1), TINY)
        units = (peaks.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        queries = (queries.to(tl.float32) * (1.0 / units)[:, None]).to(tl.float16)
        factors *= units
    return queries, factors


@triton.jit
def find_slots(cache: tl.tuple, positions: tl.tensor, present: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Where keys [N] lie, in vectors from the pool's start. 64-bit, as the table is."""
    _, _, _, _, table, kv_head = cache
    unsigned = positions.to(tl.uint32)  # divides in one shift
    blocks = _load(table + unsigned // spec.block_size, present)
    return (blocks * spec.num_kv_heads + kv_head) * spec.block_size + unsigned % spec.block_size


@triton.jit
def key_products(
    queries: tl.tensor, cache: tl.tuple, slots: tl.tensor, present: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[M, N]. A key's scale multiplies the product, so that the codes enter the tensor cores unrounded."""
    keys = _load_vectors(cache[0], slots, present, queries.shape[0], spec).to(queries.dtype)
    products = tl.dot(queries, tl.trans(keys), input_precision=spec.precision)
    if spec.fp8 != "":
        products *= _load(cache[2] + slots, present)[None, :]
    return products


@triton.jit
def start_state(rows: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    return (
        tl.full([rows, spec.padded_dim], 0.0, tl.float32),
        tl.full([rows], 0.0, tl.float32),
        tl.full([rows], NO_LOGIT, tl.float32),
    )


@triton.jit
def attend(
    state: tl.tuple,
    queries: tl.tensor,
    factors: tl.tensor,
    cache: tl.tuple,
    positions: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """Add the keys at `positions` [N] to the state. `visible` [M, N] masks their logits, unless it is None."""
    weighted, total, reference = state
    slots = find_slots(cache, positions, present, spec)
    products = key_products(queries, cache, slots, present, spec)
    if visible is not None:
        products = tl.where(visible, products, -float("inf"))
    highest = tl.max(products, 1) * factors
    if spec.fp8 != "":
        value_scales = _load(cache[3] + slots, present)
        if spec.operands == "fp16":
            # Weights times scales must fit float16, whatever the size of the values. Softmax allows any
            # reference, so take the one that puts the largest of them near 2**WEIGHT_BITS.
            # Taking the maximum row by row keeps it within a warp.
            largest = tl.maximum(tl.max(tl.broadcast_to(value_scales[None, :], products.shape), 1), TINY)
            highest += ((largest.to(tl.int32, bitcast=True) >> 23) - 127 - WEIGHT_BITS).to(tl.float32)
    new_reference = tl.maximum(reference, highest)
    weights = tl.exp2(products * factors[:, None] - new_reference[:, None])
    decay = tl.exp2(reference - new_reference)
    total = total * decay + tl.sum(weights, 1)
    if spec.fp8 != "":
        weights *= value_scales[None, :]
    values = _load_vectors(cache[1], slots, present, queries.shape[0], spec).to(queries.dtype)
    weighted = tl.dot(weights.to(queries.dtype), values, weighted * decay[:, None], input_precision=spec.precision)
    return weighted, total, new_reference


@triton.jit
def natural_log_sum(total: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """-inf for a row that saw no key."""
    return tl.where(total == 0, -float("inf"), (reference + tl.log2(tl.where(total == 0, 1.0, total))) * LN_2)


@triton.jit
def store_result(
    state: tl.tuple, output: tl.tensor, log_sums: tl.tensor, rows: tl.tensor, real: tl.tensor, spec: tl.constexpr
) -> None:
    """Fill those rows of output [?, D] and log_sums [?]."""
    weighted, total, reference = state
    dims = tl.arange(0, spec.padded_dim)[None, :]
    result = weighted * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(output + rows[:, None] * spec.head_dim + dims, result, real[:, None] & (dims < spec.head_dim))
    tl.store(log_sums + rows, natural_log_sum(total, reference), real)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is None:  # noqa: SIM108 (only a statement is decided before its branches are compiled)
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, mask, 0)
    return loaded


@triton.jit
def _load_vectors(
    pool: tl.tensor, slots: tl.tensor, present: tl.tensor, rows: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, spec.padded_dim)[None, :]
    pointers = pool + slots[:, None] * spec.head_dim + dims
    if present is not None:
        vectors = tl.load(pointers, present[:, None] & (dims < spec.head_dim), 0)
    elif spec.head_dim < spec.padded_dim:
        vectors = tl.load(pointers, dims < spec.head_dim, 0)
    else:
        vectors = tl.load(pointers)
    if spec.fp8 != "":
        vectors = decode(vectors, tl.constexpr(spec.fp8), spec.native_fp8)
        if spec.widen_once and rows > 16:
            # Changes nothing, but Triton cannot see through it. Before Hopper it would otherwise hand the codes to
            # every warp that needs them, and each would widen them all again.
            vectors = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [vectors], tl.float16, False, 2)
    return vectors
