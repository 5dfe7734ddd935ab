"""Holds each attention pattern and KV type against dense attention on one text: density, KL and perplexity."""

import argparse
import json
from pathlib import Path

import torch

from longwatch import LLM
from longwatch.benchmarks.prose import prose
from longwatch.kernels.sparse import Sparsity

VARIANTS = ("sparse", "dense+fp8", "sparse+fp8", "minference", "a_shape")
NUM_SCORED = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS, help="ATTN_TYPE[+KV_TYPE][+SPARSE_CONFIG as JSON]")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=8000)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default CPython's help text")
    parser.add_argument("--pattern-path", help="for the minference variants")
    arguments = parser.parse_args()
    text = " ".join(arguments.text.read_text("utf-8-sig").split()) if arguments.text else prose()
    stop = Sparsity().positions(arguments.length).stop
    scored, dense = range(stop - NUM_SCORED, stop), None
    print("| Variant | Density | KL | Perplexity | Against dense |\n|---|---|---|---|---|")
    for variant in ("dense", *arguments.variants):
        attn_type, kv_cache_dtype, settings = (*variant.split("+"), "", "")[:3]
        llm = LLM(
            arguments.model,
            attn_type=attn_type,
            kv_cache_dtype=kv_cache_dtype or "auto",
            sparse_config=json.loads(settings or "{}"),
            pattern_path=arguments.pattern_path if attn_type == "minference" else None,
            verbose=False,
        )
        tokens = llm.get_tokenizer().encode(text)[: arguments.length]
        if len(tokens) < arguments.length or scored.start < 0:
            parser.error(f"--length must be over {Sparsity.min_length + Sparsity.tile} and within the text's tokens")
        logprobs = llm.logits({"prompt_token_ids": tokens}, scored).log_softmax(-1)
        perplexity = float(logprobs[torch.arange(NUM_SCORED), tokens[scored.start + 1 : stop + 1]].mean().neg().exp())
        dense = dense or (logprobs, perplexity)
        kl = float((dense[0].exp() * (dense[0] - logprobs)).sum(-1).mean())
        figures = (
            f"{llm.stats().attention_density:.3f} | {kl:.4f} | {perplexity:.3f} | {perplexity / dense[1] - 1:+.2%}"
        )
        print(f"| `{variant}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
