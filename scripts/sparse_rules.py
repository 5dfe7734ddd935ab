"""Holds rules for choosing keys against `sparse`: how many fewer pairs does each need for the same KL from dense?

python scripts/sparse_rules.py TEXT... [--model NAME] [--length 8000] [--rules NAME...] [--turns N]
"""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import linear_regression, median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from longwatch import LLM, SamplingParams
from longwatch.benchmarks.workloads.quality import divergence_and_ratio
from longwatch.engine.core.kv_cache import KVCache
from longwatch.kernels.indexer import Indexer
from longwatch.kernels.sparse import Sparsity

_MASSES = (0.92, 0.95, 0.97)  # of `sparse`, whose curve the rules are held against
_FIRST_SCORED, _SCORED_EVERY = 2048, 5


class Probes(NamedTuple):
    """What a trial rule sees of one layer."""

    mass: Tensor  # [tiles, heads, blocks]: the probes' mean attention
    value_norms: Tensor  # [heads, blocks]
    depth: float  # from 0 in the first layer to 1 in the last


def _holding(weights: Tensor, share: float) -> Tensor:
    ranked, order = (weights / weights.sum(-1, keepdim=True)).sort(descending=True)
    return torch.empty_like(order, dtype=torch.bool).scatter_(-1, order, ranked.cumsum(-1) - ranked < share)


# The engine's arguments, and what replaces the choice of `sparse`.
Rule = tuple[dict[str, Any], Callable[[Probes], Tensor] | None]
_SPARSE = {"attn_type": "sparse"}
RULES: dict[str, Rule] = {
    "by_layer": (_SPARSE, lambda seen: _holding(seen.mass, 0.93 + 0.04 * seen.depth)),
    "by_head": (_SPARSE, lambda seen: seen.mass >= 0.004),
    "values": (_SPARSE, lambda seen: _holding(seen.mass * seen.value_norms, 0.95)),
    "relative": (_SPARSE, lambda seen: seen.mass >= 0.03 * seen.mass[..., 1:].amax(-1, keepdim=True)),
    "fewer_probes": (_SPARSE | {"sparse_config": {"probe_stride": 16}}, None),
    "adaptive": ({"attn_type": "adaptive"}, None),
}


def predict(make: Callable[..., LLM], rule: Rule, prompt: Any, scored: range) -> tuple[Tensor, float]:
    """The logits and the density."""
    (arguments, choose), attend = rule, KVCache.attend
    llm, norms = make(**arguments), defaultdict(list)

    def note_values(cache: KVCache, batches: Any, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Tensor:
        norms[layer].append(v.norm(dim=-1).repeat_interleave(q.shape[1] // v.shape[1], 1))
        return attend(cache, batches, layer, q, k, v, sinks)

    def choose_blocks(indexer: Indexer, scores: Tensor, limit: None = None) -> Tensor:
        assert choose
        by_key = torch.cat(norms[indexer.layer])[: scores.shape[-1] * Sparsity.key_block]
        by_block = by_key.unflatten(0, (-1, Sparsity.key_block)).mean(1).T
        return choose(Probes(scores.softmax(-1).mean(-2), by_block, indexer.layer / (llm.config.model.num_layers - 1)))

    with ExitStack() as stack:
        if choose:
            stack.enter_context(patch.object(KVCache, "attend", note_values))
            stack.enter_context(patch.object(Indexer, "_choose", choose_blocks))
        return llm.logits(prompt, scored), llm.stats().attention_density


def compare_rules(make: Callable[..., LLM], token_ids: list[int], names: list[str]) -> None:
    prompt = {"prompt_token_ids": token_ids}
    scored = range(_FIRST_SCORED, Sparsity().positions(len(token_ids)).stop, _SCORED_EVERY)
    dense, targets = predict(make, ({}, None), prompt, scored)[0], torch.tensor([token_ids[one + 1] for one in scored])

    def measure(rule: Rule) -> tuple[float, float]:
        logits, density = predict(make, rule, prompt, scored)
        return divergence_and_ratio(dense, logits, targets)[0], density

    curve = [measure((_SPARSE | {"sparse_config": {"mass": mass}}, None)) for mass in _MASSES]
    slope, intercept = linear_regression(*([math.log(value) for value in axis] for axis in zip(*curve, strict=True)))
    for mass, (divergence, density) in zip(_MASSES, curve, strict=True):
        print(f"  sparse, mass {mass}: density {density:.3f}, KL {divergence:.4f}")
    for name in names:
        divergence, density = measure(RULES[name])
        saved = 1 - density / (math.exp(intercept) * divergence**slope)
        print(f"  {name}: density {density:.3f}, KL {divergence:.4f}, {saved:.0%} fewer pairs at equal KL")


def time_in_turns(make: Callable[..., LLM], token_ids: list[int], num_turns: int) -> None:
    engines = {name: make(attn_type=name) for name in ("sparse", "adaptive")}
    prompt: Any = {"prompt_token_ids": token_ids}
    seconds: dict[str, list[float]] = defaultdict(list)
    for turn in range(num_turns + 1):  # the first warms up
        for name in sorted(engines, reverse=turn % 2 == 1):
            started = time.perf_counter()
            engines[name].generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
            seconds[name] += [time.perf_counter() - started] if turn else []
    ratios = [old / new for old, new in zip(seconds["sparse"], seconds["adaptive"], strict=True)]
    print(f"  adaptive is {median(ratios):.3f}× as fast as sparse ({min(ratios):.3f} to {max(ratios):.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, metavar="TEXT", help="UTF-8, of at least --length tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--length", type=int, default=8000, help="from 4,000 to 32,768")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--turns", type=int, help="instead, time adaptive beside sparse this many times")
    options = parser.parse_args()

    def make(**arguments: Any) -> LLM:
        sizes: dict[str, Any] = {"max_model_len": options.length + 1, "num_kv_blocks": options.length // 16 + 1}
        return LLM(options.model, dtype=options.dtype, enable_prefix_caching=False, verbose=False, **sizes, **arguments)

    tokenizer = make().get_tokenizer()
    for path in options.texts:
        token_ids = list(tokenizer.encode(" ".join(path.read_text("utf-8").split())))[: options.length]
        if len(token_ids) < options.length:
            parser.error(f"{path} has only {len(token_ids):,} tokens: lower --length")
        print(f"{options.model} on {path.name}")
        if options.turns:
            time_in_turns(make, token_ids, options.turns)
        else:
            compare_rules(make, token_ids, options.rules)


if __name__ == "__main__":
    main()
