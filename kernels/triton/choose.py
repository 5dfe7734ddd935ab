"""Chooses the keys of all sparse tiles and heads of a step in a few launches, by the rules of `kernels/indexer.py`.

First each span that starts in the step makes its choice. Then every tile scores the keys since its span began, and
lists its keys. A tile that is a span of its own only does the latter, from position 0.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.heads import NUM_PROBES, HeadBudgets
from longwatch.kernels.indexer import Indexer
from longwatch.kernels.layout import Layout, Tiles
from longwatch.kernels.paged import Read
from longwatch.kernels.sparse import SparseIndex, Sparsity
from longwatch.kernels.transfer import upload
from longwatch.kernels.triton.lines import rank_lines, sum_blocks, weigh_lines
from longwatch.kernels.triton.listing import list_keys, mark_blocks
from longwatch.kernels.triton.plan import MIN_SIDE, cache_pointers, ceil_div, group_tiling, power_of_two, spec_of
from longwatch.kernels.triton.score import score_key_blocks
from longwatch.kernels.triton.target import Target, target_of

SPAN_KEYS = 1024  # that one program weighs
MAX_RANKED_KEYS = 2**19  # over the spans that are ranked together, which bounds their workspace
_NO_CHOICE = -1


@dataclass(frozen=True)
class ChoiceSpec:
    """What the kernels that read scores are compiled for."""

    num_heads: int
    tile: int
    key_block: int
    num_probes: int
    padded_probes: int
    score_lanes: int  # the blocks whose scores they read at a time
    by_threshold: bool


class _Choices(NamedTuple):
    """Of each span in a step, or without the first axis, of one."""

    marks: Tensor  # int8 [spans, H, blocks]
    columns: Tensor  # int32 [spans, H, max columns], ascending


@dataclass(frozen=True)
class _Plan:
    """What a step's layers share. Choices are numbered, the new ones first."""

    starts: Tensor  # [tiles]: the key block from which each scores for itself; its end, if it need not
    spans: Tensor  # [tiles, 2]: the number of its span's choice, and the position at which that was made
    first_key: int  # the least of the starts, as a position
    width: int  # the most blocks that a tile scores for itself
    firsts: list[tuple[slice, Tiles]]  # the probes that make the new choices, in groups
    zeros: Tensor  # the starts of those
    num_choices: int
    carried_in: list[tuple[int, dict[int, Any]]]
    carried_out: list[tuple[int, dict[int, Any], int]]  # with the end of the tile that chose


def choose_keys(
    indexer: Indexer, q: Tensor, read: Read, layout: Layout, scale: float, pairs: Tensor, target: Target | None = None
) -> SparseIndex:
    target, sparsity, heads = target or target_of(q.device), indexer.sparsity, indexer.heads
    key = (id(sparsity), heads and heads.probe_from)
    if key not in layout.memo:
        layout.memo[key] = _make_plan(layout, sparsity, heads), sparsity  # which keeps its id from being used again
    plan, stop, key_block = layout.memo[key][0], layout.sparse.max_stop, sparsity.key_block
    tiles, spec = (layout.sparse.count, q.shape[1]), _spec(q, sparsity, sparsity.num_probes)
    max_columns = min(heads.max_columns, stop) if heads else 0

    choices = _Choices(
        q.new_empty((plan.num_choices, spec.num_heads, (stop + sparsity.tile) // key_block), dtype=torch.int8),
        q.new_empty((plan.num_choices, spec.num_heads, max_columns), dtype=torch.int32),
    )
    for number, carried in plan.carried_in:
        for own, kept in zip(choices, carried[indexer.layer], strict=True):
            own[number, :, : kept.shape[1]] = kept
    for numbers, probes in plan.firsts:
        part = replace(layout, sparse=probes, keys=range(probes.max_stop))
        _choose(target, indexer, q, read, part, scale, plan.zeros, _Choices(*(each[numbers] for each in choices)))
    for number, carried, seen in plan.carried_out:
        marks, columns = (each[number] for each in choices)
        carried[indexer.layer] = _Choices(marks[:, : (seen + sparsity.tile) // key_block], columns[:, :seen])

    scores = q.new_empty((*tiles, sparsity.num_probes, plan.width), dtype=torch.float32)
    sinks_stop = ceil_div(sparsity.sinks, key_block) * key_block
    # With offload, what lies between the sinks and the span is never fetched.
    stretches = [range(sinks_stop), range(plan.first_key, stop)] if sinks_stop < plan.first_key else [range(stop)]
    for keys in filter(None, stretches if plan.width else ()):
        for kv, part in read(replace(layout, keys=keys)):
            score_key_blocks(q, kv, part, scale, sparsity, scores, target, starts=plan.starts)
    index = SparseIndex(
        key_block,
        *(q.new_empty(shape, dtype=torch.int32) for shape in ((*tiles, stop // key_block + 1), tiles)),
        *(q.new_empty(shape, dtype=torch.int32) for shape in ((*tiles, max_columns), tiles)),
    )
    window = stop if sparsity.mass >= 1 else min(max(sparsity.window, sparsity.tile), stop)
    target.launch(
        list_keys,
        tiles[0] * tiles[1],
        *(index.blocks, index.num_blocks, index.blocks.shape[2], index.columns, index.num_columns, max_columns, pairs),
        *(layout.sparse.table, plan.starts, plan.spans, scores, scores.new_empty((*tiles, plan.width))),
        *(choices.marks.new_empty((*tiles, plan.width)), plan.width, choices.marks, choices.marks.shape[2]),
        *(choices.columns, heads and heads.table, min(sparsity.sinks, stop), window, _level(sparsity), spec),
    )
    return index


def _choose(
    target: Target, indexer: Indexer, q: Tensor, read: Read, part: Layout, scale: float, starts: Tensor, out: _Choices
) -> None:
    """Make the choices of the spans whose probes are the part's tiles."""
    sparsity, heads, probes = indexer.sparsity, indexer.heads, part.sparse
    probing = replace(sparsity, tile=probes.max_length, probe_stride=1) if heads else sparsity
    spec, stop = _spec(q, sparsity, probing.num_probes), probes.max_stop
    entries, width, marks = probes.count * spec.num_heads, stop // spec.key_block, (out.marks, out.marks.shape[2])
    scores = q.new_empty((probes.count, spec.num_heads, spec.num_probes, width), dtype=torch.float32)
    for kv, stretch in read(part):
        score_key_blocks(q, kv, stretch, scale, probing, scores, target, starts=starts)
    if not heads:
        shares, rule = scores.new_empty((entries, width)), (min(sparsity.sinks, stop), _level(sparsity))
        target.launch(mark_blocks, entries, scores, shares, width, probes.table, *marks, *rule, spec)
        return

    log_sums, sums = scores.new_empty(scores.shape[:3]), q.new_zeros((entries, 2, stop), dtype=torch.int64)
    target.launch(sum_blocks, entries, scores, width, probes.table, log_sums, spec)
    for kv, stretch in read(part):
        attention, keys = spec_of(target, q, kv), stretch.keys
        tiling = group_tiling(target, attention, NUM_PROBES)
        side = min(tiling.keys, max(MIN_SIDE, spec.padded_probes))
        target.launch(
            weigh_lines,
            entries * ceil_div(spec.num_probes, side) * ceil_div(len(keys), SPAN_KEYS),
            *(q, q.stride(0), float(scale), *cache_pointers(kv), log_sums, sums, stop, heads.table),
            *(probes.table, stretch.block_tables, probes.count, keys.start, keys.stop),
            *(SPAN_KEYS, spec.num_probes, spec.key_block, side, attention),
            **tiling.options(lookups=1),
        )
    target.launch(
        rank_lines,
        2 * entries,
        *(sums, stop, heads.table, probes.table, *marks, out.columns, out.columns.shape[2]),
        *(min(sparsity.sinks, stop), min(heads.num_forced_diagonals, stop), spec),
        num_warps=8,
    )


def _level(sparsity: Sparsity) -> float:
    return float(sparsity.mass if sparsity.threshold is None else sparsity.threshold)


def _spec(q: Tensor, sparsity: Sparsity, num_probes: int) -> ChoiceSpec:
    padded, by_threshold = power_of_two(num_probes), sparsity.threshold is not None
    lanes = min(max(4096 // padded, 1), 256)
    return ChoiceSpec(q.shape[1], sparsity.tile, sparsity.key_block, num_probes, padded, lanes, by_threshold)


def _make_plan(layout: Layout, sparsity: Sparsity, heads: HeadBudgets | None) -> _Plan:
    tile, key_block, rows = sparsity.tile, sparsity.key_block, iter(layout.sparse.rows)
    num_queries = min(NUM_PROBES, tile) if heads else tile  # at the end of a first tile, among which its probes are
    firsts: list[tuple[int, int, int, int]] = []
    starts, spans, carried_in, carried_out, width = [], [], [], [], 0
    for positions, carried in layout.sparse_runs:
        number, origin = _NO_CHOICE, 0
        for position, (table, row, _, _) in zip(positions, rows, strict=False):
            span, stop = sparsity.span(position), position + tile
            probes = sparsity.depends_on_data and (not heads or heads.must_probe(span))
            if not probes or (len(span) == 1 and not heads):
                number, origin = _NO_CHOICE, 0
            elif position == span.start or (position == positions.start and carried is None):
                number, origin = len(firsts), position
                firsts.append((table, row + tile - num_queries, stop - num_queries, num_queries))
            elif position == positions.start and carried is not None:
                carried_in.append(carried)
                number, origin = _NO_CHOICE - len(carried_in), span.start  # counted from the end, for now
            scores_own = probes and sparsity.mass > 0 and stop - origin > max(sparsity.window, tile)
            starts.append((origin if scores_own else stop) // key_block)
            spans.append((number, origin))
            if scores_own:
                width = max(width, ceil_div(min(sparsity.sinks, origin) + stop - origin, key_block))
        if number >= 0 and carried is not None and stop < span.stop:
            carried_out.append((number, carried, origin + tile))

    num_choices = len(firsts) + len(carried_in)
    spans = [(n if n >= _NO_CHOICE else num_choices + n - _NO_CHOICE, origin) for n, origin in spans]
    arrays = [np.array(each, np.int64) for each in (starts, spans, firsts, [0] * len(firsts))]
    own_starts, own_spans, table_of_firsts, zeros = upload(arrays, layout.positions.device)
    size = max(MAX_RANKED_KEYS // layout.sparse.max_stop if heads else len(firsts), 1)
    groups = []
    for first in range(0, len(firsts), size):
        numbers = slice(first, min(first + size, len(firsts)))
        max_stop = max(position for _, _, position, _ in firsts[numbers]) + num_queries
        groups.append((numbers, Tiles(table_of_firsts[numbers], len(firsts[numbers]), num_queries, max_stop)))
    first_key, numbered = min(starts) * key_block, list(enumerate(reversed(carried_in), len(firsts)))
    return _Plan(own_starts, own_spans, first_key, width, groups, zeros, num_choices, numbered, carried_out)
