"""Requests that share a prefix: the first of each group computes it, and the others should find it cached."""

from statistics import fmean

from ..suite import Bench, Params, Reading
from .rig import Rig, require_cold


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    length = params["prefix_tokens"] + params["suffix_tokens"]
    num_prefixes, num_each = params["num_prefixes"], params["requests_per_prefix"]
    rig = Rig(params, length + params["output_tokens"], num_prefixes + 1, enable_prefix_caching=True)
    prefixes = rig.prompts(num_prefixes, params["prefix_tokens"])
    suffixes = rig.prompts(num_each, params["suffix_tokens"])
    groups = [[prefix + suffix for suffix in suffixes] for prefix in prefixes]
    _sample(rig, [[prompt[-rig.warm_up_tokens :] for prompt in groups[0][:2]]], min(params["output_tokens"], 3))
    readings = rig.sampled(bench, lambda: _sample(rig, groups, params["output_tokens"]))
    return readings | rig.closing_readings(length)


def _sample(rig: Rig, groups: list[list[list[int]]], num_tokens: int) -> dict[str, float]:
    """Requests go one at a time, so that a time to the first token holds no wait in a queue."""
    rig.llm.reset_prefix_cache()
    before = rig.llm.stats()
    cold_s: list[float] = []
    warm_s: list[float] = []
    num_cached = 0
    for group in groups:
        for number, prompt in enumerate(group):
            started_s = rig.clock_s()
            request_id = rig.submit(prompt, num_tokens)
            outputs, first_token_at = rig.finish([request_id], num_tokens)
            if number == 0:
                require_cold(outputs.values())
            (warm_s if number else cold_s).append(first_token_at[request_id] - started_s)
            num_cached += outputs[request_id].num_cached_tokens
    return {
        "time_to_first_token": fmean(warm_s),
        "cold_time_to_first_token": fmean(cold_s),
        "hit_rate": num_cached / sum(len(prompt) for group in groups for prompt in group),
        "computed_tokens": rig.llm.stats().num_computed_tokens - before.num_computed_tokens,
    }
