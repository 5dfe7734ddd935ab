"""The products that read weights packed, against torch's product with the dequantised matrix."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from longwatch.kernels import triton as backend
from longwatch.kernels.rounding import round_matrix, round_to_fp8
from longwatch.kernels.weight import Fp8Matrix

KINDS = {
    "int4": lambda matrix: round_matrix(matrix, 4, 64),
    "int4, act-order": lambda matrix: replace(round_matrix(matrix, 4, 13), order=torch.randperm(151).to(matrix.device)),
    "int8 a row": lambda matrix: round_matrix(matrix, 8, 151),
    "fp8": lambda matrix: round_to_fp8(matrix, 128),
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


@pytest.mark.parametrize(
    ("dtype", "num_rows"),
    [(torch.float16, 1), (torch.float16, 131), (torch.bfloat16, 17), (torch.float32, 65)],
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_product_equals_the_dequantised_one(device, kind, dtype, num_rows):
    torch.manual_seed(0)
    matrix, bias = KINDS[kind](torch.randn(37, 151, device=device) / 12), torch.randn(37, device=device).to(dtype)
    x = torch.randn(num_rows, 151, device=device).to(dtype)
    result = backend.linear(x, backend.pack_weight(matrix, bias, dtype))
    expected = x.double() @ matrix.dequantise().double().T + bias
    assert result.dtype == dtype
    assert_close(result.double(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def test_every_fp8_code_is_read_exactly(device):
    codes = torch.arange(256, device=device).byte()[:, None]
    weight = backend.pack_weight(Fp8Matrix(codes, torch.ones(256, 1, device=device), 1), None, torch.float16)
    result = backend.linear(torch.ones(1, 1, dtype=torch.float16, device=device), weight)
    assert_close(result, codes.view(torch.float8_e4m3fn).half().T, atol=0, rtol=0, equal_nan=True)
