"""Quantised linear layers and experts. Weights are read packed, and widened on their way to the tensor cores."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from longwatch.kernels import reference
from longwatch.kernels.packed import PackedWeight
from longwatch.kernels.routing import Routing
from longwatch.kernels.triton.codes import decode
from longwatch.kernels.triton.plan import MIN_SIDE, ceil_div, power_of_two
from longwatch.kernels.triton.target import Target, target_of
from longwatch.kernels.weight import Weight

FEW_ROWS = 64  # up to here, reading the weights takes longer than multiplying by them


@dataclass(frozen=True)
class ProductSpec:
    """What a product is compiled for. A program computes `rows` x `columns` results, `depth` inputs at a time."""

    in_features: int
    row_stride: int  # of the weight's data
    bits: int  # 0 for a matrix that is not quantised
    group_size: int
    native_fp8: bool
    widen: bool  # multiply in float32, whatever the activations' type
    precision: str
    rows: int
    columns: int
    depth: int


def linear(x: Tensor, weight: Weight, target: Target | None = None) -> Tensor:
    if not isinstance(weight, PackedWeight):
        return reference.linear(x, weight)
    target = target or target_of(x.device)
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    out, spec = x.new_empty((len(x), weight.out_features)), product_spec(target, x, weight, len(x))
    target.launch(
        packed_product,
        ceil_div(len(x), spec.rows) * ceil_div(weight.out_features, spec.columns),
        *(out, x, weight.data, weight.scales, weight.zeros, weight.bias, len(x), weight.out_features, spec),
        **_launch_options(target, spec),
    )
    return out


def gated_linear(x: Tensor, weight: Weight, gate: Callable[[Tensor], Tensor]) -> Tensor:
    return gate(linear(x, weight))


def grouped_linear(
    x: Tensor, experts: Weight, routing: Routing, *, by_token: bool, target: Target | None = None
) -> Tensor:
    """Launches enough programs for any routing, since learning the real number would mean waiting for the device."""
    target, num_rows, num_experts = target or target_of(x.device), len(routing.tokens), len(experts.data)
    out, spec = x.new_empty((num_rows, experts.out_features)), product_spec(target, x, experts, num_rows // num_experts)
    parts = (experts.scales, experts.zeros, experts.order) if isinstance(experts, PackedWeight) else (None,) * 3
    most_experts = min(num_experts, num_rows)
    row_tiles = most_experts + (num_rows - most_experts) // spec.rows
    target.launch(
        grouped_product,
        row_tiles * ceil_div(experts.out_features, spec.columns),
        *(out, x.contiguous(), experts.data, *parts, experts.bias, routing.starts),
        *(routing.tokens if by_token else None, row_tiles, experts.out_features),
        *(num_experts, power_of_two(num_experts), spec),
        **_launch_options(target, spec),
    )
    return out


def product_spec(target: Target, x: Tensor, weight: Weight, num_rows: int) -> ProductSpec:
    """`num_rows` are expected for each matrix."""
    in_features = x.shape[1]
    bits, group_size = (weight.bits, weight.group_size) if isinstance(weight, PackedWeight) else (0, in_features)
    widen = x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and not target.bf16_products)
    if widen or target.arch < 80:  # these operands take many more registers
        rows, columns, depth = MIN_SIDE if num_rows <= FEW_ROWS else 32, 32, 32
    else:  # few rows get narrow tiles, so that enough programs share the reading
        rows, columns, depth = (MIN_SIDE, 32, 128) if num_rows <= FEW_ROWS else (128, 128, 64)
    if group_size < in_features:  # a turn that stays inside a group needs one scale a column
        depth = max(gcd(depth, group_size), 2 * MIN_SIDE)
    precision = "tf32x3" if widen and target.arch >= 80 else "ieee"
    stored = (in_features, weight.data.shape[-1], bits, group_size)
    return ProductSpec(*stored, target.native_fp8, widen, precision, rows, columns, depth)


def _launch_options(target: Target, spec: ProductSpec) -> dict[str, int]:
    return {"num_warps": 8 if spec.rows > FEW_ROWS else 4, "num_stages": 3 if target.arch >= 80 else 1}


@triton.jit(do_not_specialize=["num_rows"])
def packed_product(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    out_features: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """x [T, in] times a `PackedWeight`, into out [T, out]. Neighbouring programs read the same weights."""
    row_tiles = tl.cdiv(num_rows, spec.rows)
    rows = (tl.program_id(0) % row_tiles * spec.rows + tl.arange(0, spec.rows)).to(tl.int64)
    columns = tl.program_id(0) // row_tiles * spec.columns + tl.arange(0, spec.columns)
    x_rows = x + tl.minimum(rows, num_rows - 1) * spec.in_features
    sums = multiply_tile(x_rows, codes, scales, zeros, None, bias, 0, columns % out_features, out_features, spec)
    _store_tile(out, sums, rows, num_rows, columns, out_features)


@triton.jit(do_not_specialize=["row_tiles"])
def grouped_product(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    row_tiles: tl.tensor,
    out_features: tl.tensor,
    num_experts: tl.constexpr,
    padded_experts: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """A tile's rows are all one expert's. The programs that this routing leaves over do nothing."""
    tile, numbers = tl.program_id(0) % row_tiles, tl.arange(0, padded_experts)
    real = numbers < num_experts
    tiles = tl.cdiv(tl.load(starts + numbers + 1, real, 0) - tl.load(starts + numbers, real, 0), spec.rows)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    if expert < num_experts:
        first = tl.load(starts + expert) + (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * spec.rows
        rows, stop = (first + tl.arange(0, spec.rows)).to(tl.int64), tl.load(starts + expert + 1)
        columns = tl.program_id(0) // row_tiles * spec.columns + tl.arange(0, spec.columns)
        inputs = tl.minimum(rows, stop - 1)
        if sources is not None:
            inputs = tl.load(sources + inputs).to(tl.int64)
        x_rows, own = x + inputs * spec.in_features, columns % out_features
        sums = multiply_tile(x_rows, codes, scales, zeros, order, bias, expert, own, out_features, spec)
        _store_tile(out, sums, rows, stop, columns, out_features)


@triton.jit
def _store_tile(
    out: tl.tensor, sums: tl.tensor, rows: tl.tensor, stop: tl.tensor, columns: tl.tensor, out_features: tl.tensor
) -> None:
    inside = (rows < stop)[:, None] & (columns < out_features)[None, :]
    tl.store(out + rows[:, None] * out_features + columns[None, :], sums, inside)


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    out_features: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, columns]: the inputs that start at `x_rows`, times an expert's weights of those output features.

    The weights are the left operand, which the tensor cores take straight from the registers that widened them.
    """
    sums = tl.full([spec.columns, spec.rows], 0.0, tl.float32)  # `tl.zeros` of these does not compile in Triton 3.6
    code_rows = codes + (expert * out_features + columns.to(tl.int64))[:, None] * spec.row_stride
    first_group = expert * ((spec.in_features + spec.group_size - 1) // spec.group_size)
    for turn in range((spec.in_features + spec.depth - 1) // spec.depth):
        inputs = turn * spec.depth + tl.arange(0, spec.depth)
        sources = inputs
        if order is not None:
            sources = tl.load(order + expert * spec.in_features + inputs, inputs < spec.in_features, 0)
        x = tl.load(x_rows[None, :] + sources[:, None], inputs[:, None] < spec.in_features, 0.0)
        if spec.widen:
            x = x.to(tl.float32)
        if scales is None:
            weights = tl.load(code_rows + inputs[None, :], inputs[None, :] < spec.in_features, 0.0)
        else:
            places = turn * (spec.depth * spec.bits // 8) + tl.arange(0, spec.depth * spec.bits // 8)[None, :]
            tile = tl.load(code_rows + places, places < spec.row_stride, 0)
            if spec.bits == 4:
                tile = tl.interleave(tile & 15, tile >> 4)
            if spec.group_size % spec.depth == 0 or spec.group_size == spec.in_features:
                groups = turn * spec.depth // spec.group_size
            else:
                groups = tl.minimum(inputs, spec.in_features - 1)[None, :] // spec.group_size
            at = (first_group + groups) * out_features + columns[:, None]
            if zeros is None:
                steps = decode(tile, "fp8_e4m3", spec.native_fp8).to(tl.float32)
            else:
                steps = _to_float(tile) - _to_float(tl.load(zeros + at))
            weights = steps * tl.load(scales + at).to(tl.float32)
        sums = tl.dot(weights.to(x.dtype), x, sums, input_precision=spec.precision)
    if bias is not None:
        sums += tl.load(bias + expert * out_features + columns).to(tl.float32)[:, None]
    return tl.trans(sums)


@triton.jit
def _to_float(codes: tl.tensor) -> tl.tensor:
    """2**23 + code, by setting bits: a card converts integers at a fraction of the rate at which it subtracts."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
