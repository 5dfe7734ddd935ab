"""Reads each library's layout of a quantised layer into the one description that the kernels know."""

import torch
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.quantization import Scheme
from longwatch.kernels.packed import unpack_codes, unpack_mxfp4
from longwatch.kernels.weight import Fp8Matrix, IntMatrix, QuantisedMatrix

MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "blocks")  # a quantised layer has one
PARTS = (*MARKS, "weight", "scales", "qzeros", "g_idx", "weight_zero_point", "weight_g_idx", "weight_shape")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns is


class StoredMatrix:
    """A layer's `tensors`, by the last part of their names."""

    def __init__(self, layer: str, tensors: dict[str, Tensor], scheme: Scheme, rows: int, columns: int) -> None:
        self._layer, self._tensors, self._scheme, self._rows, self._columns = layer, tensors, scheme, rows, columns
        self._size = min(scheme.group_size, columns)
        self._groups = -(-columns // self._size)

    def read(self) -> QuantisedMatrix:
        if "blocks" in self._tensors:
            shape = (self._rows, self._groups)
            return unpack_mxfp4(self._get("blocks", torch.uint8, *shape, 16), self._get("scales", torch.uint8, *shape))
        if self._scheme.layout == "fp8":
            codes = self._get("weight", torch.float8_e4m3fn, self._rows, self._columns).view(torch.uint8)
            scales = self._by_row("weight_scale_inv" if "weight_scale_inv" in self._tensors else "weight_scale")
            return Fp8Matrix(codes, scales.float(), self._size if scales.shape[1] > 1 else self._columns)
        is_gptq_or_awq = self._scheme.layout != "int"
        codes, scales, zeros = self._gptq_or_awq() if is_gptq_or_awq else self._compressed_tensors()
        order = self._order("g_idx" if is_gptq_or_awq else "weight_g_idx")
        codes = codes if order is None else codes[:, order]
        return IntMatrix(codes, scales, self._size, zeros, self._scheme.bits, order)

    def _gptq_or_awq(self) -> tuple[Tensor, Tensor, Tensor]:
        rows, groups = self._rows, self._groups
        codes = (self._unpack if self._scheme.layout == "awq" else self._unpack_down)("qweight", self._columns, rows).T
        return codes, self._get("scales", None, groups, rows).T, self._unpack("qzeros", groups, rows).T

    def _compressed_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its codes and zeros are signed: as int8 they are stored so, and in words with the middle added."""
        rows, groups, middle = self._rows, self._groups, 2 ** (self._scheme.bits - 1)
        if "weight_packed" in self._tensors:
            codes = self._unpack("weight_packed", rows, self._columns)
        else:
            codes = self._get("weight", torch.int8, rows, self._columns).byte() + middle
        if "weight_zero_point" not in self._tensors and self._scheme.symmetric:
            zeros = codes.new_tensor(middle)
        elif self._tensors.get("weight_zero_point", codes).dtype == torch.int32:
            zeros = self._unpack_down("weight_zero_point", rows, groups)
        else:
            zeros = self._by_row("weight_zero_point").char().byte() + middle
        return codes, self._by_row("weight_scale").expand(rows, groups), zeros.expand(rows, groups)

    def _order(self, name: str) -> Tensor | None:
        """The inputs in the order of their groups, unless they stand so already."""
        if name not in self._tensors and (not self._scheme.act_order or self._groups == 1):
            return None
        groups = self._get(name, None, self._columns).long()
        in_order, order = groups.sort(stable=True)
        if not torch.equal(in_order.cpu(), torch.arange(self._columns) // self._size):
            raise EngineError(f"{self._layer}.{name} does not make groups of {self._size}, as config.json implies.")
        return None if torch.equal(groups, in_order) else order

    def _by_row(self, name: str) -> Tensor:
        """[rows, groups or 1], from a value for the whole matrix, for each row or for each block."""
        rows, block = self._rows, self._scheme.group_rows
        if name in self._tensors and self._tensors[name].shape in ((), (1,), (1, 1), (rows,), (rows, 1)):
            return self._tensors[name].reshape(-1, 1).expand(rows, 1)
        return self._get(name, None, -(-rows // block), self._groups)[torch.arange(rows) // block]

    def _unpack(self, name: str, height: int, width: int) -> Tensor:
        """uint8 [height, width], from words that each hold a stretch of a row."""
        bits, layout = self._scheme.bits, self._scheme.layout
        words = self._get(name, torch.int32, height, -(-width * bits // 32))
        if layout == "gptq":  # version 1 takes 1 from each zero, and borrows from its neighbour in the word
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        codes = unpack_codes(words, bits)
        return (codes.view(height, -1, 8)[..., _AWQ_NIBBLES].flatten(1) if layout == "awq" else codes)[:, :width]

    def _unpack_down(self, name: str, height: int, width: int) -> Tensor:
        """The same, from words that each hold a stretch of a column."""
        words = self._get(name, torch.int32, -(-height * self._scheme.bits // 32), width)
        return unpack_codes(words.T, self._scheme.bits).T[:height]

    def _get(self, name: str, dtype: torch.dtype | None, *shape: int) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or tensor.dtype != (dtype or tensor.dtype):
            found = "missing" if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)}"
            raise EngineError(f"{self._layer}.{name} is {found}, but config.json implies {dtype or 'shape'} {shape}.")
        return tensor
