"""A model's tensors by name, read one at a time so that loading never holds two copies of the weights."""

import logging
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.formats import MARKS, PARTS, StoredMatrix
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.models.quantization import Scheme
from longwatch.kernels.rounding import round_matrix, round_to_fp8
from longwatch.kernels.weight import IntMatrix, Matrix

logger = logging.getLogger(__name__)
_ACTIVATION_SCALE = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$")
_OPENINGS = 500  # of one file, at most
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class Checkpoint:
    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self._device, self._config = device, source.config
        self._unread: dict[str, Callable[[], Tensor]] = {}
        if source.builtin and not source.dummy:
            construct = resolve_name(source.builtin.weights)
            self._unread = {name: tensor.clone for name, tensor in construct(source.config).items()}
        for file in source.weight_files:
            try:
                reader = _Reader(file)
                self._unread |= {name: partial(reader.read, name) for name in reader.names}
            except (SafetensorError, OSError) as error:
                raise EngineError(f"Cannot read {file} ({error}): download it again.") from None
        self._unread = {_text_name(name): read for name, read in self._unread.items() if not _VISION.match(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def has_matrix(self, layer: str) -> bool:
        return any(f"{layer}.{part}" in self for part in ("weight", *MARKS))

    def matrix(self, layer: str, out_features: int, in_features: int) -> Matrix:
        """The matrix of a linear layer, such as "lm_head", in whichever format it is stored."""
        quantization = self._config.quantization
        is_packed = quantization.method and any(f"{layer}.{part}" in self for part in MARKS)
        if is_packed and (scheme := quantization.scheme(layer, skip=False)):
            tensors = {part: self._pop(f"{layer}.{part}") for part in PARTS if f"{layer}.{part}" in self}
            return StoredMatrix(layer, tensors, scheme, out_features, in_features).read()
        matrix = self.take(f"{layer}.weight", out_features, in_features)
        return matrix if quantization.method else _rounded(matrix, quantization.scheme(layer))

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise EngineError(f"The checkpoint lacks {name}: it is incomplete, or config.json is another model's.")
        tensor = self._pop(name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise EngineError(f"{name} is {tensor.dtype}, but config.json describes no quantised weights there.")
        if tensor.shape != shape:
            raise EngineError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        return tensor

    def unstack(self, layer: str) -> bool:
        """Make the layers "layer.0", "layer.1"... of any tensors that hold all experts. Says if there were some."""
        parts = {layer: "weight"} | {f"{layer}{joint}{part}": part for part in (*PARTS, "bias") for joint in "._"}
        experts, names = self._config.experts, [name for name in parts if name in self]
        for name in names:
            part, stack = parts[name], self._unread.pop(name)()
            if stack.shape[:1] != (experts.count,) or (part == "weight" and stack.ndim != 3):
                raise EngineError(f"{name} has the shape {tuple(stack.shape)}, which is not {experts.count} experts'.")
            if experts.clamped_gate and stack.ndim > 1:  # gpt-oss transposes, and alternates the gate's rows and up's
                stack = stack.mT if part == "weight" else stack
                stack = torch.cat([stack[:, ::2], stack[:, 1::2]], 1) if "gate_up" in name else stack
            self._unread |= {f"{layer}.{number}.{part}": tensor.detach for number, tensor in enumerate(stack)}
        return bool(names)

    def check_all_taken(self, log: bool = True) -> None:
        """A tensor that nobody asked for means a part of the model that would be left out in silence."""
        scales = set(filter(_ACTIVATION_SCALE.search, self._unread))
        if scales and log:
            logger.warning(
                f"The checkpoint's KV and input scales, such as {min(scales)}, are not used: inputs stay unquantised, "
                "and an fp8 KV cache gives each vector a scale of its own."
            )
        if left := sorted(name for name in self._unread.keys() - scales if not name.endswith("rotary_emb.inv_freq")):
            raise EngineError(f"The checkpoint holds {left[0]}, for which config.json's architecture has no place.")

    def _pop(self, name: str) -> Tensor:
        # A copy, so that the file may change or go while the engine runs.
        return self._unread.pop(name)().to(self._device, copy=True)


class DummyCheckpoint(Checkpoint):
    """Makes up what it is asked for. A tensor's name is its seed, so every process gets the same model."""

    def take(self, name: str, *shape: int) -> Tensor:
        dtype = {"float32": torch.float32, "float16": torch.float16}.get(self._config.checkpoint_dtype, torch.bfloat16)
        # Gains are near 1, and a matrix keeps the size of what it multiplies.
        centre, reach = (1, 0.1) if len(shape) == 1 else (0, (3 / shape[-1]) ** 0.5)
        tensor = torch.empty(shape, device=self._device)  # a CPU would take a minute over what a GPU holds
        return tensor.uniform_(centre - reach, centre + reach, generator=_seeded(name, tensor.is_cuda)).to(dtype)

    def matrix(self, layer: str, out_features: int, in_features: int) -> Matrix:
        scheme = self._config.quantization.scheme(layer)
        matrix = _rounded(self.take(f"{layer}.weight", out_features, in_features), scheme)
        if isinstance(matrix, IntMatrix) and scheme and scheme.act_order:  # it has a cost, which should be measured
            return replace(matrix, order=torch.randperm(in_features, generator=_seeded("")).to(self._device))
        return matrix


def _seeded(name: str, on_gpu: bool = False) -> torch.Generator:
    return torch.Generator("cuda" if on_gpu else "cpu").manual_seed(zlib.crc32(name.encode()))


def _rounded(matrix: Tensor, scheme: Scheme | None) -> Matrix:
    if scheme is None:
        return matrix
    size = scheme.group_size
    return round_to_fp8(matrix, size) if scheme.layout == "fp8" else round_matrix(matrix, scheme.bits, size)


def _text_name(name: str) -> str:
    """A multimodal checkpoint keeps its text model under "language_model.model." or "model.language_model."."""
    return name.replace("language_model.", "", 1)


class _Reader:
    """A file's mapped pages stay resident while it is open, but opening parses the names of all its experts."""

    def __init__(self, file: Path) -> None:
        self._file, self._num_reads = file, 0
        self._tensors: safe_open | None = safe_open(file, "pt")
        self.names: list[str] = self._tensors.keys()

    def read(self, name: str) -> Tensor:
        tensors = self._tensors or safe_open(self._file, "pt")
        self._num_reads += 1
        self._tensors = tensors if self._num_reads % (1 + len(self.names) // _OPENINGS) else None
        return tensors.get_tensor(name)
