"""Linear layers: how a product is cut into work items that fit the caches. No cut changes a result."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.cpu import panels
from longwatch.kernels.cpu.buffers import empty
from longwatch.kernels.cpu.compiled_cache import has_feature
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.launch import helper
from longwatch.kernels.cpu.panels import INPUT_STEP, STRIP, Format, Panels, address_of_loop
from longwatch.kernels.cpu.pointwise import gate_row, gated_gelu, gated_silu
from longwatch.kernels.cpu.product import BLOCK, arithmetic_for
from longwatch.kernels.cpu.simd import LANES, address_of, call, floats, int32s, load
from longwatch.kernels.cpu.storage import BF16, write
from longwatch.kernels.routing import Routing
from longwatch.kernels.weight import Matrix

FEW_ROWS = 24  # up to here, unpacking a strip ahead of use costs more than it saves
# The words of depth that are multiplied at once. AVX-512's larger blocks can stream a strip from the second-level
# cache, and the others need it in the first. Few rows read each strip from memory, best from end to end.
DEPTH, FEW_ROWS_DEPTH = 768 if BLOCK.panels > 1 else 384, 4096
# AMD's AVX-512 processors, the only ones with both features, widen bfloat16 in pipes that the product leaves idle.
WIDENS_FREELY = has_feature("avx512f") and has_feature("sse4a")
ITEM_ROWS, ITEM_FEATURES = 64, 1536  # enough to spread the cost of fetching a strip, and of staging a row
ITEMS_PER_THREAD = 2  # but one for few rows, where each item begins by waiting for memory
PREFETCH_BYTES = 8192  # the hardware alone does not look far enough ahead


class LinearJob(NamedTuple):
    out: int
    x: int
    strips: int
    bias: int  # 0 for none
    inputs: int  # 0 for none
    starts: int  # 0 unless the weight is a stack of experts
    sources: int  # the row of x for each row of the result; 0 for the same
    num_experts: int
    as_gelu: int  # of a gated product
    # The rest depends only on shapes and the format.
    num_rows: int  # that are planned for one matrix
    item_rows: int
    num_strips: int
    strip_items: int  # how many items share some rows
    in_features: int
    out_features: int
    depth: int
    strip_bytes: int
    block_depth: int
    block_bytes: int  # of a strip
    left_stride: int
    pace: int  # 256 * the bytes of the weight for each byte that `multiply_strip` reads
    stage_inputs: int
    unpack_strip: int  # 0 to multiply by the weight where it lies
    multiply_strip: int


def pack_weight(weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Panels:
    if isinstance(weight, Tensor) and (dtype != torch.float32 or weight.dtype not in (torch.bfloat16, torch.float16)):
        weight = weight.to(dtype)
    return panels.pack(weight, bias, arithmetic_for(dtype))


def embed(token_ids: Tensor, weight: Panels) -> Tensor:
    return panels.rows_of(weight, token_ids).float().contiguous()


def linear(x: Tensor, weight: Panels) -> Tensor:
    out = _result(x, weight, weight.out_features)
    if x.shape[0]:
        _linear(*_dense_launch(out, x, weight))
    return out


def gated_linear(x: Tensor, weight: Panels, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """Where it can, an item gates its sums while they are in its core's cache, with the same bits."""
    num_rows, width = x.shape[0], weight.out_features // 2
    if num_rows <= FEW_ROWS or width % STRIP or gate not in (gated_silu, gated_gelu):
        return gate(linear(x, weight))
    out = _result(x, weight, width)
    job, num_items, work, num_scratch = _dense_launch(out, x, weight, as_gelu=gate is gated_gelu)
    item_floats = job.item_rows * (2 * STRIP * -(-width // STRIP // job.strip_items) + LANES)
    _gated_linear(job, num_items, work, item_floats + num_scratch)
    return out


def _result(x: Tensor, weight: Panels, width: int) -> Tensor:
    num_rows, in_features = x.shape
    assert x.dtype == torch.float32 and x.is_contiguous() and in_features == weight.in_features
    return empty(num_rows, width)


def _dense_launch(out: Tensor, x: Tensor, weight: Panels, as_gelu: bool = False) -> tuple[LinearJob, int, int, int]:
    """A kernel's arguments for a weight that is no stack of experts."""
    num_rows, in_features = x.shape
    shape = (num_rows, in_features, weight.out_features, weight.depth)
    fields, num_items, num_scratch = _plan(weight.format, *shape, torch.get_num_threads())
    job = LinearJob._make((*_addresses(out, x, weight.data, weight.bias, weight.inputs), 0, 0, 0, as_gelu, *fields))
    return job, num_items, num_rows * in_features * weight.out_features, num_scratch


def grouped_linear(x: Tensor, experts: Panels, routing: Routing, *, by_token: bool) -> Tensor:
    """The plan and the items suit any routing of this shape, so that a replay may route differently."""
    num_tokens, num_rows, num_experts = len(routing.rows), len(routing.tokens), len(experts.data)
    assert x.dtype == torch.float32 and x.is_contiguous() and len(routing.starts) == num_experts + 1
    assert x.shape == (num_tokens if by_token else num_rows, experts.in_features)
    out, most_experts = empty(num_rows, experts.out_features), min(num_experts, num_rows)
    if num_rows:
        busy_rows = min(num_tokens, 2 * -(-num_rows // num_experts))  # most rows are with experts above the mean
        shape = (busy_rows, experts.in_features, experts.out_features, experts.depth)
        fields, _, num_scratch = _plan(experts.format, *shape, torch.get_num_threads(), most_experts)
        operands = (out, x, experts.data, experts.bias, experts.inputs, routing.starts)
        job = LinearJob._make((*_addresses(*operands, routing.tokens if by_token else None), num_experts, 0, *fields))
        most_row_items = most_experts + (num_rows - most_experts) // job.item_rows
        _grouped_linear(job, most_row_items * job.strip_items, out.numel() * experts.in_features, num_scratch)
    return out


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


@lru_cache(maxsize=256)
def _plan(
    form: Format,
    num_rows: int,
    in_features: int,
    out_features: int,
    depth: int,
    num_threads: int,
    num_matrices: int = 1,
) -> tuple[tuple[int, ...], int, int]:
    """The last fields of a job, its number of items, and the floats of scratch that it needs."""
    # Rounding a quantised weight to bf16 costs too much to do it again for a second block of rows.
    few_rows = num_rows <= (BLOCK.rows if form.bits < 16 and form.word_depth == 2 else FEW_ROWS)
    read = form if few_rows or (form.kind == BF16 and WIDENS_FREELY) else form.as_words
    words, num_strips = FEW_ROWS_DEPTH if few_rows else DEPTH, -(-out_features // STRIP)
    block_depth = _even_part(depth, words * form.word_depth, max(INPUT_STEP, form.group_size))
    left_stride = 4 * (words + LANES)  # no multiple of a page, so that rows do not crowd into the same cache sets
    item_rows = _even_part(num_rows, ITEM_ROWS if read == form else _unpacking_rows(), BLOCK.rows)
    row_items = num_matrices * -(-num_rows // item_rows)
    num_items = max(row_items * -(-out_features // ITEM_FEATURES), num_threads * (1 if few_rows else ITEMS_PER_THREAD))
    strip_items = min(
        num_strips, _round_up(-(-num_items // row_items), num_threads // math.gcd(row_items, num_threads))
    )
    fields = (
        *(num_rows, item_rows, num_strips, strip_items, in_features, out_features),
        *(depth, form.strip_bytes(depth), block_depth, form.strip_bytes(block_depth), left_stride),
        256 * form.strip_bytes(block_depth) // read.strip_bytes(block_depth),
        address_of_loop(panels.stage_inputs, form.as_words),
        0 if read == form else address_of_loop(panels.unpack_strip, form),
        address_of_loop(panels.multiply_strip, read, few_rows, left_stride),
    )
    num_scratch = item_rows * (STRIP + left_stride // 4) + block_depth * (1 if read == form else 1 + STRIP)
    return fields, row_items * strip_items, num_scratch


@cache
def _unpacking_rows() -> int:
    """Rows share the cost of unpacking, so take as many as fit the second-level cache beside a strip and the sums."""
    try:
        cache_bytes = 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip("K\n"))
    except (OSError, ValueError):
        cache_bytes = 2**20
    return min(max(cache_bytes * 3 // 8 // (4 * DEPTH), ITEM_ROWS), 256)


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _even_part(count: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal parts of `count` that have at most `most` each."""
    return -(-count // (-(-count // most) * unit)) * unit


@Kernel
def _linear(job: LinearJob, item: int, scratch: Any) -> None:
    row_item, strip_item = divmod(item, job.strip_items)
    first_row = row_item * job.item_rows
    num_rows = min(job.item_rows, job.num_rows - first_row)
    multiply_item(job, 0, first_row, num_rows, strip_item, scratch)


@Kernel
def _gated_linear(job: LinearJob, item: int, scratch: Any) -> None:
    row_item, strip_item = divmod(item, job.strip_items)
    first_row, half = row_item * job.item_rows, job.num_strips // 2
    num_rows = min(job.item_rows, job.num_rows - first_row)
    first, stop = strip_item * half // job.strip_items, (strip_item + 1) * half // job.strip_items
    width = (stop - first) * STRIP
    stride = 2 * width + LANES
    for part in range(2):  # the gate's strips, and then those that it multiplies
        sums, rest = address_of(scratch + part * width), scratch + num_rows * stride
        strips = part * half
        _multiply(job, np.int64(0), first_row, num_rows, strips + first, strips + stop, sums, 4 * stride, rest)
    for row in range(num_rows):
        out = floats(job.out) + ((first_row + row) * half + first) * STRIP
        gate_row(out, scratch + row * stride, width, job.as_gelu, 1.0, 0.0)


@Kernel
def _grouped_linear(job: LinearJob, item: int, scratch: Any) -> None:
    """Each expert's rows are cut into even parts. The items that are left over do nothing."""
    part, strip_item = divmod(item, job.strip_items)
    for expert in range(job.num_experts):
        start = int32s(job.starts)[expert]
        count = int32s(job.starts)[expert + 1] - start
        num_parts = (count + job.item_rows - 1) // job.item_rows
        if 0 <= part < num_parts:
            first, stop = part * count // num_parts, (part + 1) * count // num_parts
            multiply_item(job, expert, start + first, stop - first, strip_item, scratch)
        part -= num_parts


@helper
def multiply_item(job: LinearJob, expert: int, first_row: int, num_rows: int, strip_item: int, scratch: Any) -> None:
    first, stop = strip_item * job.num_strips // job.strip_items, (strip_item + 1) * job.num_strips // job.strip_items
    out = job.out + 4 * (first_row * job.out_features + first * STRIP)
    _multiply(job, np.int64(expert), first_row, num_rows, first, stop, out, 4 * job.out_features, scratch)


@helper
def _multiply(
    job: LinearJob,
    expert: int,
    first_row: int,
    num_rows: int,
    first: int,
    stop: int,
    result: int,
    result_stride: int,
    scratch: Any,
) -> None:
    """Up to `item_rows` rows times the strips from `first` to `stop`. Rows are first staged as the product's words."""
    strips = job.strips + expert * job.num_strips * job.strip_bytes
    bias = job.bias + 4 * expert * job.num_strips * STRIP if job.bias else 0
    edge = address_of(scratch)  # for the sums of a strip that reaches past the last feature
    left = edge + job.item_rows * STRIP * 4
    gathered = left + job.item_rows * job.left_stride
    unpacked = gathered + job.block_depth * 4
    passes = (num_rows + BLOCK.rows - 1) // BLOCK.rows
    for start in range(0, job.depth, job.block_depth):
        depth = min(job.block_depth, job.depth - start)
        for row in range(num_rows):
            x = job.x + 4 * (int32s(job.sources)[first_row + row] if job.sources else first_row + row) * job.in_features
            if job.inputs:
                for i in range(depth):
                    source = int32s(job.inputs)[expert * job.depth + start + i]
                    floats(gathered)[i] = floats(x)[source] if source >= 0 else 0
            call(job.stage_inputs, (left + row * job.left_stride, gathered if job.inputs else x + 4 * start, depth))
        for number in range(first, stop):
            strip = strips + number * job.strip_bytes + start // job.block_depth * job.block_bytes
            out, width = result + 4 * (number - first) * STRIP, job.out_features - number * STRIP
            sums, stride = (out, result_stride) if width >= STRIP else (edge, 4 * STRIP)
            # Several passes over a strip have the time to fetch all of the next.
            ahead = strip + (PREFETCH_BYTES if passes == 1 else job.strip_bytes)
            if job.unpack_strip:
                call(job.unpack_strip, (unpacked, strip, depth))
                strip = unpacked
            call(job.multiply_strip, (sums, stride, left, num_rows, strip, depth, start, ahead, job.pace // passes))
            if start + depth == job.depth and (bias or width < STRIP):
                for row in range(num_rows):
                    for i in range(0, min(width, STRIP), LANES):
                        total = load(floats(sums + row * stride) + i)
                        if bias:
                            total = total + load(floats(bias) + (number * STRIP + i))
                        write(floats(out + row * result_stride) + i, total, width - i)
