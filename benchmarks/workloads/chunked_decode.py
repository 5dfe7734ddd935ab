"""How long running requests wait for each token while a long prompt is chunked in beside them."""

import numpy as np

from ..suite import Bench, Params, Reading, WrongOutput
from .rig import Rig, num_generated, require_cold, require_length

_DECODER_PROMPT_TOKENS = 32


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    length, num_decoders = params["context_length"], params["num_decoders"]
    rig = Rig(params, max(length, 4 * _DECODER_PROMPT_TOKENS) + 1, num_decoders + 1, max_num_seqs=num_decoders + 1)
    long_prompt = rig.mark(num_decoders) + rig.prompts(1, length)[0]
    short_prompts = rig.prompts(num_decoders, _DECODER_PROMPT_TOKENS)
    _sample(rig, short_prompts, long_prompt[: min(length, rig.warm_up_tokens)])
    readings = rig.sampled(bench, lambda: _sample(rig, short_prompts, long_prompt[:length]))
    return readings | rig.closing_readings(length)


def _sample(rig: Rig, short_prompts: list[list[int]], long_prompt: list[int]) -> dict[str, float]:
    llm = rig.llm
    llm.reset_prefix_cache()
    decoders = {rig.submit(prompt, llm.config.max_model_len - len(prompt)) for prompt in short_prompts}
    prefilling = set(decoders)
    while prefilling:
        prefilling -= {request_id for request_id, output in rig.step().items() if num_generated(output)}

    before, started_s = llm.stats(), rig.clock_s()
    last_token_at = dict.fromkeys(decoders, started_s)
    long_id = rig.submit(long_prompt, 1)
    gaps_s = []
    while True:
        advanced = rig.step()
        now = rig.clock_s()
        for request_id in decoders & advanced.keys():
            if advanced[request_id].finished:
                raise WrongOutput("a decoding request ended before the long prompt was in")
            gaps_s.append(now - last_token_at[request_id])
            last_token_at[request_id] = now
        if long_id in advanced and advanced[long_id].finished:
            break
    require_length(advanced[long_id], 1)
    require_cold([advanced[long_id]])
    # A request that was starved to the end has waited at least this long.
    gaps_s += [now - at for at in last_token_at.values() if at < now]
    num_steps = llm.stats().num_steps - before.num_steps
    unheard = set(decoders)
    while unheard:  # `step` raises if one was lost
        unheard -= rig.step().keys()
    for request_id in decoders:
        llm.abort_request(request_id)
    p50, p99 = np.percentile(gaps_s, [50, 99])
    return {
        "decode_latency_p50": p50,
        "decode_latency_p99": p99,
        "time_to_first_token": now - started_s,
        "steps": num_steps,
    }
