"""Where a step's queries are and which keys they may see. Built once a step, read by every layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

DENSE_TILE = 128


@dataclass(frozen=True)
class Chunk:
    """One sequence's share of a step."""

    positions: range
    block_table: Sequence[int]  # covers every position up to the chunk's end
    num_prompt_tokens: int  # later positions take the decode kernel, however they are chunked
    sparse: range = range(0)  # the sequence's sparse positions, with the tile size as the step
    carried: dict[int, Any] | None = None  # by layer, what the indexer keeps from one chunk to the next
    first_attending: int = 0  # earlier queries get no tile, and their rows of the output hold anything


@dataclass(frozen=True)
class Tiles:
    """Runs of consecutive queries, one row of `table` each: (blocks, row, position, length).

    The tile's queries are rows `row` to `row + length` of the step, and the first is at `position` in its sequence.
    That sequence's key `p` is slot `p % block_size` of block `block_tables[blocks + p // block_size]`.
    """

    table: Tensor  # int64 [count, 4]
    count: int
    max_length: int
    max_stop: int  # the largest position + length


@dataclass(frozen=True)
class Layout:
    positions: Tensor  # int64 [num_tokens]
    slots: Tensor  # int64 [num_tokens]: block * block_size + offset, where each token's K and V go
    block_tables: Tensor  # int64, every sequence's table end to end
    dense: Tiles  # at most DENSE_TILE queries each
    sparse: Tiles  # whole tiles, starting at multiples of the tile size
    decode: Tiles  # one query each
    # Attention sees only keys at these positions; the tables need not cover the others. With sparse tiles, a bound
    # that cuts the context is a multiple of the key block.
    keys: range
    sparse_runs: Sequence[tuple[range, dict[int, Any] | None]] = ()  # each chunk's sparse tile starts and `carried`
    # A sliding window: a query sees only the last so many keys, its own included. The tables need not cover the keys
    # before a tile's first query's window. There are no sparse tiles then.
    window: int | None = None

    def only_sparse(self, tiles: slice, stop: int) -> "Layout":
        """For probing with some of the sparse tiles, of which the furthest ends at `stop`."""
        table = self.sparse.table[tiles]
        sparse = Tiles(table, len(table), self.sparse.max_length, stop)
        return replace(self, sparse=sparse, keys=range(stop), sparse_runs=())


def build_layout(
    chunks: Sequence[Chunk],
    block_size: int,
    device: torch.device | str = "cpu",
    keys: range | None = None,
    window: int | None = None,
) -> Layout:
    """Lay the chunks' tokens out in order. With `keys`, which starts on a block bound, the tables start there too."""
    keys = keys or range(max(chunk.positions.stop for chunk in chunks))
    positions: list[int] = []
    token_blocks: list[int] = []
    blocks = -(keys.start // block_size)
    tiles = _cut_tiles(chunks, blocks, torch.device(device))
    for chunk in chunks:
        positions += chunk.positions
        token_blocks += [blocks] * len(chunk.positions)
        blocks += len(chunk.block_table)

    block_tables = np.concatenate([np.asarray(chunk.block_table, np.int64) for chunk in chunks])
    position_array = np.array(positions, np.int64)
    # Clipped because tokens outside `keys` have no entry; such a layout is never written through.
    own_blocks = block_tables.take(np.array(token_blocks) + position_array // block_size, mode="clip")
    slots = own_blocks * block_size + position_array % block_size
    on_device = upload([position_array, slots, block_tables], torch.device(device))
    return Layout(on_device[0], on_device[1], on_device[2], keys=keys, window=window, **tiles)


def retile(layout: Layout, chunks: Sequence[Chunk], block_size: int) -> Layout:
    """For chunks that differ from the layout's own only in which queries attend."""
    return replace(layout, **_cut_tiles(chunks, -(layout.keys.start // block_size), layout.positions.device))


def _cut_tiles(chunks: Sequence[Chunk], blocks: int, device: torch.device) -> dict[str, Any]:
    """The fields of a layout that depend on which queries attend. The first chunk's table starts at `blocks`."""
    kinds: tuple[list[tuple[int, int, int, int]], ...] = ([], [], [])
    row, sparse_runs = 0, []
    for chunk in chunks:
        first_row, num_sparse = row - chunk.positions.start, len(kinds[1])
        for kind, start, stop in _split(chunk):
            kinds[kind].append((blocks, first_row + start, start, stop - start))
        if own := kinds[1][num_sparse:]:
            sparse_runs.append((range(own[0][2], own[-1][2] + 1, chunk.sparse.step), chunk.carried))
        row, blocks = row + len(chunk.positions), blocks + len(chunk.block_table)
    tables = upload([np.array(rows, np.int64).reshape(-1, 4) for rows in kinds], device)
    dense, sparse, decode = (
        Tiles(table, len(rows), max((r[3] for r in rows), default=0), max((r[2] + r[3] for r in rows), default=0))
        for table, rows in zip(tables, kinds, strict=True)
    )
    return {"dense": dense, "sparse": sparse, "decode": decode, "sparse_runs": sparse_runs}


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Copy arrays to the device without waiting for it."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    return [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]


def _split(chunk: Chunk) -> list[tuple[int, int, int]]:
    """Cut a chunk into (kind, start, stop), where the kinds are 0: dense, 1: sparse and 2: decode."""
    pieces = []
    start, end, sparse = max(chunk.positions.start, chunk.first_attending), chunk.positions.stop, chunk.sparse
    while start < end:
        if start >= chunk.num_prompt_tokens:
            kind, stop = 2, start + 1
        elif sparse.start <= start < sparse.stop:
            kind, stop = 1, start + sparse.step
            assert start in sparse and stop <= end, "a chunk holds whole sparse tiles"
        else:
            next_kind = sparse.start if sparse and start < sparse.start else chunk.num_prompt_tokens
            kind, stop = 0, min(start + DENSE_TILE, end, next_kind)
        pieces.append((kind, start, stop))
        start = stop
    return pieces
