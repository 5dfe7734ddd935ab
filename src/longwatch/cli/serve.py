"""`longwatch serve`: the engine behind an OpenAI-compatible API."""

import ipaddress
import json
import logging
import os
from contextlib import closing
from typing import Annotated, Any

from typer import Argument, Option

from longwatch.engine.errors import EngineError
from longwatch.results.extras import require

KEY_VARIABLE = "LONGWATCH_API_KEY"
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
    threads: Annotated[int | None, _flag("threads", "N", "Compute threads. Default: torch's.", min=1, max=4096)] = None,
    device: Annotated[str, _flag("device", "DEVICE", "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, _flag("dtype", "TYPE", "auto, float32, float16 or bfloat16.")] = "auto",
    backend: Annotated[str, _flag("backend", "NAME", "auto, cpu, triton or reference.")] = "auto",
    kv_cache_dtype: Annotated[str, _flag("kv-cache-dtype", "TYPE", "auto, fp8 or fp8_e5m2.")] = "auto",
    attn_type: Annotated[str, _flag("attn-type", "TYPE", "dense, sparse, minference or a_shape.")] = "dense",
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
    seed: Annotated[int | None, _flag("seed", "N", "Seeds the requests that bring no seed.")] = None,
) -> None:
    """Serve a model through OpenAI's completion and chat API, with /health and Prometheus /metrics."""
    require("serve", "fastapi", "uvicorn", "prometheus_client")
    from longwatch.engine.source import resolve_model
    from longwatch.server.launcher import Launcher
    from longwatch.server.listener import listen
    from longwatch.server.settings import EngineSettings, ServerSettings

    arguments = {
        "device": device,
        "dtype": dtype,
        "backend": backend,
        "kv_cache_dtype": kv_cache_dtype,
        "attn_type": attn_type,
        "sparse_config": _read_sparse_config(sparse_config),
        "pattern_path": pattern_path,
        "max_model_len": max_model_len,
        "extend_context": extend_context,
        "max_num_batched_tokens": max_num_batched_tokens,
        "max_num_seqs": max_num_seqs,
        "block_size": block_size,
        "num_kv_blocks": num_kv_blocks,
        "kv_cache_memory_bytes": kv_cache_memory_bytes,
        "enable_chunked_prefill": enable_chunked_prefill,
        "enable_prefix_caching": enable_prefix_caching,
        "kv_cache_cpu": kv_cache_cpu,
        "num_host_blocks": num_host_blocks,
        "offload_window": offload_window,
        "capacity_policy": capacity_policy,
        "seed": seed,
    }
    engine = EngineSettings(model, {name: value for name, value in arguments.items() if value is not None}, threads)
    settings = ServerSettings(
        model_name=served_model_name or model,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        hang_timeout_s=hang_timeout,
        step_timeout_s=step_timeout,
        client_timeout_s=client_timeout,
        drain_timeout_s=drain_timeout,
        api_key=_choose_key(api_key),
    )
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    (logger := logging.getLogger("longwatch.server")).setLevel(logging.INFO)
    with listen(host, port, client_timeout) as listener, closing(Launcher(engine)) as launcher:
        resolve_model(model)  # downloads it, or refuses it before anything slow
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach this machine can use the model: set %s.", KEY_VARIABLE)
        launcher.start_fork_server()  # so that its imports run beside ours
        from longwatch.server import lifecycle

        lifecycle.serve(listener, settings, launcher)


def _choose_key(flag: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if key is not None and not key.strip():
        raise EngineError(f"The API key is empty: give one, or leave out both --api-key and {KEY_VARIABLE}.")
    return key and key.strip()


def _read_sparse_config(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        raise EngineError("""--sparse-config must be JSON, such as '{"mass": 0.9}'.""") from None
