"""Linear layers that read quantised weights packed, and widen a tile at a time on its way to the tensor cores."""

from dataclasses import dataclass
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from longwatch.kernels import reference
from longwatch.kernels.packed import PackedWeight
from longwatch.kernels.triton.codes import decode
from longwatch.kernels.triton.plan import MIN_SIDE, ceil_div
from longwatch.kernels.triton.target import Target, target_of
from longwatch.kernels.weight import Weight

FEW_ROWS = 64  # up to here, reading the weights takes longer than multiplying by them


@dataclass(frozen=True)
class ProductSpec:
    """What a product is compiled for. A program computes `rows` x `columns` results, `depth` inputs at a time."""

    in_features: int
    row_bytes: int
    bits: int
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
    out, spec = x.new_empty((len(x), weight.out_features)), product_spec(target, x, weight)
    target.launch(
        packed_product,
        ceil_div(len(x), spec.rows) * ceil_div(weight.out_features, spec.columns),
        *(out, x, weight.data, weight.scales, weight.zeros, weight.bias, len(x), weight.out_features, spec),
        num_warps=8 if spec.rows > FEW_ROWS else 4,
        num_stages=3 if target.arch >= 80 else 1,
    )
    return out


def product_spec(target: Target, x: Tensor, weight: PackedWeight) -> ProductSpec:
    widen = x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and not target.bf16_products)
    if widen or target.arch < 80:  # these operands take many more registers
        rows, columns, depth = MIN_SIDE if len(x) <= FEW_ROWS else 32, 32, 32
    else:  # few rows get narrow tiles, so that enough programs share the reading
        rows, columns, depth = (MIN_SIDE, 32, 128) if len(x) <= FEW_ROWS else (128, 128, 64)
    if weight.group_size < weight.in_features:  # a turn that stays inside a group needs one scale a column
        depth = max(gcd(depth, weight.group_size), 2 * MIN_SIDE)
    precision = "tf32x3" if widen and target.arch >= 80 else "ieee"
    stored = (weight.in_features, weight.data.shape[1], weight.bits, weight.group_size)
    return ProductSpec(*stored, target.native_fp8, widen, precision, rows, columns, depth)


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
    sums = multiply_tile(x_rows, codes, scales, zeros, columns % out_features, out_features, spec)
    if bias is not None:
        sums += tl.load(bias + columns % out_features).to(tl.float32)[None, :]
    inside = (rows < num_rows)[:, None] & (columns < out_features)[None, :]
    tl.store(out + rows[:, None] * out_features + columns[None, :], sums, inside)


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    columns: tl.tensor,
    out_features: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, columns]: the inputs that start at `x_rows`, times the weights of those output features.

    The weights are the left operand, which the tensor cores take straight from the registers that widened them.
    """
    sums = tl.zeros([spec.columns, spec.rows], tl.float32)
    code_rows = codes + columns.to(tl.int64)[:, None] * spec.row_bytes
    for turn in range((spec.in_features + spec.depth - 1) // spec.depth):
        inputs = turn * spec.depth + tl.arange(0, spec.depth)
        x = tl.load(x_rows[None, :] + inputs[:, None], inputs[:, None] < spec.in_features, 0.0)
        if spec.widen:
            x = x.to(tl.float32)
        places = turn * (spec.depth * spec.bits // 8) + tl.arange(0, spec.depth * spec.bits // 8)[None, :]
        tile = tl.load(code_rows + places, places < spec.row_bytes, 0)
        if spec.bits == 4:
            tile = tl.interleave(tile & 15, tile >> 4)
        if spec.group_size % spec.depth == 0 or spec.group_size == spec.in_features:
            groups = turn * spec.depth // spec.group_size
        else:
            groups = tl.minimum(inputs, spec.in_features - 1)[None, :] // spec.group_size
        at = groups * out_features + columns[:, None]
        if zeros is None:
            steps = decode(tile, "fp8_e4m3", spec.native_fp8).to(tl.float32)
        else:
            steps = _to_float(tile) - _to_float(tl.load(zeros + at))
        weights = (steps * tl.load(scales + at).to(tl.float32)).to(x.dtype)
        sums = tl.dot(weights, x, sums, input_precision=spec.precision)
    return tl.trans(sums)


@triton.jit
def _to_float(codes: tl.tensor) -> tl.tensor:
    """2**23 + code, by setting bits: a card converts integers at a fraction of the rate at which it subtracts."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
