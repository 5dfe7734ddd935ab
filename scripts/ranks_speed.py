"""Times ranks of one thread each against one rank with as many threads, in turns, on weights that are made up.

python scripts/ranks_speed.py [--shape llama-3.2-1b] [--layers 2] [--exchanges]
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

from longwatch import LLM, SamplingParams
from longwatch.engine.config import EngineConfig
from longwatch.engine.core import rank
from longwatch.process import Child

FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {  # each with its number of layers
    "llama-3.2-1b": ((2048, 8192, 32, 8, 64, 128_256), 16),
    "qwen3-0.6b": ((1024, 3072, 16, 8, 128, 151_936), 28),
    "granite-4.0-350m": ((1024, 2048, 16, 4, 64, 100_352), 28),
    "smollm2-135m": ((576, 1536, 9, 3, 64, 49_152), 30),
}
DECODED_TOKENS = 16


def time_request(llm: LLM, length: int) -> tuple[float, float, float]:
    """Seconds for the prefill, for its communication, and for each decoded token."""
    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=1 + DECODED_TOKENS, ignore_eos=True)
    llm.add_request("0", {"prompt_token_ids": [7 * n % 1000 for n in range(length)]}, params)
    before, started = llm.stats().phase_s, perf_counter()
    while not llm.step():
        pass
    prefilled, after = perf_counter(), llm.stats().phase_s
    while llm.has_unfinished_requests():
        (output,) = llm.step()
    assert output.outputs[0].finish_reason == "length", output.outputs[0].error
    communication_s = after.get("communication", 0) - before.get("communication", 0)
    return prefilled - started, communication_s, (perf_counter() - prefilled) / DECODED_TOKENS


def time_exchanges(config: EngineConfig, number: int, folder: str, pipe: Connection) -> None:
    """One layer's communication alone: our four gathers, and the two sums of a split by input features."""
    own, model, size = rank.Rank(config, number, 1, False), config.model, config.tensor_parallel_size
    own.connect(f"{folder}/store")
    widths = (model.num_heads * model.head_dim, model.hidden_size, model.intermediate_size, model.hidden_size)

    def median_ms(calls: list[Callable[[], object]]) -> float:
        times = []
        for _ in range(21):
            started = perf_counter()
            for call in calls:
                call()
            times.append(perf_counter() - started)
        return 1000 * median(times)

    lines = []
    for rows in (1, config.max_num_batched_tokens):
        shares = [torch.zeros(rows, width // size) for width in widths]
        gather_ms = median_ms([partial(own._all_gather, x, [x.shape[1]] * size) for x in shares])
        whole = torch.zeros(rows, model.hidden_size)
        reduce_ms = median_ms([partial(lambda x: own._group.allreduce([x]).wait(), whole)] * 2)
        lines.append(f"{rows:,} tokens a step: all-gathers {gather_ms:.2f} ms a layer, all-reduces {reduce_ms:.2f} ms")
    pipe.send("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a quicker run")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--exchanges", action="store_true", help="time all-gather against all-reduce instead")
    options = parser.parse_args()
    sizes, num_layers = SHAPES[options.shape]
    fields = {"model_type": "llama", "num_hidden_layers": options.layers or num_layers, "dtype": "bfloat16"}
    fields |= {"tie_word_embeddings": True, "max_position_embeddings": options.length + 64}
    torch.set_num_threads(options.ranks)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(fields | dict(zip(FIELDS, sizes, strict=True))))
        load = partial(LLM, folder, load_format="dummy", device="cpu", num_kv_blocks=options.length // 16 + 4)
        several = load(tensor_parallel_size=options.ranks, verbose=False)
        if options.exchanges:
            timers = (partial(time_exchanges, several.config, number, folder) for number in range(options.ranks))
            children = [stack.enter_context(Child(timer, fork=True)) for timer in timers]
            reports = [child.receive() for child in children]
            print(reports[0])
            return
        engines = {"one rank": load(verbose=False), f"{options.ranks} ranks": several}
    turns = [[time_request(llm, options.length) for llm in engines.values()] for _ in range(1 + options.turns)][1:]
    for name, times in zip(engines, zip(*turns, strict=True), strict=True):
        prefill_s, communication_s, decode_s = map(median, zip(*times, strict=True))
        print(
            f"{name}: prefill {options.length / prefill_s:,.0f} tokens/s ({communication_s / prefill_s:.0%} "
            f"communication), decode {1 / decode_s:.1f} tokens/s"
        )
    for name, place in (("prefill", 0), ("decode", 2)):
        ratios = [one[place] / other[place] for one, other in turns]
        print(f"{name}: {median(ratios):.2f}× one rank's speed ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
