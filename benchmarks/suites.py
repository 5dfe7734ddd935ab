"""Every suite: its parameters, metrics and workload. Nothing here imports torch or the code that is measured."""

from .engine_params import ATTN_TYPE, ENGINE_PARAMS, KV_CACHE_DTYPE, KV_CACHE_DTYPES
from .needle_tasks import SINGLE, TASKS
from .suite import Metric, Param, Params, Suite

_ENGINE = ("longwatch.engine.llm", "longwatch.kernels.ops")
_CHUNK_SIZE = Param("chunk_size", 512)

_TIME_TO_FIRST_TOKEN = Metric("time_to_first_token", "seconds", "latency")
_PEAK_MEMORY = Metric("peak_memory", "bytes", "memory")
_STEPS = Metric("steps", "count", "counter")
_COMPUTED_TOKENS = Metric("computed_tokens", "count", "counter")
_OUTPUT_ERROR = Metric("output_error", "relative error", "check")


def inference_max_tokens(params: Params) -> int:
    """Early requests decode while later ones prefill, and must still be running when the decode steps are timed."""
    room = max(params["chunk_size"] - params["batch_size"], 1)
    # Twice the fewest steps that a prompt can take, since a sparse chunk is cut on a tile's bound.
    head_start = (params["batch_size"] - 1) * 2 * (params["context_length"] // room + 1)
    return 1 + head_start + params["output_tokens"]


INFERENCE = Suite(
    name="inference",
    revision=1,
    params=(
        Param("context_length"),
        Param("batch_size", 1),
        ATTN_TYPE,
        KV_CACHE_DTYPE,
        _CHUNK_SIZE,
        Param("output_tokens", 16),
    ),
    metrics=(
        Metric("time_to_first_token", "seconds", "latency", timed_in="_prefill"),
        Metric("time_per_output_token", "seconds", "latency", timed_in="_decode"),
        _PEAK_MEMORY,
        Metric("kv_bytes", "bytes", "counter"),
        _STEPS,
        _COMPUTED_TOKENS,
        Metric("attention_pairs", "count", "counter", depends_on_data=lambda p: p["attn_type"] != "dense"),
        _OUTPUT_ERROR,
    ),
    workload="inference:measure",
    needs=_ENGINE,
    cost=lambda p: p["batch_size"] * p["context_length"] * (1 + p["context_length"] / 8192),
    longest_request=lambda p: p["context_length"] + inference_max_tokens(p),
)

LOAD = Suite(
    name="load",
    revision=1,
    params=(
        Param("num_requests"),
        Param("input_tokens"),
        Param("output_tokens"),
        Param("max_num_seqs", 256),
        _CHUNK_SIZE,
        KV_CACHE_DTYPE,
        Param("pool_percent", 100),
    ),
    metrics=(
        Metric("total_time", "seconds", "latency"),
        _TIME_TO_FIRST_TOKEN,
        _PEAK_MEMORY,
        _STEPS,
        _COMPUTED_TOKENS,
        Metric("preemptions", "count", "counter"),
        _OUTPUT_ERROR,
    ),
    workload="load:measure",
    needs=_ENGINE,
    cost=lambda p: p["num_requests"] * (p["input_tokens"] + 4 * p["output_tokens"]),
    longest_request=lambda p: p["input_tokens"] + p["output_tokens"],
)

SHARED_PREFIX = Suite(
    name="shared_prefix",
    revision=1,
    params=(
        Param("prefix_tokens"),
        Param("suffix_tokens", 16, minimum=0),
        Param("num_prefixes", 1),
        Param("requests_per_prefix", 5, minimum=2),
        ATTN_TYPE,
        KV_CACHE_DTYPE,
        Param("output_tokens", 16),
    ),
    metrics=(
        _TIME_TO_FIRST_TOKEN,
        Metric("cold_time_to_first_token", "seconds", "latency"),
        Metric("hit_rate", "fraction", "counter", higher_is_better=True),
        _COMPUTED_TOKENS,
        _PEAK_MEMORY,
        _OUTPUT_ERROR,
    ),
    workload="shared_prefix:measure",
    needs=_ENGINE,
    cost=lambda p: p["num_prefixes"] * (p["prefix_tokens"] + p["requests_per_prefix"] * 4 * p["output_tokens"]),
    longest_request=lambda p: p["prefix_tokens"] + p["suffix_tokens"] + p["output_tokens"],
)

CHUNKED_DECODE = Suite(
    name="chunked_decode",
    revision=1,
    params=(Param("context_length"), Param("num_decoders", 4), ATTN_TYPE, KV_CACHE_DTYPE, _CHUNK_SIZE),
    metrics=(
        Metric("decode_latency_p50", "seconds", "latency"),
        Metric("decode_latency_p99", "seconds", "latency"),
        _TIME_TO_FIRST_TOKEN,
        _STEPS,
        _PEAK_MEMORY,
        _OUTPUT_ERROR,
    ),
    workload="chunked_decode:measure",
    needs=_ENGINE,
    cost=lambda p: p["context_length"] * (1 + p["context_length"] / 8192),
    longest_request=lambda p: p["context_length"] + 1,
)

SOAK = Suite(
    name="soak",
    revision=1,
    params=(
        Param("requests_per_sample"),
        Param("num_chats", 16),
        Param("turn_tokens", 24),
        Param("output_tokens", 4),
        Param("num_turns", 8),
        KV_CACHE_DTYPE,
    ),
    metrics=(
        Metric("memory_growth_per_1000_requests", "bytes", "memory"),
        Metric("time_per_request", "seconds", "latency"),
        _PEAK_MEMORY,
        _OUTPUT_ERROR,
    ),
    workload="soak:measure",
    needs=_ENGINE,
    cost=lambda p: p["requests_per_sample"] * (p["turn_tokens"] + 4 * p["output_tokens"]),
    longest_request=lambda p: p["num_turns"] * (p["turn_tokens"] + p["output_tokens"]),
)

# `longwatch needle` shares it. Raise it when a change to the prompts could move a result.
NEEDLE_REVISION = 1
NEEDLE_DEPTHS = (10, 50, 90)
_DENSITY = Metric("density", "fraction", "counter", depends_on_data=lambda p: True)


def _prefill_cost(length: int, attn_type: str) -> float:
    return length * (1 + (length if attn_type == "dense" else min(length / 3, 32768)) / 8192)


NEEDLE_JOB = Suite(
    name="needle_job",
    revision=NEEDLE_REVISION,
    params=(
        Param("context_length", minimum=TASKS[SINGLE].min_length),
        ATTN_TYPE,
        KV_CACHE_DTYPE,
        Param("offload", "off", ("off", "on")),
        Param("task", SINGLE, tuple(TASKS), is_optional=True),
        Param("rounds", 1, is_optional=True),
    ),
    metrics=(
        Metric("accuracy", "fraction", "accuracy", higher_is_better=True),
        *(Metric(f"accuracy_at_depth_{one}", "fraction", "accuracy", higher_is_better=True) for one in NEEDLE_DEPTHS),
        Metric("cold_time_to_first_token", "seconds", "latency"),
        _PEAK_MEMORY,
        _DENSITY,
    ),
    workload="needle_job:measure",
    needs=_ENGINE,
    cost=lambda p: p.get("rounds", 1) * _prefill_cost(p["context_length"], p["attn_type"]),
    longest_request=lambda p: p["context_length"] + TASKS[p.get("task", SINGLE)].answer_tokens,
)

QUALITY = Suite(
    name="quality",
    revision=1,
    params=(Param("context_length", minimum=1024), ATTN_TYPE, KV_CACHE_DTYPE),
    metrics=(Metric("kl_divergence", "nats", "accuracy"), Metric("perplexity_ratio", "ratio", "accuracy"), _DENSITY),
    workload="quality:measure",
    needs=_ENGINE,
    # Two prefills in all, where other suites make one for each of three samples.
    cost=lambda p: sum(_prefill_cost(p["context_length"], one) for one in ("dense", p["attn_type"])) / 3,
    longest_request=lambda p: p["context_length"] + 1,
)

_FP8_BY_DEFAULT = Param("kv_cache_dtype", "fp8", KV_CACHE_DTYPES)
_TORCH_TIME = Metric("torch_time", "seconds", "latency", timed_in="in_torch")

KERNEL_PREFILL = Suite(
    name="kernel_prefill",
    revision=1,
    params=(Param("context_length"), _FP8_BY_DEFAULT),
    metrics=(
        Metric("dense_time", "seconds", "latency", timed_in="dense"),
        Metric("sparse_time", "seconds", "latency", timed_in="sparse"),
        _TORCH_TIME,
        Metric("dense_flop_rate", "FLOP/s", "throughput", higher_is_better=True),
        Metric("sparse_flop_rate", "FLOP/s", "throughput", higher_is_better=True),
        _DENSITY,
        _OUTPUT_ERROR,
    ),
    workload="kernel_attention:measure_prefill",
    needs=("longwatch.kernels.ops", "longwatch.kernels.cpu"),
    cost=lambda p: p["context_length"] ** 2 / 8192,
)

KERNEL_DECODE = Suite(
    name="kernel_decode",
    revision=1,
    params=(Param("context_length"), Param("batch_size", 1), _FP8_BY_DEFAULT),
    metrics=(
        Metric("time", "seconds", "latency", timed_in="ours"),
        _TORCH_TIME,
        Metric("byte_rate", "bytes/s", "throughput", higher_is_better=True),
        _OUTPUT_ERROR,
    ),
    workload="kernel_attention:measure_decode",
    needs=KERNEL_PREFILL.needs,
    cost=lambda p: p["context_length"] * p["batch_size"] / 256,
)

STEP_COUNTS = {"launches": "count", "syncs": "count", "uploaded_bytes": "bytes"}

GPU_STEP = Suite(
    name="gpu_step",
    revision=1,
    params=(
        *(Param("context_length"), Param("batch_size", 1), ATTN_TYPE, KV_CACHE_DTYPE),
        *(param for param in ENGINE_PARAMS if param.name in ("enforce_eager", "quantization")),
    ),
    metrics=tuple(
        Metric(f"{kind}_{name}", unit, "counter")
        for kind in ("prefill", "decode")
        for name, unit in STEP_COUNTS.items()
    ),
    workload="gpu_step:measure",
    needs=(*_ENGINE, "longwatch.kernels.counting"),
    cost=lambda p: p["context_length"] * p["batch_size"] / 1000,
)

SUITES = {
    suite.name: suite
    for suite in (
        INFERENCE,
        LOAD,
        SHARED_PREFIX,
        CHUNKED_DECODE,
        SOAK,
        NEEDLE_JOB,
        QUALITY,
        KERNEL_PREFILL,
        KERNEL_DECODE,
        GPU_STEP,
    )
}
