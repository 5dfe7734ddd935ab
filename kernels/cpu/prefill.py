"""Attention for tiles of queries, dense or sparse, and the probes that choose a sparse tile's keys.

A work item is one tile and KV head, so the heads of the group share each read of K and V. Heads that see the same keys
form a *team*, whose queries fill the lanes of its panels together. `softmax.py` has the loops and the panels' layout.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.cpu.gather import LOWEST, AttentionJob, attention_job, fetch, first_key, gather, read_tile
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.launch import helper
from longwatch.kernels.cpu.product import Arithmetic, arithmetic_for
from longwatch.kernels.cpu.scan import NUM_SUMS, Shape, address_of_loop, copy_run
from longwatch.kernels.cpu.simd import (
    LANES,
    address_of,
    call,
    floats,
    int32s,
    load,
    log,
    prefetch,
    splat,
    store,
    transpose,
)
from longwatch.kernels.cpu.softmax import (
    SCORE_LINES,
    SPAN,
    Band,
    mask_band,
    pair_rows,
    score_band,
    weigh_band,
)
from longwatch.kernels.cpu.storage import read, write
from longwatch.kernels.layout import Layout, Tiles
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity

_ROWS_AHEAD = 8  # a tile's rows of q and of the output lie too far apart for the hardware to fetch them
_MAX_BAND = max(NUM_SUMS // 6, 1)  # a power of two, so that bands fill the usual tiles


def attend_tiles(
    q: Tensor,
    kv: PagedKV,
    layout: Layout,
    scale: float,
    tiles: Tiles,
    index: SparseIndex | None,
    out: Tensor,
    log_sum: Tensor,
) -> None:
    job = attention_job(q, kv, layout, scale, tiles.table, out=out.data_ptr(), log_sum=log_sum.data_ptr())
    job = job._replace(num_members=1 if index else job.num_heads // job.num_kv_heads, band=_MAX_BAND)
    if index:
        tensors = (index.blocks, index.num_blocks, index.columns, index.num_columns)
        assert index.key_block <= SPAN and all(t.dtype == torch.int32 and t.is_contiguous() for t in tensors)
        job = job._replace(
            band=_fit_band(tiles.max_length),
            key_block=index.key_block,
            blocks=index.blocks.data_ptr(),
            num_blocks=index.num_blocks.data_ptr(),
            max_blocks=index.blocks.shape[2],
            columns=index.columns.data_ptr(),
            num_columns=index.num_columns.data_ptr(),
            max_columns=index.columns.shape[2],
        )
    _launch(_attend, job, kv, tiles, tiles.max_length)


def score_key_blocks(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, sparsity: Sparsity, scores: Tensor, *, first_block: int = 0
) -> None:
    assert sparsity.key_block <= SPAN and scores.is_contiguous()
    assert scores.shape[:3] == (layout.sparse.count, q.shape[1], sparsity.num_probes)
    out, group = scores.data_ptr() - first_block * scores.element_size(), q.shape[1] // kv.num_kv_heads
    job = attention_job(q, kv, layout, scale, layout.sparse.table, out=out, max_blocks=scores.shape[3])
    job = job._replace(key_block=sparsity.key_block, probe_stride=sparsity.probe_stride)
    job = job._replace(num_members=group, band=_fit_band(group * sparsity.num_probes))
    _launch(_score, job, kv, layout.sparse, sparsity.num_probes)


def _fit_band(num_lanes: int) -> int:
    """The panels in each of the fewest bands of equal size."""
    num_panels = math.ceil(num_lanes / LANES)
    return math.ceil(num_panels / math.ceil(num_panels / _MAX_BAND))


def _launch(kernel: Kernel, job: AttentionJob, kv: PagedKV, tiles: Tiles, num_queries: int) -> None:
    arithmetic, group = arithmetic_for(kv.model_dtype), job.num_heads // job.num_kv_heads
    band = Band(arithmetic, job.head_dim, min(NUM_SUMS // job.band, 12), job.band)
    loops = {loop.__name__: address_of_loop(loop, band) for loop in (score_band, mask_band, weigh_band)}
    loops["copy_keys"] = address_of_loop(copy_run, Shape(job.kind, job.head_dim, arithmetic=arithmetic))
    if kernel is _attend:
        loops["copy_values"] = address_of_loop(copy_run, Shape(job.kind, job.head_dim))
    if arithmetic != Arithmetic.FLOAT32:
        loops["pair_rows"] = address_of_loop(pair_rows, arithmetic)
    team_panels = math.ceil(job.num_members * num_queries / (LANES * job.band)) * job.band
    job = job._replace(num_tiles=tiles.count, team_size=team_panels * band.panel_bytes // 4, **loops)
    num_scratch = _panels_start.py_func(job) + group // job.num_members * job.team_size
    work = tiles.count * max(num_queries, LANES) * min(tiles.max_stop, job.window + SPAN) * job.num_heads * job.head_dim
    kernel(job, tiles.count * job.num_kv_heads, work, num_scratch)


@helper
def _panels_start(job: AttentionJob) -> int:
    """Scratch holds a span's keys, its values, a band's scores, and then the panels."""
    return 2 * SPAN * job.width + job.band * SCORE_LINES * LANES


@Kernel
def _attend(job: AttentionJob, item: int, scratch: Any) -> None:
    # Later tiles take longer, so they go first, and the threads end together.
    number, kv_head = divmod(job.num_tiles * job.num_kv_heads - 1 - item, job.num_kv_heads)
    table, row, position, length = read_tile(job, number)
    group, panels = job.num_heads // job.num_kv_heads, scratch + _panels_start(job)
    num_teams, num_lanes = group // job.num_members, job.num_members * length
    for team in range(num_teams):
        _start_panels(job, panels + team * job.team_size, kv_head * group + team, row, length)

    span, stop = job.key_block if job.key_block else SPAN, min(position + length, job.key_stop)
    first, entry = first_key(job, position), number * job.num_heads + kv_head * group
    share = span * job.band * LANES // num_lanes + 1
    # Spans lie at fixed positions, wherever the tile's window begins.
    start = _next_span(job, entry, num_teams, first - (first - job.key_start) % span)
    while max(start, first) < stop:
        count, skipped = min(span, stop - start), max(first - start, 0)
        later = _next_span(job, entry, num_teams, start + span)
        for i in range(0, skipped * job.width, LANES):  # masked, but 0 times a stale NaN would be NaN
            store(scratch + (SPAN * job.width + i), splat(0))
        gather(job, scratch, skipped, table, kv_head, start + skipped, count - skipped)
        _pair_values(job, scratch, count)
        fetched, fetch_stop = later, min(later + span, stop)
        for team in range(num_teams):
            if _next_span(job, entry + team, np.int64(1), start) == start:
                for lane in range(0, num_lanes, job.band * LANES):
                    # A share before each band: asking for all at once would wait for memory.
                    fetch(job, table, kv_head, fetched, min(fetched + share, fetch_stop))
                    fetched += share
                    _update_band(job, panels + team * job.team_size, scratch, lane, num_lanes, count, position - start)
        start = later

    for team in range(num_teams):
        head, own = kv_head * group + team, panels + team * job.team_size
        if job.max_columns:
            _attend_columns(job, entry + team, table, kv_head, own, num_lanes, scratch)
        _finish_panels(job, own, head, row, num_lanes)


@helper
def _next_span(job: AttentionJob, first_entry: int, num_entries: int, start: int) -> int:
    """The start of the first span from `start` on that one of these entries of the index lists."""
    if not job.key_block:
        return start
    found = job.key_stop
    for entry in range(first_entry, first_entry + num_entries):
        blocks, count = int32s(job.blocks + entry * job.max_blocks * 4), int32s(job.num_blocks)[entry]
        low, high = 0, int(count)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if blocks[middle] * job.key_block < start else (low, middle)
        if low < count:
            found = min(found, blocks[low] * job.key_block)
    return found


@helper
def _pair_values(job: AttentionJob, scratch: Any, count: int) -> None:
    if job.pair_rows:
        call(job.pair_rows, (address_of(scratch + SPAN * job.width), count, job.width))


@helper
def _attend_columns(
    job: AttentionJob, entry: int, table: int, kv_head: int, panels: Any, num_lanes: int, scratch: Any
) -> None:
    columns, num_columns = int32s(job.columns + entry * job.max_columns * 4), int32s(job.num_columns)[entry]
    count = np.int64(0)  # not literals, so that each helper has one signature, and compiles once
    for i in range(num_columns):
        if job.key_start <= columns[i] < job.key_stop:
            gather(job, scratch, count, table, kv_head, np.int64(columns[i]), np.int64(1))
            count += 1
        if count == SPAN or (count and i == num_columns - 1):
            _pair_values(job, scratch, count)
            for lane in range(0, num_lanes, job.band * LANES):
                _update_band(job, panels, scratch, lane, num_lanes, count, count)  # columns lie before the tile
            count = np.int64(0)


@helper
def _start_panels(job: AttentionJob, panels: Any, first_head: int, row: int, num_queries: int) -> None:
    """Lanes go query by query, so that a band sees few keys that it must mask. Probes go head by head, as scored."""
    width, num_lanes, band_lanes = job.width, job.num_members * num_queries, job.band * LANES
    for first in range(0, (num_lanes + band_lanes - 1) // band_lanes * band_lanes, LANES):
        state = panels + first * (2 * width + 3)
        for line in range(2 * width + 3):
            store(state + line * LANES, splat(LOWEST if line == 2 * width else 0))
        for lane in range(min(LANES, num_lanes - first)):
            distance, member = divmod(first + lane, job.num_members)
            if job.probe_stride:
                member, probe = divmod(first + lane, num_queries)
                distance = (probe + 1) * job.probe_stride - 1
            int32s(address_of(state))[(2 * width + 2) * LANES + lane] = distance
            query = floats(job.q) + ((row + distance) * job.q_stride + (first_head + member) * job.head_dim)
            for i in range(0, width, LANES):
                prefetch(query + (_ROWS_AHEAD * max(job.probe_stride, 1) * job.q_stride + i))
                store(state + (i + lane) * LANES, read(query + i, job.head_dim - i) * splat(job.scale))
        _transpose_lines(state, width)
        if job.pair_rows:
            call(job.pair_rows, (address_of(state), width, np.int64(LANES)))


@helper
def _update_band(
    job: AttentionJob, panels: Any, scratch: Any, lane: int, num_lanes: int, count: int, lead: int
) -> None:
    """Attend to the gathered keys with the band that starts at `lane`. The tile starts at key number `lead`."""
    keys, state = address_of(scratch), address_of(panels + lane * (2 * job.width + 3))
    values, scores = keys + 4 * SPAN * job.width, keys + 8 * SPAN * job.width
    first = lead + lane // job.num_members
    last = lead + (min(lane + job.band * LANES, num_lanes) - 1) // job.num_members
    seen = min(count, last + 1)
    if seen > max(first - job.window + 1, 0):
        call(job.score_band, (state, scores, keys, seen))
        if seen > first + 1 or last >= job.window:
            call(job.mask_band, (state, scores, seen, lead, job.window))
        call(job.weigh_band, (state, scores, seen, values))


@helper
def _finish_panels(job: AttentionJob, panels: Any, first_head: int, row: int, num_lanes: int) -> None:
    width = job.width
    for first in range(0, num_lanes, LANES):
        sums = panels + (first * (2 * width + 3) + width * LANES)
        peaks, totals = sums + width * LANES, sums + (width + 1) * LANES
        store(peaks, load(peaks) + log(load(totals)))
        _transpose_lines(sums, width)
        for lane in range(min(LANES, num_lanes - first)):
            distance, member = divmod(first + lane, job.num_members)
            result = (row + distance) * job.num_heads + first_head + member
            floats(job.log_sum)[result] = peaks[lane]
            out, total = floats(job.out) + result * job.head_dim, splat(totals[lane] if totals[lane] else 1)
            for i in range(0, width, LANES):
                prefetch(out + (_ROWS_AHEAD * job.num_heads * job.head_dim + i))
                write(out + i, load(sums + (i + lane) * LANES) / total, job.head_dim - i)


@helper
def _transpose_lines(lines: Any, count: int) -> None:
    for line in range(0, count, LANES):
        transpose(lines + line * LANES)


@Kernel
def _score(job: AttentionJob, item: int, scratch: Any) -> None:
    number, kv_head = divmod(job.num_tiles * job.num_kv_heads - 1 - item, job.num_kv_heads)
    table, row, position, length = read_tile(job, number)
    width, first_head, num_probes = job.width, kv_head * job.num_members, length // job.probe_stride
    logits, panels = scratch + 2 * SPAN * width, scratch + _panels_start(job)
    num_lanes, first_result = job.num_members * num_probes, (number * job.num_heads + first_head) * num_probes
    _start_panels(job, panels, first_head, row, num_probes)
    span, stop = SPAN if job.key_block == 1 else job.key_block, min(position + length, job.key_stop)
    for start in range(job.key_start, stop, span):
        count = min(span, stop - start)
        gather(job, scratch, np.int64(0), table, kv_head, start, count)
        fetch(job, table, kv_head, start + span, min(start + 2 * span, stop))
        for band in range(0, num_lanes, job.band * LANES):
            state = address_of(panels + band * (2 * width + 3))
            call(job.score_band, (state, address_of(logits), address_of(scratch), count))
            if start + count > position:
                call(job.mask_band, (state, address_of(logits), count, position - start, job.window))
            if job.key_block > 1:
                call(job.weigh_band, (state, address_of(logits), count, np.int64(0)))
            for first in range(band, min(band + job.band * LANES, num_lanes), LANES):
                lines, peaks = (
                    logits + (first - band) * SCORE_LINES,
                    panels + (first * (2 * width + 3) + 2 * width * LANES),
                )
                if job.key_block > 1:
                    store(lines, load(peaks) + log(load(peaks + LANES)))
                    store(peaks, splat(LOWEST))
                    store(peaks + LANES, splat(0))
                out = floats(job.out) + ((first_result + first) * job.max_blocks + start // job.key_block)
                for line in range(count if job.key_block == 1 else 1):
                    for lane in range(min(LANES, num_lanes - first)):
                        out[lane * job.max_blocks + line] = lines[line * LANES + lane]
