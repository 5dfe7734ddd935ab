"""The CPU's attention with windows and in bf16, and the bits that it promises."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from longwatch.kernels import cpu, reference
from longwatch.kernels.cpu import prefill
from longwatch.kernels.cpu.product import Arithmetic, arithmetic_for
from longwatch.kernels.fp8 import E4M3
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity, empty_scores

LENGTH, PROMPT, BLOCK_SIZE, HEADS, HEAD_DIM, SCALE = 400, 397, 5, 3, 24, 0.3
TABLE = range(LENGTH // BLOCK_SIZE - 1, -1, -1)


@pytest.fixture(params=Arithmetic, ids=lambda arithmetic: arithmetic.name)
def tolerance(request, monkeypatch):
    """Chooses the arithmetic, and gives its error."""
    if request.param == Arithmetic.BF16 and arithmetic_for(torch.bfloat16) != Arithmetic.BF16:
        pytest.skip("This processor has no bf16 instructions.")
    monkeypatch.setattr(prefill, "arithmetic_for", lambda _: request.param)
    return {"atol": 2e-5 if request.param == Arithmetic.FLOAT32 else 3e-2, "rtol": 0}


def sequence(model_dtype=torch.float32):
    torch.manual_seed(0)
    kv = PagedKV.empty(len(TABLE), 1, BLOCK_SIZE, HEAD_DIM, E4M3, model_dtype=model_dtype)
    reference.write_kv(*torch.randn(2, LENGTH, 1, HEAD_DIM), kv, layout_of(range(LENGTH)).slots)
    return torch.randn(LENGTH, HEADS, HEAD_DIM), kv


def layout_of(positions, window=None, sparse=range(0)):
    return replace(build_layout([Chunk(positions, TABLE, PROMPT, sparse)], BLOCK_SIZE), window=window)


@pytest.mark.parametrize("window", [None, 1, 7, 64, 131, 300, 2**40])
def test_attention_equals_the_reference_and_ignores_chunks_other_heads_and_freed_keys(tolerance, window):
    q, kv = sequence()
    layout = layout_of(range(LENGTH), window)
    whole = cpu.attention(q, kv, layout, SCALE)
    assert_close(whole, reference.attention(q, kv, layout, SCALE), **tolerance)
    alone = cpu.attention(q[:, 1:2], kv, layout, SCALE)
    assert_close(alone, [result[:, 1:2] for result in whole], atol=0, rtol=0)

    for start, stop in [(0, 1), (1, 66), (66, 67), (67, 263), (263, 396), (396, 398), (398, 400)]:
        part, num_freed = layout_of(range(start, stop), window), max(start - (window or LENGTH) + 1, 0)
        for scales in (kv.key_scales, kv.value_scales):
            scales.view(-1)[layout.slots[:num_freed]] = math.nan
        part.block_tables[: num_freed // BLOCK_SIZE] = 2**40
        chunked = cpu.attention(q[start:stop], kv, part, SCALE)
        assert_close(chunked, [result[start:stop] for result in whole], atol=0, rtol=0)


def test_probes_blocks_and_columns_equal_the_reference(tolerance):
    q, kv = sequence()
    sparsity = Sparsity(tile=30, key_block=15, probe_stride=2, min_length=240)
    q, layout = q[240:390], layout_of(range(240, 390), sparse=sparsity.positions(PROMPT))
    for probes in (sparsity, replace(sparsity, key_block=1)):
        scores = [empty_scores(layout, HEADS, probes) for _ in range(2)]
        cpu.score_key_blocks(q, kv, layout, SCALE, probes, scores[0])
        reference.score_key_blocks(q, kv, layout, SCALE, probes, scores[1])
        assert_close(*scores, **tolerance)

    behind = layout.sparse.table[:, 2, None, None] - torch.arange(0, 390, 15)
    keep = ((torch.rand(5, HEADS, 26) < 0.3) | (behind <= 0)) & (behind > -30)
    index = SparseIndex.from_mask(15, keep, torch.arange(1, 240, 2).expand(5, HEADS, -1))
    expected = reference.attention(q, kv, layout, SCALE, index)
    assert_close(cpu.attention(q, kv, layout, SCALE, index), expected, **tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_only_a_bfloat16_model_is_rounded_and_only_where_the_processor_gains(dtype):
    q, kv = sequence(dtype)
    layout = layout_of(range(LENGTH))
    error = cpu.attention(q, kv, layout, SCALE)[0] - reference.attention(q, kv, layout, SCALE)[0]
    assert (error.abs().max() > 1e-4) == (dtype == torch.bfloat16 and arithmetic_for(dtype) == Arithmetic.BF16)
