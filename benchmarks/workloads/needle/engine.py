"""Asks the engine, in this process."""

import time
from typing import Any

import torch

from longwatch import LLM, SamplingParams

from ...suite import WrongOutput
from ..device import cpu_s, peak_memory_bytes
from ..rig import warm_up_tokens
from .plan import Job, Reply

BLOCK_SIZE = 16


def ask(llm: LLM, token_ids: list[int], max_tokens: int) -> Reply:
    before, device = llm.stats(), llm.config.device
    started_s, started_cpu_s = time.perf_counter(), cpu_s(before)
    llm.add_request("needle", {"prompt_token_ids": token_ids}, SamplingParams(temperature=0, max_tokens=max_tokens))
    while not (outputs := llm.step()):
        pass
    first_token_s, first_token_cpu_s = time.perf_counter() - started_s, cpu_s(before) - started_cpu_s
    after = llm.stats()
    while llm.has_unfinished_requests():
        outputs = llm.step() or outputs
    (output,) = outputs
    if output.outputs[0].finish_reason == "error":
        raise WrongOutput(f"the request ended with an error: {output.outputs[0].error}")
    return Reply(
        text=output.outputs[0].text,
        prompt_tokens=len(token_ids),
        total_s=time.perf_counter() - started_s,
        first_token_s=first_token_s,
        cpu_s=cpu_s(before) - started_cpu_s,
        first_token_cpu_s=first_token_cpu_s,
        cached_tokens=output.num_cached_tokens,
        attention_density=(after.attention_pairs - before.attention_pairs) / (after.causal_pairs - before.causal_pairs),
        peak_memory_bytes=peak_memory_bytes(torch.device("cpu"), after),
        peak_device_bytes=peak_memory_bytes(device, llm.stats()) if device.type == "cuda" else None,
    )


def engine_options(job: Job, block_size: int = BLOCK_SIZE) -> dict[str, Any]:
    """A pool of exactly one request: each prompt overwrites only the part that it does not share with the last."""
    settings, max_length = job.settings, job.max_length
    options: dict[str, Any] = {
        "device": settings.device,
        "attn_type": settings.attn_type,
        "kv_cache_dtype": settings.kv_cache_dtype,
        "sparse_config": settings.sparse_config or None,
        "pattern_path": job.pattern_path,
        "max_num_batched_tokens": settings.chunk_size,
        "max_model_len": max_length,
        "block_size": block_size,
        "kv_cache_cpu": job.kv_cache_cpu,
        "num_host_blocks" if job.kv_cache_cpu else "num_kv_blocks": -(-max_length // block_size),
        "verbose": False,
    }
    if job.kv_cache_cpu and settings.device != "cpu" and torch.cuda.is_available():
        # The card holds much of the request, so the engine sizes the host tier for the rest.
        options |= {"num_host_blocks": None, "offload_window": 2**16}
    if settings.quantization:
        options["quantization"] = settings.quantization
    if job.tensor_parallel_size > 1:
        options["tensor_parallel_size"] = job.tensor_parallel_size
    return options | ({"extend_context": True} if job.extend_context else {})


def warm_up(llm: LLM, job: Job, token_ids: list[int]) -> None:
    on_gpu = llm.config.device.type == "cuda"
    ask(llm, token_ids[: warm_up_tokens(job.settings.model, on_gpu)], 2)
