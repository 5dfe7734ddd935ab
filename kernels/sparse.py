"""Which keys a tile of queries attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longwatch.kernels.layout import Layout


@dataclass(frozen=True)
class Sparsity:
    tile: int = 128  # queries that share an index
    key_block: int = 64  # keys kept or skipped together; at most 64, and divides `tile`
    probe_stride: int = 8  # the last of every so many queries probes; divides `tile`
    mass: float = 0.95  # the share of the probes' attention to keep; 0 keeps sinks and window only
    sinks: int = 64  # the first keys are always kept,
    window: int = 256  # and so are the last before the tile's end, the tile's own at least
    min_length: int = 1024  # tiles that start before this position are dense

    @property
    def num_probes(self) -> int:
        return self.tile // self.probe_stride

    def positions(self, num_prompt_tokens: int) -> range:
        """The starts of a prompt's sparse tiles. Its last tile is dense."""
        start = -(-self.min_length // self.tile) * self.tile
        stop = (num_prompt_tokens - 1) // self.tile * self.tile
        return range(start, stop, self.tile) if start < stop else range(0)


@dataclass(frozen=True)
class SparseIndex:
    """The keys of each sparse tile and query head. Entries past a count hold anything."""

    key_block: int
    blocks: Tensor  # int32 [tiles, heads, max_blocks], ascending; ends with the tile's own key blocks
    num_blocks: Tensor  # int32 [tiles, heads]
    columns: Tensor  # int32 [tiles, heads, max_columns]: ascending positions of single keys, outside `blocks`
    num_columns: Tensor  # int32 [tiles, heads]

    def count_pairs(self, tile: int) -> Tensor:
        """The query-key pairs that attention computes under this index, as a scalar on the device."""
        num_keys = self.num_blocks.sum() * self.key_block + self.num_columns.sum()
        return num_keys * tile - self.num_blocks.numel() * (tile * (tile - 1) // 2)


def empty_scores(layout: Layout, num_heads: int, sparsity: Sparsity) -> Tensor:
    """float32 [tiles, heads, probes, key_blocks] of -inf, for `score_key_blocks` to fill."""
    num_probes = sparsity.num_probes if sparsity.mass > 0 else 0
    shape = (layout.sparse.count, num_heads, num_probes, layout.sparse.max_stop // sparsity.key_block)
    return torch.full(shape, -torch.inf, dtype=torch.float32, device=layout.positions.device)


def select_key_blocks(scores: Tensor, layout: Layout, sparsity: Sparsity) -> SparseIndex:
    """Keep the sinks, the window, and the fewest key blocks that hold `mass` of the probes' mean attention.

    Every back end shares this rule, and it never waits for the device.
    """
    key_block = sparsity.key_block
    block_starts = torch.arange(scores.shape[-1], device=scores.device) * key_block
    tile_stops = layout.sparse.table[:, 2, None, None] + sparsity.tile
    window_starts = tile_stops - max(sparsity.window, sparsity.tile)
    keep = (block_starts < sparsity.sinks) | (block_starts + key_block > window_starts)
    keep = keep.expand(-1, scores.shape[1], -1)
    if sparsity.mass >= 1:
        keep = torch.ones_like(keep)
    elif sparsity.mass > 0:
        # A running sum adds in a fixed order. `mean` would round with the width of `scores`, and so with the batch.
        mean = scores.softmax(-1).cumsum_(-2)[:, :, -1] / sparsity.num_probes
        mass, order = mean.sort(dim=-1, descending=True, stable=True)
        needed = mass.cumsum(-1) - mass < sparsity.mass
        keep = keep | torch.empty_like(needed).scatter_(-1, order, needed)
    keep = keep & (block_starts < tile_stops)
    blocks = keep.to(torch.uint8).argsort(dim=-1, descending=True, stable=True).int().contiguous()
    num_blocks = keep.sum(-1, dtype=torch.int32).contiguous()
    return SparseIndex(
        key_block, blocks, num_blocks, blocks.new_empty(*num_blocks.shape, 0), torch.zeros_like(num_blocks)
    )
