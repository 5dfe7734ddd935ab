"""What the attention kernels share: their job, and reading a few keys or values out of the paged cache."""

from typing import Any, NamedTuple

from torch import Tensor

from longwatch.kernels.cpu.jit import helper
from longwatch.kernels.cpu.pointwise import cache_fields, token_stride
from longwatch.kernels.cpu.simd import LANES, floats, int64s, splat, store
from longwatch.kernels.cpu.storage import item_bytes, read_as
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV

SPAN = 64  # keys handled at once: they and their values, widened to float32, stay in the first-level cache
LOWEST = -1e30  # stands for -inf in a running maximum, where -inf minus itself would be NaN


class AttentionJob(NamedTuple):
    q: int
    q_stride: int
    num_heads: int
    scale: float
    tiles: int
    block_tables: int
    key_start: int
    key_stop: int
    width: int  # of a gathered vector: the head size, padded with zeros to whole lanes
    keys: int
    values: int
    key_scales: int
    value_scales: int
    kind: int
    num_kv_heads: int
    block_size: int
    head_dim: int
    # The rest is set by the kernels that need it.
    out: int = 0
    log_sum: int = 0
    key_block: int = 0
    blocks: int = 0
    num_blocks: int = 0
    max_blocks: int = 0
    columns: int = 0
    num_columns: int = 0
    max_columns: int = 0
    probe_stride: int = 0
    partials: int = 0
    num_splits: int = 0


def attention_job(q: Tensor, kv: PagedKV, layout: Layout, scale: float, tiles: Tensor, **rest: int) -> AttentionJob:
    _, num_heads, head_dim = q.shape
    assert head_dim == kv.keys.shape[3] and num_heads % kv.num_kv_heads == 0
    return AttentionJob(
        q.data_ptr(),
        token_stride(q),
        num_heads,
        float(scale),
        tiles.data_ptr(),
        layout.block_tables.data_ptr(),
        layout.keys.start,
        layout.keys.stop,
        -(-head_dim // LANES) * LANES,
        *cache_fields(kv),
        **rest,
    )


@helper
def read_tile(job: AttentionJob, number: int) -> tuple[int, int, int, int]:
    fields = int64s(job.tiles + number * 32)
    return fields[0], fields[1], fields[2], fields[3]


@helper
def gather(
    job: AttentionJob, out: Any, stored: int, scales: int, table: int, head: int, start: int, count: int
) -> None:
    """Widen the vectors at `count` positions from `start` into out [count, width]. No other slot is read."""
    size = item_bytes(job.kind)
    entry, offset = divmod(start, job.block_size)
    for row in range(count):
        if offset == job.block_size:
            entry, offset = entry + 1, 0
        number = (int64s(job.block_tables)[table + entry] * job.num_kv_heads + head) * job.block_size + offset
        scale = splat(floats(scales)[number]) if scales else splat(1)
        source = stored + number * job.head_dim * size
        for i in range(0, job.head_dim, LANES):
            store(out + (row * job.width + i), read_as(source + i * size, job.head_dim - i, job.kind) * scale)
        offset += 1
