"""The attention mass of every key block, as the probes of each sparse tile see it."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import Sparsity
from longwatch.kernels.triton.plan import MIN_SIDE, cache_pointers, ceil_div, group_tiling, power_of_two, spec_of
from longwatch.kernels.triton.softmax import NO_LOGIT, find_slots, key_products, load_queries, natural_log_sum
from longwatch.kernels.triton.target import Target, target_of

SPAN_BLOCKS = 64  # key blocks that one program scores, so that a short chunk of a long prompt still fills the card


def score_key_blocks(
    q: Tensor,
    kv: PagedKV,
    layout: Layout,
    scale: float,
    sparsity: Sparsity,
    scores: Tensor,
    target: Target | None = None,
    *,
    first_block: int = 0,
    starts: Tensor | None = None,
) -> None:
    """With `starts` [tiles], a tile's scores are of the sinks' blocks, and then of those from its start on."""
    target = target or target_of(q.device)
    spec = spec_of(target, q, kv)
    group_probes = spec.num_heads // spec.num_kv_heads * sparsity.num_probes
    tiling = group_tiling(target, spec, min(64, max(MIN_SIDE, power_of_two(group_probes))))
    tiling = replace(tiling, keys=min(tiling.keys, max(MIN_SIDE, power_of_two(sparsity.key_block))))
    parts = ceil_div(group_probes, tiling.rows)
    start_block = layout.keys.start // sparsity.key_block
    last_block = min(layout.keys.stop, layout.sparse.max_stop) // sparsity.key_block
    spans = max(0, ceil_div(min(last_block - start_block, scores.shape[3]), SPAN_BLOCKS))
    sink_blocks = min(ceil_div(sparsity.sinks, sparsity.key_block), 2**30)
    if starts is None:
        starts = layout.sparse.table.new_zeros(layout.sparse.count)
    options = tiling.options(lookups=1)
    assert scores.is_contiguous()
    target.launch(
        score_blocks,
        spans * layout.sparse.count * spec.num_kv_heads * parts,
        *(q, q.stride(0), float(scale), *cache_pointers(kv), scores, scores.shape[3], first_block),
        *(layout.sparse.table, layout.block_tables, layout.sparse.count, start_block, last_block, starts, sink_blocks),
        *(SPAN_BLOCKS, parts, sparsity.num_probes, sparsity.probe_stride, sparsity.key_block, spec, tiling),
        options["num_stages"],
        **options,
    )


@triton.jit(
    do_not_specialize=("q_stride", "max_blocks", "first_block", "num_tiles", "start_block", "last_block", "sinks"),
    do_not_specialize_on_alignment=("scores", "tiles", "block_tables", "starts"),
)
def score_blocks(
    q: tl.tensor,
    q_stride: tl.int64,
    scale: tl.float32,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    scores: tl.tensor,
    max_blocks: tl.int64,
    first_block: tl.int64,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    num_tiles: tl.int32,
    start_block: tl.int32,
    last_block: tl.int32,
    starts: tl.tensor,
    sinks: tl.int32,
    span_blocks: tl.constexpr,
    parts: tl.constexpr,
    num_probes: tl.constexpr,
    probe_stride: tl.constexpr,
    key_block: tl.constexpr,
    spec: tl.constexpr,
    tiling: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """The probes of a group's heads share one read of K, and neighbouring programs read the same span."""
    group: tl.constexpr = spec.num_heads // spec.num_kv_heads
    program = tl.program_id(0)
    members = program % parts * tiling.rows + tl.arange(0, tiling.rows)
    kv_head = program // parts % spec.num_kv_heads
    piece = program // (parts * spec.num_kv_heads)
    tile = (piece % num_tiles).to(tl.int64)
    fields = tiles + 4 * tile
    position = tl.load(fields + 2).to(tl.int32)
    tile_stop, own_start = (position + num_probes * probe_stride) // key_block, tl.load(starts + tile).to(tl.int32)
    sinks = tl.minimum(sinks, own_start)
    first = _place(start_block, sinks, own_start) + piece // num_tiles * span_blocks
    stop = tl.minimum(first + span_blocks, _place(tl.minimum(last_block, tile_stop), sinks, own_start))
    if (first >= stop) | (own_start >= tile_stop):
        return

    heads = kv_head * group + members // num_probes
    real = members < group * num_probes
    offsets = (members % num_probes + 1) * probe_stride - 1
    queries, factors = load_queries(q, q_stride, tl.load(fields + 1) + offsets, heads, real, scale, spec)
    cache = (keys, values, key_scales, value_scales, block_tables + tl.load(fields), kv_head)
    scores += ((tile * spec.num_heads + kv_head * group) * num_probes + members) * max_blocks - first_block

    last_seen, plain_stop = position + offsets, first
    if key_block % tiling.keys == 0:  # blocks before the tile then need no mask
        plain_stop = tl.maximum(first, tl.minimum(stop, _place(position // key_block, sinks, own_start)))
        for place in tl.range(first, plain_stop, num_stages=stages):  # given here, it prefetches the scales too
            block = tl.where(place < sinks, place, place - sinks + own_start)
            tl.store(scores + place, _score(queries, factors, cache, block, None, key_block, spec, tiling), real)
    for place in tl.range(plain_stop, stop, num_stages=1):
        block = tl.where(place < sinks, place, place - sinks + own_start)
        tl.store(scores + place, _score(queries, factors, cache, block, last_seen, key_block, spec, tiling), real)


@triton.jit
def _place(block: tl.tensor, sinks: tl.tensor, own_start: tl.tensor) -> tl.tensor:
    """How many of the blocks before this one a tile scores."""
    return tl.minimum(block, sinks) + tl.maximum(block - own_start, 0)


@triton.jit
def _score(
    queries: tl.tensor,
    factors: tl.tensor,
    cache: tl.tuple,
    block: tl.tensor,
    last_seen: tl.tensor,
    key_block: tl.constexpr,
    spec: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tensor:
    """The log-sum-exp [M] over one key block, of the keys up to positions `last_seen` [M] or, with None, of all."""
    total = tl.full([tiling.rows], 0.0, tl.float32)
    reference = tl.full([tiling.rows], NO_LOGIT, tl.float32)
    for start in range(0, key_block, tiling.keys):
        lanes = start + tl.arange(0, tiling.keys)
        positions = block * key_block + lanes
        if last_seen is None:
            products = key_products(queries, cache, find_slots(cache, positions, None, spec), None, spec)
        else:
            present = lanes < key_block
            products = key_products(queries, cache, find_slots(cache, positions, present, spec), present, spec)
            products = tl.where(present[None, :] & (positions[None, :] <= last_seen[:, None]), products, -float("inf"))
        new_reference = tl.maximum(reference, tl.max(products, 1) * factors)
        weights = tl.exp2(products * factors[:, None] - new_reference[:, None])
        total = total * tl.exp2(reference - new_reference) + tl.sum(weights, 1)
        reference = new_reference
    return natural_log_sum(total, reference)
