"""Attention for single queries. The context is split at fixed positions, so that one sequence fills every thread."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from longwatch.kernels.cpu.buffers import empty
from longwatch.kernels.cpu.gather import LOWEST, AttentionJob, attention_job, find_run, first_key, read_tile
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.launch import helper
from longwatch.kernels.cpu.pointwise import cache_kind
from longwatch.kernels.cpu.scan import BUNDLE, MAX_RUN, RUNS_AHEAD, Shape, address_of_loop, score_runs, weigh_runs
from longwatch.kernels.cpu.simd import LANES, address_of, call, exp, floats, fma, int64s, load, maximum, splat, store
from longwatch.kernels.cpu.storage import item_bytes, read, write
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV

SPLIT = 256
MAX_PARTIAL_FLOATS = 2**20


def attend_singles(q: Tensor, kv: PagedKV, layout: Layout, scale: float, out: Tensor, log_sum: Tensor) -> None:
    tiles, (_, num_heads, head_dim) = layout.decode, q.shape
    num_keys = min(min(tiles.max_stop, layout.keys.stop) - layout.keys.start, layout.window or tiles.max_stop)
    num_splits = max(-(-num_keys // SPLIT), 1)
    # A split's partial result is the weighted sum of values, the peak score and the total weight.
    partial_floats = num_heads * num_splits * (head_dim + 2 * LANES)
    batch = min(max(MAX_PARTIAL_FLOATS // partial_floats, 1), tiles.count)
    partials = empty(batch * partial_floats)
    group = num_heads // kv.num_kv_heads
    num_members = -(-group // -(-group // BUNDLE))  # the fewest bundles, of equal size
    shape = Shape(cache_kind(kv), head_dim, num_members)
    fields = {
        "out": out.data_ptr(),
        "log_sum": log_sum.data_ptr(),
        "partials": partials.data_ptr(),
        "num_splits": num_splits,
        "num_members": shape.num_members,
        "score_runs": address_of_loop(score_runs, shape),
        "weigh_runs": address_of_loop(weigh_runs, shape),
    }
    for first in range(0, tiles.count, batch):
        count = min(batch, tiles.count - first)
        job = attention_job(q, kv, layout, scale, tiles.table[first:], **fields)
        num_scratch = BUNDLE * (job.width + SPLIT) + 3 * LANES + 6 * (2 * SPLIT + RUNS_AHEAD)
        work = 4 * count * num_keys * num_heads * head_dim
        _attend_split(job, count * job.num_kv_heads * num_splits, work, num_scratch)
        _merge_splits(job, count, count * partial_floats)


@Kernel
def _attend_split(job: AttentionJob, item: int, scratch: Any) -> None:
    rest, kv_head = divmod(item, job.num_kv_heads)
    number, split = divmod(rest, job.num_splits)
    table, row, position, _ = read_tile(job, number)
    start = first_key(job, position) + split * SPLIT
    num_keys = min(SPLIT, min(position + 1, job.key_stop) - start)
    if num_keys <= 0:
        return
    width, group = job.width, job.num_heads // job.num_kv_heads
    vectors, scores = scratch, scratch + BUNDLE * width  # the vectors are first the queries, and then the sums
    peaks = scores + (BUNDLE * SPLIT + LANES)
    totals, runs = peaks + LANES, address_of(peaks + 2 * LANES)
    num_runs = _list_runs(job, int64s(runs), table, kv_head, start, start + num_keys)
    for first in range(0, group, job.num_members):
        first_head = kv_head * group + min(first, group - job.num_members)  # the last bundle may repeat a head
        for member in range(job.num_members):
            query = floats(job.q) + (row * job.q_stride + (first_head + member) * job.head_dim)
            for i in range(0, width, LANES):
                store(vectors + (member * width + i), read(query + i, job.head_dim - i) * splat(job.scale))
        call(job.score_runs, (runs, num_runs, address_of(scores), address_of(vectors)))
        _exponentiate(scores, num_keys * BUNDLE, peaks, totals)
        for i in range(0, job.num_members * width, LANES):
            store(vectors + i, splat(0))
        call(job.weigh_runs, (runs + 24 * num_runs, num_runs, address_of(scores), address_of(vectors)))
        for member in range(job.num_members):
            result = (number * job.num_heads + first_head + member) * job.num_splits + split
            partial = floats(job.partials) + result * (width + 2)
            for i in range(0, width, LANES):
                store(partial + i, load(vectors + (member * width + i)))
            partial[width], partial[width + 1] = peaks[member], totals[member]


@helper
def _list_runs(job: AttentionJob, runs: Any, table: int, kv_head: int, start: int, stop: int) -> int:
    """List the runs of keys and then those of values, so that looking ahead passes from one to the other."""
    row_bytes, word = job.head_dim * item_bytes(job.kind), 0
    for stored, scales in ((job.keys, job.key_scales), (job.values, job.value_scales)):
        position = start
        while position < stop:
            slot, count = find_run(job, table, kv_head, position, min(stop, position + MAX_RUN))
            runs[word], runs[word + 1], runs[word + 2] = stored + slot * row_bytes, scales + 4 * slot, count
            position, word = position + count, word + 3
    for padding in range(word, word + 3 * RUNS_AHEAD):
        runs[padding] = runs[padding - 3]
    return word // 6


@helper
def _exponentiate(scores: Any, count: int, peaks: Any, totals: Any) -> None:
    """Turn `count` scores of a bundle into exp(score - peak), and note each member's peak and total."""
    for i in range(count, (count + LANES - 1) // LANES * LANES):
        scores[i] = -math.inf
    peak, total = splat(LOWEST), splat(0)
    for i in range(0, count, LANES):
        peak = maximum(load(scores + i), peak)
    store(peaks, peak)
    for lane in range(BUNDLE, LANES):
        peaks[lane % BUNDLE] = max(peaks[lane % BUNDLE], peaks[lane])
    for lane in range(BUNDLE, LANES):
        peaks[lane] = peaks[lane % BUNDLE]
    peak = load(peaks)
    for i in range(0, count, LANES):
        weight = exp(load(scores + i) - peak)
        store(scores + i, weight)
        total = total + weight
    store(totals, total)
    for lane in range(BUNDLE, LANES):
        totals[lane % BUNDLE] += totals[lane]


@Kernel
def _merge_splits(job: AttentionJob, number: int, scratch: Any) -> None:
    _, row, position, _ = read_tile(job, number)
    width, size = job.width, job.head_dim
    num_splits = (min(position + 1, job.key_stop) - first_key(job, position) + SPLIT - 1) // SPLIT
    for head in range(job.num_heads):
        partials = floats(job.partials) + (number * job.num_heads + head) * job.num_splits * (width + 2)
        peak, total = np.float32(LOWEST), 0.0
        for split in range(num_splits):
            peak = max(peak, partials[split * (width + 2) + width])
        for split in range(num_splits):
            tail = partials + (split * (width + 2) + width)
            tail[0] = math.exp(tail[0] - peak)  # from here on, the split's weight
            total += tail[0] * tail[1]
        result = row * job.num_heads + head
        floats(job.log_sum)[result] = peak + math.log(total)
        for i in range(0, size, LANES):
            sums = splat(0)
            for split in range(num_splits):
                partial = partials + split * (width + 2)
                sums = fma(load(partial + i), splat(partial[width] / total), sums)
            write(floats(job.out) + (result * size + i), sums, size - i)
