"""The settings of sparse attention, and the one kind of index that every pattern yields."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from longwatch.kernels.layout import Layout

HeadKind = Literal["vertical_and_slash", "stream_llm", "block_sparse"]


@dataclass(frozen=True)
class HeadPattern:
    """What one query head keeps under MInference's patterns. The kinds have that project's names."""

    kind: HeadKind
    fixed: int  # keys at fixed positions: single columns, sink tokens, or whole key blocks
    sliding: int = 0  # keys at fixed distances: diagonals, or the window


@dataclass(frozen=True)
class Sparsity:
    tile: int = 128  # queries that share an index
    key_block: int = 64  # keys kept or skipped together; at most 64, and divides `tile`
    probe_stride: int = 8  # the last of every so many queries probes; divides `tile`
    mass: float = 0.95  # the share of the probes' attention to keep; 0 keeps sinks and window only
    sinks: int = 64  # the first keys are always kept,
    window: int = 256  # and so are the last before the tile's end, the tile's own at least
    min_length: int = 1024  # tiles that start before this position are dense
    spans: int = 128  # about how often all earlier keys are probed while the position doubles
    heads: tuple[tuple[HeadPattern, ...], ...] = ()  # [layer][head]; without them, `mass` alone chooses
    own_heads: range | None = None  # those of `heads` that this rank attends with; None is all
    threshold: float | None = None  # chooses in place of `mass`: see `Indexer._pass_threshold`

    @property
    def num_probes(self) -> int:
        return self.tile // self.probe_stride

    @property
    def first_tile(self) -> int:
        return -(-self.min_length // self.tile) * self.tile

    @property
    def depends_on_data(self) -> bool:
        return self.mass < 1 and (self.mass > 0 or bool(self.heads))

    def positions(self, num_prompt_tokens: int) -> range:
        """The starts of a prompt's sparse tiles. Its last tile is dense."""
        stop = (num_prompt_tokens - 1) // self.tile * self.tile
        return range(self.first_tile, stop, self.tile) if self.first_tile < stop else range(0)

    def span(self, position: int) -> range:
        """The starts of the tiles that share their choice of earlier keys with the sparse tile at this position.

        Spans grow in step with the position, so probing all keys once a span costs each token the same at any length.
        """
        number = position // self.tile
        size = 1 << max((number // self.spans).bit_length() - 1, 0) if self.depends_on_data else 1
        start = (number - number % size) * self.tile
        return range(max(start, self.first_tile), start + size * self.tile, self.tile)


@dataclass(frozen=True)
class SparseIndex:
    """The keys of each sparse tile and query head. Entries past a count hold anything."""

    key_block: int
    blocks: Tensor  # int32 [tiles, heads, max_blocks], ascending; ends with the tile's own key blocks
    num_blocks: Tensor  # int32 [tiles, heads]
    columns: Tensor  # int32 [tiles, heads, max_columns]: ascending positions of single keys, outside `blocks`
    num_columns: Tensor  # int32 [tiles, heads]

    @staticmethod
    def from_mask(key_block: int, keep: Tensor, columns: Tensor | None = None) -> "SparseIndex":
        """keep is bool [tiles, heads, key blocks]; columns is int64 [tiles, heads, any], ascending but for -1."""
        blocks = _pack(torch.arange(keep.shape[-1], dtype=torch.int32, device=keep.device).expand_as(keep), keep)
        if columns is None:
            return SparseIndex(key_block, *blocks, blocks[0][..., :0].contiguous(), torch.zeros_like(blocks[1]))
        outside = (columns >= 0) & ~keep.gather(-1, columns.clamp(min=0) // key_block)
        return SparseIndex(key_block, *blocks, *_pack(columns, outside))

    def count_keys(self) -> Tensor:
        """int64 [tiles, heads]: the keys that a tile's last query sees."""
        return self.num_blocks.long() * self.key_block + self.num_columns

    def count_pairs(self, tile: int) -> Tensor:
        """The query-key pairs that attention computes under this index, as a scalar on the device."""
        return self.count_keys().sum() * tile - self.num_blocks.numel() * (tile * (tile - 1) // 2)

    def mark_blocks(self, block_size: int, num_blocks: int) -> Tensor:
        """bool [num_blocks]: the blocks of the cache that hold a listed key, for the tiles of one sequence."""

        def listed(entries: Tensor, counts: Tensor, width: int) -> Tensor:
            """bool [keys]. What lies past a count lands in a spare last place."""
            size = -(-num_blocks * block_size // width)
            if entries.is_cpu:  # a look at the counts costs no wait here
                entries = entries[..., : int(counts.max())]
            counted = torch.arange(entries.shape[-1], device=entries.device) < counts[..., None]
            marks = counted.new_zeros(size + 1).index_fill_(
                0, torch.where(counted, entries, size).flatten().long(), True
            )
            return marks[:, None].expand(-1, width).flatten()[: num_blocks * block_size]

        keys = listed(self.blocks, self.num_blocks, self.key_block) | listed(self.columns, self.num_columns, 1)
        return keys.view(num_blocks, block_size).any(1)


def _pack(values: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Move the wanted values to the front of each row, and count them, without waiting for the device."""
    counts, size = wanted.cumsum(-1), values.shape[-1]
    packed = torch.zeros((*values.shape[:-1], size + 1), dtype=torch.int32, device=values.device)
    packed.scatter_(-1, torch.where(wanted, counts - 1, size), values.int())  # the rest lands in the spare last place
    packed[..., size] = 0
    return packed, counts[..., -1].int().contiguous()


def empty_scores(layout: Layout, num_heads: int, sparsity: Sparsity, num_blocks: int | None = None) -> Tensor:
    """float32 [tiles, heads, probes, key blocks] of -inf, for `score_key_blocks` to fill; by default for all keys."""
    width = layout.sparse.max_stop // sparsity.key_block if num_blocks is None else num_blocks
    shape = (layout.sparse.count, num_heads, sparsity.num_probes, width)
    return torch.full(shape, -torch.inf, dtype=torch.float32, device=layout.positions.device)
