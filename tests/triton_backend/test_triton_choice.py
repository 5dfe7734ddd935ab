"""The fused choice of keys, against the indexer on the reference's scores."""

from dataclasses import replace

import pytest
import torch
from triton_steps import Shape, Step

from longwatch.engine.patterns.sparsity import ATTN_TYPES, choose_sparsity
from longwatch.engine.source import resolve_model
from longwatch.kernels import ops, reference
from longwatch.kernels import triton as backend
from longwatch.kernels.counting import Counter
from longwatch.kernels.fp8 import E4M3
from longwatch.kernels.indexer import Indexer
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import HeadPattern, Sparsity
from longwatch.kernels.triton import choose

SMALL = Sparsity(tile=16, key_block=8, probe_stride=4, mass=0.6, sinks=3, window=18, min_length=32, spans=1)
ODD = Sparsity(tile=18, key_block=6, probe_stride=3, mass=0.5, sinks=7, window=0, min_length=18, spans=1)
LINES, BLOCKS = HeadPattern("vertical_and_slash", 11, 5), HeadPattern("block_sparse", 3)
PATTERNS = {
    "sparse": SMALL,
    "adaptive": replace(SMALL, threshold=0.3),
    "a_shape": replace(SMALL, mass=0.0),
    "minference": replace(SMALL, heads=((LINES, BLOCKS),)),
}
MORE_PATTERNS = {
    "every tile for itself": replace(SMALL, spans=128, sinks=0),
    "all keys": replace(SMALL, mass=1.0, heads=((LINES, BLOCKS),)),
    "huge sinks": replace(SMALL, sinks=2**40),
    "single keys": replace(SMALL, key_block=1, probe_stride=16),
    "odd sizes": ODD,
    "odd threshold": replace(ODD, threshold=0.25, sinks=40),
    "no threshold": replace(SMALL, threshold=0.0, sinks=0),
    "odd lines": replace(ODD, heads=((LINES, HeadPattern("stream_llm", 9, 30)),)),
    "no mass": replace(SMALL, mass=0.0, heads=((HeadPattern("vertical_and_slash", 0, 9), BLOCKS),)),
    "whole at first": replace(
        SMALL, heads=((HeadPattern("vertical_and_slash", 70, 1), HeadPattern("block_sparse", 2**50)),)
    ),
}


def lists(index):
    pairs = ((index.blocks, index.num_blocks), (index.columns, index.num_columns))
    return [
        [row[:count] for row, count in zip(entries.flatten(0, 1).tolist(), counts.flatten().tolist(), strict=True)]
        for entries, counts in pairs
    ]


def chosen(kernels, step, turns, window=2**20):
    """The index and its pairs for each turn, which gives each of the step's chunks a range of positions."""
    sparsity, carried, results = step.shape.sparsity, [{} for _ in step.chunks], []
    indexer = Indexer(sparsity, 0, step.q.shape[1], step.q.device)
    queries = step.q.split([len(chunk.positions) for chunk in step.chunks])

    def read(layout):
        keys = layout.keys
        return [(step.kv, replace(layout, keys=keys[at : at + window])) for at in range(0, len(keys), window)]

    for turn in turns:
        chunks = [replace(c, positions=p, carried=kept) for c, p, kept in zip(step.chunks, turn, carried, strict=True)]
        q = torch.cat([own[p.start : p.stop] for own, p in zip(queries, turn, strict=True)])
        layout, pairs = build_layout(chunks, step.shape.block_size, step.device), q.new_zeros(1, dtype=torch.int64)
        results.append((lists(ops.choose_keys(kernels, indexer, q, read, layout, 0.2, pairs)), int(pairs)))
    return results


@pytest.mark.parametrize("name", [*PATTERNS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_PATTERNS)])
def test_chunks_of_two_requests_get_the_references_keys(device, name):
    sparsity = (PATTERNS | MORE_PATTERNS)[name]
    step = Step.random(Shape(16, group=2, sparsity=sparsity), device, [(0, 150, 150), (0, 100, 100)])
    # In tiles. Spans begin at 2, 4 and 8, so the second turn goes on with a span of each request.
    turns = [[(4, 5), (1, 3)], [(5, 7), (3, 5)]]
    turns = [[range(a * sparsity.tile, b * sparsity.tile) for a, b in turn] for turn in turns]
    assert chosen(backend, step, turns) == chosen(reference, step, turns)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparse", "minference"])
def test_keys_that_come_a_window_at_a_time_give_the_same_choice(device, name, monkeypatch):
    monkeypatch.setattr(choose, "MAX_RANKED_KEYS", 1)
    monkeypatch.setattr(choose, "SPAN_KEYS", 16)
    step, turns = Step.random(Shape(16, group=2, sparsity=PATTERNS[name]), device, [(0, 130, 130)]), [[range(32, 112)]]
    assert chosen(backend, step, turns, window=40) == chosen(reference, step, turns)


@pytest.mark.slow
@pytest.mark.parametrize(
    "heads", [(), ((HeadPattern("vertical_and_slash", 300, 110), BLOCKS),)], ids=["sparse", "lines"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)  # float32 takes the probes in parts
def test_full_size_tiles_on_rows_longer_than_a_turn_get_the_references_keys(device, heads, dtype):
    sparsity = Sparsity(key_block=4, sinks=30, window=228, spans=1, mass=0.5, heads=heads)
    step = Step.random(Shape(16, dtype=dtype, group=2, sparsity=sparsity), device, [(1024, 384, 2000)])
    ours, expected = (ops.build_index(b, step.q, step.kv, step.layout(), 0.2, sparsity) for b in (backend, reference))
    assert lists(ours) == lists(expected)
    assert ours.count_keys().max() < 1408


def test_of_blocks_with_equal_masses_the_first_are_kept(device):
    sparsity = replace(SMALL, mass=0.5, spans=128, sinks=0, window=0, probe_stride=16)
    step = Step.random(Shape(16, group=1, sparsity=sparsity), device, [(64, 16, 99)])
    index = ops.build_index(backend, 0 * step.q, step.kv, step.layout(), 1.0, replace(sparsity, mass=0.45))
    assert lists(index)[0] == [[0, 1, 2, 3, 4, 8, 9]]  # five tenths, and the tile's own


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sparse", "minference"])
@pytest.mark.slow
def test_queries_that_are_not_finite_still_get_lists_inside_the_context(device, name):
    step = Step.random(Shape(16, group=2, sparsity=PATTERNS[name]), device, [(64, 16, 99)])
    blocks, columns = lists(ops.build_index(backend, step.q * torch.nan, step.kv, step.layout(), 1.0, PATTERNS[name]))
    assert all(row == sorted(set(row)) and row[0] == 0 and row[-2:] == [8, 9] for row in blocks)
    assert all(0 <= key < 64 for row in columns for key in row)


@pytest.mark.parametrize("attn_type", [name for name in ATTN_TYPES if name != "dense"])
@pytest.mark.parametrize("start", [0, 8192, 39_040, 999_040])  # the last two begin inside a span
def test_choosing_takes_at_most_twelve_launches_at_llamas_shape_and_never_waits(attn_type, start):
    source = resolve_model("builtin:tiny")
    source = replace(source, config=replace(source.config, num_heads=32, num_kv_heads=8, head_dim=128))
    sparsity, carried = choose_sparsity(attn_type, None, None, source), {}
    q, kv = torch.empty(8192, 32, 128, device="meta").bfloat16(), PagedKV.empty(1, 8, 16, 128, E4M3, "meta")
    indexer, pairs = Indexer(sparsity, 0, 32, q.device), q.new_zeros(1, dtype=torch.int64)
    earlier = range(sparsity.span(start).start, start)
    for positions in filter(None, (earlier, range(start, start + 8192))):
        chunk = Chunk(positions, range(2**16), 2**20, sparsity.positions(2**20), carried)
        layout = build_layout([chunk], 16, "meta")
        with Counter() as counter:
            ops.choose_keys(backend, indexer, q, lambda part: [(kv, part)], layout, 0.1, pairs)
        assert 0 < counter.launches <= 12 and counter.syncs == 0
