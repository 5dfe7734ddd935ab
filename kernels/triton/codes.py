"""Conversion to and from fp8 codes inside a kernel: by the card's own instructions, or by integer arithmetic."""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor, fp8: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """uint8 -> float16, which holds every value of both formats exactly."""
    if native:
        values = codes.to(tl.float8e4nv if fp8 == "fp8_e4m3" else tl.float8e5, bitcast=True).to(tl.float16)
    elif fp8 == "fp8_e4m3":
        # The sign lands in the top two bits, and the second is cleared. The exponent biases then differ by 8.
        small = ((codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
        # The NaN code reads as 1.875, the one value that this product overflows; and infinity times 0 is NaN.
        values = small * 256.0 + (small * 35840.0) * 0.0
    else:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return values


@triton.jit
def encode(x: tl.tensor, fp8: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """float32 -> uint8. Ties round to even, and what is out of range becomes the largest finite value."""
    if native:
        # Spelt out, as Triton 3.6's cast goes through float16 on sm_89 and so rounds twice. Both bytes get the code.
        if fp8 == "fp8_e4m3":
            pairs = tl.inline_asm_elementwise("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", "=h,r", [x], tl.int16, True, 1)
        else:
            pairs = tl.inline_asm_elementwise("cvt.rn.satfinite.e5m2x2.f32 $0, $1, $1;", "=h,r", [x], tl.int16, True, 1)
        codes = pairs.to(tl.uint8)
    elif fp8 == "fp8_e4m3":
        codes = _round_to_code(x, 3, 7, 0x7E)
    else:
        codes = _round_to_code(x, 2, 15, 0x7B)
    return codes


@triton.jit
def _round_to_code(x: tl.tensor, mantissa: tl.constexpr, bias: tl.constexpr, max_code: tl.constexpr) -> tl.tensor:
    dropped: tl.constexpr = 23 - mantissa
    signed = x.to(tl.int32, bitcast=True)
    bits = signed & 0x7FFFFFFF
    normal = (bits - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Adding a float whose last place is the smallest code lets the adder round the subnormals.
    rounder = tl.full([], (127 - bias + 1 + dropped) << 23, tl.int32)
    subnormal = (tl.abs(x) + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    magnitude = tl.where(bits < ((127 - bias + 1) << 23), subnormal, tl.minimum(normal, max_code))
    return (tl.where(bits > 0x7F800000, 0x7F, magnitude) | ((signed >> 24) & 0x80)).to(tl.uint8)
