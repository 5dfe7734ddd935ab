"""Random steps over a pool full of NaN, and their comparison with the reference."""

from dataclasses import dataclass, replace

import torch

from longwatch.kernels import reference
from longwatch.kernels import triton as backend
from longwatch.kernels.fp8 import FORMATS
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity, empty_scores
from longwatch.kernels.triton.target import Target

SMALL_TILES = Sparsity(tile=8, key_block=4, probe_stride=4, mass=0.5, sinks=4, window=8, min_length=8)
# Of outputs near 1. The interpreter truncates to bf16 where a card rounds.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for."""

    head_dim: int = 64
    cache: str = "fp8_e4m3"
    dtype: torch.dtype = torch.bfloat16
    group: int = 4
    num_kv_heads: int = 1
    block_size: int = 16
    sparsity: Sparsity = SMALL_TILES
    arch: int = 90  # whose tile sizes the interpreter takes

    def __str__(self):
        return f"{self.head_dim}-{self.cache}-{str(self.dtype)[6:]}-group{self.group}-block{self.block_size}"

    def target(self, device):
        return Target(self.arch, interpreted=True) if device == "cpu" else None

    def pool(self, num_blocks, device):
        dtype = FORMATS.get(self.cache, self.dtype)
        return PagedKV.empty(num_blocks, self.num_kv_heads, self.block_size, self.head_dim, dtype, device)

    def poisoned_pool(self, num_blocks, device):
        kv = self.pool(num_blocks, device)
        for tensor in kv.tensors:
            tensor.view(torch.uint8).fill_(0xFF)  # NaN in every type
        return kv

    def projection(self, num_tokens, device):
        """q, k and v as slices of one tensor. Values differ in size, so that a wrong scale shows."""
        sizes = [self.group * self.num_kv_heads, self.num_kv_heads, self.num_kv_heads]
        fused = torch.randn(num_tokens, sum(sizes), self.head_dim) * (0.25 + torch.rand(num_tokens, sum(sizes), 1))
        fused[:, : sizes[0]] *= 3
        return fused.to(device, self.dtype).split(sizes, 1)


@dataclass(frozen=True)
class Step:
    shape: Shape
    device: str
    chunks: list
    q: torch.Tensor
    kv: PagedKV

    @staticmethod
    def random(shape, device, sequences, seed=0):
        """`sequences` holds the (computed, new, prompt) tokens of each. Their blocks are shuffled together."""
        torch.manual_seed(seed)
        sizes = [-(-(done + new) // shape.block_size) for done, new, _ in sequences]
        kv = shape.poisoned_pool(sum(sizes) + 2, device)
        tables = (1 + torch.randperm(sum(sizes))).split(sizes)
        chunks = []
        for (done, new, prompt), table in zip(sequences, tables, strict=True):
            whole = build_layout([Chunk(range(done + new), table.tolist(), done + new)], shape.block_size, device)
            reference.write_kv(*shape.projection(done + new, device)[1:], kv, whole.slots)
            chunks.append(Chunk(range(done, done + new), table.tolist(), prompt, shape.sparsity.positions(prompt)))
        return Step(shape, device, chunks, shape.projection(sum(new for _, new, _ in sequences), device)[0], kv)

    def layout(self, keys=None):
        """With a window of keys, the tables hold that window's blocks only."""
        size, chunks = self.shape.block_size, self.chunks
        if keys:
            blocks = slice(keys.start // size, -(-keys.stop // size))
            chunks = [replace(chunk, block_table=chunk.block_table[blocks] or [0]) for chunk in chunks]
        return build_layout(chunks, size, self.device, keys)

    def random_index(self, max_columns=0):
        """Each head's own choice of blocks and columns. Entries past the counts point far outside the pool."""
        tiles, key_block, heads = self.layout().sparse, self.shape.sparsity.key_block, self.q.shape[1]
        blocks = torch.full((tiles.count, heads, tiles.max_stop // key_block), 2**24, dtype=torch.int32)
        columns = torch.full((tiles.count, heads, max_columns), 2**30, dtype=torch.int32)
        num_blocks, num_columns = torch.zeros(2, tiles.count, heads, dtype=torch.int32)
        for tile, (_, _, position, length) in enumerate(tiles.table.tolist()):
            for head in range(heads):
                keep = torch.rand((position + length) // key_block) < torch.rand(())
                keep[position // key_block :] = True
                dropped = (~keep).repeat_interleave(key_block).nonzero()[:, 0]
                chosen = dropped[torch.randperm(len(dropped))[: torch.randint(max_columns + 1, ())]].sort().values
                num_blocks[tile, head], num_columns[tile, head] = keep.sum(), len(chosen)
                blocks[tile, head, : keep.sum()], columns[tile, head, : len(chosen)] = keep.nonzero()[:, 0], chosen
        return SparseIndex(key_block, *(t.to(self.device) for t in (blocks, num_blocks, columns, num_columns)))

    def attention(self, index=None, keys=None):
        scale = self.shape.head_dim**-0.5
        return backend.attention(self.q, self.kv, self.layout(keys), scale, index, self.shape.target(self.device))

    def check_attention(self, index=None, keys=None, unit=1.0):
        """`unit` is the size of the values."""
        output, log_sums = self.attention(index, keys)
        expected = reference.attention(self.q.float(), self.kv, self.layout(keys), self.shape.head_dim**-0.5, index)
        tolerance = TOLERANCES[self.shape.dtype]
        assert output.dtype == self.q.dtype
        torch.testing.assert_close(output.float() / unit, expected[0] / unit, atol=tolerance, rtol=tolerance)
        torch.testing.assert_close(log_sums, expected[1], atol=1e-4, rtol=1e-5)

    def check_scores(self, keys=None):
        layout, sparsity, scale = self.layout(keys), self.shape.sparsity, self.shape.head_dim**-0.5
        scores, expected = (empty_scores(layout, self.q.shape[1], sparsity) for _ in range(2))
        if keys:  # what another window has filled must stay
            for filled in (scores, expected):
                filled[..., : keys.start // sparsity.key_block] = filled[..., keys.stop // sparsity.key_block :] = 7
        backend.score_key_blocks(self.q, self.kv, layout, scale, sparsity, scores, self.shape.target(self.device))
        reference.score_key_blocks(self.q, self.kv, layout, scale, sparsity, expected)
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-5)

    def check_logits(self, keys):
        """Key blocks of one key, into a tensor that starts at the first of `keys`."""
        layout, single = replace(self.layout(), keys=keys), replace(self.shape.sparsity, key_block=1)
        scores, expected = (empty_scores(layout, self.q.shape[1], single, len(keys)) for _ in range(2))
        arguments = (self.q, self.kv, layout, 0.1, single)
        backend.score_key_blocks(*arguments, scores, self.shape.target(self.device), first_block=keys.start)
        reference.score_key_blocks(*arguments, expected, first_block=keys.start)
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-5)
