"""Routing, the grouped product and the mixing of each back end, against formulas in float64."""

import os
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from longwatch.kernels import cpu
from longwatch.kernels.ops import load_backend
from longwatch.kernels.rounding import round_matrix, round_to_fp8
from longwatch.kernels.weight import stack

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
interpreted = pytest.mark.skipif(not INTERPRETING, reason="needs Triton's interpreter")
on_gpu = pytest.mark.skipif(INTERPRETING or not torch.cuda.is_available(), reason="needs a CUDA device")
KINDS = {
    "plain": lambda matrix, number: matrix.bfloat16(),
    "int4, act-order but for one": lambda matrix, number: replace(
        round_matrix(matrix, 4, 32), order=torch.randperm(matrix.shape[1]).to(matrix.device) if number else None
    ),
    "fp8": lambda matrix, number: round_to_fp8(matrix, 48),
}


@pytest.fixture(
    params=[
        "cpu",
        "reference",
        pytest.param("triton", marks=interpreted),
        pytest.param("triton cuda", marks=[pytest.mark.gpu, on_gpu]),
    ]
)
def backend(request):
    name, _, device = request.param.partition(" ")
    torch.manual_seed(0)
    with torch.device(device or "cpu"):
        yield load_backend(name)


def route(backend, logits, per_token, normalise=True):
    return backend.route(logits, per_token, normalise, torch.zeros(2, dtype=torch.int64))


def chosen_experts(routing):
    return torch.bucketize(routing.rows, routing.starts, right=True) - 1


@pytest.mark.parametrize("normalise", [False, True])
def test_tokens_go_to_their_best_experts_and_are_counted(backend, normalise):
    logits, counts = torch.randn(50, 19) * 30, torch.tensor([100, 10])
    logits[:, 4] = -1000
    routing = backend.route(logits, 3, normalise, counts)
    best = logits.topk(3).indices
    shares = logits.double().softmax(1).gather(1, best)
    assert torch.equal(chosen_experts(routing), best)
    assert_close(routing.shares, (shares / shares.sum(1, True) if normalise else shares).float())
    by_expert = [token for expert in range(19) for token in range(50) if expert in best[token]]
    assert routing.tokens.tolist() == by_expert and routing.tokens[routing.rows].T.tolist() == [list(range(50))] * 3
    assert counts.tolist() == [250, 28]


def test_ties_go_to_the_first_experts_and_a_nan_spoils_only_its_token(backend):
    routing = route(backend, torch.tensor([[0.0, 1, 1, 1], [torch.nan] * 4, [0, 0, 0, 2]]), 2)
    assert chosen_experts(routing).tolist() == [[1, 2], [0, 1], [3, 0]]
    assert routing.shares.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


@pytest.mark.parametrize("num_tokens", [1, 150])
@pytest.mark.parametrize("kind", KINDS)
def test_a_grouped_product_gives_each_row_its_experts_result(backend, kind, num_tokens):
    matrices = [KINDS[kind](torch.randn(37, 96) / 10, number) for number in range(5)]
    biases, x, addend = torch.randn(5, 37), torch.randn(num_tokens, 96), torch.randn(num_tokens, 37)
    experts = stack([backend.pack_weight(*pair, torch.float32) for pair in zip(matrices, biases, strict=True)])
    logits = torch.randn(num_tokens, 5) + torch.tensor([0, -99, 99, 0, -2])  # one gets no token, and one gets all
    routing, best = route(backend, logits, 2), logits.topk(2).indices

    results = backend.grouped_linear(x, experts, routing, by_token=True)

    values = torch.stack([one if kind == "plain" else one.dequantise() for one in matrices]).double()
    expected = torch.einsum("tkoi,ti->tko", values[best], x.double()) + biases[best]
    assert_close(results[routing.rows].double(), expected, atol=1e-4, rtol=0)
    assert torch.equal(backend.grouped_linear(x[routing.tokens], experts, routing, by_token=False), results)
    routing = routing._replace(shares=torch.rand(num_tokens, 2))
    mixed = (expected * routing.shares[..., None]).sum(1)
    assert_close(backend.mix_experts(results, routing, None).double(), mixed, atol=1e-4, rtol=0)
    assert_close(backend.mix_experts(results, routing, addend).double(), mixed + addend, atol=1e-4, rtol=0)


def test_the_clamped_gate_follows_its_formula_and_keeps_a_nan(backend):
    gate, up = torch.randn(2, 3, 37) * 8
    gate[0, 0] = up[1, 1] = torch.nan
    low_gate = gate.double().clamp(max=7)
    expected = low_gate * torch.sigmoid(1.702 * low_gate) * (up.clamp(-7, 7) + 1)
    assert_close(backend.gated_clamped(torch.cat([gate, up], 1), 1.702, 7), expected.float(), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("num_tokens", [3, 20, 700])
def test_on_the_cpu_a_row_has_the_bits_of_its_expert_on_that_token_alone(dtype, num_tokens):
    weights = [cpu.pack_weight(torch.randn(70, 901).bfloat16(), torch.randn(70), dtype) for _ in range(6)]
    x, routing = torch.randn(num_tokens, 901), route(cpu, torch.randn(num_tokens, 6) + torch.arange(6), 2)
    results = cpu.grouped_linear(x, stack(weights), routing, by_token=True)[routing.rows]
    for token, experts in enumerate(chosen_experts(routing).tolist()):
        assert torch.equal(results[token], torch.cat([cpu.linear(x[token, None], weights[one]) for one in experts]))


def test_weights_of_different_formats_cannot_be_stacked(backend):
    matrix = torch.randn(8, 64)
    with pytest.raises(ValueError, match="one shape and format"):
        stack([backend.pack_weight(round_matrix(matrix, bits), None, torch.float32) for bits in (4, 8)])
