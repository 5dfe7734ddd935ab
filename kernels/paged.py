"""One layer's keys and values, stored in blocks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from longwatch.kernels.fp8 import Fp8Format
from longwatch.kernels.layout import Layout


@dataclass(frozen=True)
class PagedKV:
    """All tensors are contiguous. A slot that was never written holds anything, NaN included."""

    keys: Tensor  # [num_blocks, num_kv_heads, block_size, head_dim]; uint8 codes with fp8
    values: Tensor
    fp8: Fp8Format | None = None
    key_scales: Tensor | None = None  # float32 [num_blocks, num_kv_heads, block_size], only with fp8
    value_scales: Tensor | None = None
    model_dtype: torch.dtype = torch.float32  # attention may round its operands to this, whatever they are stored as

    @staticmethod
    def empty(
        num_blocks: int,
        num_kv_heads: int,
        block_size: int,
        head_dim: int,
        dtype: torch.dtype | Fp8Format,
        device: torch.device | str = "cpu",
        model_dtype: torch.dtype = torch.float32,
    ) -> "PagedKV":
        shape = (num_blocks, num_kv_heads, block_size, head_dim)
        if isinstance(dtype, torch.dtype):
            keys, values = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))
            return PagedKV(keys, values, model_dtype=model_dtype)
        keys, values = (torch.empty(shape, dtype=torch.uint8, device=device) for _ in range(2))
        key_scales, value_scales = (torch.empty(shape[:3], dtype=torch.float32, device=device) for _ in range(2))
        return PagedKV(keys, values, dtype, key_scales, value_scales, model_dtype)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(t for t in (self.keys, self.values, self.key_scales, self.value_scales) if t is not None)

    @property
    def num_kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def block_size(self) -> int:
        return self.keys.shape[2]


# Yields a layout's keys: all at once, or with offload a stretch at a time, each with a layout of its own.
Read = Callable[[Layout], Iterable[tuple[PagedKV, Layout]]]
