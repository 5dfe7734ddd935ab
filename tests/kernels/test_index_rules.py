"""The indexer against each pattern's definition, written out over whole matrices of attention."""

from dataclasses import replace

import pytest
import torch

from longwatch.kernels import cpu, heads, reference
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.ops import build_index
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import HeadPattern, Sparsity

LENGTH, SCALE = 400, 0.7
SMALL = Sparsity(tile=16, key_block=4, probe_stride=2, mass=0.6, sinks=3, window=18, min_length=32, spans=3)
HEADS = (
    HeadPattern("vertical_and_slash", 11, 7),
    HeadPattern("stream_llm", 9, 30),
    HeadPattern("block_sparse", 10),
    HeadPattern("vertical_and_slash", 100, 3),
)


def blocks_of(keys):
    return {key // 4 * 4 + offset for key in keys if key >= 0 for offset in range(4)}


def holding_mass(logits, keys, limit=None):
    """The keys of the fewest blocks among `keys` that hold 0.6 of the attention which these rows give them."""
    masses = logits[:, keys].softmax(-1).mean(0).view(-1, 4).sum(-1)
    kept, total = [], 0.0
    for block in masses.argsort(descending=True).tolist()[:limit]:
        if total < 0.6:
            kept.append(keys[4 * block])
        total += float(masses[block])
    return blocks_of(kept)


def passing_threshold(logits, keys, limit=None):
    """The keys of the blocks whose blended share of what these rows give all but the first block is 0.5 / √blocks."""
    by_row = logits[:, keys[4:]].softmax(-1).view(len(logits), -1, 4).sum(-1)
    shares = [0, *(by_row.norm(dim=0) / len(logits) ** 0.5).tolist(), 0]
    blended = {
        keys[4 * n]: 0.1 * shares[n - 1] + 0.8 * shares[n] + 0.1 * shares[n + 1] for n in range(1, len(shares) - 1)
    }
    return blocks_of(key for key, share in blended.items() if share >= 0.5 / (len(keys) / 4) ** 0.5)


def expected_keys(logits, start, first, head, rule):
    """For the tile at `start`, in the span that begins at `first`."""
    stop, seen = start + 16, first + 16
    kept, limit = blocks_of([0, 1, 2, *range(stop - 18, stop)]), None
    if head is None:
        kept |= rule(logits[first + 1 : seen : 2], list(range(seen)))
    elif head.kind == "stream_llm":
        return kept | blocks_of([*range(head.fixed), *range(start - head.sliding + 1, stop)])
    elif stop <= (4 * head.fixed if head.kind == "block_sparse" else max(head.fixed, head.sliding)):
        return set(range(stop))
    elif head.kind == "block_sparse":
        pooled, limit = logits[first:seen, :seen].mean(0).view(-1, 4).mean(-1), head.fixed
        kept |= blocks_of((4 * pooled.argsort(descending=True)[: head.fixed]).tolist())
    else:
        weights, limit = logits[first:seen, :seen].softmax(-1), -(-(head.fixed + head.sliding) // 4)
        kept |= set((3 + weights.sum(0)[3:].argsort(descending=True)[: head.fixed - 3]).tolist())
        by_distance = torch.stack([weights.diagonal(first - distance).sum() for distance in range(2, seen)])
        for distance in (2 + by_distance.argsort(descending=True)[: head.sliding - 2]).tolist():
            kept |= blocks_of(range(start - distance, stop - distance))
    return kept | rule(logits[start + 1 : stop : 2], [0, 1, 2, 3, *range(first, stop)], limit)


@pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])
@pytest.mark.parametrize(
    ("patterns", "threshold"), [((), None), ((HEADS,), None), ((), 0.5)], ids=["sparse", "minference", "adaptive"]
)
@pytest.mark.parametrize("chunk_size", [48, LENGTH])
def test_each_tile_keeps_the_keys_of_its_patterns_definition(backend, patterns, threshold, chunk_size, monkeypatch):
    monkeypatch.setattr(heads, "KEYS_AT_ONCE", 100)
    torch.manual_seed(0)
    sparsity, kv = replace(SMALL, heads=patterns, threshold=threshold), PagedKV(*torch.randn(2, LENGTH // 5, 2, 5, 8))
    q, k = torch.randn(LENGTH, 4, 8), kv.keys.transpose(1, 2).flatten(0, 1).repeat_interleave(2, 1)
    logits = SCALE * torch.einsum("qhd,khd->hqk", q, k) + torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
    rule = passing_threshold if threshold else holding_mass
    sparse, carried, num_checked = sparsity.positions(LENGTH), {}, 0
    for begin in range(0, sparse.stop, chunk_size):
        positions = range(LENGTH)[begin : begin + chunk_size]
        layout = build_layout([Chunk(positions, range(LENGTH // 5), LENGTH, sparse, carried)], 5)
        index = build_index(backend, q[begin : positions.stop], kv, layout, SCALE, sparsity)
        for tile, start in enumerate(layout.sparse.table[:, 2].tolist()):
            first = start - start % (16 if start < 96 else 32 if start < 192 else 64)
            for head in range(4):
                blocks = index.blocks[tile, head, : index.num_blocks[tile, head]].tolist()
                columns = index.columns[tile, head, : index.num_columns[tile, head]].tolist()
                assert blocks == sorted(blocks) and columns == sorted(columns)
                actual = sorted([*blocks_of(4 * block for block in blocks), *columns])
                assert actual == sorted(
                    expected_keys(logits[head], start, first, patterns[0][head] if patterns else None, rule)
                )
                num_checked += 1
    assert num_checked == 4 * 22


@pytest.mark.parametrize("spans", [1, 3, 16, 128])
def test_spans_share_out_the_sparse_tiles_and_grow_with_the_position(spans):
    sparsity = Sparsity(spans=spans, min_length=1100)
    starts = sparsity.positions(1_000_000)
    distinct = list(dict.fromkeys(map(sparsity.span, starts)))
    assert [start for span in distinct for start in span][: len(starts)] == list(starts)
    assert sum(2**18 <= span.start < 2**19 for span in distinct) in range(spans, 2 * spans)


def test_at_a_million_tokens_the_probes_of_sparse_are_under_one_and_a_half_percent_of_the_dense_pairs():
    sparsity, pairs = Sparsity(), 0
    for start in sparsity.positions(1_000_000):
        first = sparsity.span(start).start
        pairs += sparsity.num_probes * (start + 128 if start == first else 64 + start + 128 - first)
    assert pairs / (1_000_000**2 / 2) < 0.015
