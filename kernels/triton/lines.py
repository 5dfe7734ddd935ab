"""Ranks columns, diagonals and blocks for MInference's patterns. The probes' logits never reach memory.

`tiles` holds the probes of each span's first tile, and `budgets` is `HeadBudgets.table`. `sums` is int64
[tiles, H, 2, keys]: by column (or by block, for a block-sparse head), and then by diagonal. They are in fixed point,
so that programs can add to them in any order.
"""

import triton
import triton.language as tl

from longwatch.kernels.triton.ranking import append, find_cut, find_winners, load_budget, softmax_terms
from longwatch.kernels.triton.softmax import LN_2, LOG2_E, find_slots, key_products, load_queries

_WEIGHT_UNIT = tl.constexpr(2.0**56)  # 64 probes' weights add up to 64 at most
_LOGIT_UNIT = tl.constexpr(2.0**20)
_HIDDEN_LOGIT = tl.constexpr(-(2.0**24))
_LANES = tl.constexpr(1024)


@triton.jit(do_not_specialize=("width",), do_not_specialize_on_alignment=("tiles",))
def sum_blocks(scores: tl.tensor, width: tl.int64, tiles: tl.tensor, log_sums: tl.tensor, spec: tl.constexpr) -> None:
    """Each probe's log-sum-exp over all keys, from those over key blocks."""
    entry, probes = tl.program_id(0).to(tl.int64), tl.arange(0, spec.padded_probes)
    count = (tl.load(tiles + 4 * (entry // spec.num_heads) + 2).to(tl.int32) + spec.num_probes) // spec.key_block
    highest, total = softmax_terms(scores + entry * spec.num_probes * width, width, count, spec)
    tl.store(log_sums + entry * spec.num_probes + probes, highest + tl.log(total), probes < spec.num_probes)


@triton.jit(
    do_not_specialize=("q_stride", "width", "num_tiles", "keys_start", "keys_stop"),
    do_not_specialize_on_alignment=("tiles", "block_tables"),
)
def weigh_lines(
    q: tl.tensor,
    q_stride: tl.int64,
    scale: tl.float32,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    log_sums: tl.tensor,
    sums: tl.tensor,
    width: tl.int64,
    budgets: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    num_tiles: tl.int32,
    keys_start: tl.int32,
    keys_stop: tl.int32,
    span_keys: tl.constexpr,
    num_probes: tl.constexpr,
    key_block: tl.constexpr,
    side: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """One program takes `side` probes of one head across `span_keys` keys, a square at a time."""
    parts: tl.constexpr = (num_probes + side - 1) // side
    program, lanes = tl.program_id(0), tl.arange(0, side)
    part, head, piece = program % parts, program // parts % spec.num_heads, program // (parts * spec.num_heads)
    tile = (piece % num_tiles).to(tl.int64)
    fields = tiles + 4 * tile
    position = tl.load(fields + 2).to(tl.int32)
    first = keys_start + piece // num_tiles * span_keys
    stop = tl.minimum(tl.minimum(first + span_keys, keys_stop), position + num_probes)
    most_columns, most_diagonals, most_blocks = load_budget(budgets, head)[0]
    if (first >= stop) | ((most_columns | most_diagonals | most_blocks) == 0):
        return

    entry, probes = tile * spec.num_heads + head, part * side + lanes
    real = probes < num_probes
    queries, factors = load_queries(q, q_stride, tl.load(fields + 1) + probes, head, real, scale, spec)
    kv_head = head // (spec.num_heads // spec.num_kv_heads)
    cache = (keys, values, key_scales, value_scales, block_tables + tl.load(fields), kv_head)
    references = tl.load(log_sums + entry * num_probes + probes, real, 0.0) * LOG2_E
    sums += entry * 2 * width
    # A diagonal is numbered by the key at which it meets the last probe. Rolling each row right lines them up, and
    # what comes round again belongs to the next square's.
    sources = lanes[None, :] - (side - 1 - lanes)[:, None]
    for start in range(first, stop, side):
        positions = start + lanes
        present = positions < stop
        slots = find_slots(cache, positions, present, spec)
        logits = key_products(queries, cache, slots, present, spec) * factors[:, None]
        seen = positions[None, :] <= (position + probes)[:, None]
        if most_blocks > 0:
            pooled = tl.sum(tl.where(real[:, None], tl.where(seen, logits * LN_2, _HIDDEN_LOGIT), 0.0), 0)
            _add(sums + positions // key_block, pooled * _LOGIT_UNIT, present)
        else:
            hidden = ~(seen & real[:, None] & present[None, :])
            weights = tl.exp2(tl.where(hidden, -float("inf"), logits - references[:, None])) * _WEIGHT_UNIT
            _add(sums + positions, tl.sum(weights, 0), present)
            rolled = tl.gather(weights, sources & (side - 1), 1)
            diagonals = positions + num_probes - (part + 1) * side
            for lap in tl.static_range(2):
                numbers = diagonals + lap * side
                totals = tl.sum(tl.where((sources < 0) == (lap == 1), rolled, 0.0), 0)
                _add(sums + width + numbers, totals, (numbers >= 0) & (numbers < position + num_probes))


@triton.jit(
    do_not_specialize=("width", "marks_width", "max_columns", "sinks", "num_forced"),
    do_not_specialize_on_alignment=("tiles", "marks", "columns"),
)
def rank_lines(
    sums: tl.tensor,
    width: tl.int64,
    budgets: tl.tensor,
    tiles: tl.tensor,
    marks: tl.tensor,
    marks_width: tl.int64,
    columns: tl.tensor,
    max_columns: tl.int64,
    sinks: tl.int32,
    num_forced: tl.int32,
    spec: tl.constexpr,
) -> None:
    """One program spends one budget of one head. The sinks and the nearest diagonals are kept anyway."""
    program = tl.program_id(0).to(tl.int64)
    entry, slides = program // 2, program % 2 == 1
    most_columns, most_diagonals, most_blocks = load_budget(budgets, entry % spec.num_heads)[0]
    goal = tl.where(slides, most_diagonals, most_columns + most_blocks).to(tl.float32)
    if goal == 0:
        return
    stop = tl.load(tiles + 4 * (entry // spec.num_heads) + 2).to(tl.int32) + spec.num_probes
    by_block = most_blocks > 0
    first = tl.where(slides | by_block, 0, sinks)
    count = tl.where(by_block, stop // spec.key_block, stop - tl.where(slides, num_forced, sinks))
    marks += entry * marks_width
    if slides:
        num_marks = (stop + spec.tile) // spec.key_block
        for start in range(0, num_marks, _LANES):
            tl.store(marks + start + tl.arange(0, _LANES), 0, start + tl.arange(0, _LANES) < num_marks)
        tl.debug_barrier()

    row = sums + program * width + first
    found, num_ties, length = find_cut(row, count, goal, False, _LANES), 0 * count, 0 * count
    for start in range(0, count, _LANES):
        places = start + tl.arange(0, _LANES)
        wins, num_ties = find_winners(row, places, count, goal, found, num_ties, False)
        if slides:  # a diagonal that meets the tile's last query at key j meets its first at j + 1 - tile
            for offset in range(0, spec.tile + 1, spec.key_block):
                tl.store(marks + (places + 1 + tl.minimum(offset, spec.tile - 1)) // spec.key_block, 1, wins)
        elif by_block:
            tl.store(marks + places, wins.to(tl.int8), places < count)
        else:
            length = append(columns + entry * max_columns, length, first + places, wins)


@triton.jit
def _add(sums: tl.tensor, terms: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(sums, terms.to(tl.int64), mask, sem="relaxed")
