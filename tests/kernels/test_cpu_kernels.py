"""The CPU kernels against the reference back end, and the reference against the plain formula."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from longwatch.kernels import cpu, reference
from longwatch.kernels.fp8 import E4M3, E5M2, dequantise
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.ops import build_index
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity, empty_scores

CACHE_TYPES = [torch.float32, torch.bfloat16, torch.float16, E4M3, E5M2]
SMALL_TILES = Sparsity(tile=8, key_block=4, probe_stride=2, mass=0.5, sinks=2, window=8, min_length=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def poisoned_cache(*shape_and_type):
    kv = PagedKV.empty(*shape_and_type)
    for tensor in kv.tensors:
        tensor.fill_(0x7F if tensor.dtype == torch.uint8 else math.nan)
    return kv


def filled_cache(lengths, num_kv_heads, block_size, head_dim, dtype):
    """Sequences in scattered blocks, with NaN in every unused slot."""
    counts = [-(-length // block_size) for length in lengths]
    blocks = iter(torch.randperm(sum(counts) + 2).tolist())
    tables = [[next(blocks) for _ in range(count)] for count in counts]
    kv = poisoned_cache(sum(counts) + 2, num_kv_heads, block_size, head_dim, dtype)
    layout = build_layout([Chunk(range(n), table, n) for n, table in zip(lengths, tables, strict=True)], block_size)
    k, v = torch.randn(2, sum(lengths), num_kv_heads, head_dim)
    reference.write_kv(k, v, kv, layout.slots)
    return kv, tables, k, v


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "inner", "outer"), [(1, 8, 5), (5, 33, 16), (23, 200, 100), (301, 400, 130)])
def test_linear_equals_torch_and_ignores_the_other_rows(stored, rows, inner, outer):
    x, matrix, bias = torch.randn(rows, inner), torch.randn(outer, inner).to(stored), torch.randn(outer)
    weight = cpu.pack_weight(matrix, bias, torch.float32)
    out = cpu.linear(x, weight)
    assert weight.data.dtype == stored
    assert_close(out, x @ matrix.float().T + bias, atol=2e-4, rtol=1e-5)
    assert torch.equal(cpu.linear(x[-1:], weight), out[-1:])
    assert torch.equal(cpu.embed(torch.tensor([outer - 1, 0]), weight), matrix[[outer - 1, 0]].float())


@pytest.mark.parametrize("width", [6, 24, 64, 80])
def test_norms_rope_and_activation_equal_the_reference(width):
    x, addend, gain = torch.randn(9, width) * 30, torch.randn(9, width), torch.randn(width)
    assert_close(cpu.rms_norm(x, gain, 1e-5), reference.rms_norm(x, gain, 1e-5))
    assert_close(cpu.gated_silu(x * 2), reference.gated_silu(x * 2))
    assert_close(cpu.gated_gelu(x / 10), reference.gated_gelu(x / 10))
    angles, fused = torch.randn(9, width // 2), torch.randn(9, 8, width)
    results = []
    for backend in (cpu, reference):
        residual, heads = x.clone(), fused.clone()
        backend.rope(heads[:, :4], heads[:, 4:6], angles.cos(), angles.sin())
        backend.rope(heads[:, 6:7], heads[:, 7:], angles[:, :2].cos(), angles[:, :2].sin())  # partial
        backend.apply_sinks(heads, fused[..., 0].contiguous(), fused[0, :, 1].contiguous())
        results.append((backend.add_rms_norm(residual, addend, 0.3, gain, 1e-5), residual, heads))
    assert_close(*results)


@pytest.mark.parametrize("dtype", CACHE_TYPES, ids=str)
@pytest.mark.parametrize("head_dim", [24, 64])
def test_written_bytes_equal_the_reference(dtype, head_dim):
    k, v = torch.randn(2, 500, 2, head_dim) * torch.randn(2, 500, 2, head_dim).mul(3).exp().clamp_max(1e4)
    k[0] = 0
    slots, caches = torch.randperm(600)[:500], [poisoned_cache(120, 2, 5, head_dim, dtype) for _ in range(2)]
    cpu.write_kv(k, v, caches[0], slots)
    reference.write_kv(k, v, caches[1], slots)
    assert_close(caches[0].tensors, caches[1].tensors, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=lambda fp8: fp8.name)
def test_every_fp8_code_and_every_tie_between_codes_agrees_with_torch(fp8):
    numbers = torch.arange(256).to(torch.uint8).view(fp8.dtype).float()
    numbers = numbers[numbers.isfinite()].sort().values
    v = torch.cat([numbers, (numbers[1:] + numbers[:-1]) / 2])[None, None]
    kv = PagedKV.empty(1, 1, 1, v.shape[2], fp8)
    layout = build_layout([Chunk(range(1), [0], 1)], 1)
    cpu.write_kv(v, v, kv, layout.slots)
    assert torch.equal(kv.values.flatten(), v.to(fp8.dtype).view(torch.uint8).flatten())
    out, _ = cpu.attention(torch.zeros_like(v), kv, layout, 1.0)
    assert torch.equal(out[0], dequantise(kv.values, kv.value_scales, fp8)[0, 0])


def test_the_reference_is_causal_softmax_attention():
    kv, (table,), k, v = filled_cache([150], 2, 4, 8, torch.float32)
    q = torch.randn(150, 4, 8)
    out, _ = reference.attention(q, kv, build_layout([Chunk(range(150), table, 140)], 4), 8**-0.5)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    assert_close(out, expected.transpose(0, 1))


@pytest.mark.parametrize("seed", range(30))
def test_attention_and_probes_equal_the_reference_on_mixed_batches(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    head_dim, group, block_size = rng.choice([8, 24, 64, 80]), rng.choice([1, 3, 7]), rng.choice([1, 4, 5, 16])
    sparsity = rng.choice([SMALL_TILES, Sparsity(min_length=0), replace(SMALL_TILES, tile=24, probe_stride=1)])
    lengths = [rng.choice([1, 7, 65, 200, 700]) for _ in range(3)]
    kv, tables, _, _ = filled_cache(lengths, 2, block_size, head_dim, CACHE_TYPES[seed % 5])
    chunks = []
    for length, table in zip(lengths, tables, strict=True):
        start = max(length - rng.choice([1, 30, 260]), 0) // sparsity.tile * sparsity.tile
        prompt = max(length - rng.choice([0, 1, 3]), 1)
        chunks.append(Chunk(range(start, length), table, prompt, sparsity.positions(prompt)))
    layout = build_layout(chunks, block_size)
    if seed % 3 == 0:
        layout = replace(layout, keys=range(64, 192))
    q = torch.randn(len(layout.positions), 2 * group + 4, head_dim)[:, : 2 * group]
    index = None
    if layout.sparse.count:
        scores = [empty_scores(layout, 2 * group, sparsity) for _ in range(2)]
        cpu.score_key_blocks(q, kv, layout, 0.3, sparsity, scores[0])
        reference.score_key_blocks(q, kv, layout, 0.3, sparsity, scores[1])
        assert_close(*scores)
        index = build_index(cpu, q, kv, replace(layout, keys=range(700)), 0.3, sparsity)
    expected = reference.attention(q, kv, layout, 0.3, index)
    assert_close(cpu.attention(q, kv, layout, 0.3, index), expected, atol=2e-5, rtol=1e-5)


def test_only_the_indexed_blocks_and_columns_are_read():
    kv, (table,), k, v = filled_cache([208], 1, 4, 16, torch.float32)
    columns = list(range(5, 200, 2))
    kept = [0, 1, 2, 3, *columns, *range(200, 208)]
    skipped = torch.tensor(sorted(set(range(208)) - set(kept)))
    for stored in kv.tensors:
        stored[torch.tensor(table)[skipped // 4], :, skipped % 4] = math.nan  # masking would let NaN through
    lists = ([[[0, 50, 51]]], [[3]], [[columns]], [[len(columns)]])
    index = SparseIndex(4, *(torch.tensor(values, dtype=torch.int32) for values in lists))
    q = torch.randn(8, 1, 16)
    out, _ = cpu.attention(q, kv, build_layout([Chunk(range(200, 208), table, 999, range(0, 400, 8))], 4), 1.0, index)
    assert_close(out[-1, 0], (k[kept, 0] @ q[-1, 0]).softmax(0) @ v[kept, 0])
    assert index.count_pairs(8) == sum(len(kept) - 7 + query for query in range(8))


def test_the_index_keeps_the_block_that_holds_the_mass_with_sinks_and_window():
    kv, (table,), _, _ = filled_cache([64], 1, 4, 8, torch.float32)
    kv.keys[table[5], 0, 1] = 10.0
    layout = build_layout([Chunk(range(56, 64), table, 99, SMALL_TILES.positions(99))], 4)
    for mass, expected in ((0.9, [0, 5, 14, 15]), (0, [0, 14, 15]), (1, list(range(16)))):
        index = build_index(cpu, torch.ones(8, 1, 8), kv, layout, 1.0, replace(SMALL_TILES, mass=mass))
        assert index.blocks[0, 0, : index.num_blocks[0, 0]].tolist() == expected


@pytest.mark.parametrize("length", [65_535, 65_536, 286_429])
def test_the_last_queries_of_a_long_context_equal_the_formula(length):
    kv = PagedKV(*torch.randn(2, -(-length // 16), 1, 16, 16))
    k, v = (stored.flatten(0, 2)[:length].double() for stored in kv.tensors)
    q = torch.randn(2, 1, 16)
    layout = build_layout([Chunk(range(length - 2, length), range(len(kv.keys)), length - 1)], 16)
    out, _ = cpu.attention(q, kv, layout, 1.0)
    for row, stop in enumerate((length - 1, length)):
        assert_close(out[row, 0].double(), (k[:stop] @ q[row, 0].double()).softmax(0) @ v[:stop], atol=1e-4, rtol=0)


def test_offsets_past_two_to_the_31_are_exact():
    # 64 heads of 128 make a stride of 8,192 a slot. Only the pages that are touched take memory.
    kv, table = PagedKV.empty(262_145, 64, 1, 128, E4M3), [262_143, 262_144]
    q, k, v = torch.randn(3, 2, 64, 128)
    layout = build_layout([Chunk(range(2), table, 1)], 1)
    cpu.write_kv(k, v, kv, layout.slots)
    assert_close(dequantise(kv.values[table], kv.value_scales[table], E4M3)[:, :, 0], v, atol=0.2, rtol=0)
    assert_close(cpu.attention(q, kv, layout, 0.1), reference.attention(q, kv, layout, 0.1))


def test_the_activation_is_within_rounding_of_float64_over_its_whole_range():
    gate = torch.cat([torch.linspace(-30, 30, 9973), torch.tensor([-1e4, -200, -88.5, 88.5, 200, 1e30, torch.nan])])

    result = cpu.gated_silu(torch.cat([gate, torch.ones_like(gate)])[None])[0]

    exact = gate.double() * gate.double().sigmoid()
    torch.testing.assert_close(result.double(), exact, rtol=1e-6, atol=1e-30, equal_nan=True)
