"""Attention for single queries. The context is split at fixed positions, so that one sequence fills every thread."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from longwatch.kernels.cpu.gather import LOWEST, SPAN, AttentionJob, attention_job, gather, read_tile
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.product import product
from longwatch.kernels.cpu.simd import (
    LANES,
    address_of,
    exp,
    floats,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from longwatch.kernels.cpu.storage import read, write
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV

SPLIT = 8 * SPAN
MAX_PARTIAL_FLOATS = 2**20


def attend_singles(q: Tensor, kv: PagedKV, layout: Layout, scale: float, out: Tensor, log_sum: Tensor) -> None:
    tiles, (_, num_heads, head_dim) = layout.decode, q.shape
    num_keys = min(tiles.max_stop, layout.keys.stop) - layout.keys.start
    num_splits = max(-(-num_keys // SPLIT), 1)
    # A split's partial result is the weighted sum of values, the peak score and the total weight.
    partial_floats = num_heads * num_splits * (head_dim + 2 * LANES)
    batch = min(max(MAX_PARTIAL_FLOATS // partial_floats, 1), tiles.count)
    partials = q.new_empty(batch * partial_floats)
    results = {"out": out.data_ptr(), "log_sum": log_sum.data_ptr(), "partials": partials.data_ptr()}
    for first in range(0, tiles.count, batch):
        count = min(batch, tiles.count - first)
        job = attention_job(q, kv, layout, scale, tiles.table[first:], num_splits=num_splits, **results)
        num_scratch = SPAN * job.width + num_heads * (job.width + SPLIT)
        _attend_split(
            job, count * job.num_kv_heads * num_splits, 4 * count * num_keys * num_heads * head_dim, num_scratch
        )
        _merge_splits(job, count, count * partial_floats)


@Kernel
def _attend_split(job: AttentionJob, item: int, scratch: Any) -> None:
    rest, kv_head = divmod(item, job.num_kv_heads)
    number, split = divmod(rest, job.num_splits)
    table, row, position, _ = read_tile(job, number)
    start = job.key_start + split * SPLIT
    num_keys = min(SPLIT, min(position + 1, job.key_stop) - start)
    if num_keys <= 0:
        return
    width, group = job.width, job.num_heads // job.num_kv_heads
    vectors, queries = scratch, scratch + SPAN * width
    weights = queries + group * width
    for member in range(group):
        query = floats(job.q) + (row * job.q_stride + (kv_head * group + member) * job.head_dim)
        for i in range(0, width, LANES):
            store(queries + (member * width + i), read(query + i, job.head_dim - i) * splat(job.scale))

    for first in range(0, num_keys, SPAN):
        count = min(SPAN, num_keys - first)
        gather(job, vectors, job.keys, job.key_scales, table, kv_head, start + first, count)
        for member in range(group):
            query = queries + member * width
            for key in range(count):
                dot = splat(0)
                for i in range(0, width, LANES):
                    dot = fma(load(query + i), load(vectors + (key * width + i)), dot)
                weights[member * SPLIT + first + key] = lane_sum(dot)

    stride = job.num_splits * (width + 2)
    partials = floats(job.partials) + ((number * job.num_heads + kv_head * group) * stride + split * (width + 2))
    for member in range(group):
        scores = weights + member * SPLIT
        for key in range(num_keys, (num_keys + LANES - 1) // LANES * LANES):
            scores[key] = -math.inf
        peaks, totals = splat(LOWEST), splat(0)
        for key in range(0, num_keys, LANES):
            peaks = maximum(load(scores + key), peaks)
        peak = lane_max(peaks)
        for key in range(0, num_keys, LANES):
            weight = exp(load(scores + key) - splat(peak))
            store(scores + key, weight)
            totals = totals + weight
        partials[member * stride + width] = peak
        partials[member * stride + width + 1] = lane_sum(totals)

    for first in range(0, num_keys, SPAN):
        count = min(SPAN, num_keys - first)
        gather(job, vectors, job.values, job.value_scales, table, kv_head, start + first, count)
        for i in range(0, width, LANES):
            product(
                partials + i, stride, weights + first, SPLIT, 1, address_of(vectors + i), width, group, count, first > 0
            )


@Kernel
def _merge_splits(job: AttentionJob, number: int, scratch: Any) -> None:
    _, row, position, _ = read_tile(job, number)
    width, size = job.width, job.head_dim
    num_splits = (min(position + 1, job.key_stop) - job.key_start + SPLIT - 1) // SPLIT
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
