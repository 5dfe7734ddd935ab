"""The one matrix product behind linear layers and attention: some rows times a panel that is one vector wide.

Each result is a single running sum in order of depth. It is therefore the same, bit for bit, whichever other rows
or lanes are computed beside it, and that keeps answers independent of the batch and the chunk size.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from longwatch.kernels.cpu.simd import (
    FLOATS,
    constant,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    pointer,
)
from longwatch.kernels.cpu.storage import BF16, F16, F32, ITEM_BYTES, emit_read_weights

# 16-bit panels are weights that stream from memory. The hardware alone does not look far enough ahead.
PREFETCH_BYTES = 2048


def _define(kind: int) -> Any:
    @intrinsic
    def product(
        _: Any,
        out: Any,
        out_stride: Any,
        left: Any,
        row_stride: Any,
        depth_stride: Any,
        panel: Any,
        panel_stride: Any,
        num_rows: Any,
        depth: Any,
        accumulate: Any,
    ) -> Any:
        """out[row] (+)= sum over d of left[row * row_stride + d * depth_stride] * panel[d]. Strides count elements."""
        number = types.int64
        signature = types.none(pointer, number, pointer, number, number, number, number, number, number, types.boolean)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            # As many rows at once as leave a few registers for the operands.
            widest = [12] if "+avx512f" in context.codegen().magic_tuple()[2] else []
            done = ir.IntType(64)(0)
            for group in [*widest, 6, 4, 3, 2, 1]:
                done = _emit_row_groups(builder, kind, group, done, *values)
            return context.get_dummy_value()

        return signature, generate

    return product


def _emit_row_groups(builder: Any, kind: int, group: int, first_row: Any, *arguments: Any) -> Any:
    """Do as many whole groups of rows as remain, and return the next row."""
    out, out_stride, left, row_stride, depth_stride, panel, panel_stride, num_rows, depth, accumulate = arguments
    number = first_row.type
    num_groups = builder.udiv(builder.sub(num_rows, first_row), number(group))
    panel_stride_bytes = builder.mul(panel_stride, number(ITEM_BYTES[kind]))
    with cgutils.for_range(builder, num_groups) as groups:
        start = builder.add(first_row, builder.mul(groups.index, number(group)))
        rows = [builder.add(start, number(row)) for row in range(group)]
        targets = [builder.gep(out, [builder.mul(row, out_stride)]) for row in rows]
        sources = [builder.gep(left, [builder.mul(row, row_stride)]) for row in rows]
        sums = [cgutils.alloca_once_value(builder, constant(FLOATS, 0.0)) for _ in rows]
        with builder.if_then(accumulate):
            for total, target in zip(sums, targets, strict=True):
                builder.store(emit_load(builder, target), total)
        with cgutils.for_range(builder, depth) as step:
            address = builder.inttoptr(
                builder.add(panel, builder.mul(step.index, panel_stride_bytes)), cgutils.voidptr_t
            )
            if kind != F32:
                emit_prefetch(builder, builder.gep(address, [number(PREFETCH_BYTES)]))
            right = emit_read_weights(builder, address, kind)
            offset = builder.mul(step.index, depth_stride)
            for total, source in zip(sums, sources, strict=True):
                factor = emit_splat(builder, builder.load(builder.gep(source, [offset])))
                builder.store(emit_fma(builder, factor, right, builder.load(total)), total)
        for total, target in zip(sums, targets, strict=True):
            emit_store(builder, target, builder.load(total))
    return builder.add(first_row, builder.mul(num_groups, number(group)))


product = _define(F32)
product_bf16 = _define(BF16)
product_f16 = _define(F16)
