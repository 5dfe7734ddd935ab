"""Plans the KV pool from the memory that is really free."""

import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from longwatch.engine.checks import check_int, check_optional_int
from longwatch.engine.config import EngineConfig
from longwatch.engine.core.sampler import LOGIT_ROWS
from longwatch.engine.errors import EngineError
from longwatch.engine.models.architecture import ModelConfig
from longwatch.kernels.heads import KEYS_AT_ONCE, NUM_PROBES

GPU_SHARE, HOST_SHARE = 0.9, 0.5  # of the free memory, for a pool of no stated size
MAX_HOST_SHARE = 0.85  # for a host tier that needs it
CPU_FIRST_TIER_BYTES = 2**28
IDLE_CACHE_TOKENS = 2**16


@dataclass(frozen=True)
class MemoryPlan:
    free_bytes: int  # after the weights were loaded
    workspace_bytes: int
    num_blocks: int
    num_host_blocks: int
    host_in_file: bool
    offload_window: int  # tokens
    max_idle_blocks: int | None

    def describe(self, config: EngineConfig) -> str:
        def tier(num_blocks: int) -> str:
            return f"{num_blocks * config.block_size:,} tokens ({format_bytes(num_blocks * config.block_bytes)})"

        host = f" plus {tier(self.num_host_blocks)} in {'a spill file' if self.host_in_file else 'host memory'}"
        pool = tier(self.num_blocks) + (host if self.num_host_blocks else "")
        if window := config.layer_groups[0].window:
            pool += f", or more where sliding layers keep only their last {window:,}"
        return (
            f"Memory on {config.device}: {format_bytes(self.free_bytes)} free after the weights; workspace "
            f"{format_bytes(self.workspace_bytes)}; KV pool of {pool}."
        )


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.3g} MiB"


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the system, each enclosing cgroup (version 1 or 2) and `ulimit` will still give."""
    try:
        free = _read_fields(root / "proc/meminfo")["MemAvailable:"] * 1024
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        import psutil  # no /proc: not Linux

        return int(psutil.virtual_memory().available)
    for line in groups:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache = (
            ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
            if controllers
            else ("", "memory.max", "memory.current", "inactive_file")
        )
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such group in this namespace, or a limit of "max"
                used = int((folder / usage).read_text()) - _read_fields(folder / "memory.stat").get(cache, 0)
                free = min(free, int((folder / limit).read_text()) - used)
    return min(max(free, 0), free_address_bytes())


def free_address_bytes() -> int:
    """What `ulimit -v` and `ulimit -d` leave. They count pages that are never touched, too."""
    free = sys.maxsize
    for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY and sys.platform == "linux":
            free = min(free, limit - int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize())
    return max(free, 0)


def _read_fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes() if device.type == "cpu" else 2**40  # meta stores nothing
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def free_for_ranks(config: EngineConfig, each_free_bytes: Sequence[int]) -> int:
    """What the ranks can use together. On CPUs they share one memory; on GPUs the fullest limits them all."""
    most_heads = -(-config.num_stored_heads // config.tensor_parallel_size)
    return (
        min(each_free_bytes) * config.num_stored_heads // most_heads
        if config.device.type == "cuda"
        else free_host_bytes()
    )


@contextmanager
def spill_folder() -> Iterator[str]:
    """Where the host tier's file goes. Inside, a failure to use it becomes an error that names the fix."""
    folder = os.environ.get("LONGWATCH_SPILL_DIR") or tempfile.gettempdir()
    try:
        yield folder
    except OSError as error:
        raise EngineError(f"Cannot spill to {folder} ({error.strerror}): set LONGWATCH_SPILL_DIR.") from None


def weight_bytes(model: ModelConfig, itemsize: int) -> int:
    """Of all matrices as they are kept: packed, or at `itemsize` bytes a weight."""
    hidden, experts, size = model.hidden_size, model.experts, model.quantization.matrix_bytes
    q_size, kv_size = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim

    def block(prefix: str, **shapes: tuple[int, int]) -> int:
        return sum(size(f"model.layers.{prefix}.{name}_proj", *shape, itemsize) for name, shape in shapes.items())

    def mlp(prefix: str, inner: int) -> int:
        return block(prefix, gate=(inner, hidden), up=(inner, hidden), down=(hidden, inner))

    layers = (
        block(f"{n}.self_attn", q=(q_size, hidden), k=(kv_size, hidden), v=(kv_size, hidden), o=(hidden, q_size))
        + model.has_mlp(n) * mlp(f"{n}.mlp", model.intermediate_size)
        + (n in experts.layers)
        * experts.count
        * (mlp(f"{n}.mlp.experts.0", experts.intermediate_size) + hidden * itemsize)
        for n in range(model.num_layers)
    )
    head = 0 if model.tied_embeddings else size("lm_head", model.vocab_size, hidden, itemsize)
    return model.vocab_size * hidden * itemsize + sum(layers) + head


def check_weights_fit(config: EngineConfig) -> None:
    model = config.model
    keeps_16_bits = config.backend == "cpu" and model.checkpoint_dtype != "float32"
    need, free = weight_bytes(model, 2 if keeps_16_bits else config.dtype.itemsize), free_bytes(config.device)
    free *= config.tensor_parallel_size if config.device.type == "cuda" else 1
    if need > free:
        raise EngineError(
            f"The weights need {format_bytes(need)}, but {config.device} has {format_bytes(free)} free: "
            "use a 16-bit dtype, quantization='int4' or a smaller model."
        )


def plan_memory(
    config: EngineConfig,
    num_kv_blocks: int | None,
    kv_cache_memory_bytes: int | None,
    offload_window: int | None,
    num_host_blocks: int | None,
    free: int | None = None,
) -> MemoryPlan:
    """`offload_window` is None without a host tier. Nothing here depends on `max_num_seqs`."""
    free, on_cpu = free_bytes(config.device) if free is None else free, config.device.type == "cpu"
    num_blocks, setting = check_optional_int("num_kv_blocks", num_kv_blocks), "num_kv_blocks"
    if num_blocks is None and kv_cache_memory_bytes is not None:
        setting = "kv_cache_memory_bytes"
        num_blocks = check_int(setting, kv_cache_memory_bytes, config.block_bytes) // config.block_bytes
    longest_blocks = -(-config.max_model_len // config.block_size)
    check_optional_int("num_host_blocks", num_host_blocks, 1 if offload_window else 0)
    num_host, in_file = (num_host_blocks or longest_blocks) if offload_window else 0, False  # at most
    num_tokens = config.max_num_batched_tokens + (config.sparsity.tile if config.sparsity else 0)
    if num_blocks is not None:  # a step computes no more tokens than the pool holds
        num_tokens = min(num_tokens, (num_blocks + num_host) * config.block_size)
    fixed, per_block = _workspace_bytes(config, num_tokens)
    fixed += 3 * (offload_window or 0) // config.block_size * config.block_bytes // config.model.num_layers
    parts = len(config.layer_groups)  # with windows, a block of the pool serves up to so many of a context
    least = fixed + per_block * min(num_host * parts, longest_blocks)
    if least + config.block_bytes + per_block > free:
        raise EngineError(
            f"A step needs {format_bytes(least)} of workspace, but {config.device} has {format_bytes(free)} free: "
            f"lower max_num_batched_tokens from {config.max_num_batched_tokens:,}."
        )
    max_idle_blocks = None
    if num_blocks is None:
        share = (free - least) * (HOST_SHARE if on_cpu else GPU_SHARE)
        if on_cpu and offload_window:
            share = min(share, CPU_FIRST_TIER_BYTES)
        elif on_cpu:  # pages are taken as they are used, and stale prefixes should not take them all
            max_idle_blocks = IDLE_CACHE_TOKENS // config.block_size * parts
        num_blocks = max(int(share) // (config.block_bytes + per_block * parts), 1)
    if offload_window:
        num_host, in_file = _plan_host_tier(config, num_host_blocks, longest_blocks, longest_blocks - num_blocks)
    workspace = fixed + per_block * min((num_blocks + num_host) * parts, longest_blocks)
    if workspace + num_blocks * config.block_bytes > free:
        raise EngineError(
            f"A KV pool of {format_bytes(num_blocks * config.block_bytes)} and {format_bytes(workspace)} of workspace "
            f"do not fit the {format_bytes(free)} free on {config.device}: lower {setting} or max_num_batched_tokens."
        )
    return MemoryPlan(free, workspace, num_blocks, num_host, in_file, offload_window or 0, max_idle_blocks)


def check_whole_prompt_fits(config: EngineConfig, plan: MemoryPlan, num_tokens: int) -> None:
    """Without chunking, a prompt past the budget needs more workspace than was planned."""
    fixed, per_block = _workspace_bytes(config, num_tokens)
    need = fixed + per_block * (num_tokens // config.block_size)
    spare = plan.free_bytes - plan.num_blocks * config.block_bytes
    if need > spare:
        raise EngineError(
            f"A prompt of {num_tokens:,} tokens in one step needs {format_bytes(need)} of workspace, but "
            f"{format_bytes(spare)} is free beside the KV pool: set enable_chunked_prefill=True."
        )


def check_search_fits(config: EngineConfig) -> None:
    """A pattern search holds one layer's activations, K and V for its whole prompt."""
    length, model = config.max_model_len, config.model
    need = _workspace_bytes(config, length)[0] + length // config.block_size * config.block_bytes // model.num_layers
    if need > (free := free_bytes(config.device)):
        raise EngineError(
            f"A search at {length:,} tokens needs {format_bytes(need)}, but {config.device} has {format_bytes(free)} "
            "free: lower its length."
        )


def _workspace_bytes(config: EngineConfig, num_tokens: int) -> tuple[int, int]:
    """An upper estimate for a step: a fixed part, and the sparse index's part for each block of context."""
    model, sparsity = config.model, config.sparsity
    per_token = 4 * model.hidden_size + 3 * model.intermediate_size + 4 * model.num_heads * model.head_dim
    per_token += model.experts.per_token * (3 * model.experts.intermediate_size + model.hidden_size)
    fixed = 4 * (num_tokens * per_token + 8 * LOGIT_ROWS * model.vocab_size) * config.tensor_parallel_size
    if sparsity is None:
        return fixed, 0
    floats_per_key_block = num_tokens * (2 * sparsity.num_probes + 16) // sparsity.tile
    if sparsity.heads:
        fixed += 4 * 3 * model.num_heads * NUM_PROBES * min(KEYS_AT_ONCE, config.max_model_len)
        floats_per_key_block += 2 * NUM_PROBES + 6 * sparsity.key_block
    return fixed, 4 * model.num_heads * floats_per_key_block * config.block_size // sparsity.key_block


def _plan_host_tier(config: EngineConfig, num_blocks: int | None, longest: int, overflow: int) -> tuple[int, bool]:
    """Host memory beside a GPU, if the tier fits there; otherwise a file.

    A tier of no stated size is for one longest request. It takes over half of the room only for that one's overflow.
    """

    def size(free: float) -> int:
        return num_blocks or max(min(longest, int(HOST_SHARE * free) // config.block_bytes), overflow, 1)

    if config.device.type == "cuda" and size(free := free_host_bytes()) * config.block_bytes <= MAX_HOST_SHARE * free:
        return size(free), False
    with spill_folder() as folder:
        free = min(shutil.disk_usage(folder).free, int(HOST_SHARE * free_address_bytes()))  # the file is mapped
    if overflow * config.block_bytes > MAX_HOST_SHARE * free:
        overflow = 0  # shorter requests can still be served
    if size(free) * config.block_bytes > free:
        raise EngineError(
            f"The host tier needs {format_bytes(size(free) * config.block_bytes)}, but {folder} and `ulimit -v` leave "
            f"{format_bytes(free)}: lower num_host_blocks or set LONGWATCH_SPILL_DIR."
        )
    return size(free), True
