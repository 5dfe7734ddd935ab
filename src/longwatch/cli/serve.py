"""`longwatch serve`: the engine behind an OpenAI-compatible API."""

import json
from typing import Annotated, Any

from typer import Argument, Context, Option

from longwatch.engine.errors import EngineError
from longwatch.results.extras import require
from longwatch.server.settings import KEY_VARIABLE, EngineSettings, ServerSettings, choose_api_key

# Every other option is an argument of `LLM`, by the same name.
_NOT_OF_LLM = (
    *("model", "host", "port", "api_key", "served_model_name", "max_queue", "max_body_bytes", "threads"),
    *("hang_timeout", "step_timeout", "client_timeout", "drain_timeout"),
)
_DAY_S = 86_400


def _flag(name: str, metavar: str, meaning: str, **limits: Any) -> Any:
    """As in vLLM, a name may be written with dashes or with underscores."""
    return Option(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), metavar=metavar, help=meaning, **limits)


def _switch(name: str, meaning: str) -> Any:
    other = name.replace("-", "_")
    return Option(f"--{name}/--no-{name}", f"--{other}/--no_{other}", help=meaning)


def _count(name: str, meaning: str) -> Any:
    return _flag(name, "N", meaning, min=1)


def _seconds(name: str, meaning: str, minimum: int) -> Any:
    return _flag(name, "SECONDS", meaning, min=minimum, max=_DAY_S)


def serve(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name, a folder, or builtin:NAME.")],
    host: Annotated[str, _flag("host", "ADDRESS", "Beyond this machine, set an API key too.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "PORT", "0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _flag("api-key", "KEY", f"Required of clients. {KEY_VARIABLE} keeps it out of the process list.")
    ] = None,
    served_model_name: Annotated[
        str | None, _flag("served-model-name", "NAME", "What clients call the model. Default: MODEL.")
    ] = None,
    max_queue: Annotated[int, _count("max-queue", "Answers held at once, running or waiting; then 429.")] = 512,
    max_body_bytes: Annotated[int, _count("max-body-bytes", "A larger request gets 413.")] = 16 * 2**20,
    hang_timeout: Annotated[int, _seconds("hang-timeout", "Replace a worker that is silent and idle.", 2)] = 30,
    step_timeout: Annotated[int, _seconds("step-timeout", "Replace a worker that is silent but busy.", 2)] = 600,
    client_timeout: Annotated[int, _seconds("client-timeout", "Drop a client that stops sending or reading.", 1)] = 60,
    drain_timeout: Annotated[int, _seconds("drain-timeout", "How long requests may go on after SIGTERM.", 0)] = 300,
    threads: Annotated[
        int | None, _flag("threads", "N", "Compute threads, of all ranks. Default: torch's.", min=1, max=4096)
    ] = None,
    device: Annotated[str, _flag("device", "DEVICE", "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, _flag("dtype", "TYPE", "auto, float32, float16 or bfloat16.")] = "auto",
    backend: Annotated[str, _flag("backend", "NAME", "auto, cpu, triton or reference.")] = "auto",
    quantization: Annotated[str | None, _flag("quantization", "TYPE", "Round the weights: int4, int8 or fp8.")] = None,
    load_format: Annotated[str, _flag("load-format", "NAME", "auto, or dummy to make the weights up.")] = "auto",
    tensor_parallel_size: Annotated[
        int, _count("tensor-parallel-size", "Ranks that share the model: GPUs, or processes on a CPU.")
    ] = 1,
    kv_cache_dtype: Annotated[str, _flag("kv-cache-dtype", "TYPE", "auto, fp8 or fp8_e5m2.")] = "auto",
    attn_type: Annotated[str, _flag("attn-type", "TYPE", "dense, sparse, adaptive, minference or a_shape.")] = "dense",
    sparse_config: Annotated[str | None, _flag("sparse-config", "JSON", 'Such as {"mass": 0.9}.')] = None,
    pattern_path: Annotated[str | None, _flag("pattern-path", "FILE", "A pattern file for minference.")] = None,
    max_model_len: Annotated[int | None, _count("max-model-len", "Prompt plus answer. Default: the model's.")] = None,
    extend_context: Annotated[bool, _switch("extend-context", "Allow a length past the model's own.")] = False,
    max_num_batched_tokens: Annotated[int | None, _count("max-num-batched-tokens", "A step's token budget.")] = None,
    max_num_seqs: Annotated[int | None, _count("max-num-seqs", "Answers that run at once. Default: 256.")] = None,
    block_size: Annotated[int | None, _count("block-size", "Tokens a KV block. Default: 16.")] = None,
    num_kv_blocks: Annotated[int | None, _count("num-kv-blocks", "The KV pool. Default: by free memory.")] = None,
    kv_cache_memory_bytes: Annotated[int | None, _count("kv-cache-memory-bytes", "The KV pool, in bytes.")] = None,
    enable_chunked_prefill: Annotated[bool, _switch("enable-chunked-prefill", "Split prompts over steps.")] = True,
    enable_prefix_caching: Annotated[bool, _switch("enable-prefix-caching", "Share equal prefixes.")] = True,
    kv_cache_cpu: Annotated[bool, _switch("kv-cache-cpu", "Offload KV blocks to host memory or a file.")] = False,
    num_host_blocks: Annotated[int | None, _count("num-host-blocks", "The size of the offload tier.")] = None,
    offload_window: Annotated[int | None, _count("offload-window", "Offloaded tokens read at a time.")] = None,
    capacity_policy: Annotated[
        str, _flag("capacity-policy", "NAME", "max_utilization or guaranteed_no_evict.")
    ] = "max_utilization",
    generation_config: Annotated[
        str, _flag("generation-config", "SOURCE", "Of sampling defaults: auto (the model's), vllm (none) or a folder.")
    ] = "auto",
    enforce_eager: Annotated[bool, _switch("enforce-eager", "Do not replay decode steps, as CUDA graphs do.")] = False,
    seed: Annotated[int | None, _flag("seed", "N", "Seeds the requests that bring no seed.")] = None,
) -> None:
    """Serve a model through OpenAI's completion and chat API, with /health and Prometheus /metrics."""
    require("serve", "fastapi", "uvicorn")
    from longwatch.server import main

    options = context.params | {"sparse_config": _read_sparse_config(sparse_config)}
    arguments = {name: value for name, value in options.items() if name not in _NOT_OF_LLM and value is not None}
    settings = ServerSettings(
        model_name=served_model_name or model,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        hang_timeout_s=hang_timeout,
        step_timeout_s=step_timeout,
        client_timeout_s=client_timeout,
        drain_timeout_s=drain_timeout,
        api_key=choose_api_key(api_key),
    )
    main.serve(host, port, settings, EngineSettings(model, arguments, threads))


def _read_sparse_config(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        raise EngineError("""--sparse-config must be JSON, such as '{"mass": 0.9}'.""") from None
