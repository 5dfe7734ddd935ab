"""Reads and writes vectors in each type that weights, keys and values are stored in."""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from longwatch.kernels.cpu.launch import helper
from longwatch.kernels.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    constant,
    emit_load,
    emit_min,
    emit_store,
    instruction,
    vector,
)

F32, BF16, F16, E4M3, E5M2 = range(5)
KINDS = {
    torch.float32: F32,
    torch.bfloat16: BF16,
    torch.float16: F16,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
}

_BYTES, _SHORTS = (ir.VectorType(ir.IntType(bits), LANES) for bits in (8, 16))
_HALVES = ir.VectorType(ir.HalfType(), LANES)
STORED_AS = {F32: FLOATS, BF16: _SHORTS, F16: _SHORTS, E4M3: _BYTES, E5M2: _BYTES}
ITEM_BYTES = (4, 2, 2, 1, 1)
E4M3_SHORTFALL = 256.0


def emit_widen_bits(builder: Any, stored: Any, kind: int) -> Any:
    """To float32. e4m3 comes out E4M3_SHORTFALL times too small, which its scale can make up for at no cost."""
    if kind == F32:
        return stored
    shorts, halves, ints, wide = (
        ir.VectorType(like.element, stored.type.count) for like in (_SHORTS, _HALVES, INTS, FLOATS)
    )
    if kind == BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, ints), constant(ints, 16)), wide)
    if kind == E5M2:  # the high byte of a half
        stored = builder.shl(builder.zext(stored, shorts), constant(shorts, 8))
    if kind == E4M3:  # a half whose top exponent bit is clear
        stored = builder.shl(builder.sext(stored, shorts), constant(shorts, 7))
        stored = builder.and_(stored, constant(shorts, ~0x4000))
    return builder.fpext(builder.bitcast(stored, halves), wide)


def _emit_drop_bits(builder: Any, bits: Any, count: int) -> Any:
    """Shift right, rounding to nearest and ties to even."""
    odd = builder.and_(builder.lshr(bits, constant(INTS, count)), constant(INTS, 1))
    biased = builder.add(builder.add(bits, odd), constant(INTS, (1 << count - 1) - 1))
    return builder.lshr(biased, constant(INTS, count))


def emit_narrow(builder: Any, value: Any, kind: int) -> Any:
    bits = builder.bitcast(value, INTS)
    if kind == F32:
        return value
    if kind == F16:
        return builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
    if kind == BF16:
        return builder.trunc(_emit_drop_bits(builder, bits, 16), _SHORTS)
    mantissa, bias, largest = (3, 7, 448.0) if kind == E4M3 else (2, 15, 57344.0)
    size = builder.bitcast(builder.and_(bits, constant(INTS, 0x7FFFFFFF)), FLOATS)
    size = emit_min(builder, size, constant(FLOATS, largest))
    normal = _emit_drop_bits(builder, builder.bitcast(size, INTS), 23 - mantissa)
    normal = builder.sub(normal, constant(INTS, (127 - bias) << mantissa))
    # Adding a float whose last bit is worth the smallest subnormal leaves the code in the low bits.
    subnormal = builder.bitcast(builder.fadd(size, constant(FLOATS, 2.0 ** (24 - bias - mantissa))), INTS)
    code = builder.select(builder.fcmp_ordered("<", size, constant(FLOATS, 2.0 ** (1 - bias))), subnormal, normal)
    sign = builder.and_(builder.lshr(bits, constant(INTS, 24)), constant(INTS, 0x80))
    return builder.trunc(builder.or_(code, sign), _BYTES)


def _emit_for_kind(builder: Any, kind: Any, emit: Callable[[int], None]) -> None:
    if isinstance(kind, int):
        emit(kind)
        return
    for candidate in STORED_AS:
        with builder.if_then(builder.icmp_signed("==", kind, kind.type(candidate))):
            emit(candidate)


def _emit_write(builder: Any, address: Any, value: Any, count: Any, kind: Any = F32) -> None:
    def emit(kind: int) -> None:
        target, stored = builder.inttoptr(address, cgutils.voidptr_t), emit_narrow(builder, value, kind)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
            with whole:
                emit_store(builder, target, stored)
            with part:
                cgutils.raw_memcpy(builder, target, cgutils.alloca_once_value(builder, stored), count, ITEM_BYTES[kind])

    _emit_for_kind(builder, kind, emit)


# These touch at most `count` elements, so rows of any length are safe; missing lanes read as 0.
write_as = instruction(types.none(types.int64, vector, types.int64, types.int64))(_emit_write)


@instruction(vector(types.CPointer(types.float32), types.int64))
def read(builder: Any, source: Any, count: Any) -> Any:
    result, padded = (cgutils.alloca_once(builder, FLOATS) for _ in range(2))
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(emit_load(builder, source), result)
        with part:
            builder.store(constant(FLOATS, 0.0), padded)
            cgutils.raw_memcpy(builder, padded, source, count, ITEM_BYTES[F32])
            builder.store(builder.load(padded), result)
    return builder.load(result)


@instruction(types.none(types.CPointer(types.float32), vector, types.int64))
def write(builder: Any, target: Any, value: Any, count: Any) -> None:
    _emit_write(builder, builder.ptrtoint(target, count.type), value, count)


@helper
def item_bytes(kind: int) -> int:
    return 4 if kind == F32 else 2 if kind < E4M3 else 1
