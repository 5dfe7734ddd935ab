"""Quantises an ordinary matrix, with no calibration data. A row's result depends on that row alone."""

import torch
from torch import Tensor
from torch.nn import functional

from longwatch.kernels.fp8 import E4M3, quantise
from longwatch.kernels.weight import Fp8Matrix, IntMatrix

# The shares of a group's range to try. With 16 levels, clipping the ends often costs less than a coarser step.
_SPANS = {4: (1.0, 0.94, 0.88), 8: (1.0,)}
_CACHED_ELEMENTS = 2**17  # a CPU rounds so many at a time, which stay in its cache
_HALF = torch.finfo(torch.float16)


def round_matrix(matrix: Tensor, bits: int, group_size: int = 64) -> IntMatrix:
    width = matrix.shape[1]
    group_size = min(group_size, width)
    parts = matrix.split(max(1, (_CACHED_ELEMENTS if matrix.is_cpu else 2**24) // width))
    rounded = [_round_groups(_grouped(part, group_size), bits) for part in parts]
    codes, scales, zeros = (torch.cat(each) for each in zip(*rounded, strict=True))
    return IntMatrix(codes.flatten(1)[:, :width], scales, group_size, zeros, bits)


def round_to_fp8(matrix: Tensor, group_size: int) -> Fp8Matrix:
    width = matrix.shape[1]
    group_size = min(group_size, width)
    codes, scales = quantise(_grouped(matrix, group_size), E4M3)
    return Fp8Matrix(codes.flatten(1)[:, :width], scales, group_size)


def _grouped(matrix: Tensor, group_size: int) -> Tensor:
    """float32 [rows, groups, group_size]. Zeros fill a short group: they round exactly, so they change nothing."""
    return functional.pad(matrix.float(), (0, -matrix.shape[1] % group_size)).unflatten(1, (-1, group_size))


def _round_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, float16 scales and zeros. Each group takes the span that leaves it the least squared error."""
    top = 2**bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    spans = groups.new_tensor(_SPANS[bits]).view(-1, 1, 1, 1)
    scales = (spans * (high - low) / top).clamp(_HALF.tiny * _HALF.eps, _HALF.max).half().float()
    zeros = ((top - (high + low) / scales) / 2).round().clamp(0, top)

    def steps(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-zeros, top - zeros)

    errors = steps(scales, zeros).mul_(scales).sub_(groups).square_().sum(-1, keepdim=True)
    best = errors.min(0, keepdim=True).indices
    scales, zeros = scales.gather(0, best)[0], zeros.gather(0, best)[0]
    return steps(scales, zeros).add_(zeros).byte(), scales[..., 0].half(), zeros[..., 0].byte()
