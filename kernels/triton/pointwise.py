"""The operations between the matrix products, each in one launch and one pass over memory."""

from math import gcd, pi, sqrt

import torch
import triton
import triton.language as tl
from torch import Tensor

from longwatch.kernels.routing import Routing
from longwatch.kernels.triton.plan import ceil_div, power_of_two, stride_multiple
from longwatch.kernels.triton.target import Target, target_of

_ELEMENTS = 1024  # for one program, unless a single row is longer
_GELU_FACTOR = tl.constexpr(sqrt(8 / pi))


def rms_norm(x: Tensor, gain: Tensor, eps: float, target: Target | None = None) -> Tensor:
    return _normalise(x, None, 0.0, gain, eps, target)


def add_rms_norm(
    residual: Tensor, x: Tensor, multiplier: float, gain: Tensor, eps: float, target: Target | None = None
) -> Tensor:
    assert residual.is_contiguous()
    return _normalise(residual, x.contiguous(), multiplier, gain, eps, target)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, target: Target | None = None) -> None:
    num_tokens, num_heads, head_dim = q.shape
    half = cos.shape[1]
    padded_half = power_of_two(half)
    rows = max(1, _ELEMENTS // padded_half)
    (target or target_of(q.device)).launch(
        rotate_heads,
        ceil_div(num_tokens * num_heads, rows) + ceil_div(num_tokens * k.shape[1], rows),
        *(q, q.stride(0), k, k.stride(0), cos.contiguous(), sin.contiguous(), num_tokens),
        *(num_heads, k.shape[1], head_dim, half, padded_half, rows, gcd(stride_multiple(q, k), half)),
    )


def gated_silu(gate_up: Tensor, target: Target | None = None) -> Tensor:
    return _gate(gate_up, False, target)


def gated_gelu(gate_up: Tensor, target: Target | None = None) -> Tensor:
    return _gate(gate_up, True, target)


def gated_clamped(gate_up: Tensor, alpha: float, limit: float, target: Target | None = None) -> Tensor:
    return _gate(gate_up, False, target, float(alpha), float(limit))


def mix_experts(results: Tensor, routing: Routing, addend: Tensor | None, target: Target | None = None) -> Tensor:
    (num_tokens, per_token), width = routing.rows.shape, results.shape[1]
    output, addend = results.new_empty((num_tokens, width)), None if addend is None else addend.contiguous()
    (target or target_of(results.device)).launch(
        mix_rows,
        num_tokens * ceil_div(width, _ELEMENTS),
        *(results.contiguous(), addend, routing.rows, routing.shares, output, per_token, width, _ELEMENTS),
    )
    return output


def apply_sinks(output: Tensor, log_sum: Tensor, sinks: Tensor, target: Target | None = None) -> None:
    assert output.is_contiguous() and log_sum.is_contiguous()
    _, num_heads, head_dim = output.shape
    padded = power_of_two(head_dim)
    rows = _ELEMENTS // padded
    (target or target_of(output.device)).launch(
        weigh_sinks,
        ceil_div(log_sum.numel(), rows),
        *(output, log_sum, sinks, log_sum.numel(), num_heads, head_dim, padded, rows),
    )


def _gate(gate_up: Tensor, as_gelu: bool, target: Target | None, alpha: float = 1.0, limit: float = 0.0) -> Tensor:
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty((num_tokens, width))
    (target or target_of(gate_up.device)).launch(
        gate_rows,
        num_tokens * ceil_div(width, _ELEMENTS),
        *(gate_up.contiguous(), output, width, _ELEMENTS, alpha, limit, as_gelu),
    )
    return output


def _normalise(
    x: Tensor, addend: Tensor | None, multiplier: float, gain: Tensor, eps: float, target: Target | None
) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    output = torch.empty_like(x)
    num_rows, padded = x.numel() // width, power_of_two(width)
    rows = max(1, _ELEMENTS // padded)
    (target or target_of(x.device)).launch(
        normalise_rows,
        ceil_div(num_rows, rows),
        *(x, addend, float(multiplier), gain, float(eps), output, num_rows, width, padded, rows),
        num_warps=min(16, max(4, padded // 512)),
    )
    return output


@triton.jit(do_not_specialize=("num_rows",))
def normalise_rows(
    x: tl.tensor,
    addend: tl.tensor,
    multiplier: tl.float32,
    gain: tl.tensor,
    eps: tl.float32,
    output: tl.tensor,
    num_rows: tl.int64,
    width: tl.constexpr,
    padded: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Rounds to the activations' type wherever the reference does."""
    dtype: tl.constexpr = x.dtype.element_ty
    numbers = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    lanes = tl.arange(0, padded)[None, :]
    offsets = numbers * width + lanes
    mask = (numbers < num_rows) & (lanes < width)
    wide = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if addend is not None:
        total = (wide + multiplier * tl.load(addend + offsets, mask, 0.0).to(tl.float32)).to(dtype)
        tl.store(x + offsets, total, mask)
        wide = total.to(tl.float32)
    normal = (wide * tl.rsqrt(tl.sum(wide * wide, 1) / width + eps)[:, None]).to(dtype)
    tl.store(output + offsets, normal.to(tl.float32) * tl.load(gain + lanes, lanes < width, 0.0).to(tl.float32), mask)


@triton.jit(do_not_specialize=("q_stride", "k_stride", "num_tokens"))
def rotate_heads(
    q: tl.tensor,
    q_stride: tl.int64,
    k: tl.tensor,
    k_stride: tl.int64,
    cos: tl.tensor,
    sin: tl.tensor,
    num_tokens: tl.int64,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    half: tl.constexpr,
    padded_half: tl.constexpr,
    rows: tl.constexpr,
    multiple: tl.constexpr,
) -> None:
    """The first programs take q and the others k."""
    program = tl.program_id(0).to(tl.int64)
    q_programs = (num_tokens * num_heads + rows - 1) // rows
    if program < q_programs:
        _rotate(q, q_stride, cos, sin, program, num_tokens, num_heads, head_dim, half, padded_half, rows, multiple)
    else:
        program -= q_programs
        _rotate(k, k_stride, cos, sin, program, num_tokens, num_kv_heads, head_dim, half, padded_half, rows, multiple)


@triton.jit
def _rotate(
    heads: tl.tensor,
    stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    program: tl.tensor,
    num_tokens: tl.tensor,
    num_heads: tl.constexpr,
    head_dim: tl.constexpr,
    half: tl.constexpr,
    padded_half: tl.constexpr,
    rows: tl.constexpr,
    multiple: tl.constexpr,
) -> None:
    numbers = program * rows + tl.arange(0, rows)[:, None]
    tokens = numbers // num_heads
    lanes = tl.arange(0, padded_half)[None, :]
    mask = (tokens < num_tokens) & (lanes < half)
    pointers = heads + tl.multiple_of(tokens * stride + numbers % num_heads * head_dim, [multiple, multiple]) + lanes
    low = tl.load(pointers, mask, 0.0).to(tl.float32)
    high = tl.load(pointers + half, mask, 0.0).to(tl.float32)
    cosines = tl.load(cos + tokens * half + lanes, mask, 0.0)
    sines = tl.load(sin + tokens * half + lanes, mask, 0.0)
    tl.store(pointers, low * cosines - high * sines, mask)
    tl.store(pointers + half, high * cosines + low * sines, mask)


@triton.jit
def gate_rows(
    gate_up: tl.tensor,
    output: tl.tensor,
    width: tl.constexpr,
    step: tl.constexpr,
    alpha: tl.constexpr,
    limit: tl.constexpr,
    as_gelu: tl.constexpr,
) -> None:
    parts: tl.constexpr = (width + step - 1) // step
    row = (tl.program_id(0) // parts).to(tl.int64)
    lanes = tl.program_id(0) % parts * step + tl.arange(0, step)
    mask = lanes < width
    gate = tl.load(gate_up + row * (2 * width) + lanes, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * (2 * width) + width + lanes, mask, 0.0).to(tl.float32)
    logit = gate
    if as_gelu:  # (1 + tanh(x)) / 2 is the sigmoid of 2x
        logit = _GELU_FACTOR * gate * (1.0 + 0.044715 * gate * gate)
    elif limit > 0:  # tl.minimum would hide a NaN
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0
        logit = alpha * gate
    tl.store(output + row * width + lanes, gate / (1.0 + tl.exp(-logit)) * up, mask)


@triton.jit
def mix_rows(
    results: tl.tensor,
    addend: tl.tensor,
    rows: tl.tensor,
    shares: tl.tensor,
    output: tl.tensor,
    per_token: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
) -> None:
    parts: tl.constexpr = (width + step - 1) // step
    token = (tl.program_id(0) // parts).to(tl.int64)
    lanes = tl.program_id(0) % parts * step + tl.arange(0, step)
    mask, total = lanes < width, tl.zeros([step], tl.float32)
    for turn in tl.static_range(per_token):
        row = tl.load(rows + token * per_token + turn).to(tl.int64)
        result = tl.load(results + row * width + lanes, mask, 0.0).to(tl.float32)
        total += tl.load(shares + token * per_token + turn) * result
    if addend is not None:
        total += tl.load(addend + token * width + lanes, mask, 0.0).to(tl.float32)
    tl.store(output + token * width + lanes, total, mask)


@triton.jit(do_not_specialize=("num_rows",))
def weigh_sinks(
    output: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    num_rows: tl.int64,
    num_heads: tl.constexpr,
    head_dim: tl.constexpr,
    padded: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    numbers = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    lanes = tl.arange(0, padded)[None, :]
    real = numbers < num_rows
    share = 1.0 / (1.0 + tl.exp(tl.load(sinks + numbers % num_heads) - tl.load(log_sums + numbers, real, 0.0)))
    pointers, mask = output + numbers * head_dim + lanes, real & (lanes < head_dim)
    tl.store(pointers, tl.load(pointers, mask, 0.0).to(tl.float32) * share, mask)
