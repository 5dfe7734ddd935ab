"""The engine's arguments as a profile's parameters. Every suite with a model takes them."""

from dataclasses import replace
from typing import Any

from .suite import Param, Params

ATTN_TYPES = ("dense", "sparse", "minference", "a_shape", "adaptive")
KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
ATTN_TYPE = Param("attn_type", "dense", ATTN_TYPES)
KV_CACHE_DTYPE = Param("kv_cache_dtype", "auto", KV_CACHE_DTYPES)

SPARSE_PREFIX = "sparse_config."
_SPARSE_COUNTS = ("sinks", "window", "min_length", "columns", "diagonals", "top_blocks")
_SPARSE_SIZES = ("tile", "key_block", "probe_stride", "spans")
# The other keys of `sparse_config` are for every attention but dense.
_USERS = {
    "mass": ("sparse", "minference"),
    "threshold": ("adaptive",),
    **dict.fromkeys(("probe_stride", "spans"), ("sparse", "adaptive", "minference")),
    **dict.fromkeys(("pattern_path", "columns", "diagonals", "top_blocks"), ("minference",)),
}
# Left out, these are the workload's or the engine's choice.
_SIZES = (
    *("chunk_size", "max_num_seqs", "max_model_len"),
    *("num_kv_blocks", "kv_cache_memory_bytes", "num_host_blocks"),
)
_ARGUMENT_NAMES = {"chunk_size": "max_num_batched_tokens"}

ENGINE_PARAMS = tuple(
    replace(param, is_optional=True)
    for param in (
        ATTN_TYPE,
        KV_CACHE_DTYPE,
        Param("tensor_parallel_size", 1),
        Param("quantization", "none", ("none", "int4", "int8", "fp8")),
        Param("load_format", "auto", ("auto", "dummy")),
        Param("dtype", "auto", ("auto", "float32", "float16", "bfloat16")),
        Param("backend", "auto", ("auto", "cpu", "triton", "reference")),
        Param("device", "auto", kind="text"),
        Param("block_size", 16),
        Param("offload_window", 8192),
        Param("capacity_policy", "max_utilization", ("max_utilization", "guaranteed_no_evict")),
        *(Param(name, True, kind="flag") for name in ("enable_chunked_prefill", "enable_prefix_caching")),
        *(Param(name, False, kind="flag") for name in ("kv_cache_cpu", "extend_context", "enforce_eager")),
        *map(Param, _SIZES),
        Param("pattern_path", kind="text"),
        *(Param(SPARSE_PREFIX + name, kind="fraction") for name in ("mass", "threshold")),
        *(Param(SPARSE_PREFIX + name, minimum=0) for name in _SPARSE_COUNTS),
        *(Param(SPARSE_PREFIX + name) for name in _SPARSE_SIZES),
    )
)


def users_of(name: str) -> tuple[str, ...]:
    """The kinds of attention that heed it. Other cells drop it, or a sweep would measure them once for each value."""
    if name == "pattern_path" or name.startswith(SPARSE_PREFIX):
        return _USERS.get(name.removeprefix(SPARSE_PREFIX), ATTN_TYPES[1:])
    return ATTN_TYPES


def engine_arguments(params: Params) -> dict[str, Any]:
    """Those that the cell names, as `LLM` takes them."""
    arguments: dict[str, Any] = {}
    for name in (param.name for param in ENGINE_PARAMS if param.name in params):
        if name.startswith(SPARSE_PREFIX):
            arguments.setdefault("sparse_config", {})[name.removeprefix(SPARSE_PREFIX)] = params[name]
        else:
            arguments[_ARGUMENT_NAMES.get(name, name)] = params[name]
    # The engine takes a pool's size in one way only, and the workload has given it in blocks.
    return ({"num_kv_blocks": None} if "kv_cache_memory_bytes" in arguments else {}) | arguments
