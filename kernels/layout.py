"""Where a step's queries are and which keys they may see. Built once a step, read by every layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.transfer import Mirror, upload

DENSE_TILE = 128
NOWHERE = -1  # the slot and position of a row that only fills a captured step up, if the back end asks for such rows
_TABLE_GRAIN = 64  # mirrored tables start at multiples of this, so that one can grow without moving the others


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
    rows: Sequence[tuple[int, int, int, int]] = ()  # the host's copy of a whole step's table


@dataclass(frozen=True)
class Layout:
    positions: Tensor  # int64 [num_tokens]
    slots: Tensor  # int64 [num_tokens]: block * block_size + offset, where each token's K and V go
    block_tables: Tensor  # int64, every sequence's table, one after another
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
    table_grain: int = 1
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)  # what a back end derives from it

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
    mirror: Mirror | None = None,
) -> Layout:
    """Lay the chunks' tokens out in order. With `keys`, which starts on a block bound, the tables start there too.

    The tables go to the `mirror`, if there is one, where they replace those of the last layout.
    """
    keys, device = keys or range(max(chunk.positions.stop for chunk in chunks)), torch.device(device)
    grain, skipped = _TABLE_GRAIN if mirror else 1, keys.start // block_size
    starts = _table_starts(chunks, grain, -skipped)
    block_tables = np.zeros(starts[-1] + skipped, np.int64)
    positions: list[int] = []
    token_blocks: list[int] = []
    for chunk, start in zip(chunks, starts, strict=False):
        positions += chunk.positions
        token_blocks += [start] * len(chunk.positions)
        block_tables[start + skipped : start + skipped + len(chunk.block_table)] = chunk.block_table

    position_array = np.array(positions, np.int64)
    # Clipped because tokens outside `keys` have no entry; such a layout is never written through.
    own_blocks = block_tables.take(np.array(token_blocks) + position_array // block_size, mode="clip")
    slots = own_blocks * block_size + position_array % block_size
    sent = upload([position_array, slots] if mirror else [position_array, slots, block_tables], device)
    tables, tiles = mirror.update(block_tables) if mirror else sent[2], _cut_tiles(chunks, starts, device)
    return Layout(sent[0], sent[1], tables, keys=keys, window=window, table_grain=grain, **tiles)


def retile(layout: Layout, chunks: Sequence[Chunk], block_size: int) -> Layout:
    """For chunks that differ from the layout's own only in which queries attend."""
    starts = _table_starts(chunks, layout.table_grain, -(layout.keys.start // block_size))
    return replace(layout, **_cut_tiles(chunks, starts, layout.positions.device))


def _table_starts(chunks: Sequence[Chunk], grain: int, first: int) -> list[int]:
    """Of each chunk's table, and then the end of the last."""
    return list(accumulate([-(-len(chunk.block_table) // grain) * grain for chunk in chunks], initial=first))


def _cut_tiles(chunks: Sequence[Chunk], starts: Sequence[int], device: torch.device) -> dict[str, Any]:
    """The fields of a layout that depend on which queries attend. `starts` says where each chunk's table is."""
    kinds: tuple[list[tuple[int, int, int, int]], ...] = ([], [], [])
    row, sparse_runs = 0, []
    for chunk, blocks in zip(chunks, starts, strict=False):
        first_row, num_sparse = row - chunk.positions.start, len(kinds[1])
        for kind, start, stop in _split(chunk):
            kinds[kind].append((blocks, first_row + start, start, stop - start))
        if own := kinds[1][num_sparse:]:
            sparse_runs.append((range(own[0][2], own[-1][2] + 1, chunk.sparse.step), chunk.carried))
        row += len(chunk.positions)
    tables = upload([np.array(rows, np.int64).reshape(-1, 4) for rows in kinds], device)
    dense, sparse, decode = (
        Tiles(table, len(rows), max([0] + [r[3] for r in rows]), max([0] + [r[2] + r[3] for r in rows]), rows)
        for table, rows in zip(tables, kinds, strict=True)
    )
    return {"dense": dense, "sparse": sparse, "decode": decode, "sparse_runs": sparse_runs}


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
