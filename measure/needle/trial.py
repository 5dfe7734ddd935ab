"""Builds the longest job's engine, which refuses what cannot fit, and times a short prefill on it."""

import time
from dataclasses import replace

import psutil

from longwatch import LLM
from longwatch.benchmarks.suite import SettingsError
from longwatch.benchmarks.workloads.needle.engine import BLOCK_SIZE, ask, engine_options
from longwatch.benchmarks.workloads.needle.plan import Job, Question
from longwatch.benchmarks.workloads.needle.prompts import round_prompts
from longwatch.engine.errors import EngineError
from longwatch.measure.needle.estimate import Trial

_FIRST_TOKENS, _MAX_TOKENS, _ENOUGH_S = 64, 32_768, 0.7


def run_trial(job: Job, shortest_length: int) -> Trial:
    try:
        llm = LLM(job.settings.model, **engine_options(job))
    except EngineError as error:
        if " free" not in str(error):
            raise
        raise SettingsError(
            f"The job of {job.context_length:,} tokens does not fit: narrow --jobs, or try --kv_cache_dtype fp8 and"
            f" --kv_cache_cpu. The engine says: {error}"
        ) from None
    start_s = time.time() - psutil.Process().create_time()
    depth = job.questions[0].depth_percent

    def prompt(length: int) -> list[int]:
        shorter = replace(job, questions=[Question(length, depth, 0)])
        return next(round_prompts(shorter, 0, llm.get_tokenizer())).token_ids

    prompt(shortest_length)  # refuses a length that the question alone would fill
    token_ids = prompt(max(min(job.context_length, _MAX_TOKENS), shortest_length))[:_MAX_TOKENS]
    ask(llm, token_ids[:8], 2)
    num_tokens, is_repeat = _FIRST_TOKENS, False
    while True:
        llm.reset_prefix_cache()
        reply = ask(llm, token_ids[:num_tokens], 2)
        if reply.first_token_s < _ENOUGH_S and num_tokens < len(token_ids):
            num_tokens, is_repeat = min(2 * num_tokens, len(token_ids)), False
        elif is_repeat:
            break
        else:  # the time may have gone into compiling a kernel
            is_repeat = True
    model, stats = llm.config.model, llm.stats()
    active_size = round(model.mlp_size(model.experts.per_token))
    width = 2 * (model.num_heads + model.num_kv_heads) * model.head_dim + 3 * active_size
    kv_bytes_per_token = stats.block_bytes // BLOCK_SIZE
    # A GPU's pool is taken whole at the start, and a CPU's as it is used.
    pool_bytes = stats.kv_cache_bytes if reply.peak_device_bytes else num_tokens * kv_bytes_per_token
    return Trial(
        num_tokens=num_tokens,
        seconds=reply.first_token_s,
        density=reply.attention_density or 1.0,
        decode_s=reply.total_s - reply.first_token_s,
        start_s=start_s,
        flops_per_token=2 * model.num_layers * model.hidden_size * width,
        flops_per_pair=4 * model.num_layers * model.num_heads * model.head_dim,
        kv_bytes_per_token=kv_bytes_per_token,
        max_pool_bytes=stats.kv_cache_bytes,
        base_bytes=(reply.peak_device_bytes or reply.peak_memory_bytes or 0) - pool_bytes,
        device=str(llm.config.device),
    )
