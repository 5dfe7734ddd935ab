"""Matrices: as the loader describes a quantised one, whoever wrote it, and as a back end keeps any."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """Each row has a scale for each `group_size` columns, and its last group may be short.

    It exists only while a model loads, so a code has a byte to itself. Like a tensor, it is indexed by rows.
    """

    ROW_FIELDS: ClassVar[tuple[str, ...]] = ("codes", "scales")

    codes: Tensor  # uint8 [out, in]
    scales: Tensor  # [out, groups], of any sign, in float16, bfloat16 or float32
    group_size: int  # from 1 to `in`

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in self.ROW_FIELDS})

    def dequantise(self) -> Tensor:
        """The float32 matrix [out, in] that this stands for."""
        raise NotImplementedError

    def _by_column(self, by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(self.group_size, 1)[:, : self.codes.shape[1]]


@dataclass(frozen=True, eq=False)
class IntMatrix(QuantisedMatrix):
    """scale * (code - zero). Codes and zeros run from 0 to 2**bits - 1."""

    ROW_FIELDS = ("codes", "scales", "zeros")

    zeros: Tensor  # uint8 [out, groups]
    bits: int  # 4 or 8
    order: Tensor | None = None  # act-order, int64 [in]: column j of the codes multiplies input order[j]

    def dequantise(self) -> Tensor:
        matrix = self._by_column(self.scales) * (self.codes - self._by_column(self.zeros))
        return matrix if self.order is None else matrix[:, self.order.argsort()]


@dataclass(frozen=True, eq=False)
class Fp8Matrix(QuantisedMatrix):
    """scale * code, with codes in e4m3. A scale that several rows share is repeated for each."""

    def dequantise(self) -> Tensor:
        return self._by_column(self.scales) * self.codes.view(torch.float8_e4m3fn).float()


Matrix = Tensor | QuantisedMatrix


@dataclass(frozen=True)
class Weight:
    """A back end keeps what else a quantised matrix needs in a subclass.

    In a *stack* of experts' weights, every tensor has one more axis in front.
    """

    data: Tensor  # laid out as the back end that packed it likes
    bias: Tensor | None
    out_features: int

    def expert(self, number: int) -> Self:
        """One weight of a stack."""
        return replace(self, **{name: value[number] for name, value in _tensors(self).items()})

    def with_permutation(self) -> "Weight":
        """The same weight, with the order of its inputs spelt out, if its kind can have one."""
        return self


def stack(weights: Sequence[Weight]) -> Weight:
    """Raises a ValueError unless they differ only in their values."""
    if len(set(map(_layout, weights))) > 1:  # act-order may have left some experts' inputs in order
        weights = [weight.with_permutation() for weight in weights]
    if len(set(map(_layout, weights))) > 1:
        raise ValueError("Only weights of one shape and format can be stacked.")
    stacked: dict[str, Any] = {name: torch.stack([vars(one)[name] for one in weights]) for name in _tensors(weights[0])}
    return replace(weights[0], **stacked)


def _tensors(weight: Weight) -> dict[str, Any]:
    return {name: value for name, value in vars(weight).items() if isinstance(value, Tensor)}


def _layout(weight: Weight) -> tuple[object, ...]:
    return tuple((value.shape, value.dtype) if isinstance(value, Tensor) else value for value in vars(weight).values())


def concatenate(matrices: Sequence[Matrix]) -> list[Matrix]:
    """The matrices' rows, in order, in as few matrices as can hold them: one, unless they are quantised differently."""
    runs: list[list[Matrix]] = []
    for matrix in matrices:
        if runs and _form(runs[-1][0]) == _form(matrix):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return [_join(run) for run in runs]


def _form(matrix: Matrix) -> tuple[object, ...]:
    """What the rows of one matrix have in common."""
    if isinstance(matrix, IntMatrix):
        return IntMatrix, matrix.group_size, matrix.bits, None if matrix.order is None else matrix.order.tolist()
    return (Tensor,) if isinstance(matrix, Tensor) else (Fp8Matrix, matrix.group_size)


def _join(run: list[Matrix]) -> Matrix:
    first = run[0]
    if isinstance(first, Tensor):
        return torch.cat(run)  # type: ignore[arg-type]
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in run]) for name in first.ROW_FIELDS}
    return replace(first, **joined)
