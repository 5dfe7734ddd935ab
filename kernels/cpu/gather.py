"""What the attention kernels share: their job, and reading a few keys or values out of the paged cache."""

from typing import Any, NamedTuple

from torch import Tensor

from longwatch.kernels.cpu.launch import helper
from longwatch.kernels.cpu.pointwise import cache_fields, token_stride
from longwatch.kernels.cpu.simd import LANES, address_of, call, floats, int64s, prefetch
from longwatch.kernels.cpu.softmax import SPAN
from longwatch.kernels.cpu.storage import item_bytes
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV

NO_WINDOW = 2**30  # masks count in 32 bits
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
    window: int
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
    num_members: int = 0
    score_runs: int = 0
    weigh_runs: int = 0
    num_tiles: int = 0
    band: int = 0  # its number of panels
    team_size: int = 0  # the floats of its panels
    score_band: int = 0
    mask_band: int = 0
    weigh_band: int = 0
    copy_keys: int = 0
    copy_values: int = 0
    pair_rows: int = 0  # 0 in float32 arithmetic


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
        min(layout.window or NO_WINDOW, NO_WINDOW),
        -(-head_dim // LANES) * LANES,
        *cache_fields(kv),
        **rest,
    )


@helper
def read_tile(job: AttentionJob, number: int) -> tuple[int, int, int, int]:
    fields = int64s(job.tiles + number * 32)
    return fields[0], fields[1], fields[2], fields[3]


@helper
def first_key(job: AttentionJob, position: int) -> int:
    """The first that a query sees. The blocks of earlier ones may be gone, and so may their entries in the table."""
    return max(job.key_start, position - job.window + 1)


@helper
def find_run(job: AttentionJob, table: int, head: int, start: int, stop: int) -> tuple[int, int]:
    """The slot of position `start`, counted over all blocks and heads, and how many before `stop` lie with it."""
    entry, offset = divmod(start, job.block_size)
    slot = (int64s(job.block_tables)[table + entry] * job.num_kv_heads + head) * job.block_size + offset
    return slot, min(job.block_size - offset, stop - start)


@helper
def gather(job: AttentionJob, scratch: Any, place: int, table: int, head: int, start: int, count: int) -> None:
    """Copy `count` keys from position `start` to scratch, from its row `place` on. No other slot is read.

    Keys become words of the product. Values, if the job wants them, become floats in the SPAN rows after the keys'.
    """
    row_bytes, stop = job.head_dim * item_bytes(job.kind), start + count
    key_words = job.width // 2 if job.pair_rows else job.width
    while start < stop:
        slot, length = find_run(job, table, head, start, stop)
        keys, values = address_of(scratch + place * key_words), address_of(scratch + (SPAN + place) * job.width)
        call(job.copy_keys, (keys, job.keys + slot * row_bytes, job.key_scales + 4 * slot, length))
        if job.copy_values:
            call(job.copy_values, (values, job.values + slot * row_bytes, job.value_scales + 4 * slot, length))
        place, start = place + length, start + length


@helper
def fetch(job: AttentionJob, table: int, head: int, start: int, stop: int) -> None:
    """Ask for what `gather` will read at these positions, so that it arrives during other work."""
    row_bytes = job.head_dim * item_bytes(job.kind)
    while start < stop:
        slot, length = find_run(job, table, head, start, stop)
        for stored, scales in ((job.keys, job.key_scales), (job.values, job.value_scales)):
            if stored == job.keys or job.copy_values:
                for offset in range(slot * row_bytes, (slot + length) * row_bytes, 4 * LANES):
                    prefetch(floats(stored + offset))
                if scales:
                    prefetch(floats(scales) + slot)
        start += length
