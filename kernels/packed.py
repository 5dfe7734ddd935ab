"""A quantised matrix as the reference and Triton back ends keep it: row by row, with two 4-bit codes in a byte."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from longwatch.kernels.weight import Fp8Matrix, IntMatrix, QuantisedMatrix, Weight

ROW_MULTIPLE = 32  # codes, so that every row starts on a multiple of 16 bytes


@dataclass(frozen=True)
class PackedWeight(Weight):
    """`data` is uint8 [out, bytes], with the earlier code in a byte's low bits."""

    in_features: int
    bits: int
    group_size: int
    scales: Tensor  # [groups, out]
    zeros: Tensor | None  # uint8 [groups, out]; None for fp8
    order: Tensor | None

    def with_permutation(self) -> "PackedWeight":
        in_order = torch.arange(self.in_features, device=self.data.device)
        return replace(self, order=in_order) if self.order is None else self

    def unpack(self) -> QuantisedMatrix:
        codes = unpack_codes(self.data, self.bits)[:, : self.in_features]
        if self.zeros is None:
            return Fp8Matrix(codes, self.scales.T, self.group_size)
        return IntMatrix(codes, self.scales.T, self.group_size, self.zeros.T, self.bits, self.order)


def pack(matrix: QuantisedMatrix, bias: Tensor | None) -> PackedWeight:
    bits, zeros, order = 8, None, None
    if isinstance(matrix, IntMatrix):
        bits, zeros, order = matrix.bits, matrix.zeros.T.contiguous(), matrix.order
    out_features, in_features = matrix.codes.shape
    codes = functional.pad(matrix.codes, (0, -in_features % ROW_MULTIPLE))
    data = (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).contiguous()
    scales = matrix.scales.T.contiguous()
    return PackedWeight(data, bias, out_features, in_features, bits, matrix.group_size, scales, zeros, order)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """Integers [rows, words] of any width -> their fields of 4 or 8 bits, lowest first, as uint8 [rows, fields]."""
    pairs = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


def unpack_mxfp4(blocks: Tensor, exponents: Tensor) -> Fp8Matrix:
    """e2m1 codes [rows, groups, 16 bytes], and each group's power of two as bfloat16's exponent has it."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    as_e4m3 = torch.cat([sizes, -sizes]).to(torch.float8_e4m3fn).view(torch.uint8).to(blocks.device)
    return Fp8Matrix(as_e4m3[unpack_codes(blocks, 4).int()], (exponents.short() << 7).view(torch.bfloat16), 32)
