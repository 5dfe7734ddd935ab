"""The operations that treat each token on its own: norms, RoPE, the activations, sinks and the KV write."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.cpu.buffers import empty
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.launch import helper
from longwatch.kernels.cpu.simd import LANES, exp, floats, fma, int64s, lane_max, lane_sum, maximum, minimum, splat
from longwatch.kernels.cpu.storage import KINDS, item_bytes, read, write, write_as
from longwatch.kernels.fp8 import MIN_SCALE
from longwatch.kernels.paged import PagedKV

ELEMENT_WORK = 8  # an element here takes about as long as so many multiply-adds of a product
BATCH_ELEMENTS = 16_384  # a thread takes rows of about so many at once
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def token_stride(heads: Tensor) -> int:
    """Check that a kernel may read [T, heads, D] through its address."""
    stride, head_stride, element_stride = heads.stride()
    assert heads.dtype == torch.float32 and element_stride == 1
    assert head_stride == heads.shape[2] or heads.shape[1] == 1
    return stride


def float_address(tensor: Tensor) -> int:
    assert tensor.dtype == torch.float32 and tensor.is_contiguous()
    return tensor.data_ptr()


def launch_rows(kernel: Kernel, job: NamedTuple, num_rows: int, num_elements: int, num_scratch: int = 0) -> None:
    batch = 1 + BATCH_ELEMENTS * num_rows // max(num_elements, 1)
    kernel(job, num_rows, num_elements * ELEMENT_WORK, num_scratch, batch)


class NormJob(NamedTuple):
    out: int
    x: int
    addend: int  # 0 for none
    multiplier: float
    gain: int
    eps: float
    width: int
    token_rows: int
    token_stride: int


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _launch_norm(x, 0, 0.0, gain, eps)


def add_rms_norm(residual: Tensor, x: Tensor, multiplier: float, gain: Tensor, eps: float) -> Tensor:
    assert x.shape == residual.shape
    return _launch_norm(residual, float_address(x), multiplier, gain, eps)


def _launch_norm(x: Tensor, addend: int, multiplier: float, gain: Tensor, eps: float) -> Tensor:
    out, width = empty(*x.shape), gain.shape[0]
    assert x.shape[-1] == width
    start, *rows = (x.data_ptr(), x.shape[1], token_stride(x)) if x.ndim == 3 else (float_address(x), 1, width)
    job = NormJob(out.data_ptr(), start, addend, float(multiplier), float_address(gain), float(eps), width, *rows)
    launch_rows(_norm, job, x.numel() // width, x.numel())
    return out


@Kernel
def _norm(job: NormJob, row: int, scratch: Any) -> None:
    start, width = row * job.width, job.width
    token, head = divmod(row, job.token_rows)
    x, squares = floats(job.x) + (token * job.token_stride + head * width), splat(0)
    for i in range(0, width, LANES):
        value = read(x + i, width - i)
        if job.addend:
            value = fma(read(floats(job.addend) + (start + i), width - i), splat(job.multiplier), value)
            write(x + i, value, width - i)
        squares = fma(value, value, squares)
    factor = splat(1 / math.sqrt(lane_sum(squares) / width + job.eps))
    for i in range(0, width, LANES):
        normed = read(x + i, width - i) * factor * read(floats(job.gain) + i, width - i)
        write(floats(job.out) + (start + i), normed, width - i)


class RopeJob(NamedTuple):
    q: int
    q_stride: int
    num_heads: int
    k: int
    k_stride: int
    num_kv_heads: int
    cos: int
    sin: int
    half: int  # of the rotated part of a head
    head_dim: int


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    num_tokens, num_heads, head_dim = q.shape
    half = cos.shape[1]
    assert cos.shape == sin.shape == (num_tokens, half) and 2 * half <= head_dim
    queries, keys = (q.data_ptr(), token_stride(q), num_heads), (k.data_ptr(), token_stride(k), k.shape[1])
    launch_rows(
        _rope, RopeJob(*queries, *keys, float_address(cos), float_address(sin), half, head_dim), num_tokens, q.numel()
    )


@Kernel
def _rope(job: RopeJob, token: int, scratch: Any) -> None:
    half = job.half
    for head in range(job.num_heads + job.num_kv_heads):
        if head < job.num_heads:
            x = floats(job.q) + (token * job.q_stride + head * job.head_dim)
        else:
            x = floats(job.k) + (token * job.k_stride + (head - job.num_heads) * job.head_dim)
        for i in range(0, half, LANES):
            cos = read(floats(job.cos) + (token * half + i), half - i)
            sin = read(floats(job.sin) + (token * half + i), half - i)
            low, high = read(x + i, half - i), read(x + (half + i), half - i)
            write(x + i, low * cos - high * sin, half - i)
            write(x + (half + i), high * cos + low * sin, half - i)


class CentreJob(NamedTuple):
    k: int
    k_stride: int
    centre: int
    width: int


def centre_keys(k: Tensor, centre: Tensor) -> None:
    assert centre.shape == k.shape[1:]
    job = CentreJob(k.data_ptr(), token_stride(k), float_address(centre), centre.numel())
    launch_rows(_centre_keys, job, len(k), k.numel())


@Kernel
def _centre_keys(job: CentreJob, token: int, scratch: Any) -> None:
    x, width = floats(job.k) + token * job.k_stride, job.width
    for i in range(0, width, LANES):
        write(x + i, read(x + i, width - i) - read(floats(job.centre) + i, width - i), width - i)


class SiluJob(NamedTuple):
    out: int
    gate_up: int
    width: int
    as_gelu: int
    alpha: float
    limit: float  # 0 for a gate that is not clamped


def gated_silu(gate_up: Tensor) -> Tensor:
    return _launch_gate(gate_up, as_gelu=False)


def gated_gelu(gate_up: Tensor) -> Tensor:
    return _launch_gate(gate_up, as_gelu=True)


def gated_clamped(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    return _launch_gate(gate_up, False, float(alpha), float(limit))


def _launch_gate(gate_up: Tensor, as_gelu: bool, alpha: float = 1.0, limit: float = 0.0) -> Tensor:
    num_tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = empty(num_tokens, width)
    job = SiluJob(out.data_ptr(), float_address(gate_up), width, int(as_gelu), alpha, limit)
    launch_rows(_silu, job, num_tokens, gate_up.numel())
    return out


@Kernel
def _silu(job: SiluJob, token: int, scratch: Any) -> None:
    row, out = floats(job.gate_up) + token * 2 * job.width, floats(job.out) + token * job.width
    gate_row(out, row, job.width, job.as_gelu, job.alpha, job.limit)


@helper
def gate_row(out: Any, row: Any, width: int, as_gelu: int, alpha: float, limit: float) -> None:
    for i in range(0, width, LANES):
        gate, up = read(row + i, width - i), read(row + (width + i), width - i)
        logit = gate
        if as_gelu:  # (1 + tanh(x)) / 2 is the sigmoid of 2x
            logit = gate * fma(gate * gate, splat(GELU_CUBIC), splat(GELU_LINEAR))
        elif limit:
            gate = minimum(splat(limit), gate)
            up = minimum(splat(limit), maximum(splat(-limit), up)) + splat(1)
            logit = gate * splat(alpha)
        divisor = splat(1) + exp(splat(0) - maximum(splat(-88), logit))
        write(out + i, gate / divisor * up, width - i)


class SinksJob(NamedTuple):
    output: int
    log_sum: int
    sinks: int
    num_heads: int
    head_dim: int


def apply_sinks(output: Tensor, log_sum: Tensor, sinks: Tensor) -> None:
    num_tokens, num_heads, head_dim = output.shape
    assert log_sum.shape == (num_tokens, num_heads) and sinks.shape == (num_heads,)
    job = SinksJob(float_address(output), float_address(log_sum), float_address(sinks), num_heads, head_dim)
    launch_rows(_apply_sinks, job, num_tokens, output.numel())


@Kernel
def _apply_sinks(job: SinksJob, token: int, scratch: Any) -> None:
    for head in range(job.num_heads):
        row, size = token * job.num_heads + head, job.head_dim
        share = splat(1 / (1 + math.exp(floats(job.sinks)[head] - floats(job.log_sum)[row])))
        x = floats(job.output) + row * size
        for i in range(0, size, LANES):
            write(x + i, read(x + i, size - i) * share, size - i)


class WriteJob(NamedTuple):
    k: int
    k_stride: int
    v: int
    v_stride: int
    slots: int
    max_value: float
    keys: int
    values: int
    key_scales: int
    value_scales: int
    kind: int
    num_kv_heads: int
    block_size: int
    head_dim: int


def cache_kind(kv: PagedKV) -> int:
    return KINDS[kv.fp8.dtype if kv.fp8 else kv.keys.dtype]


def cache_fields(kv: PagedKV) -> tuple[int, int, int, int, int, int, int, int]:
    """The last fields of every job that touches the cache. Without fp8 the scales' addresses are 0."""
    _, num_kv_heads, block_size, head_dim = kv.keys.shape
    key_scales, value_scales = (0 if t is None else t.data_ptr() for t in (kv.key_scales, kv.value_scales))
    kind = cache_kind(kv)
    return kv.keys.data_ptr(), kv.values.data_ptr(), key_scales, value_scales, kind, num_kv_heads, block_size, head_dim


def write_kv(k: Tensor, v: Tensor, kv: PagedKV, slots: Tensor) -> None:
    assert slots.dtype == torch.int64 and k.shape == v.shape == (slots.shape[0], kv.num_kv_heads, kv.keys.shape[3])
    fresh = (k.data_ptr(), token_stride(k), v.data_ptr(), token_stride(v))
    job = WriteJob(*fresh, slots.data_ptr(), kv.fp8.max_value if kv.fp8 else 0.0, *cache_fields(kv))
    launch_rows(_write_kv, job, k.shape[0], 2 * k.numel())


@Kernel
def _write_kv(job: WriteJob, token: int, scratch: Any) -> None:
    block, offset = divmod(int64s(job.slots)[token], job.block_size)
    for head in range(job.num_kv_heads):
        number = (block * job.num_kv_heads + head) * job.block_size + offset
        k = floats(job.k) + (token * job.k_stride + head * job.head_dim)
        v = floats(job.v) + (token * job.v_stride + head * job.head_dim)
        _write_vector(job, k, job.keys, job.key_scales, number)
        _write_vector(job, v, job.values, job.value_scales, number)


@helper
def _write_vector(job: WriteJob, source: Any, stored: int, scales: int, number: int) -> None:
    size, scale = job.head_dim, np.float32(1)
    if scales:
        peak, zero_or_nan = splat(0), splat(0)
        for i in range(0, size, LANES):
            value = read(source + i, size - i)
            peak = maximum(peak, maximum(value, splat(0) - value))
            zero_or_nan = fma(value, splat(0), zero_or_nan)
        # A value that is not finite spoils the scale, so that the fault shows instead of being clamped away.
        scale = max(lane_max(peak) / np.float32(job.max_value), np.float32(MIN_SCALE)) + lane_sum(zero_or_nan)
        floats(scales)[number] = scale
    for i in range(0, size, LANES):
        target = stored + (number * size + i) * item_bytes(job.kind)
        write_as(target, read(source + i, size - i) / splat(scale), size - i, job.kind)
