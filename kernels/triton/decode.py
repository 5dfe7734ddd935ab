"""Attention for single queries. The context is split between programs, and a second kernel merges the splits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.triton.plan import MIN_SIDE, AttentionSpec, Results, cache_pointers, ceil_div, group_tiling
from longwatch.kernels.triton.softmax import LOG2_E, NO_LOGIT, attend, load_queries, start_state, store_result
from longwatch.kernels.triton.target import Target

# A query's splits follow from its own position, so its sums are made in the same order in any batch.
SPLIT_KEYS = 512  # a split is a multiple of this
MAX_SPLITS = 64
WORKSPACE_BYTES = 2**26  # a larger batch takes several launches


def attend_decode(
    target: Target,
    spec: AttentionSpec,
    q: Tensor,
    kv: PagedKV,
    layout: Layout,
    scale: float,
    results: Results,
) -> None:
    """Fill the decode tiles' rows of the results."""
    tiles, tiling = layout.decode, group_tiling(target, spec, MIN_SIDE)
    keys_stop = min(layout.keys.stop, tiles.max_stop)
    num_keys = min(keys_stop - layout.keys.start, layout.window or keys_stop)
    splits = min(MAX_SPLITS, max(1, ceil_div(num_keys, SPLIT_KEYS)))
    parts = ceil_div(spec.num_heads // spec.num_kv_heads, tiling.rows)
    batch = min(tiles.count, max(1, WORKSPACE_BYTES // (4 * spec.num_heads * splits * spec.head_dim)))
    partials = q.new_empty((batch, spec.num_heads, splits, spec.head_dim), dtype=torch.float32)
    partial_sums = partials.new_empty(partials.shape[:3])
    for table in (tiles.table,) if batch == tiles.count else tiles.table.split(batch):
        target.launch(
            decode_split,
            len(table) * splits * spec.num_kv_heads * parts,
            *(q, q.stride(0), scale, *cache_pointers(kv), partials, partial_sums),
            *(table, layout.block_tables, splits, layout.keys.start, keys_stop),
            *(SPLIT_KEYS, MAX_SPLITS, parts, spec, tiling),
            **tiling.options(lookups=1),
        )
        merge(target, spec, (partials, partial_sums), table, 1, results)


def merge(target: Target, spec: AttentionSpec, splits: Results, table: Tensor, length: int, results: Results) -> None:
    """Fill some tiles' rows of the results from those of their splits, [tiles * length, H, splits, ...]."""
    target.launch(
        merge_splits,
        len(table) * length * spec.num_heads,
        *(*splits, *results, table, length, splits[1].shape[2], MAX_SPLITS, spec),
    )


@triton.jit(
    do_not_specialize=("q_stride", "splits", "keys_start", "keys_stop"),
    do_not_specialize_on_alignment=("tiles", "block_tables"),
)
def decode_split(
    q: tl.tensor,
    q_stride: tl.int64,
    scale: tl.float32,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    partials: tl.tensor,
    partial_sums: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    splits: tl.int32,
    keys_start: tl.int32,
    keys_stop: tl.int32,
    split_keys: tl.constexpr,
    max_splits: tl.constexpr,
    parts: tl.constexpr,
    spec: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """One program reads one split of one KV head, once, for all the query heads of its group."""
    group: tl.constexpr = spec.num_heads // spec.num_kv_heads
    program = tl.program_id(0)
    members = program % parts * tiling.rows + tl.arange(0, tiling.rows)
    kv_head = program // parts % spec.num_kv_heads
    piece = program // (parts * spec.num_kv_heads)
    split = piece % splits
    tile = (piece // splits).to(tl.int64)
    heads = kv_head * group + members
    real = members < group
    fields = tiles + 4 * tile
    queries, factors = load_queries(q, q_stride, tl.load(fields + 1), heads, real, scale, spec)
    cache = (keys, values, key_scales, value_scales, block_tables + tl.load(fields), kv_head)

    position = tl.load(fields + 2).to(tl.int32)
    context_stop = tl.minimum(keys_stop, position + 1)
    if spec.window:
        keys_start = tl.maximum(keys_start, position - spec.window + 1)
    size = (tl.maximum(context_stop - keys_start - 1, 0) // (split_keys * max_splits) + 1) * split_keys
    first = keys_start + split * size
    stop = tl.minimum(context_stop, first + size)
    state = start_state(tiling.rows, spec)
    for start in range(first, stop, tiling.keys):
        positions = start + tl.arange(0, tiling.keys)
        present = positions < stop
        state = attend(state, queries, factors, cache, positions, present, present[None, :], spec)
    store_result(state, partials, partial_sums, (tile * spec.num_heads + heads) * splits + split, real, spec)


@triton.jit(do_not_specialize=("length", "splits"), do_not_specialize_on_alignment=("tiles",))
def merge_splits(
    partials: tl.tensor,
    partial_sums: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    length: tl.int32,
    splits: tl.int32,
    max_splits: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """One program weighs the splits of one query and head."""
    program = tl.program_id(0).to(tl.int64)
    fields, offset = tiles + 4 * (program // spec.num_heads // length), program // spec.num_heads % length
    if offset >= tl.maximum(tl.load(fields + 3), 1):  # a row that is `NOWHERE` gets zeros
        return
    numbers = tl.arange(0, max_splits)
    dims = tl.arange(0, spec.padded_dim)[None, :]
    rows = program * splits + numbers
    used = numbers < splits
    sums = tl.load(partial_sums + rows, used, -float("inf")) * LOG2_E
    results = tl.load(partials + rows[:, None] * spec.head_dim + dims, used[:, None] & (dims < spec.head_dim), 0.0)
    reference = tl.maximum(tl.max(sums, 0, keep_dims=True), NO_LOGIT)
    weights = tl.exp2(sums - reference)
    state = (tl.sum(results * weights[:, None], 0, keep_dims=True), tl.sum(weights, 0, keep_dims=True), reference)
    row = (tl.load(fields + 1) + offset) * spec.num_heads + program % spec.num_heads
    store_result(state, output, log_sums, row + tl.arange(0, 1), tl.full([1], 1, tl.int1), spec)
