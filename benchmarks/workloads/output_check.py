"""Holds a few rows of the commit's attention kernels against the naive formula, at a cell's full length."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longwatch.kernels import ops
from longwatch.kernels.layout import Chunk, Layout, build_layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity

from ..suite import WrongOutput

FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 3e-2
MASS_SLACK = 0.05
THRESHOLD_SLACK = 1.5  # a block's share is blended with its neighbours'
_WRITE_CHUNK = 8192
_TILE = 128
_RUN = 64  # neighbouring keys of one magnitude


@dataclass(frozen=True)
class Shapes:
    """What the engine hands its kernels."""

    backend: ops.Backend
    device: torch.device
    dtype: torch.dtype  # of the activations
    kv_dtype: Any
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    sparsity: Sparsity | None


def output_error(shapes: Shapes, length: int) -> float:
    """The largest relative error of the last prefill tile, the last sparse tile and the first decoded token.

    Raises WrongOutput beyond the tolerance, or when the sparse index drops attention that it should keep.
    """
    context = _Context(shapes, length)
    dense_start = max((length - 1) // _TILE * _TILE, context.sparse.stop)  # a pattern's tile may be smaller
    cases = {"prefill": range(dense_start, length), "decode": range(length, length + 1)}
    if shapes.sparsity and context.sparse:
        cases["sparse prefill"] = range(context.sparse[-1], context.sparse[-1] + shapes.sparsity.tile)
    tolerance = FLOAT32_TOLERANCE if shapes.dtype == torch.float32 else HALF_TOLERANCE
    errors = {name: context.attention_error(positions) for name, positions in cases.items()}
    for name, error in errors.items():
        if not error <= tolerance:  # written so that NaN fails
            raise WrongOutput(
                f"{name} attention at {length} tokens is off by {error:.3g}, over the {tolerance} allowed"
            )
    return max(errors.values())


class _Context:
    """One sequence's keys and values, both as plain tensors and written to shuffled blocks by the kernels."""

    def __init__(self, shapes: Shapes, length: int) -> None:
        self.shapes, self.length = shapes, length
        self.scale = shapes.head_dim**-0.5
        self.sparse = shapes.sparsity.positions(length) if shapes.sparsity else range(0)
        self.random = torch.Generator().manual_seed(0)
        num_tokens = length + 1
        num_blocks = -(-num_tokens // shapes.block_size)
        self.block_table = torch.randperm(num_blocks, generator=self.random).tolist()
        # One run of keys in four draws most of the attention, so that a sparse index has something to find.
        is_heavy = torch.rand(-(-num_tokens // _RUN), generator=self.random) < 0.25
        self.keys = self._exact_in_fp8(torch.where(is_heavy, 4.0, 0.25).repeat_interleave(_RUN)[:num_tokens])
        self.values = self._exact_in_fp8(2.0 ** torch.randint(-1, 2, (num_tokens,), generator=self.random))
        self.kv = PagedKV.empty(
            num_blocks, shapes.num_kv_heads, shapes.block_size, shapes.head_dim, shapes.kv_dtype, shapes.device
        )
        for tensor in self.kv.tensors:
            tensor.zero_()
        for start in range(0, num_tokens, _WRITE_CHUNK):
            stop = min(start + _WRITE_CHUNK, num_tokens)
            chunk = Chunk(range(start, stop), self.block_table, num_tokens)
            slots = build_layout([chunk], shapes.block_size, shapes.device).slots
            shapes.backend.write_kv(self.keys[start:stop], self.values[start:stop], self.kv, slots)

    def attention_error(self, positions: range) -> float:
        shapes = self.shapes
        q = torch.randn(len(positions), shapes.num_heads, shapes.head_dim, generator=self.random)
        q = q.to(shapes.device, shapes.dtype)
        chunk = Chunk(positions, self.block_table, self.length, self.sparse)
        layout = build_layout([chunk], shapes.block_size, shapes.device)
        index = self._checked_index(q, layout, positions) if positions.start in self.sparse else None
        output = shapes.backend.attention(q, self.kv, layout, self.scale, index)[0]

        rows = sorted({0, len(positions) // 2, len(positions) - 1})
        errors = []
        for head in range(shapes.num_heads):
            logits = self._logits(q, head, rows, positions)
            if index:
                logits = logits.masked_fill(~self._kept(index, head), -torch.inf)
            expected = logits.softmax(-1) @ self.values[:, self._kv_head(head)].float()
            errors.append((output[rows, head].float() - expected).norm(dim=-1) / expected.norm(dim=-1))
        return float(torch.cat(errors).max())

    def _checked_index(self, q: Tensor, layout: Layout, positions: range) -> SparseIndex:
        """Attention can be exact under an index that keeps too little, and is then fast for the wrong reason."""
        sparsity = self.shapes.sparsity
        assert sparsity
        build = partial(ops.build_index, self.shapes.backend, q, self.kv, layout, self.scale)
        index = own = build(sparsity)
        if getattr(sparsity, "heads", ()):  # a fixed budget promises no mass, so the probes are checked without it
            index = build(replace(sparsity, heads=()))
        probes = list(range(sparsity.probe_stride - 1, sparsity.tile, sparsity.probe_stride))
        for head in range(self.shapes.num_heads):
            logits, kept = self._logits(q, head, probes, positions), self._kept(index, head)
            if getattr(sparsity, "threshold", None) is not None:
                self._check_threshold(logits[:, : positions.stop], kept[: positions.stop], sparsity)
                continue
            mass = float(logits.softmax(-1).mean(0)[kept].sum())
            if not mass >= sparsity.mass - MASS_SLACK:
                raise WrongOutput(
                    f"the sparse index at {self.length} tokens keeps {mass:.2f} of the attention, not {sparsity.mass}"
                )
        return own

    def _check_threshold(self, logits: Tensor, kept: Tensor, sparsity: Sparsity) -> None:
        size = sparsity.key_block
        first = -(-sparsity.sinks // size) * size
        shares = logits[:, first:].softmax(-1).unflatten(1, (-1, size)).sum(-1).square().mean(0).sqrt()
        is_due = shares * (len(kept) // size) ** 0.5 > THRESHOLD_SLACK * (sparsity.threshold or 0)
        if num_lost := int((is_due & ~kept[first::size]).sum()):
            raise WrongOutput(f"the sparse index at {self.length} tokens drops {num_lost} blocks above its threshold")

    def _logits(self, q: Tensor, head: int, rows: list[int], positions: range) -> Tensor:
        """Causal logits [rows, keys]."""
        logits = self.scale * q[rows, head].float() @ self.keys[:, self._kv_head(head)].float().T
        own = torch.tensor([positions[row] for row in rows], device=q.device)
        return logits.masked_fill(torch.arange(len(self.keys), device=q.device) > own[:, None], -torch.inf)

    def _kept(self, index: SparseIndex, head: int) -> Tensor:
        """bool [keys], for the index's only tile."""
        positions = torch.arange(len(self.keys), device=self.shapes.device)
        blocks = index.blocks[0, head, : int(index.num_blocks[0, head])]
        columns = index.columns[0, head, : int(index.num_columns[0, head])]
        return torch.isin(positions // index.key_block, blocks) | torch.isin(positions, columns)

    def _kv_head(self, head: int) -> int:
        return head // (self.shapes.num_heads // self.shapes.num_kv_heads)

    def _exact_in_fp8(self, magnitudes: Tensor) -> Tensor:
        """[tokens, G, D] of signed powers of two. Every cache type stores them exactly, so one tolerance fits all."""
        shapes = self.shapes
        levels = torch.tensor([-1, -0.5, -0.25, 0.25, 0.5, 1])
        size = (len(magnitudes), shapes.num_kv_heads, shapes.head_dim)
        vectors = levels[torch.randint(len(levels), size, generator=self.random, dtype=torch.int32)]
        return vectors.mul_(magnitudes[:, None, None]).to(shapes.device, shapes.dtype)
