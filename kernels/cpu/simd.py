"""A vector of 16 floats and raw pointers, for Numba.

Numba's auto-vectoriser cannot keep a block of sums in registers, so kernels say what they mean with these. LLVM
splits a vector into the registers that the machine has (AVX2, AVX-512 or Neon). Nothing here is reassociated, so a
lane's result never depends on the other lanes.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
WORD = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(ir.IntType(32), LANES)
# 2^r for |r| <= 1/2, to a relative 1e-7: a least-squares fit at Chebyshev nodes, lowest power first.
EXP2_SERIES = (1.0, 0.69314685594, 0.24022238003, 0.05550892952, 0.00967169794, 0.00132186725)
ROUGH_EXP2_SERIES = (1.0, 0.69328293, 0.24221096, 0.05500893)  # to 1e-4, for results that are rounded to bfloat16


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("longwatch_vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = VectorType()
pointer = types.CPointer(types.float32)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM instructions, callable from a kernel."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        # Numba reads the number of arguments from the Python signature.
        definitions: list[Callable[..., Any]] = [
            lambda _: (signature, generate),
            lambda _, a: (signature, generate),
            lambda _, a, b: (signature, generate),
            lambda _, a, b, c: (signature, generate),
            lambda _, a, b, c, d: (signature, generate),
        ]
        return intrinsic(definitions[len(signature.args)])

    return decorate


def constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def emit_splat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, ir.IntType(32)(0)), empty, constant(INTS, 0))


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_address(builder: Any, base: Any, *steps: tuple[Any, Any]) -> Any:
    """A pointer to the address `base` plus index * stride bytes for each step. Either may be a Python integer."""
    place = builder.inttoptr(base, cgutils.voidptr_t)
    for step in steps:
        place = builder.gep(place, [builder.mul(*(WORD(n) if isinstance(n, int) else n for n in step))])
    return place


def emit_load(builder: Any, source: Any, kind: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(source, kind.as_pointer()), align=1)


def emit_store(builder: Any, target: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(target, value.type.as_pointer()), align=1)


def emit_prefetch(builder: Any, source: Any) -> None:
    """Ask for a cache line that will be read soon. Any address is safe."""
    flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # for reading, to be kept close, data
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), source, *flags)


def emit_shuffle(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    """These lanes of a and b laid end to end."""
    chosen = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(chosen)), chosen))


def emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def emit_exp(builder: Any, x: Any, coefficients: tuple[float, ...] = EXP2_SERIES) -> Any:
    """exp(x) = 2^n * 2^r with |r| <= 1/2, for x up to 88. Exactly 0 below -60, which keeps out slow subnormals."""
    rounder = constant(FLOATS, 1.5 * 2**23 + 127)  # adding it leaves the exponent of 2^n in the low bits
    log2_e = constant(FLOATS, 1 / math.log(2))
    shifted = emit_fma(builder, x, log2_e, rounder)
    r = emit_fma(builder, x, log2_e, builder.fsub(rounder, shifted))
    series = constant(FLOATS, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        series = emit_fma(builder, series, r, constant(FLOATS, coefficient))
    exponent = builder.shl(builder.bitcast(shifted, INTS), constant(INTS, 23))
    result = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, constant(FLOATS, -60.0)), constant(FLOATS, 0.0), result)


def emit_fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any], num_lanes: int = 1) -> Any:
    """Combine the two halves of a vector until so many lanes are left."""
    while (half := value.type.count // 2) >= num_lanes:
        value = combine(*(emit_shuffle(builder, value, value, range(start, start + half)) for start in (0, half)))
    return builder.extract_element(value, ir.IntType(32)(0)) if num_lanes == 1 else value


splat = instruction(vector(types.float32))(emit_splat)
load = instruction(vector(pointer))(emit_load)
store = instruction(types.none(pointer, vector))(emit_store)
prefetch = instruction(types.none(pointer))(emit_prefetch)
fma = instruction(vector(vector, vector, vector))(emit_fma)
maximum = instruction(vector(vector, vector))(emit_max)
minimum = instruction(vector(vector, vector))(emit_min)
exp = instruction(vector(vector))(emit_exp)


@instruction(types.float32(vector))
def lane_sum(builder: Any, value: Any) -> Any:
    return emit_fold(builder, value, builder.fadd)


@instruction(types.float32(vector))
def lane_max(builder: Any, value: Any) -> Any:
    return emit_fold(builder, value, lambda a, b: emit_max(builder, a, b))


@instruction(vector(vector))
def log(builder: Any, x: Any) -> Any:
    """For 0, NaN or a normal positive x = 2^n * m, with m near 1: n log 2 + 2 atanh((m - 1) / (m + 1))."""
    bits, one = builder.bitcast(x, INTS), constant(FLOATS, 1.0)
    n = builder.ashr(builder.sub(bits, constant(INTS, 0x3F3504F3)), constant(INTS, 23))  # the bits of sqrt(1/2)
    m = builder.bitcast(builder.sub(bits, builder.shl(n, constant(INTS, 23))), FLOATS)
    ratio = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
    series = constant(FLOATS, 2 / 9)
    for power in (7, 5, 3, 1):
        series = emit_fma(builder, series, builder.fmul(ratio, ratio), constant(FLOATS, 2 / power))
    result = emit_fma(builder, builder.sitofp(n, FLOATS), constant(FLOATS, math.log(2)), builder.fmul(series, ratio))
    is_positive = builder.fcmp_ordered(">", x, constant(FLOATS, 0.0))
    return builder.select(is_positive, result, builder.fadd(x, constant(FLOATS, -math.inf)))


@instruction(types.none(pointer))
def transpose(builder: Any, square: Any) -> None:
    """Of 16 vectors in a row, where they lie. Four perfect shuffles do it."""
    places, half = [builder.gep(square, [WORD(line * LANES)]) for line in range(LANES)], LANES // 2
    lines = [emit_load(builder, place) for place in places]
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(4):
        lines = [emit_shuffle(builder, lines[i], lines[i + half], lanes) for i in range(half) for lanes in zips]
    for place, line in zip(places, lines, strict=True):
        emit_store(builder, place, line)


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of 64-bit integers."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1])
        signature = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), words)
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.int64, len(arguments))), generate


def _pointer_cast(numba_type: Any, llvm_type: Any) -> Any:
    return instruction(types.CPointer(numba_type)(types.int64))(
        lambda builder, address: builder.inttoptr(address, llvm_type.as_pointer())
    )


floats = _pointer_cast(types.float32, ir.FloatType())
int32s = _pointer_cast(types.int32, ir.IntType(32))
int64s = _pointer_cast(types.int64, ir.IntType(64))
address_of = instruction(types.int64(pointer))(lambda builder, source: builder.ptrtoint(source, ir.IntType(64)))


def _define_operator(function: Any, signature: Any, emit: Callable[..., Any]) -> None:
    implementation = instruction(signature)(emit)

    @overload(function, strict=False, jit_options={"forceinline": True})
    def _(a: Any, b: Any) -> Any:
        return (lambda a, b: implementation(a, b)) if a == signature.args[0] else None


for _function, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define_operator(_function, vector(vector, vector), getattr(ir.IRBuilder, _name))
_define_operator(operator.add, pointer(pointer, types.int64), lambda builder, base, count: builder.gep(base, [count]))
