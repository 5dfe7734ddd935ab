"""The corners of attention that a random sweep would seldom reach."""

from dataclasses import replace

import pytest
import torch
from triton_steps import Shape, Step

from longwatch.kernels import ops, reference
from longwatch.kernels import triton as backend
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.sparse import Sparsity
from longwatch.kernels.triton import decode, prefill, score

DENSE = Sparsity(min_length=2**30)
MAIN = Shape(128, group=4, sparsity=Sparsity(min_length=128))
PAIR = Shape(group=2)


@pytest.mark.parametrize(("head_dim", "arch"), [(64, 90), (136, 89)])  # programs of a whole tile, and of half
def test_dense_chunks_of_mixed_lengths_equal_the_reference(device, head_dim, arch):
    shape = Shape(head_dim, group=1, sparsity=DENSE, arch=arch)
    Step.random(shape, device, [(0, 1, 1), (4, 2, 6), (32, 63, 99), (0, 65, 65), (67, 131, 300)]).check_attention()


def test_a_window_may_start_inside_a_block(device):
    step = Step.random(Shape(group=1, sparsity=DENSE), device, [(150, 4, 153)])
    layout = replace(step.layout(), keys=range(3, 152))
    ours, expected = (kernels.attention(step.q, step.kv, layout, 0.1) for kernels in (backend, reference))
    torch.testing.assert_close(ours, expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("window", [1, 21, 200])
def test_a_sliding_window_equals_the_reference_and_reads_nothing_behind_it(device, window):
    step = Step.random(replace(PAIR, group=1, sparsity=DENSE), device, [(0, 30, 30), (270, 70, 339), (300, 1, 3)])
    layout = replace(step.layout(), window=window)
    expected = reference.attention(step.q.float(), step.kv, layout, 0.1)
    for chunk in step.chunks:
        for position in range(chunk.positions.start - window + 1):
            step.kv.value_scales[chunk.block_table[position // 16], :, position % 16] = torch.nan
    ours = backend.attention(step.q, step.kv, layout, 0.1)
    torch.testing.assert_close(ours, expected, atol=2e-2, rtol=2e-2, check_dtype=False)


@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3", "fp8_e5m2"])
def test_nan_in_unused_slots_changes_no_bit(device, cache):
    step = Step.random(replace(PAIR, cache=cache), device, [(0, 1, 1), (0, 5, 5), (6, 1, 3), (8, 9, 17)])
    index = step.random_index(max_columns=3)
    poisoned = step.attention(index)
    for tensor in step.kv.tensors:
        unused = tensor == 0xFF if tensor.dtype == torch.uint8 else tensor.isnan()
        assert unused.any()
        tensor[unused] = 0
    assert all(map(torch.equal, poisoned, step.attention(index)))


def test_keys_outside_the_index_are_never_read(device):
    step = Step.random(replace(PAIR, group=1, block_size=4), device, [(64, 8, 99)])
    index = step.random_index()
    index.blocks[0, 0, :4], index.num_blocks[0, 0] = torch.tensor([0, 7, 16, 17]), 4
    expected = step.attention(index)
    skipped = [block for number, block in enumerate(step.chunks[0].block_table) if number not in (0, 7, 16, 17)]
    for tensor in step.kv.tensors:
        tensor.view(torch.uint8)[skipped] = 0xFF
    assert all(map(torch.equal, expected, step.attention(index)))


def test_a_query_that_sees_no_key_gets_zero_and_minus_infinity(device):
    step = Step.random(PAIR, device, [(0, 5, 5), (8, 8, 99), (20, 1, 3), (70, 1, 3)])
    output, log_sums = step.attention(step.random_index(), keys=range(32, 64))
    assert not output[:-1].any() and log_sums[:-1].isneginf().all()
    assert log_sums[-1].isfinite().all()


@pytest.mark.parametrize("exponent", [-40, 40])
def test_bf16_queries_and_values_beyond_the_range_of_float16_stay_accurate(device, exponent):
    step = Step.random(PAIR, device, [(0, 5, 5), (96, 8, 200), (90, 1, 3)])
    step.q.mul_(2.0**exponent)
    step.kv.key_scales.mul_(2.0**-exponent)
    step.kv.value_scales.mul_(2.0**exponent)
    step.check_attention(step.random_index(), unit=2.0**exponent)
    step.check_scores()


def test_a_sink_with_a_tiny_value_does_not_drown_the_other_keys(device):
    step = Step.random(replace(PAIR, sparsity=DENSE), device, [(127, 1, 128), (127, 1, 3)])
    step.q[:] = 1
    for chunk in step.chunks:
        sink = torch.ones(1, 1, 64, device=device)
        slot = torch.tensor([16 * chunk.block_table[0]], device=device)
        reference.write_kv(1.75 * sink, 1e-5 * sink, step.kv, slot)  # its logit is 14 above the others'
    step.check_attention(unit=1e-5)


def test_decode_merges_splits_across_launches_and_ignores_its_batch(device, monkeypatch):
    monkeypatch.setattr(decode, "SPLIT_KEYS", 64)
    monkeypatch.setattr(decode, "MAX_SPLITS", 4)
    monkeypatch.setattr(decode, "WORKSPACE_BYTES", 2 * 4 * 2 * 4 * 64)  # two queries
    step = Step.random(PAIR, device, [(length - 1, 1, 1) for length in (130, 2, 64, 256, 257)])
    step.check_attention()
    step.check_attention(keys=range(48, 208))
    alone = replace(step, chunks=step.chunks[:1], q=step.q[:1])
    assert torch.equal(alone.attention()[0], step.attention()[0][:1])


@pytest.mark.parametrize("keys", [None, range(48, 208)], ids=["all keys", "a window"])
def test_a_short_chunk_on_a_long_context_splits_its_keys(device, monkeypatch, keys):
    monkeypatch.setattr(prefill, "SPLIT_KEYS", 50)
    monkeypatch.setattr(decode, "MAX_SPLITS", 4)
    shapes, merge = [], decode.merge
    monkeypatch.setattr(decode, "merge", lambda *args: shapes.append(args[2][1].shape[2]) or merge(*args))
    step = Step.random(replace(PAIR, group=1, arch=75), device, [(256, 11, 267), (0, 3, 3)])  # tiles of both kinds
    step.check_attention(step.random_index(max_columns=20), keys)
    assert shapes == [3 if keys else 4] * 2


def test_a_group_larger_than_a_program_is_shared_out(device):
    shape = Shape(24, group=20, num_kv_heads=2, sparsity=replace(PAIR.sparsity, probe_stride=2))
    Step.random(shape, device, [(40, 1, 3)]).check_attention()
    Step.random(shape, device, [(8, 8, 99)]).check_scores()


def test_the_index_equals_the_references_across_spans(device, monkeypatch):
    monkeypatch.setattr(score, "SPAN_BLOCKS", 4)
    sparsity = Sparsity(mass=0.3, window=128, min_length=128)
    step = Step.random(MAIN, device, [(512, 256, 999), (128, 128, 999)])
    ours, expected = (ops.build_index(b, step.q, step.kv, step.layout(), 0.3, sparsity) for b in (backend, reference))
    assert torch.equal(ours.num_blocks, expected.num_blocks) and torch.equal(ours.blocks, expected.blocks)
    assert ours.num_blocks[1].max() < 0.6 * 768 / 64


def test_too_large_a_head_is_refused_by_name(device):
    step = Step.random(Shape(264), device, [(0, 1, 1)])
    with pytest.raises(ValueError, match="head sizes up to 256, not 264"):
        step.attention()


def test_a_pool_beyond_2_to_the_31_elements_is_addressed_exactly(device):
    """Only the blocks in use are touched, so on the host this costs address space and no memory."""
    shape = Shape(128, group=1, num_kv_heads=2)
    boundary = 2**31 // (2 * 16 * 128)
    far, near = shape.pool(boundary + 2, device), shape.pool(3, device)
    assert far.keys.numel() > 2**31
    torch.manual_seed(0)
    q, k, v = shape.projection(42, device)
    results = []
    for kernels, kv, first in ((backend, far, boundary - 1), (reference, near, 0)):
        table = [first + 1, first, first + 2]
        chunk = Chunk(range(42), table, 41, range(32, 40, 8))  # dense, sparse and decode tiles
        layout = build_layout([chunk], 16, device)
        kernels.write_kv(k, v, kv, layout.slots)
        index = ops.build_index(kernels, q, kv, layout, 0.1, shape.sparsity)
        results.append((*kernels.attention(q, kv, layout, 0.1, index), index.blocks, kv.keys[table[0]]))
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)
