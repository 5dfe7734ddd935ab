"""The fp8 conversions against torch's, code by code."""

import pytest
import torch
import triton
import triton.language as tl

from longwatch.kernels.fp8 import E4M3, E5M2
from longwatch.kernels.triton.codes import decode, encode
from longwatch.kernels.triton.target import target_of

pytestmark = [
    pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=lambda fp8: fp8.name),
    pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered"),  # NumPy, as the interpreter makes NaN
]
CODES = torch.arange(256, dtype=torch.uint8)


@triton.jit
def convert(source, converted, function: tl.constexpr, fp8: tl.constexpr, native: tl.constexpr, size: tl.constexpr):
    lanes = tl.arange(0, size)
    tl.store(converted + lanes, function(tl.load(source + lanes), fp8, native))


def conversions(function, source, dtype, fp8, device):
    """The integer arithmetic's result, and that of the card's own instructions where it has them."""
    size = triton.next_power_of_2(len(source))
    padded = torch.cat([source, source.new_zeros(size - len(source))]).to(device)
    target = target_of(padded.device)
    results = []
    for native in {False, target.native_fp8}:
        converted = torch.empty(size, dtype=dtype, device=device)
        target.launch(convert, 1, padded, converted, function, fp8.name, native, size)
        results.append(converted[: len(source)].cpu())
    return results


def test_all_256_codes_decode_as_in_torch(device, fp8):
    expected = CODES.view(fp8.dtype).float()
    numbers = ~expected.isnan()
    for values in conversions(decode, CODES, torch.float32, fp8, device):
        assert torch.equal(values.isnan(), ~numbers)
        assert torch.equal(values[numbers].view(torch.int32), expected[numbers].view(torch.int32))  # -0 is not 0


def test_every_value_every_tie_and_their_neighbours_encode_as_in_torch(device, fp8):
    values = CODES[:128].view(fp8.dtype).float()
    values = values[values.isfinite()]
    exact = torch.cat([values, (values[1:] + values[:-1]) / 2])
    x = torch.cat([exact, exact.nextafter(torch.tensor(0.0)), exact.nextafter(torch.tensor(torch.inf))])
    x = torch.cat([x, -x])
    for codes in conversions(encode, x, torch.uint8, fp8, device):
        assert torch.equal(codes, x.to(fp8.dtype).view(torch.uint8))


def test_encoding_saturates_and_keeps_nan(device, fp8):
    x = torch.tensor([1e30, -torch.inf, 1.1 * fp8.max_value, torch.nan])
    for codes in conversions(encode, x, torch.uint8, fp8, device):
        values = codes.view(fp8.dtype).float()
        assert values[:3].tolist() == [fp8.max_value, -fp8.max_value, fp8.max_value]
        assert values[3].isnan()
