"""Many requests arrive at once, more than the batch limit or the pool may hold. Every one must complete."""

from statistics import median

from ..suite import Bench, Params, Reading
from .rig import Rig, latency, require_cold, work_done


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    length = params["input_tokens"] + params["output_tokens"]
    pool_sequences = params["num_requests"] * params["pool_percent"] / 100
    rig = Rig(params, length, pool_sequences, max_num_seqs=params["max_num_seqs"])
    prompts = rig.prompts(params["num_requests"], params["input_tokens"])
    _sample(rig, [prompt[: rig.warm_up_tokens] for prompt in prompts[:8]], min(params["output_tokens"], 3))
    readings = rig.sampled(bench, lambda: _sample(rig, prompts, params["output_tokens"]))
    return readings | rig.closing_readings(length)


def _sample(rig: Rig, prompts: list[list[int]], num_tokens: int) -> dict[str, float]:
    rig.llm.reset_prefix_cache()
    before, started_s = rig.llm.stats(), rig.clock_s()
    outputs, first_token_at = rig.finish([rig.submit(prompt, num_tokens) for prompt in prompts], num_tokens)
    total_s = rig.clock_s() - started_s
    after = rig.llm.stats()
    require_cold(outputs.values())
    return {
        "time_to_first_token": median(first_token_at.values()) - started_s,
        "preemptions": after.num_preemptions - before.num_preemptions,
        **work_done(before, after),
        **latency("total_time", total_s, before, after),
    }
