"""Attention for tiles of queries, dense or sparse, and the probes that choose a sparse tile's keys.

A *panel* is 16 queries of one head, one a lane, stored as [D, 16]. Scores are then [keys, 16], so softmax runs down
the lanes and neither K nor V is ever transposed.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.cpu.gather import LOWEST, SPAN, AttentionJob, attention_job, gather, read_tile
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.launch import helper
from longwatch.kernels.cpu.product import product
from longwatch.kernels.cpu.simd import (
    LANES,
    address_of,
    exp,
    floats,
    fma,
    hide_first,
    int32s,
    load,
    maximum,
    splat,
    store,
)
from longwatch.kernels.layout import Layout, Tiles
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity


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
    if index:
        tensors = (index.blocks, index.num_blocks, index.columns, index.num_columns)
        assert index.key_block <= SPAN and all(t.dtype == torch.int32 and t.is_contiguous() for t in tensors)
        job = job._replace(
            key_block=index.key_block,
            blocks=index.blocks.data_ptr(),
            num_blocks=index.num_blocks.data_ptr(),
            max_blocks=index.blocks.shape[2],
            columns=index.columns.data_ptr(),
            num_columns=index.num_columns.data_ptr(),
            max_columns=index.columns.shape[2],
        )
    _launch(_attend, job, tiles, tiles.max_length)


def score_key_blocks(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, sparsity: Sparsity, scores: Tensor, *, first_block: int = 0
) -> None:
    assert sparsity.key_block <= SPAN and scores.is_contiguous()
    assert scores.shape[:3] == (layout.sparse.count, q.shape[1], sparsity.num_probes)
    out = scores.data_ptr() - first_block * scores.element_size()
    job = attention_job(q, kv, layout, scale, layout.sparse.table, out=out, max_blocks=scores.shape[3])
    job = job._replace(key_block=sparsity.key_block, probe_stride=sparsity.probe_stride)
    _launch(_score, job, layout.sparse, sparsity.num_probes)


def _launch(kernel: Kernel, job: AttentionJob, tiles: Tiles, num_queries: int) -> None:
    group, num_panels = job.num_heads // job.num_kv_heads, -(-num_queries // LANES)
    num_scratch = SPAN * (2 * job.width + LANES) + group * (num_panels * (2 * job.head_dim + 2) * LANES + 1)
    work = tiles.count * num_panels * LANES * tiles.max_stop * job.num_heads * job.head_dim
    kernel(job, tiles.count * job.num_kv_heads, work, num_scratch)


@Kernel
def _attend(job: AttentionJob, item: int, scratch: Any) -> None:
    """One tile and KV head: the heads of the group share each read of K and V."""
    number, kv_head = divmod(item, job.num_kv_heads)
    table, row, position, length = read_tile(job, number)
    size, group = job.head_dim, job.num_heads // job.num_kv_heads
    num_panels, panel_size = (length + LANES - 1) // LANES, (2 * size + 2) * LANES
    keys, values, panels = scratch, scratch + SPAN * job.width, scratch + SPAN * (2 * job.width + LANES)
    cursors = int32s(address_of(panels + group * num_panels * panel_size))
    for member in range(group):
        cursors[member] = 0
        for panel in range(num_panels):
            state = panels + (member * num_panels + panel) * panel_size
            _start_panel(job, state, kv_head * group + member, row + panel * LANES, 1, length - panel * LANES)

    span, stop = job.key_block if job.key_block else SPAN, min(position + length, job.key_stop)
    for start in range(job.key_start, stop, span):
        count, gathered = min(span, stop - start), False
        for member in range(group):
            if job.key_block:
                entry = number * job.num_heads + kv_head * group + member
                blocks, num_blocks = int32s(job.blocks + entry * job.max_blocks * 4), int32s(job.num_blocks)[entry]
                while cursors[member] < num_blocks and blocks[cursors[member]] * span < start:
                    cursors[member] += 1
                if cursors[member] == num_blocks or blocks[cursors[member]] * span != start:
                    continue
            if not gathered:
                gather(job, keys, job.keys, job.key_scales, table, kv_head, start, count)
                gather(job, values, job.values, job.value_scales, table, kv_head, start, count)
                gathered = True
            for panel in range(num_panels):
                state = panels + (member * num_panels + panel) * panel_size
                _update_panel(job, state, scratch, count, position + panel * LANES - start)

    for member in range(group):
        head, head_panels = kv_head * group + member, panels + member * num_panels * panel_size
        if job.max_columns:
            _attend_columns(job, number * job.num_heads + head, table, kv_head, head_panels, num_panels, scratch)
        for query in range(length):
            lane = head_panels + (query // LANES * panel_size + query % LANES)
            peak, total = lane[2 * size * LANES], lane[(2 * size + 1) * LANES]
            result = (row + query) * job.num_heads + head
            floats(job.log_sum)[result] = peak + math.log(total)
            for i in range(size):
                floats(job.out)[result * size + i] = lane[(size + i) * LANES] / total if total else 0


@helper
def _attend_columns(
    job: AttentionJob, entry: int, table: int, kv_head: int, panels: Any, num_panels: int, scratch: Any
) -> None:
    columns, num_columns = int32s(job.columns + entry * job.max_columns * 4), int32s(job.num_columns)[entry]
    count = 0
    for i in range(num_columns):
        column, one = np.int64(columns[i]), np.int64(1)  # one signature for `gather`, so it compiles once
        if job.key_start <= column < job.key_stop:
            gather(job, scratch + count * job.width, job.keys, job.key_scales, table, kv_head, column, one)
            gather(job, scratch + (SPAN + count) * job.width, job.values, job.value_scales, table, kv_head, column, one)
            count += 1
        if count == SPAN or (count and i == num_columns - 1):
            for panel in range(num_panels):  # columns lie before the tile, so every query sees them all
                _update_panel(job, panels + panel * (2 * job.head_dim + 2) * LANES, scratch, count, count)
            count = 0


@helper
def _start_panel(job: AttentionJob, state: Any, head: int, row: int, row_step: int, count: int) -> None:
    """A panel's state is its scaled queries [D], its weighted sums [D], its peak score and its total weight."""
    size = job.head_dim
    for i in range(2 * size + 2):
        store(state + i * LANES, splat(LOWEST if i == 2 * size else 0))
    for lane in range(min(count, LANES)):
        query = floats(job.q) + ((row + lane * row_step) * job.q_stride + head * size)
        for i in range(size):
            state[i * LANES + lane] = query[i] * job.scale


@helper
def _weigh_keys(job: AttentionJob, state: Any, scratch: Any, count: int, lead: int, lane_step: int) -> tuple[Any, Any]:
    """Turn gathered keys into weights exp(score - peak); return the new peak and the weights' sum.

    The query in lane i sees the keys up to number lead + i * lane_step.
    """
    weights = scratch + 2 * SPAN * job.width
    product(weights, LANES, scratch, job.width, 1, address_of(state), LANES, count, job.head_dim, False)
    for key in range(max(lead + 1, 0), count):
        store(weights + key * LANES, hide_first(load(weights + key * LANES), (key - lead + lane_step - 1) // lane_step))
    peak, total = load(state + 2 * job.head_dim * LANES), splat(0)
    for key in range(count):
        peak = maximum(load(weights + key * LANES), peak)
    for key in range(count):
        weight = exp(load(weights + key * LANES) - peak)
        store(weights + key * LANES, weight)
        total = total + weight
    return peak, total


@helper
def _update_panel(job: AttentionJob, state: Any, scratch: Any, count: int, lead: int) -> None:
    """One step of the running softmax, over the gathered keys and values."""
    count, size = min(count, lead + LANES), job.head_dim
    if count <= 0:
        return
    sums, peaks, totals = state + size * LANES, state + 2 * size * LANES, state + (2 * size + 1) * LANES
    peak, total = _weigh_keys(job, state, scratch, count, lead, np.int64(1))
    decay = exp(load(peaks) - peak)
    store(peaks, peak)
    store(totals, fma(load(totals), decay, total))
    for i in range(size):
        store(sums + i * LANES, load(sums + i * LANES) * decay)
    values, weights = scratch + SPAN * job.width, scratch + 2 * SPAN * job.width
    product(sums, LANES, values, 1, job.width, address_of(weights), LANES, size, count, True)


@Kernel
def _score(job: AttentionJob, item: int, scratch: Any) -> None:
    number, kv_head = divmod(item, job.num_kv_heads)
    table, row, position, length = read_tile(job, number)
    stride, group, num_probes = job.probe_stride, job.num_heads // job.num_kv_heads, length // job.probe_stride
    num_panels, panel_size = (num_probes + LANES - 1) // LANES, (2 * job.head_dim + 2) * LANES
    panels = scratch + SPAN * (2 * job.width + LANES)
    results = scratch + SPAN * job.width  # the values' place, unused here
    for slot in range(group * num_panels):
        head, first = kv_head * group + slot // num_panels, slot % num_panels * LANES
        _start_panel(job, panels + slot * panel_size, head, row + (first + 1) * stride - 1, stride, num_probes - first)
    span, stop = SPAN if job.key_block == 1 else job.key_block, min(position + length, job.key_stop)
    for start in range(job.key_start, stop, span):
        count = min(span, stop - start)
        gather(job, scratch, job.keys, job.key_scales, table, kv_head, start, count)
        for slot in range(group * num_panels):
            head, first = kv_head * group + slot // num_panels, slot % num_panels * LANES
            lead = position + (first + 1) * stride - 1 - start
            scores = floats(job.out) + (((number * job.num_heads + head) * num_probes + first) * job.max_blocks)
            if job.key_block == 1:
                logits, state = scratch + 2 * SPAN * job.width, address_of(panels + slot * panel_size)
                product(logits, LANES, scratch, job.width, 1, state, LANES, count, job.head_dim, False)
                for lane in range(min(LANES, num_probes - first)):
                    for key in range(min(count, lead + lane * stride + 1)):
                        scores[lane * job.max_blocks + start + key] = logits[key * LANES + lane]
                continue
            peak, total = _weigh_keys(job, panels + slot * panel_size, scratch, count, lead, stride)
            store(results, peak)
            store(results + LANES, total)
            for lane in range(min(LANES, num_probes - first)):
                scores[lane * job.max_blocks + start // job.key_block] = results[lane] + math.log(results[LANES + lane])
