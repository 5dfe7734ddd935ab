"""Turns block scores into choices, and a tile's choices into its lists of keys. One program serves one tile and head.

`budgets` is `HeadBudgets.table`, or None where the scores alone choose.
"""

import triton
import triton.language as tl

from longwatch.kernels.indexer import NEIGHBOUR_WEIGHT
from longwatch.kernels.triton.ranking import append, find_cut, find_winners, load_budget, load_scores, softmax_terms

_LANES = tl.constexpr(256)
_NEIGHBOUR_WEIGHT = tl.constexpr(NEIGHBOUR_WEIGHT)


@triton.jit(do_not_specialize=("width", "marks_width", "sinks"), do_not_specialize_on_alignment=("tiles", "marks"))
def mark_blocks(
    scores: tl.tensor,
    shares: tl.tensor,
    width: tl.int64,
    tiles: tl.tensor,
    marks: tl.tensor,
    marks_width: tl.int64,
    sinks: tl.int32,
    level: tl.float32,
    spec: tl.constexpr,
) -> None:
    """For the first tile of a span, which has scored all earlier keys."""
    entry = tl.program_id(0).to(tl.int64)
    count = (tl.load(tiles + 4 * (entry // spec.num_heads) + 2).to(tl.int32) + spec.tile) // spec.key_block
    _choose(scores, shares, width, entry, count, marks + entry * marks_width, sinks, level, None, spec)


@triton.jit(
    do_not_specialize=("width", "marks_width", "max_blocks", "max_columns", "sinks", "window"),
    do_not_specialize_on_alignment=("tiles", "starts", "spans"),
)
def list_keys(
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    max_blocks: tl.int64,
    columns: tl.tensor,
    num_columns: tl.tensor,
    max_columns: tl.int64,
    pairs: tl.tensor,
    tiles: tl.tensor,
    starts: tl.tensor,
    spans: tl.tensor,
    scores: tl.tensor,
    shares: tl.tensor,
    recent: tl.tensor,
    width: tl.int64,
    marks: tl.tensor,
    marks_width: tl.int64,
    span_columns: tl.tensor,
    budgets: tl.tensor,
    sinks: tl.int32,
    window: tl.int32,
    level: tl.float32,
    spec: tl.constexpr,
) -> None:
    """Join the keys kept by position, the span's choice, and the tile's own choice among those that it has scored."""
    entry = tl.program_id(0).to(tl.int64)
    tile, head = entry // spec.num_heads, entry % spec.num_heads
    position = tl.load(tiles + 4 * tile + 2).to(tl.int32)
    stop = position + spec.tile
    count, own_start = stop // spec.key_block, tl.load(starts + tile).to(tl.int32)
    skipped = tl.maximum(own_start - tl.cdiv(sinks, spec.key_block), 0)  # between the sinks and the tile's own scores
    choice, origin = tl.load(spans + 2 * tile), tl.load(spans + 2 * tile + 1).to(tl.int32)
    span_entry = choice * spec.num_heads + head
    num_marks = tl.where(choice >= 0, (origin + spec.tile) // spec.key_block, 0)
    first_seen, shift, num_offered = stop - window, 0 * count, 0 * count
    limit = None
    if budgets is not None:
        chosen, own_sinks, own_window, whole_until, most_recent = load_budget(budgets, head)
        most_columns, most_diagonals, most_blocks = chosen
        num_offered = tl.where(choice >= 0, tl.minimum(most_columns, tl.maximum(origin + spec.tile - sinks, 0)), 0)
        # Diagonals move on with the tile, and their marks start one tile before position 0.
        slides = (most_diagonals > 0) & (choice >= 0)
        shift = tl.where(slides, (spec.tile - position + origin) // spec.key_block, 0)
        num_marks = tl.where(slides, num_marks + spec.tile // spec.key_block, tl.where(most_blocks > 0, num_marks, 0))
        sinks, limit = tl.maximum(sinks, own_sinks), most_recent.to(tl.float32)
        first_seen = tl.where(stop <= whole_until, 0, tl.minimum(first_seen, position + 1 - own_window))
    recent += entry * width
    if own_start < count:
        _choose(scores, shares, width, entry, count - skipped, recent, sinks, level, limit, spec)
        tl.debug_barrier()
    rules = (sinks, first_seen, marks + span_entry * marks_width, shift, num_marks, recent - skipped, own_start)

    blocks += entry * max_blocks
    length = 0 * count
    for start in range(0, count, _LANES):
        numbers = start + tl.arange(0, _LANES)
        length = append(blocks, length, numbers, _is_kept(numbers, numbers < count, rules, spec))
    for start in range(length, max_blocks.to(tl.int32), _LANES):
        numbers = start + tl.arange(0, _LANES)
        tl.store(blocks + numbers, 0, numbers < max_blocks)
    num_singles = 0 * count
    for start in range(0, num_offered, _LANES):
        numbers = start + tl.arange(0, _LANES)
        real = numbers < num_offered
        keys = tl.load(span_columns + span_entry * max_columns + numbers, real, 0)
        outside = real & ~_is_kept(keys // spec.key_block, real, rules, spec)
        num_singles = append(columns + entry * max_columns, num_singles, keys, outside)
    tl.store(num_blocks + entry, length)
    tl.store(num_columns + entry, num_singles)
    num_keys = (length * spec.key_block + num_singles).to(tl.int64)
    tl.atomic_add(pairs, num_keys * spec.tile - spec.tile * (spec.tile - 1) // 2, sem="relaxed")


@triton.jit
def _is_kept(blocks: tl.tensor, real: tl.tensor, rules: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    sinks, first_seen, marks, shift, num_marks, recent, own_start = rules
    by_position = (blocks * spec.key_block < sinks) | ((blocks + 1) * spec.key_block > first_seen)
    places = blocks + shift
    by_span = tl.load(marks + places, real & (places >= 0) & (places < num_marks), 0)
    by_tile = tl.load(recent + blocks, real & (blocks >= own_start), 0)
    return real & (by_position | (by_span != 0) | (by_tile != 0))


@triton.jit
def _choose(
    scores: tl.tensor,
    shares: tl.tensor,
    width: tl.tensor,
    entry: tl.tensor,
    count: tl.tensor,
    marks: tl.tensor,
    sinks: tl.tensor,
    level: tl.tensor,
    limit: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Mark some of the `count` scored blocks, as `Indexer._choose` does. `level` is the mass or the threshold."""
    first = tl.minimum(tl.cdiv(sinks, spec.key_block), count) if spec.by_threshold else 0
    scores += entry * spec.num_probes * width + first
    shares += entry * width
    highest, total = softmax_terms(scores, width, count - first, spec)
    for start in range(0, count - first, spec.score_lanes):
        blocks = start + tl.arange(0, spec.score_lanes)
        own = tl.exp(load_scores(scores, width, blocks, count - first, spec) - highest[:, None]) / total[:, None]
        mean = tl.sum(own * own if spec.by_threshold else own, 0) / spec.num_probes
        tl.store(shares + blocks, tl.sqrt(mean) if spec.by_threshold else mean, blocks < count - first)
    tl.debug_barrier()  # threads now read what others have stored
    if spec.by_threshold:
        _pass_threshold(shares - first, first, count, marks, level)
    else:
        _hold_mass(shares, count, marks, level, limit)


@triton.jit
def _pass_threshold(
    shares: tl.tensor, first: tl.tensor, count: tl.tensor, marks: tl.tensor, threshold: tl.tensor
) -> None:
    """The blocks before `first` are the sinks', and have no share."""
    for start in range(0, count, _LANES):
        places = start + tl.arange(0, _LANES)
        own = tl.load(shares + places, (places >= first) & (places < count), 0.0)
        beside = tl.load(shares + places - 1, (places > first) & (places < count), 0.0)
        beside += tl.load(shares + places + 1, (places >= first) & (places + 1 < count), 0.0)
        blended = own * (1 - 2 * _NEIGHBOUR_WEIGHT) + beside * _NEIGHBOUR_WEIGHT
        tl.store(marks + places, (blended * tl.sqrt(count.to(tl.float32)) >= threshold).to(tl.int8), places < count)


@triton.jit
def _hold_mass(masses: tl.tensor, count: tl.tensor, marks: tl.tensor, mass: tl.tensor, limit: tl.tensor) -> None:
    by_mass, mass_ties, count_ties = find_cut(masses, count, mass, True, _LANES), 0 * count, 0 * count
    if limit is not None:
        by_count = find_cut(masses, count, limit, False, _LANES)
    for start in range(0, count, _LANES):
        places = start + tl.arange(0, _LANES)
        wins, mass_ties = find_winners(masses, places, count, mass, by_mass, mass_ties, True)
        if limit is not None:
            fits, count_ties = find_winners(masses, places, count, limit, by_count, count_ties, False)
            wins &= fits
        tl.store(marks + places, wins.to(tl.int8), places < count)
