"""Attention for tiles of prompt tokens, dense or under a sparse index, straight from the paged cache."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex
from longwatch.kernels.triton import decode
from longwatch.kernels.triton.plan import (
    MIN_SIDE,
    AttentionSpec,
    Results,
    cache_pointers,
    ceil_div,
    power_of_two,
    prefill_tiling,
)
from longwatch.kernels.triton.softmax import attend, load_queries, start_state, store_result
from longwatch.kernels.triton.target import Target

# A short chunk has too few tiles and heads to fill a card, so programs share its keys out, as they do in decoding.
FULL_CARD = 512  # programs, for about four waves
SPLIT_KEYS = 2048  # of the context for each split, at least
_SIZES = ("q_stride", "parts", "splits", "keys_start", "keys_stop")
_TABLES = ("tiles", "block_tables")


def attend_tiles(
    target: Target,
    spec: AttentionSpec,
    q: Tensor,
    kv: PagedKV,
    layout: Layout,
    scale: float,
    index: SparseIndex | None,
    results: Results,
) -> None:
    """Fill the sparse tiles' rows of the results; without an index, the dense tiles'."""
    tiles, tiling = layout.sparse if index else layout.dense, prefill_tiling(target, spec)
    if index and tiles.max_length < tiling.rows:  # the tile size is a setting, not a length
        tiling = replace(tiling, rows=max(MIN_SIDE, power_of_two(tiles.max_length)), num_warps=4)
    parts = ceil_div(tiles.max_length, tiling.rows)
    num_programs, keys_stop = tiles.count * parts * spec.num_heads, min(layout.keys.stop, tiles.max_stop)
    most = 1 if layout.window else min((keys_stop - layout.keys.start) // SPLIT_KEYS, decode.MAX_SPLITS)
    splits, targets = min(FULL_CARD // num_programs, most), results
    if splits > 1:
        shape = (tiles.count * parts * tiling.rows, spec.num_heads, splits)
        targets = q.new_empty((*shape, spec.head_dim), dtype=torch.float32), q.new_empty(shape, dtype=torch.float32)
        num_programs *= splits
    arguments = (
        *(q, q.stride(0), scale, *cache_pointers(kv), *targets, tiles.table, layout.block_tables),
        *(parts, splits if splits > 1 else None, layout.keys.start, keys_stop),
    )
    if index is None:
        target.launch(dense_prefill, num_programs, *arguments, spec, tiling, **tiling.options(lookups=1))
    else:
        blocks = (index.blocks.contiguous(), index.num_blocks.contiguous(), index.blocks.shape[2])
        columns = (index.columns.contiguous(), index.num_columns.contiguous(), index.columns.shape[2])
        listed = (*blocks, *columns, index.key_block)
        target.launch(sparse_prefill, num_programs, *arguments, *listed, spec, tiling, **tiling.options(lookups=2))
    if splits > 1:
        decode.merge(target, spec, targets, tiles.table, parts * tiling.rows, results)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_TABLES)
def dense_prefill(
    q: tl.tensor,
    q_stride: tl.int64,
    scale: tl.float32,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    parts: tl.int32,
    splits: tl.tensor,
    keys_start: tl.int32,
    keys_stop: tl.int32,
    spec: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    _, head, split, table, rows, first, tile_stop = _locate(tiles, parts, splits, spec, tiling)
    if first >= tile_stop:
        return
    query_positions = first + tl.arange(0, tiling.rows)
    real = query_positions < tile_stop
    queries, factors = load_queries(q, q_stride, rows, head, real, scale, spec)
    kv_head = head // (spec.num_heads // spec.num_kv_heads)
    cache = (keys, values, key_scales, value_scales, block_tables + table, kv_head)
    stop = tl.minimum(keys_stop, tl.minimum(tile_stop, first + tiling.rows))
    lanes = tl.arange(0, tiling.keys)
    if splits is not None:
        keys_start, stop = _share(keys_start, stop, tiling.keys, split, splits)

    # Whole turns of keys that every query sees need no mask. Shown that they are aligned, the compiler fetches
    # neighbouring scales together.
    aligned: tl.constexpr = min(spec.block_size & -spec.block_size, tiling.keys)
    plain_start = keys_start
    state = start_state(tiling.rows, spec)
    if spec.window:
        # The turns that the window's edge crosses. They lie where they would without a window, whatever the chunks.
        lowest = tl.maximum(first - spec.window + 1, keys_start)
        edge_stop = tl.maximum(first + tiling.rows - spec.window, keys_start)
        plain_start += tl.cdiv(edge_stop - keys_start, tiling.keys) * tiling.keys
        edge_start = lowest - (lowest - keys_start) % tiling.keys
        for start in tl.range(edge_start, tl.minimum(plain_start, stop), tiling.keys, num_stages=1):
            positions = start + lanes
            present = (positions >= lowest) & (positions < stop)
            distances = query_positions[:, None] - positions[None, :]
            visible = present[None, :] & (distances >= 0) & (distances < spec.window)
            state = attend(state, queries, factors, cache, positions, present, visible, spec)
    plain_keys = tl.where(keys_start % aligned == 0, tl.maximum(tl.minimum(stop, first) - plain_start, 0), 0)
    plain_stop = plain_start + plain_keys // tiling.keys * tiling.keys
    for start in range(plain_start, plain_stop, tiling.keys):
        state = attend(state, queries, factors, cache, start // aligned * aligned + lanes, None, None, spec)
    for start in tl.range(plain_stop, stop, tiling.keys, num_stages=1):
        positions = start + lanes
        visible = positions[None, :] <= tl.minimum(query_positions, stop - 1)[:, None]
        state = attend(state, queries, factors, cache, positions, positions < stop, visible, spec)
    store_result(state, output, log_sums, _result_rows(rows, head, splits, spec, tiling), real, spec)


@triton.jit(
    do_not_specialize=(*_SIZES, "max_blocks", "max_columns"),
    do_not_specialize_on_alignment=(*_TABLES, "blocks", "num_blocks", "columns", "num_columns"),
)
def sparse_prefill(
    q: tl.tensor,
    q_stride: tl.int64,
    scale: tl.float32,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    parts: tl.int32,
    splits: tl.tensor,
    keys_start: tl.int32,
    keys_stop: tl.int32,
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    max_blocks: tl.int64,
    columns: tl.tensor,
    num_columns: tl.tensor,
    max_columns: tl.int64,
    key_block: tl.constexpr,
    spec: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """Counts through the listed blocks' keys as if they lay end to end, so a turn need not be one key block."""
    tile, head, split, table, rows, first, tile_stop = _locate(tiles, parts, splits, spec, tiling)
    query_positions = first + tl.arange(0, tiling.rows)
    real = query_positions < tile_stop
    queries, factors = load_queries(q, q_stride, rows, head, real, scale, spec)
    kv_head = head // (spec.num_heads // spec.num_kv_heads)
    cache = (keys, values, key_scales, value_scales, block_tables + table, kv_head)
    lanes = tl.arange(0, tiling.keys)

    entry = tile * spec.num_heads + head
    blocks += entry * max_blocks
    columns += entry * max_columns
    block_count = tl.load(num_blocks + entry)
    low, high = _clip(blocks, block_count, key_block, keys_start, keys_stop, tile_stop)
    first_column, last_column = _clip(columns, tl.load(num_columns + entry), 1, keys_start, keys_stop, tile_stop)
    if splits is not None:
        low, high = _share(low, high, 1, split, splits)
        first_column, last_column = _share(first_column, last_column, 1, split, splits)
    columns += first_column
    low *= key_block
    high *= key_block

    # The list ends with the tile's own keys, and only those need the causal mask.
    earlier = block_count * key_block - tl.load(tiles + 4 * tile + 3).to(tl.int32)
    plain_stop = low + tl.maximum(tl.minimum(high, earlier) - low, 0) // tiling.keys * tiling.keys
    state = start_state(tiling.rows, spec)
    for start in range(low, plain_stop, tiling.keys):
        if key_block % tiling.keys == 0:  # one entry serves the whole turn
            offset = start % key_block // tiling.keys * tiling.keys  # exact: this only shows the alignment
            positions = tl.load(blocks + start // key_block) * key_block + offset + lanes
        else:
            positions = tl.load(blocks + (start + lanes) // key_block) * key_block + (start + lanes) % key_block
        state = attend(state, queries, factors, cache, positions, None, None, spec)

    # Then the rest of the blocks, followed by the columns.
    stop = high + last_column - first_column
    for start in tl.range(plain_stop, stop, tiling.keys, num_stages=1):
        numbers = start + lanes
        present = numbers < stop
        in_block = numbers < high
        listed = tl.load(tl.where(in_block, blocks + numbers // key_block, columns + (numbers - high)), present, 0)
        key_positions = tl.where(in_block, listed * key_block + numbers % key_block, listed)
        visible = tl.where(present, key_positions, tile_stop + tiling.rows)[None, :] <= query_positions[:, None]
        state = attend(state, queries, factors, cache, key_positions, present, visible, spec)
    store_result(state, output, log_sums, _result_rows(rows, head, splits, spec, tiling), real, spec)


@triton.jit
def _locate(
    tiles: tl.tensor, parts: tl.tensor, splits: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr
) -> tl.tuple:
    """This program's tile, head, split, block table, rows [M] and first position, and the tile's end.

    Neighbouring programs are heads of one group, which find each other's keys in L2. Late tiles take longest, so
    they start first.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head, piece, split = program % spec.num_heads, program // spec.num_heads, 0 * program
    if splits is not None:
        piece, split = piece // splits, piece % splits
    tile = (piece // parts).to(tl.int64)
    skipped = piece % parts * tiling.rows
    fields = tiles + 4 * tile
    position = tl.load(fields + 2).to(tl.int32)
    rows = tl.load(fields + 1) + skipped + tl.arange(0, tiling.rows)
    tile_stop = position + tl.load(fields + 3).to(tl.int32)
    return tile, head, split, tl.load(fields), rows, position + skipped, tile_stop


@triton.jit
def _result_rows(
    rows: tl.tensor, head: tl.tensor, splits: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr
) -> tl.tensor:
    """[M], among those of the step's results or of the splits'. Found last, so as to hold no registers until then."""
    if splits is None:
        own = rows * spec.num_heads + head
    else:
        piece = ((tl.num_programs(0) - 1 - tl.program_id(0)) // spec.num_heads).to(tl.int64)
        own = (
            (piece // splits * tiling.rows + tl.arange(0, tiling.rows)) * spec.num_heads + head
        ) * splits + piece % splits
    return own


@triton.jit
def _share(start: tl.tensor, stop: tl.tensor, unit: tl.constexpr, split: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """A split's part of a range, in whole units from its start. It may be empty."""
    stop = tl.maximum(start, stop)
    size = tl.cdiv(tl.cdiv(stop - start, unit), splits) * unit
    return tl.minimum(start + split * size, stop), tl.minimum(start + (split + 1) * size, stop)


@triton.jit
def _clip(
    entries: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
    keys_start: tl.tensor,
    keys_stop: tl.tensor,
    tile_stop: tl.tensor,
) -> tl.tuple:
    """The stretch of an ascending list, of `width` keys an entry, that lies in the window. Usually all, unsearched."""
    low = _count_below(entries, 0 * count, tl.where(keys_start > 0, count, 0), width, keys_start)
    return low, _count_below(entries, tl.where(keys_stop < tile_stop, low, count), count, width, keys_stop)


@triton.jit
def _count_below(
    entries: tl.tensor, low: tl.tensor, high: tl.tensor, width: tl.constexpr, bound: tl.tensor
) -> tl.tensor:
    while low < high:
        middle = (low + high) // 2
        below = tl.load(entries + middle) * width < bound
        low = tl.where(below, middle + 1, low)
        high = tl.where(below, high, middle)
    return low
