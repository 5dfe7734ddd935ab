"""Everything that a kernel is compiled for. Nothing here depends on a length or a batch, so neither recompiles."""

from dataclasses import dataclass
from functools import cache
from math import gcd

import torch
from torch import Tensor

from longwatch.kernels.paged import PagedKV
from longwatch.kernels.triton.target import Target

MAX_HEAD_DIM = 256
MIN_SIDE = 16  # of a matrix product
Results = tuple[Tensor, Tensor]  # of attention: the output [T, H, D] and its log-sums [T, H]


@dataclass(frozen=True)
class AttentionSpec:
    """The shapes and types of one layer's queries and cache."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    padded_dim: int
    block_size: int
    stride_multiple: int  # divides the queries' stride between tokens
    fp8: str  # a format's name, or empty
    native_fp8: bool
    widen_once: bool  # pass widened fp8 through shared memory, on cards where the compiler would not
    operands: str  # the type of both matrix products' operands: fp16, bf16 or fp32
    precision: str  # how float32 operands are multiplied
    window: int  # 0 for a layer that sees all keys


@dataclass(frozen=True)
class Tiling:
    rows: int  # queries that a program holds
    keys: int  # keys that it reads in one turn of its loop
    num_warps: int
    depth: int  # turns whose keys are being fetched while one is computed

    def options(self, lookups: int) -> dict[str, int]:
        """Launch options for a loop that finds its keys through so many tables.

        Triton shares the stages out evenly between dependent loads, and prefetches nothing if there are too few.
        """
        return {"num_warps": self.num_warps, "num_stages": 1 + self.depth * (lookups + 1)}


def ceil_div(a: int, b: int) -> int:
    """Triton's own costs microseconds on the host."""
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << (n - 1).bit_length()


def stride_multiple(*heads: Tensor) -> int:
    """What the compiler may assume of the token strides of tensors [T, heads, D], to vectorise their loads.

    Left to itself it would look at the stride, and torch gives a single token another stride than several.
    """
    assert all(t.stride(2) == 1 and (t.shape[1] == 1 or t.stride(1) == t.shape[2]) for t in heads)
    return gcd(16, heads[0].shape[2], *(t.stride(0) for t in heads))


def spec_of(target: Target, q: Tensor, kv: PagedKV, window: int | None = None) -> AttentionSpec:
    _, num_heads, head_dim = q.shape
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"The triton back end takes head sizes up to {MAX_HEAD_DIM}, not {head_dim}: choose the reference back end."
        )
    if q.dtype == torch.float16 and (kv.fp8 or kv.keys.dtype == q.dtype):
        operands = "fp16"
    elif q.dtype == torch.bfloat16 and kv.fp8:
        operands = "fp16"  # fp8 widens to float16 in one instruction a pair, and to bf16 in several
    elif q.dtype == kv.keys.dtype == torch.bfloat16 and target.bf16_products:
        operands = "bf16"
    else:
        operands = "fp32"
    return AttentionSpec(
        num_heads,
        kv.num_kv_heads,
        head_dim,
        max(MIN_SIDE, power_of_two(head_dim)),
        kv.block_size,
        stride_multiple(q),
        kv.fp8.name if kv.fp8 else "",
        target.native_fp8,
        operands == "fp16" and target.arch // 10 in (8, 12) and not target.interpreted,
        operands,
        "tf32x3" if operands == "fp32" and target.arch >= 80 else "ieee",
        window or 0,
    )


def cache_pointers(kv: PagedKV) -> tuple[Tensor, ...]:
    """Keys, values and the scales of each. An unquantised cache stands in for its own scales, which nothing reads."""
    return kv.tensors if kv.fp8 else kv.tensors * 2


@cache
def prefill_tiling(target: Target, spec: AttentionSpec) -> Tiling:
    if target.arch < 80:  # Triton multiplies without tensor cores here, and cannot prefetch
        return Tiling(16 if spec.padded_dim > 128 else 32, 16, 4, 0)
    roomy = target.shared_bytes > 128 * 1024
    if spec.operands == "fp32":
        return Tiling(32, 16, 4, 0) if spec.padded_dim <= 128 else Tiling(16, 16, 4, 0)
    if spec.padded_dim > 128:
        return Tiling(64, 32, 4, 1)
    return Tiling(128, 64, 8, 2 if roomy else 1)


@cache
def group_tiling(target: Target, spec: AttentionSpec, rows: int) -> Tiling:
    """For programs whose rows share a KV head: a group's heads in decoding, and their probes in scoring."""
    if target.arch < 80 or spec.operands == "fp32":
        return Tiling(MIN_SIDE, 16, 4, 0)
    return Tiling(rows, 64 if spec.padded_dim <= 128 else 32, 4, 2 if spec.fp8 else 1)
