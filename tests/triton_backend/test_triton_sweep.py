"""Each kernel against the reference, over drawn lengths, batches, block tables, indexes and windows."""

import os
from math import lcm

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32
from triton_steps import Shape, Step

from longwatch.kernels import reference
from longwatch.kernels import triton as backend
from longwatch.kernels.sparse import Sparsity

ODD_TILES = Sparsity(tile=18, key_block=6, probe_stride=3, min_length=18)
WIDE_TILES = Sparsity(tile=48, key_block=24, probe_stride=8, min_length=48)
EVEN_TILES = Sparsity(tile=32, key_block=32, probe_stride=8, min_length=32)
# Every head size with every cache type. Query types, groups, block sizes, tiles and cards go round among them.
SHAPES = [
    Shape(24, "auto", float32, group=2, num_kv_heads=2, block_size=4, arch=80),
    Shape(24, "fp8_e4m3", float16, group=3, block_size=5, sparsity=ODD_TILES),
    Shape(24, "fp8_e5m2", bfloat16, group=1, num_kv_heads=3, block_size=1),
    Shape(64, "auto", bfloat16, group=1, num_kv_heads=2, block_size=7, sparsity=ODD_TILES),
    Shape(64, "fp8_e4m3", float32, group=2, block_size=16, sparsity=EVEN_TILES),
    Shape(64, "fp8_e5m2", float16, group=2, block_size=3, sparsity=WIDE_TILES, arch=75),
    Shape(80, "auto", float16, group=5, block_size=32, sparsity=WIDE_TILES, arch=89),
    Shape(80, "fp8_e4m3", bfloat16, group=2, num_kv_heads=2, block_size=12, sparsity=ODD_TILES, arch=80),
    Shape(80, "fp8_e5m2", float32, group=1, block_size=100),
    Shape(128, "auto", float16, group=8, block_size=16, sparsity=EVEN_TILES, arch=100),
    Shape(128, "fp8_e4m3", bfloat16, group=4, block_size=16, sparsity=Sparsity(min_length=128)),
    Shape(128, "fp8_e5m2", float16, group=2, num_kv_heads=2, block_size=8),
    Shape(256, "fp8_e4m3", bfloat16, group=2, block_size=16, sparsity=EVEN_TILES),
    Shape(6, "auto", float16, group=1, block_size=2),
]
seeded = settings(
    max_examples=int(os.environ.get("LONGWATCH_TEST_EXAMPLES", 4)), derandomize=True, deadline=None, database=None
)


@st.composite
def sequences(draw, sparsity):
    """(computed, new, prompt) tokens: a chunk that holds a sparse tile, then any others."""
    tile = sparsity.tile
    done = tile * draw(st.integers(1, max(2, 100 // tile)))
    drawn = [(done, tile, done + tile + draw(st.integers(1, 200)))]
    for _ in range(draw(st.integers(1, 2))):
        done, new = draw(st.integers(0, 150)), draw(st.integers(1, 140))
        if draw(st.booleans()):  # generated tokens, as after a preemption
            drawn.append((done + 1, min(new, 2), 1))
        else:  # the end of a prompt, in its last tile
            new = min(new, tile - done % tile)
            drawn.append((done, new, done + new))
    return draw(st.permutations(drawn))


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[pytest.mark.slow] * (n % 2)) for n, shape in enumerate(SHAPES)], ids=str
)
@seeded
@given(data=st.data())
def test_attention_and_scores_equal_the_reference(device, shape, data):
    step = Step.random(shape, device, data.draw(sequences(shape.sparsity)), data.draw(st.integers(0, 2**16)))
    keys = None
    if data.draw(st.booleans()):
        unit = lcm(shape.block_size, shape.sparsity.key_block)
        first = data.draw(st.integers(0, 64 // unit))
        keys = range(first * unit, (first + data.draw(st.integers(1, max(1, 128 // unit)))) * unit)
    step.check_attention(step.random_index(max_columns=data.draw(st.sampled_from([5, 0, 70]))), keys)
    step.check_scores(keys)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@seeded
@given(num_tokens=st.integers(1, 70), exponent=st.integers(-12, 12))
def test_written_bytes_equal_the_reference_and_other_slots_stay(device, shape, num_tokens, exponent):
    torch.manual_seed(num_tokens)
    _, k, v = shape.projection(num_tokens, device)
    k *= 2.0**exponent
    v[0] = 0
    num_blocks = num_tokens // shape.block_size + 2
    slots = torch.randperm(num_blocks * shape.block_size)[:num_tokens].to(device)
    ours, expected = (shape.poisoned_pool(num_blocks, device) for _ in range(2))
    backend.write_kv(k, v, ours, slots, shape.target(device))
    reference.write_kv(k, v, expected, slots)
    for stored, wanted in zip(ours.tensors, expected.tensors, strict=True):
        assert torch.equal(stored.view(torch.uint8), wanted.view(torch.uint8))


def assert_rounds_alike(ours, expected):
    assert ours.dtype == expected.dtype
    tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-5)  # a card's exp and division are approximate
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@seeded
@given(num_tokens=st.integers(1, 40), divisor=st.sampled_from([2, 4]))
def test_whole_and_partial_rope_equal_the_reference_and_leave_v_alone(device, shape, num_tokens, divisor):
    torch.manual_seed(num_tokens)
    ours = shape.projection(num_tokens, device)
    expected = [part.clone() for part in ours]
    angles = 100 * torch.rand(num_tokens, shape.head_dim // divisor, device=device)
    backend.rope(*ours[:2], angles.cos(), angles.sin())
    reference.rope(*expected[:2], angles.cos(), angles.sin())
    assert_rounds_alike(torch.cat(ours[:2], 1), torch.cat(expected[:2], 1))
    assert torch.equal(ours[2], expected[2])


@pytest.mark.parametrize(("dtype", "width"), [(float32, 24), (float16, 577), (bfloat16, 4096), (float32, 1025)])
@seeded
@given(num_tokens=st.integers(1, 9), multiplier=st.sampled_from([1, 0.22]))
def test_norms_and_the_gate_equal_the_reference(device, dtype, width, num_tokens, multiplier):
    torch.manual_seed(num_tokens)
    residual, x = torch.randn(2, num_tokens, width).to(device, dtype)
    residual, x, gain = residual.clone(), x.clone(), torch.randn(width).to(device, dtype)
    heads = torch.stack([300 * x, x / 300], 1)  # squares beyond float16, and a mean near eps
    assert_rounds_alike(backend.rms_norm(heads, gain, 1e-5), reference.rms_norm(heads, gain, 1e-5))

    expected_residual = residual.clone()
    expected = reference.add_rms_norm(expected_residual, x, multiplier, gain, 1e-5)
    assert_rounds_alike(backend.add_rms_norm(residual, x, multiplier, gain, 1e-5), expected)
    assert_rounds_alike(residual, expected_residual)

    gate_up = torch.cat([10 * x, residual], 1)
    assert_rounds_alike(backend.gated_silu(gate_up), reference.gated_silu(gate_up))
    assert_rounds_alike(backend.gated_gelu(gate_up), reference.gated_gelu(gate_up))


def test_sinks_equal_one_more_logit_in_the_softmax(device):
    torch.manual_seed(0)
    logits, values, sinks = (torch.randn(size, device=device) for size in ((50, 3, 7), (7, 24), (3,)))
    output = logits.softmax(-1) @ values
    backend.apply_sinks(output, logits.logsumexp(-1), sinks)
    weights = torch.cat([logits, sinks[:, None].expand(50, 3, 1)], -1).softmax(-1)
    assert_rounds_alike(output, weights[..., :-1] @ values)
