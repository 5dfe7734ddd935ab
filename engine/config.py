"""The engine's settings, checked and with every "auto" decided."""

import logging
import os
import platform
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec

import torch

from longwatch.engine.checks import check_choice, check_int
from longwatch.engine.errors import EngineError
from longwatch.engine.models.architecture import ModelConfig
from longwatch.engine.models.shard import ONE_RANK, Shard
from longwatch.kernels.fp8 import FORMATS, Fp8Format
from longwatch.kernels.ops import BACKENDS, default_backend
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import Sparsity

logger = logging.getLogger(__name__)
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


@dataclass(frozen=True)
class LayerGroup:
    """Layers of one kind that share a block table."""

    window: int | None
    layers: tuple[int, ...]


@dataclass(frozen=True)
class EngineConfig:
    model: ModelConfig
    device: torch.device
    backend: str
    dtype: torch.dtype
    kv_cache_dtype: str
    sparsity: Sparsity | None
    block_size: int
    max_model_len: int
    max_num_batched_tokens: int
    tensor_parallel_size: int = 1
    enforce_eager: bool = False
    shard: Shard = ONE_RANK  # whose view this is: see `of_rank`

    def of_rank(self, shard: Shard) -> "EngineConfig":
        """What one rank's cache sees: a model with that rank's heads only, on that rank's device."""
        heads, kv_heads = (split.own for split in shard.split_heads(self.model))
        return replace(
            self,
            model=replace(self.model, num_heads=len(heads), num_kv_heads=len(kv_heads)),
            sparsity=self.sparsity and replace(self.sparsity, own_heads=heads),
            device=torch.device("cuda", self.device.index + shard.rank) if self.device.type == "cuda" else self.device,
            tensor_parallel_size=1,
            shard=shard,
        )

    @property
    def num_stored_heads(self) -> int:
        """The KV heads of all ranks. With more ranks than KV heads, each rank has a copy of one."""
        return max(self.model.num_kv_heads, self.tensor_parallel_size)

    @property
    def kv_dtype(self) -> torch.dtype | Fp8Format:
        return FORMATS.get(self.kv_cache_dtype, self.dtype)

    @cached_property
    def layer_groups(self) -> list[LayerGroup]:
        """The windowed layers, then the full ones, in groups of one size, so that any block of the pool suits any.

        Each group costs a step some time, so the last windowed one may be short by up to a seventh of all layers.
        """
        model, numbers = self.model, range(self.model.num_layers)
        windowed = model.windowed_layers if (model.window or 0) < max(model.max_length, self.max_model_len) else ()
        full = tuple(number for number in numbers if number not in windowed)
        size = max(
            n for n in range(1, len(numbers) + 1) if len(full) % n == 0 and -len(windowed) % n <= len(numbers) // 7
        )
        kinds = ((model.window, windowed), (None, full))
        return [LayerGroup(window, own[n : n + size]) for window, own in kinds for n in range(0, len(own), size)]

    @property
    def group_size(self) -> int:
        return len(self.layer_groups[-1].layers)

    @property
    def block_bytes(self) -> int:
        """One block of all layers and ranks, scales included. The pool hands it out in parts, one for each group."""
        model = self.model
        vector_bytes = model.head_dim + 4 if self.kv_cache_dtype in FORMATS else model.head_dim * self.dtype.itemsize
        return 2 * len(self.layer_groups) * self.group_size * self.num_stored_heads * self.block_size * vector_bytes

    def empty_kv(self, num_blocks: int) -> PagedKV:
        """One layer's blocks, on the device."""
        shape = (num_blocks, self.model.num_kv_heads, self.block_size, self.model.head_dim)
        return PagedKV.empty(*shape, self.kv_dtype, self.device, self.dtype)


def choose_device(device: str | torch.device, backend: str) -> torch.device:
    if device == "auto":
        device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    kind, _, number = str(device).partition(":")
    if kind not in ("cpu", "cuda", "meta") or not (number or "0").isdecimal():
        raise EngineError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    if kind != "cuda":
        return torch.device(kind)
    if int(number or 0) >= torch.cuda.device_count():
        raise EngineError(
            f"device={device!r}, but torch sees {torch.cuda.device_count()} CUDA devices: use device='cpu'."
        )
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def choose_backend(backend: str, device: torch.device) -> str:
    if check_choice("backend", backend, ("auto", *BACKENDS)) == "auto":
        backend = default_backend(device)
    if backend == "cpu" and device.type != "cpu":
        raise EngineError(f"backend='cpu' cannot run on {device}: use backend='auto' or device='cpu'.")
    if backend == "cpu" and platform.machine().lower() in ("x86_64", "amd64"):
        from llvmlite.binding import get_host_cpu_features

        if not get_host_cpu_features().get("f16c"):
            raise EngineError("This processor lacks F16C, which the CPU kernels need: use backend='reference'.")
    if backend == "triton" and find_spec("triton") is None:
        raise EngineError("Triton is not installed (it exists for Linux only): use backend='cpu' or 'reference'.")
    if backend == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise EngineError("backend='triton' needs a CUDA device, or TRITON_INTERPRET=1: use backend='auto'.")
    return backend


def choose_dtype(dtype: str | torch.dtype, model: ModelConfig, device: torch.device) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    name = check_choice("dtype", _DTYPE_ALIASES.get(name, name), ("auto", *DTYPES))
    if device.type == "cpu":
        return DTYPES.get(name, torch.float32)
    if name != "auto":
        return DTYPES[name]
    if device.type == "meta" or torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.float16 if model.checkpoint_dtype == "float16" and not model.has_post_norms else torch.bfloat16
    if model.has_post_norms:  # Gemma's activations overflow float16
        return torch.float32
    if model.checkpoint_dtype != "float16":
        logger.warning("This GPU lacks bfloat16, so the model runs in float16. If that overflows, use dtype='float32'.")
    return torch.float16


def check_num_ranks(size: int, model: ModelConfig, device: torch.device) -> int:
    if check_int("tensor_parallel_size", size) > model.num_heads:
        raise EngineError(f"tensor_parallel_size={size} is more than the model's {model.num_heads} heads: lower it.")
    if device.type == "cuda" and device.index + size > torch.cuda.device_count():
        raise EngineError(
            f"tensor_parallel_size={size} needs that many GPUs from {device} on, but torch sees "
            f"{torch.cuda.device_count()} in all: lower it, or use device='cpu'."
        )
    return int(size)


def speed_hint(config: EngineConfig) -> str:
    """For the start-up line: "auto" means float32 arithmetic on a CPU, even where bfloat16 would be faster."""
    if config.backend != "cpu" or config.dtype == torch.bfloat16:
        return ""
    from longwatch.kernels.cpu.product import has_bf16  # only this back end may import Numba

    hint = " This processor has bfloat16 instructions: dtype='bfloat16' prefills faster, with slightly more rounding."
    return hint if has_bf16() else ""


def choose_max_length(max_model_len: int | None, model: ModelConfig, extend_context: bool) -> int:
    if max_model_len is None:
        return model.max_length
    if check_int("max_model_len", max_model_len, 2) > model.max_length and not extend_context:
        raise EngineError(
            f"max_model_len={max_model_len:,} is past the model's own {model.max_length:,}{model.length_note}: "
            "lower it, or pass extend_context=True and expect poor answers."
        )
    return int(max_model_len)
