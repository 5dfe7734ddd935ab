"""Times a cold prefill with each attention type, in turns, and prints each against dense."""

import argparse
import statistics
import time

from longwatch import LLM, SamplingParams
from longwatch.benchmarks.prose import prose
from longwatch.engine.lookup_task import plant_needle


def time_prefill(llm: LLM, token_ids: list[int]) -> tuple[float, float, float]:
    """Seconds in all, seconds spent choosing keys, and density."""
    llm.reset_prefix_cache()
    before, started_s = llm.stats(), time.perf_counter()
    llm.generate({"prompt_token_ids": token_ids}, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
    seconds, after = time.perf_counter() - started_s, llm.stats()
    density = (after.attention_pairs - before.attention_pairs) / (after.causal_pairs - before.causal_pairs)
    return seconds, after.phase_s["index"] - before.phase_s["index"], density


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="+")
    parser.add_argument("--model", default="builtin:lookup")
    parser.add_argument("--attn-types", nargs="+", default=["dense", "sparse", "minference"])
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    settings = {"kv_cache_dtype": arguments.kv_cache_dtype, "num_kv_blocks": max(*arguments.lengths, 4096) // 16 + 1}
    engines = {name: LLM(arguments.model, attn_type=name, verbose=False, **settings) for name in arguments.attn_types}
    is_lookup = arguments.model == "builtin:lookup"
    text = [] if is_lookup else next(iter(engines.values())).get_tokenizer().encode(prose())
    if not is_lookup and len(text) < max(arguments.lengths):
        parser.error(f"the prose has only {len(text):,} tokens: lower the lengths")
    for llm in engines.values():  # loads the kernels
        time_prefill(llm, plant_needle(4096, 50, 0).token_ids if is_lookup else text[:64])
    print("| Tokens | Type | Seconds | Of which choosing keys | Density | Speed-up |\n|---|---|---|---|---|---|")
    for length in arguments.lengths:
        token_ids = plant_needle(length, 50, 0).token_ids if is_lookup else text[:length]
        runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in engines}
        for repeat in range(arguments.repeats):
            for name in list(engines)[:: -1 if repeat % 2 else 1]:
                runs[name].append(time_prefill(engines[name], token_ids))
        for name, own in runs.items():
            seconds, index_s, density = map(statistics.median, zip(*own, strict=True))
            # Each repeat is held against its neighbour in time, since a shared machine's speed wanders.
            ratios = [dense[0] / run[0] for dense, run in zip(runs.get("dense", ()), own, strict=False)]
            ratio = f"{statistics.median(ratios):.2f}×" if ratios else "–"
            print(f"| {length:,} | `{name}` | {seconds:.3g} | {index_s:.3g} | {density:.4f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
