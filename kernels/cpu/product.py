"""The one matrix product behind linear layers and attention: some rows times some panels, each one vector wide.

Each result is a single running sum in order of depth. It is therefore the same, bit for bit, whichever other rows
or lanes are computed beside it, and that keeps answers independent of the batch and the chunk size.

Operands are 32-bit *words*. In float32 arithmetic a word is one number. In bf16 arithmetic it is a pair of bfloat16
at two consecutive depths, the earlier in the low half. Sums are float32 in both.
"""

import warnings
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, c_int64
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from numba.core import cgutils

from longwatch.kernels.cpu.compiled_cache import address_of_function, has_feature
from longwatch.kernels.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    WORD,
    constant,
    emit_address,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
)
from longwatch.kernels.cpu.storage import BF16, emit_narrow


class Arithmetic(IntEnum):
    FLOAT32 = 0
    BF16 = 1  # AVX-512 BF16's instructions
    BF16_TWIN = 2  # the same layout and order in plain instructions, which any processor can test


class Block(NamedTuple):
    """The sums that stay in registers."""

    rows: int
    panels: int


# With its operands, a block nearly fills AVX-512's 32 registers, or AVX2's 16 half as wide, or Neon's 32 of a quarter.
BLOCK = Block(8, 3) if has_feature("avx512f") else Block(6, 1)


class Operands(NamedTuple):
    """out[row, panel] (+)= the sum over depth of left[row, depth] * right[depth, panel].

    Each is a 64-bit LLVM value or a Python integer. Strides count bytes, and `depth` counts words.
    """

    out: Any
    out_row_stride: Any
    out_panel_stride: Any
    left: Any
    left_row_stride: Any
    left_depth_stride: Any
    right: Any
    right_depth_stride: Any
    right_panel_stride: Any
    num_rows: Any
    num_panels: Any
    depth: Any
    accumulate: Any  # 0 or 1


Use = Callable[[Any, list[Any]], None]  # takes a depth, and each panel's vector of words there
Reader = Callable[[list[Any], Use], None]  # emits a loop over the depth of the panels with these numbers


def emit_product(
    builder: Any, arithmetic: Arithmetic, operands: Operands, read: Reader | None = None, block: Block = BLOCK
) -> None:
    """`read` stands in for `operands.right`, where panels are stored as something other than words."""
    values = Operands(*(WORD(value) if isinstance(value, int) else value for value in operands))
    read = read or partial(_read_words, builder, values)
    heights = [block.rows, *range(min(block.rows - 1, 4), 0, -1)]
    for panels in _each_group(builder, operands.num_panels, list(range(block.panels, 0, -1))):
        for rows in _each_group(builder, operands.num_rows, heights):
            _emit_block(builder, arithmetic, values, read, rows, panels)


def _each_group(builder: Any, count: Any, sizes: list[int]) -> Iterator[list[Any]]:
    """A loop for each size, over as many whole groups as remain. Yields a group's numbers from inside its loop."""
    done = WORD(0)
    for size in sizes:
        if isinstance(count, int):  # no code for sizes that do not occur
            num_groups, count = WORD(count // size), count % size
            if not num_groups.constant:
                continue
        else:
            num_groups, count = builder.udiv(count, WORD(size)), builder.urem(count, WORD(size))
        with cgutils.for_range(builder, num_groups) as group:
            first = builder.add(done, builder.mul(group.index, WORD(size)))
            yield [builder.add(first, WORD(member)) for member in range(size)]
        done = builder.add(done, builder.mul(num_groups, WORD(size)))


def _emit_block(
    builder: Any, arithmetic: Arithmetic, values: Operands, read: Reader, rows: list[Any], panels: list[Any]
) -> None:
    def each_sum() -> Iterator[tuple[Any, Any]]:
        for row, totals in zip(rows, sums, strict=True):
            for panel, total in zip(panels, totals, strict=True):
                steps = (row, values.out_row_stride), (panel, values.out_panel_stride)
                yield total, emit_address(builder, values.out, *steps)

    def use(depth: Any, vectors: list[Any]) -> None:
        for row, totals in zip(rows, sums, strict=True):
            word = emit_address(builder, values.left, (row, values.left_row_stride), (depth, values.left_depth_stride))
            factor = emit_splat(builder, emit_load(builder, word, FLOATS.element))
            for vector, total in zip(vectors, totals, strict=True):
                builder.store(emit_multiply_add(builder, arithmetic, factor, vector, builder.load(total)), total)

    sums = [[cgutils.alloca_once_value(builder, constant(FLOATS, 0.0)) for _ in panels] for _ in rows]
    with builder.if_then(cgutils.is_not_null(builder, values.accumulate)):
        for total, place in each_sum():
            builder.store(emit_load(builder, place), total)
    read(panels, use)
    for total, place in each_sum():
        emit_store(builder, place, builder.load(total))


def _read_words(builder: Any, values: Operands, panels: list[Any], use: Use) -> None:
    with cgutils.for_range(builder, values.depth) as depth:
        steps = [((panel, values.right_panel_stride), (depth.index, values.right_depth_stride)) for panel in panels]
        use(depth.index, [emit_load(builder, emit_address(builder, values.right, *step)) for step in steps])


def emit_multiply_add(builder: Any, arithmetic: Arithmetic, a: Any, b: Any, total: Any) -> Any:
    """total + a * b, for vectors of words. All three are typed as floats."""
    if arithmetic == Arithmetic.FLOAT32:
        return emit_fma(builder, a, b, total)
    if arithmetic == Arithmetic.BF16:
        return _emit_assembly(builder, "vdpbf16ps $2, $1, $0", "=v,v,v,0", a, b, total)
    (a_low, a_high), (b_low, b_high) = emit_unpair(builder, a), emit_unpair(builder, b)
    return emit_fma(builder, a_low, b_low, emit_fma(builder, a_high, b_high, total))


def emit_round(builder: Any, arithmetic: Arithmetic, a: Any, b: Any, *, interleave: bool) -> Any:
    """Two vectors of floats as one of bf16 words: a0 b0, a1 b1... if interleaved, and else a0 a1... b14 b15."""
    if arithmetic == Arithmetic.BF16:
        halves = _emit_assembly(builder, "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", a, b)
        halves = builder.bitcast(halves, ir.VectorType(ir.IntType(16), 2 * LANES))
    else:
        halves = emit_shuffle(builder, emit_narrow(builder, a, BF16), emit_narrow(builder, b, BF16), range(2 * LANES))
    if interleave:
        halves = emit_shuffle(builder, halves, halves, (i // 2 + i % 2 * LANES for i in range(2 * LANES)))
    return builder.bitcast(halves, FLOATS)


def _emit_assembly(builder: Any, text: str, constraints: str, *vectors: Any) -> Any:
    """It stays in the order written. Given LLVM's intrinsic, the scheduler hoists loads until the sums spill."""
    binding.initialize_native_asmparser()
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS] * len(vectors)), text, constraints, vectors, side_effect=True)


def emit_unpair(builder: Any, words: Any) -> list[Any]:
    """The low and the high halves of bf16 words, as floats."""
    bits = builder.bitcast(words, INTS)
    halves = builder.shl(bits, constant(INTS, 16)), builder.and_(bits, constant(INTS, ~0xFFFF))
    return [builder.bitcast(half, FLOATS) for half in halves]


def define_function(module: Any, name: str, num_arguments: int, emit: Callable[..., None]) -> None:
    """Add `emit(builder, *arguments)` as a C function of 64-bit integers."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * num_arguments), name)
    function.attributes.add("optsize")  # unrolling gains nothing here, and takes most of the time to compile
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()


def compile_function(name: str, num_arguments: int, emit: Callable[..., None]) -> int:
    """The address of such a function. `name` must tell it from every other variant."""
    return address_of_function(name, lambda module: define_function(module, name, num_arguments, emit))


def arithmetic_for(dtype: torch.dtype) -> Arithmetic:
    """Of the products of a model in `dtype`. Without the instructions, bf16 arithmetic would only be slower."""
    return Arithmetic.BF16 if dtype == torch.bfloat16 and has_bf16() and _bf16_agrees() else Arithmetic.FLOAT32


def has_bf16() -> bool:
    return has_feature("avx512bf16")


@cache
def _bf16_agrees() -> bool:
    """Few machines can test the instructions, so each checks them against the twin before it relies on them."""
    inputs = torch.randn(64, 4, LANES, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    native, twin = (_sample(arithmetic, inputs) for arithmetic in (Arithmetic.BF16, Arithmetic.BF16_TWIN))
    # Processors may round between the two halves of a pair differently.
    if not (agrees := torch.allclose(native, twin, rtol=0, atol=1e-4)):
        warnings.warn(
            "This processor's bfloat16 instructions gave wrong results in a self-check, so Longwatch multiplies in "
            "float32 instead. Answers are right, but prefill is slower.",
            RuntimeWarning,
            stacklevel=2,
        )
    return agrees


def _sample(arithmetic: Arithmetic, inputs: torch.Tensor) -> torch.Tensor:
    """Round inputs [depth, 4, LANES] to two operands, and multiply one row by one panel."""

    def emit(builder: Any, out: Any, source: Any, words: Any, depth: Any) -> None:
        line = 4 * LANES
        with cgutils.for_range(builder, builder.add(depth, depth)) as pair:
            a, b = (
                emit_load(builder, emit_address(builder, source, (pair.index, 2 * line), (i, line))) for i in (0, 1)
            )
            rounded = emit_round(builder, arithmetic, a, b, interleave=True)
            emit_store(builder, emit_address(builder, words, (pair.index, line)), rounded)
        right = builder.add(words, WORD(line))
        emit_product(builder, arithmetic, Operands(out, 0, 0, words, 0, 2 * line, right, 2 * line, 0, 1, 1, depth, 0))

    out, words = inputs.new_empty(LANES), inputs.new_empty(len(inputs), 2, LANES)
    function = CFUNCTYPE(None, *[c_int64] * 4)(compile_function(f"sample_{arithmetic.name}", 4, emit))
    function(out.data_ptr(), inputs.data_ptr(), words.data_ptr(), len(inputs))
    return out
