"""How weights lie in memory for the product, and the loops that read them. A weight format is a way to read a panel.

A *strip* is the panels of one register block, side by side, so that a product reads its weights front to back. Along
the depth it is a row of *groups*: each has its lanes' scales and zeros, if it is quantised, and then its lines. A
*line* holds every lane at one depth, or at as many as share 32 bits: two in bfloat16, eight in int4.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor
from torch.nn import functional

from longwatch.kernels.cpu.product import (
    BLOCK,
    Arithmetic,
    Operands,
    Use,
    compile_function,
    emit_product,
    emit_round,
    emit_unpair,
)
from longwatch.kernels.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    WORD,
    constant,
    emit_address,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
)
from longwatch.kernels.cpu.storage import BF16, E4M3, E4M3_SHORTFALL, F32, ITEM_BYTES, KINDS, STORED_AS, emit_widen_bits
from longwatch.kernels.weight import IntMatrix, Matrix, QuantisedMatrix, Weight

STRIP = BLOCK.panels * LANES  # output features
INT4, INT8 = -4, -8  # beside the kinds of `storage`
GROUP_SIZES = (128, 64, 32, 16, 8)
INPUT_STEP = 2 * LANES  # inputs are staged so many at a time
_CACHE_LINE_BYTES = 64


class Format(NamedTuple):
    """All that a weight's loops are compiled for."""

    arithmetic: Arithmetic
    kind: int
    group_size: int = 2
    scale_kind: int = F32

    @property
    def bits(self) -> int:
        return -self.kind if self.has_zeros else 8 * ITEM_BYTES[self.kind]

    @property
    def has_zeros(self) -> bool:
        return self.kind in (INT4, INT8)

    @property
    def header_bytes(self) -> int:
        return STRIP * (ITEM_BYTES[self.scale_kind] + self.has_zeros) if self.bits < 16 else 0

    @property
    def word_depth(self) -> int:
        return 1 if self.arithmetic == Arithmetic.FLOAT32 else 2

    @property
    def as_words(self) -> "Format":
        """The format that the arithmetic takes as it is."""
        return Format(self.arithmetic, F32 if self.word_depth == 1 else BF16)

    def strip_bytes(self, depth: int) -> int:
        return depth // self.group_size * self.header_bytes + depth * STRIP * self.bits // 8


@dataclass(frozen=True)
class Panels(Weight):
    """`data` is [strips, ...]."""

    format: Format
    in_features: int
    depth: int  # as stored, with padding
    inputs: Tensor | None  # int32 [depth]: the input at each depth, or -1 for none. None if they are simply in order

    def with_permutation(self) -> "Panels":
        return replace(self, inputs=torch.arange(self.depth, dtype=torch.int32)) if self.inputs is None else self


def pack(matrix: Matrix, bias: Tensor | None, arithmetic: Arithmetic) -> Panels:
    if isinstance(matrix, Tensor):
        in_features, form = matrix.shape[1], Format(arithmetic, KINDS[matrix.dtype])
        inputs = functional.pad(torch.arange(in_features), (0, in_features % 2), value=-1)
        data = _strips(functional.pad(matrix, (0, 1)) if in_features % 2 else matrix, 2 if form.kind == BF16 else 1)
    else:
        in_features = matrix.codes.shape[1]
        data, form, inputs = _pack_quantised(matrix, arithmetic)
    if bias is not None:
        bias = functional.pad(bias.float(), (0, -len(matrix) % STRIP))
    in_order = in_features % INPUT_STEP == 0 and torch.equal(inputs, torch.arange(in_features))
    return Panels(data, bias, len(matrix), form, in_features, len(inputs), None if in_order else inputs.int())


def _strips(matrix: Tensor, line_depth: int) -> Tensor:
    """[out, depth] -> [strips, lines, STRIP, line_depth]."""
    lines, (whole, rest) = matrix.unflatten(1, (-1, line_depth)), divmod(len(matrix), STRIP)
    strips = matrix.new_empty(whole + bool(rest), lines.shape[1], STRIP, line_depth)
    rows = strips.transpose(1, 2)
    rows[:whole] = lines[: whole * STRIP].unflatten(0, (whole, STRIP))
    if rest:
        rows[whole] = functional.pad(lines[-rest:], (0, 0, 0, 0, 0, STRIP - rest))
    return strips


def _pack_quantised(matrix: QuantisedMatrix, arithmetic: Arithmetic) -> tuple[Tensor, Format, Tensor]:
    """Groups of any size are cut into stored groups of one size, and the last piece of each is padded."""
    kind = -matrix.bits if isinstance(matrix, IntMatrix) else E4M3
    groups = torch.arange(matrix.codes.shape[1]).split(matrix.group_size)
    form = min(
        (Format(arithmetic, kind, size, KINDS[matrix.scales.dtype]) for size in GROUP_SIZES),
        key=lambda form: form.strip_bytes(sum(len(group) + -len(group) % form.group_size for group in groups)),
    )
    columns = torch.cat([functional.pad(group, (0, -len(group) % form.group_size), value=-1) for group in groups])
    codes = matrix.codes if len(columns) == matrix.codes.shape[1] else matrix.codes[:, columns]
    owners = columns[:: form.group_size] // matrix.group_size
    parts = [_strips(matrix.scales[:, owners], 1)]
    if isinstance(matrix, IntMatrix):
        parts.append(_strips(matrix.zeros[:, owners], 1))
        if matrix.order is not None:
            columns = matrix.order[columns].where(columns >= 0, -1)
    parts.append(_strips(codes[:, ::2] | codes[:, 1::2] << 4, 4) if kind == INT4 else _strips(codes, 1))
    data = torch.cat([part.view(torch.uint8).view(len(part), len(owners), -1) for part in parts], 2)
    return data, form, columns


def rows_of(weight: Panels, numbers: Tensor) -> Tensor:
    """Those rows of a matrix that is not quantised."""
    words = weight.data.view(torch.int32) if weight.format.kind == BF16 else weight.data  # half as many to gather
    strips, places = divmod(numbers.numpy(), STRIP)  # NumPy indexes a few rows in a fraction of torch's time
    rows = torch.from_numpy(words.numpy()[strips, :, places])
    return rows.flatten(1).view(weight.data.dtype)[:, : weight.in_features]


@cache
def address_of_loop(loop: Callable[..., None], form: Format, *settings: int) -> int:
    """One of the three loops below as a C function, whose arguments are those after `form` and the settings."""
    name = "_".join(map(str, [loop.__name__, *form, *settings])).replace("-", "i")
    num_arguments = loop.__code__.co_argcount - 2 - len(settings)
    return compile_function(name, num_arguments, lambda builder, *values: loop(builder, form, *settings, *values))


def stage_inputs(builder: Any, form: Format, out: Any, x: Any, count: Any) -> None:
    """Copy floats as the arithmetic's words. `count` is rounded up to INPUT_STEP."""
    with cgutils.for_range_slice(builder, WORD(0), count, WORD(INPUT_STEP)) as (start, _):
        values = [emit_load(builder, emit_address(builder, x, (start, 4), (i, 4 * LANES))) for i in (0, 1)]
        if form.word_depth == 2:
            values = [emit_round(builder, form.arithmetic, *values, interleave=False)]
        for i, words in enumerate(values):
            emit_store(builder, emit_address(builder, out, (start, 4 // form.word_depth), (i, 4 * LANES)), words)


def unpack_strip(builder: Any, form: Format, out: Any, strip: Any, depth: Any) -> None:
    """Write a strip in the format `as_words`: the very words that `multiply_strip` makes in registers."""

    def use(line: Any, vectors: list[Any]) -> None:
        for panel, words in enumerate(vectors):
            emit_store(builder, emit_address(builder, out, (line, 4 * STRIP), (panel, 4 * LANES)), words)

    _read_strip(builder, form, strip, depth, lambda _: None, range(BLOCK.panels), use)


def multiply_strip(
    builder: Any,
    form: Format,
    few_rows: bool,
    left_stride: int,
    out: Any,
    out_stride: Any,
    left: Any,
    num_rows: Any,
    strip: Any,
    depth: Any,
    accumulate: Any,
    ahead: Any,
    pace: Any,
) -> None:
    """Meanwhile ask for the memory from `ahead` on, `pace` / 256 bytes for each byte read, so that it never idles."""
    cursor = cgutils.alloca_once_value(builder, builder.shl(ahead, WORD(8)))

    def fetch(num_bytes: int) -> None:
        place = builder.load(cursor)
        for offset in range(0, num_bytes if few_rows else 1, _CACHE_LINE_BYTES):
            emit_prefetch(builder, emit_address(builder, builder.lshr(place, WORD(8)), (offset, 1)))
        builder.store(builder.add(place, builder.mul(pace, WORD(num_bytes))), cursor)

    operands = Operands(
        out, out_stride, 4 * LANES, left, left_stride, 4, 0, 0, 0, num_rows, BLOCK.panels, 0, accumulate
    )
    emit_product(builder, form.arithmetic, operands, partial(_read_strip, builder, form, strip, depth, fetch), BLOCK)


def _read_strip(
    builder: Any, form: Format, strip: Any, depth: Any, fetch: Callable[[int], None], panels: Any, use: Use
) -> None:
    step_depth = 8 if form.kind == INT4 else 2
    num_steps, step_bytes = form.group_size // step_depth, STRIP * step_depth * form.bits // 8
    with cgutils.for_range(builder, builder.udiv(depth, WORD(form.group_size))) as group:
        header = builder.add(strip, builder.mul(group.index, WORD(form.strip_bytes(form.group_size))))
        if form.header_bytes:
            fetch(form.header_bytes)
        readers = [_panel_reader(builder, form, header, panel) for panel in panels]
        with cgutils.for_range(builder, WORD(num_steps)) as step:
            fetch(step_bytes)
            lines = builder.add(header, builder.add(builder.mul(step.index, WORD(step_bytes)), WORD(form.header_bytes)))
            number = builder.add(builder.mul(group.index, WORD(num_steps)), step.index)
            num_words = step_depth // form.word_depth
            for word in range(num_words):
                vectors = [_read_word(builder, form, partial(read, lines), word) for read in readers]
                use(builder.add(builder.mul(number, WORD(num_words)), WORD(word)), vectors)


def _read_word(builder: Any, form: Format, read: Callable[[int], Any], word: int) -> Any:
    if form.word_depth == 1 or form.kind == BF16:
        return read(word)
    return emit_round(builder, form.arithmetic, read(2 * word), read(2 * word + 1), interleave=True)


def _panel_reader(builder: Any, form: Format, header: Any, panel: Any) -> Callable[[Any, int], Any]:
    """Gives a panel's floats at some depth after the address of a line; in bf16 arithmetic, bfloat16 stays in pairs."""

    def load(line: Any, kind: Any, offset: int = 0) -> Any:
        size = LANES * (4 if kind is FLOATS else kind.element.width // 8)
        return emit_load(builder, emit_address(builder, line, (offset, 1), (panel, size)), kind)

    def to_floats(codes: Any) -> Any:
        return builder.sitofp(builder.zext(codes, INTS), FLOATS)

    def read(lines: Any, depth: int) -> Any:
        if form.kind == BF16:
            return load(lines, FLOATS) if form.word_depth == 2 else emit_unpair(builder, load(lines, FLOATS))[depth]
        if form.kind == INT4:  # as the top of the mantissa of 16.0, a code reads as 16 more, with no conversion
            shift = builder.shl if 4 * depth < 19 else builder.lshr
            top = builder.and_(shift(load(lines, INTS), constant(INTS, abs(19 - 4 * depth))), constant(INTS, 15 << 19))
            raised = builder.bitcast(builder.or_(top, builder.bitcast(constant(FLOATS, 16.0), INTS)), FLOATS)
            return emit_fma(builder, raised, scales, offsets)
        codes = load(lines, bytes_ if form.kind == INT8 else STORED_AS[form.kind], depth * STRIP * form.bits // 8)
        if form.kind == INT8:
            return emit_fma(builder, to_floats(codes), scales, offsets)
        values = emit_widen_bits(builder, codes, form.kind)
        return builder.fmul(values, scales) if form.kind == E4M3 else values

    bytes_ = ir.VectorType(ir.IntType(8), LANES)
    if form.header_bytes:
        scales = emit_widen_bits(builder, load(header, STORED_AS[form.scale_kind]), form.scale_kind)
        if form.has_zeros:
            zeros = to_floats(load(header, bytes_, form.header_bytes - STRIP))
            zeros = builder.fadd(zeros, constant(FLOATS, 16.0)) if form.kind == INT4 else zeros
            offsets = builder.fmul(zeros, builder.fneg(scales))
        else:
            scales = builder.fmul(scales, constant(FLOATS, E4M3_SHORTFALL))
    return read
