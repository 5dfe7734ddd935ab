"""Measure the engine under pressure: a flood, a repeated prompt, a long queue and a long life."""

import argparse
import random
import statistics
from time import perf_counter

import psutil

from longwatch import LLM, SamplingParams
from longwatch.benchmarks.prose import prose


def greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def random_prompt(rng: random.Random, length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": list(rng.randbytes(length))}


def flood() -> str:
    rng, start = random.Random(0), perf_counter()
    llm = LLM("builtin:tiny", num_kv_blocks=256 * (2048 + 512) // 16 // 4, max_num_batched_tokens=8192, verbose=False)
    outputs = llm.generate([random_prompt(rng, 2048) for _ in range(256)], greedy(512))
    num_whole = sum(len(output.outputs[0].token_ids) == 512 for output in outputs)
    return (
        f"{num_whole} of 256 requests of 2,048 in and 512 out are whole, in a pool a quarter of their size, "
        f"after {llm.stats().num_preemptions} preemptions and {perf_counter() - start:.0f} s"
    )


def repeat() -> str:
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", verbose=False)
    llm.generate("Warm up.", greedy(2))
    prompt = {"prompt_token_ids": llm.get_tokenizer().encode(prose())[:4000]}
    cold, warm = (llm.generate(prompt, greedy(1))[0].metrics.first_token_s or 0 for _ in range(2))
    return f"A 4,000-token prompt starts in {cold:.1f} s, and repeated in {warm:.2f} s: {cold / warm:.0f}× sooner"


def queue() -> str:
    rng, llm = random.Random(0), LLM("builtin:tiny", num_kv_blocks=8192, verbose=False)
    for number in range(10_256 + 1000):
        llm.add_request(str(number), random_prompt(rng, rng.randint(8, 40)), greedy(rng.randint(50, 150)))
    times, before = [], llm.stats()
    while before.num_waiting >= 10_000:
        llm.step()
        after = llm.stats()
        if after.num_running >= 250:  # a few finish in each step, and are replaced in the next
            times.append(1000 * (after.phase_s["scheduling"] - before.phase_s["scheduling"]))
        before = after
    return (
        f"With 256 running and over 10,000 waiting, scheduling takes {statistics.median(times):.2f} ms a step "
        f"(median of {len(times)}; mean {statistics.mean(times):.2f} ms)"
    )


def life() -> str:
    rng, llm, resident_mib = random.Random(0), LLM("builtin:tiny", verbose=False), {}
    for served in range(100, 100_001, 100):
        llm.generate([random_prompt(rng, rng.randint(8, 40)) for _ in range(100)], greedy(2))
        if served in (10_000, 100_000):
            resident_mib[served] = psutil.Process().memory_info().rss / 2**20
    early, late = resident_mib.values()
    return f"Resident memory is {early:.1f} MiB at request 10,000 and {late:.1f} at 100,000: {late / early - 1:+.2%}"


def main() -> None:
    cases = {case.__name__: case for case in (flood, repeat, queue, life)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, action="append")
    for name in parser.parse_args().only or cases:
        print(f"{name}: {cases[name]()}", flush=True)


if __name__ == "__main__":
    main()
