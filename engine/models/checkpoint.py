"""A model's tensors by name, read one at a time so that loading never holds two copies of the weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.model_source import ModelSource
from longwatch.kernels.weight import Matrix


class Checkpoint:
    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self._device = device
        self._unread: dict[str, Callable[[], Tensor]] = {}
        if source.builtin:
            construct = resolve_name(source.builtin.weights)
            self._unread = {name: tensor.clone for name, tensor in construct(source.config).items()}
        for file in source.weight_files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._unread.update({name: partial(_read, file, name) for name in tensors.keys()})  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise EngineError(f"Cannot read {file} ({error}): download it again.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def has_matrix(self, layer: str) -> bool:
        return f"{layer}.weight" in self

    def matrix(self, layer: str, out_features: int, in_features: int) -> Matrix:
        """The matrix of a linear layer, such as "lm_head", in whichever format it is stored."""
        return self.take(f"{layer}.weight", out_features, in_features)

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise EngineError(f"The checkpoint lacks {name}: it is incomplete, or config.json is another model's.")
        tensor = self._unread.pop(name)()
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise EngineError(
                f"{name} is {tensor.dtype}: quantised weights are not supported; use the unquantised ones."
            )
        if tensor.shape != shape:
            raise EngineError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        # A copy, so that the file may change or go while the engine runs.
        return tensor.to(self._device, copy=True)

    def check_all_taken(self) -> None:
        """A tensor that nobody asked for means a part of the model that would be left out in silence."""
        if left := sorted(name for name in self._unread if not name.endswith("rotary_emb.inv_freq")):
            raise EngineError(f"The checkpoint holds {left[0]}, for which config.json's architecture has no place.")


def _read(file: Path, name: str) -> Tensor:
    # Opened each time: the mapped pages leave resident memory as soon as the tensor is dropped.
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)
