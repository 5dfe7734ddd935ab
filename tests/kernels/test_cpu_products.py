"""The CPU's linear layers against float64, in each weight format and arithmetic."""

import pytest
import torch
from torch.testing import assert_close

from longwatch import LLM
from longwatch.kernels import cpu
from longwatch.kernels.cpu import panels, product
from longwatch.kernels.cpu.product import Arithmetic
from longwatch.kernels.weight import Fp8Matrix, IntMatrix

needs_bf16 = pytest.mark.skipif(not product.has_bf16(), reason="this processor lacks AVX-512 BF16")
ARITHMETICS = [Arithmetic.FLOAT32, Arithmetic.BF16_TWIN, pytest.param(Arithmetic.BF16, marks=needs_bf16)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def integers(outer, inner, bits, group_size, scale_type=torch.float16, order=None):
    groups = (outer, -(-inner // group_size))
    codes, zeros = (torch.randint(2**bits, shape, dtype=torch.uint8) for shape in ((outer, inner), groups))
    return IntMatrix(codes, (torch.randn(groups) / 2**bits).to(scale_type), group_size, zeros, bits, order)


def fp8(outer, inner, group_size):
    codes = torch.randint(127, (outer, inner), dtype=torch.uint8) | 128 * torch.randint(2, (outer, inner)).byte()
    return Fp8Matrix(codes, torch.randn(outer, -(-inner // group_size)) / 448, group_size)


MATRICES = {
    "bf16": lambda: torch.randn(100, 1632).bfloat16(),
    "bf16, odd and very deep": lambda: torch.randn(53, 8301).bfloat16(),
    "int4, a short last group": lambda: integers(100, 1600, 4, 128),
    "int4, act-order": lambda: integers(53, 1728, 4, 64, order=torch.randperm(1728)),
    "int4, groups of 5": lambda: integers(7, 33, 4, 5, torch.bfloat16),
    "int8, one group": lambda: integers(96, 891, 8, 891, torch.float32),
    "fp8": lambda: fp8(50, 891, 128),
}


@pytest.mark.parametrize("arithmetic", ARITHMETICS, ids=lambda arithmetic: arithmetic.name)
@pytest.mark.parametrize("name", MATRICES)
def test_a_product_equals_float64_and_ignores_other_rows_and_features(name, arithmetic):
    matrix = MATRICES[name]()
    values = matrix if isinstance(matrix, torch.Tensor) else matrix.dequantise()
    x, bias = torch.randn(271, values.shape[1]), torch.randn(len(matrix))
    weight = panels.pack(matrix, bias, arithmetic)

    out = cpu.linear(x, weight)

    left, right = (t if arithmetic == Arithmetic.FLOAT32 else t.bfloat16() for t in (x, values))
    assert_close(out.double(), left.double() @ right.double().T + bias, atol=2e-3, rtol=1e-5)
    for rows in (slice(0), slice(1), slice(3, 5), slice(9, 24), slice(-35, None)):
        assert torch.equal(cpu.linear(x[rows], weight), out[rows])
    assert torch.equal(cpu.linear(x, panels.pack(matrix[3:], bias[3:], arithmetic)), out[:, 3:])


@pytest.mark.parametrize("arithmetic", ARITHMETICS, ids=lambda arithmetic: arithmetic.name)
@pytest.mark.parametrize("width", [48, 50, 48 * 37])
@pytest.mark.parametrize("gate", [cpu.gated_silu, cpu.gated_gelu])
def test_a_fused_gate_has_the_bits_of_a_gate_after_the_product(arithmetic, width, gate):
    for matrix in (torch.randn(2 * width, 1632).bfloat16() / 40, integers(2 * width, 200, 4, 128)):
        weight = panels.pack(matrix, torch.randn(2 * width), arithmetic)
        for num_rows in (3, 25, 271):
            x = torch.randn(num_rows, weight.in_features)
            assert torch.equal(cpu.gated_linear(x, weight, gate), gate(cpu.linear(x, weight)))


@pytest.mark.parametrize("inner", [33, 64])
def test_padding_does_not_let_a_bad_row_spoil_its_neighbours(inner):
    x = torch.randn(3, inner)
    x[::2] = torch.nan
    for matrix in (torch.randn(5, inner).bfloat16(), integers(5, inner, 4, 5, torch.bfloat16)):
        assert cpu.linear(x, cpu.pack_weight(matrix, None, torch.float32))[1].isfinite().all()


@pytest.mark.parametrize("group_size", [32, 64, 128, 576])
def test_int4_takes_under_three_tenths_of_the_16_bit_bytes(group_size):
    weight = cpu.pack_weight(integers(960, 576, 4, group_size), None, torch.float32)
    assert weight.inputs is None
    assert weight.data.nbytes < 0.3 * 2 * 960 * 576


def test_only_bfloat16_on_a_processor_with_the_instructions_rounds_the_inputs(monkeypatch):
    def rounds(dtype):
        x = torch.full((1, 2), 1 + 2**-10)
        return not torch.equal(cpu.linear(x, cpu.pack_weight(torch.eye(2).bfloat16(), None, dtype)), x)

    assert [rounds(dtype) for dtype in (torch.float32, torch.float16)] == [False, False]
    assert rounds(torch.bfloat16) == product.has_bf16()
    monkeypatch.setattr(product, "has_bf16", lambda: False)
    assert not rounds(torch.bfloat16)


def test_instructions_that_disagree_with_the_twin_are_not_used(monkeypatch):
    sample = product._sample

    def faulty(arithmetic, inputs):
        return sample(Arithmetic.BF16_TWIN, inputs[1:] if arithmetic == Arithmetic.BF16 else inputs)

    monkeypatch.setattr(product, "has_bf16", lambda: True)
    monkeypatch.setattr(product, "_sample", faulty)
    monkeypatch.setattr(product, "_bf16_agrees", product._bf16_agrees.__wrapped__)
    with pytest.warns(RuntimeWarning, match="multiplies in float32 instead"):
        assert product.arithmetic_for(torch.bfloat16) == Arithmetic.FLOAT32


@pytest.mark.parametrize(
    ("has_bf16", "dtype", "hints"), [(1, "auto", True), (1, "bfloat16", False), (0, "auto", False)]
)
def test_the_start_up_line_says_when_bfloat16_would_be_faster(monkeypatch, capsys, has_bf16, dtype, hints):
    monkeypatch.setattr(product, "has_bf16", lambda: has_bf16)
    monkeypatch.setattr(product, "_bf16_agrees", lambda: False)
    LLM("builtin:tiny", device="cpu", dtype=dtype, num_kv_blocks=4)
    assert ("dtype='bfloat16' prefills faster" in capsys.readouterr().err) == hints
