"""Time the engine beside transformers, interleaved, on the same weights, text and threads, both in float32."""

import argparse
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from longwatch import LLM, SamplingParams
from longwatch.benchmarks.prose import prose
from longwatch.engine.source import resolve_model


@torch.inference_mode()
def time_transformers(model: Any, token_ids: list[int], num_decoded: int) -> tuple[float, list[float]]:
    """Seconds to the first token, and for each later one."""
    tokens, cache, times = torch.tensor([token_ids]), None, []
    for _ in range(1 + num_decoded):
        start = perf_counter()
        output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.cache
        times.append(perf_counter() - start)
    return times[0], times[1:]


def time_engine(llm: LLM, token_ids: list[int], num_decoded: int) -> tuple[float, list[float]]:
    params, times = SamplingParams(temperature=0, max_tokens=1 + num_decoded, ignore_eos=True), []
    start = perf_counter()
    llm.add_request("timed", {"prompt_token_ids": token_ids}, params)
    while llm.has_unfinished_requests():
        for output in llm.step():
            assert output.num_cached_tokens == 0 and output.outputs[0].error is None
            times.append(perf_counter() - start)
            start = perf_counter()
    return times[0], times[1:]


def report(case: str, ours: Callable[[], float], theirs: Callable[[], float], repeats: int) -> None:
    pairs = [(ours(), theirs()) for _ in range(repeats)]
    our_s, their_s = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"| {case} | {our_s:.3g} s | {their_s:.3g} s | {their_s / our_s:.2f}× | {repeats} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    peer = AutoModelForCausalLM.from_pretrained(resolve_model(arguments.model).folder, dtype=torch.float32)
    common: dict[str, Any] = {"device": "cpu", "enable_prefix_caching": False, "verbose": False}
    dense = LLM(arguments.model, **common)
    sparse = LLM(arguments.model, attn_type="sparse", kv_cache_dtype="fp8", **common)
    token_ids = dense.get_tokenizer().encode(prose())[:8000]
    time_transformers(peer, token_ids[:64], 2)
    time_engine(dense, token_ids[:64], 2)
    time_engine(LLM("builtin:tiny", attn_type="sparse", **common), [0] * 1300, 1)  # compiles the sparse kernels

    print("| Case | Longwatch | transformers | Speed-up | Runs |\n|---|---|---|---|---|")
    report(
        "Dense decode at 2,048 tokens, a token (median of 32)",
        lambda: statistics.median(time_engine(dense, token_ids[:2048], 32)[1]),
        lambda: statistics.median(time_transformers(peer, token_ids[:2048], 32)[1]),
        arguments.repeats,
    )
    report(
        "Sparse fp8 prefill of 8,000 tokens",
        lambda: time_engine(sparse, token_ids, 0)[0],
        lambda: time_transformers(peer, token_ids, 0)[0],
        arguments.repeats,
    )
    print(f"\nDensity of the sparse prefill: {sparse.stats().attention_density:.2f}")


if __name__ == "__main__":
    main()
