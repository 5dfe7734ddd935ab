"""A batch of prompts arrives at once, is prefilled, and then decodes together."""

from typing import Any

from ..suite import Bench, Params, Reading, WrongOutput
from ..suites import inference_max_tokens
from .rig import Rig, latency, num_generated, require_cold, work_done


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    length, batch_size, num_steps = params["context_length"], params["batch_size"], params["output_tokens"]
    max_tokens = inference_max_tokens(params)
    rig = Rig(params, length + max_tokens, batch_size, max_num_seqs=batch_size)
    prompts = rig.prompts(batch_size, length)
    _sample(rig, [prompt[: rig.warm_up_tokens] for prompt in prompts], min(num_steps, 2), max_tokens)
    readings = rig.sampled(bench, lambda: _sample(rig, prompts, num_steps, max_tokens))
    stats = rig.llm.stats()
    return readings | {"kv_bytes": Reading([stats.peak_used_blocks * stats.block_bytes])} | rig.closing_readings(length)


def _sample(rig: Rig, prompts: list[list[int]], num_steps: int, max_tokens: int) -> dict[str, float]:
    llm = rig.llm
    llm.reset_prefix_cache()
    at_start, started_s = llm.stats(), rig.clock_s()
    first = _prefill(rig, prompts, max_tokens)
    prefill_s = rig.clock_s() - started_s
    require_cold(first.values())
    due = {request_id: num_generated(output) + num_steps for request_id, output in first.items()}

    at_first_token, started_s = llm.stats(), rig.clock_s()
    last = _decode(rig, num_steps)
    decode_s = rig.clock_s() - started_s
    at_end = llm.stats()
    if {request_id: num_generated(output) for request_id, output in last.items()} != due:
        raise WrongOutput(f"in {num_steps} decode steps, not every request gained {num_steps} tokens")
    for request_id in first:
        if not last[request_id].finished:
            llm.abort_request(request_id)
    return {
        "attention_pairs": at_end.attention_pairs - at_start.attention_pairs,
        **work_done(at_start, at_end),
        **latency("time_to_first_token", prefill_s, at_start, at_first_token),
        **latency("time_per_output_token", decode_s, at_first_token, at_end, num_steps),
    }


def _prefill(rig: Rig, prompts: list[list[int]], max_tokens: int) -> dict[str, Any]:
    """Each request's latest output, once all have a token."""
    request_ids = [rig.submit(prompt, max_tokens) for prompt in prompts]
    first: dict[str, Any] = {}
    while len(first) < len(request_ids):
        first |= {request_id: output for request_id, output in rig.step().items() if num_generated(output)}
    return first


def _decode(rig: Rig, num_steps: int) -> dict[str, Any]:
    for _ in range(num_steps):
        last = rig.step()
    return last
