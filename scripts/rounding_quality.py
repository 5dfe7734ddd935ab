"""What rounding at load does to a model's bytes and to its perplexity on prose.

python scripts/rounding_quality.py [--model NAME] [--length 2048]
"""

import argparse
from typing import Any

import torch
from torch.nn import functional

from longwatch import LLM
from longwatch.benchmarks.prose import prose
from longwatch.benchmarks.workloads.quality import divergence_and_ratio
from longwatch.engine.core.runner import Runner


def matrix_bytes(llm: LLM) -> int:
    """Of the layers' matrices as the back end holds them, with their scales and zeros."""
    assert isinstance(llm._runner, Runner)
    layers = llm._runner.model._weights.layers
    linears = [(*one.qkv, *one.out, *one.mlp.gate_up, *one.mlp.down) for one in layers if one.mlp]
    weights = [weight for linear in linears for weight in linear]
    return sum(part.nbytes for weight in weights for part in vars(weight).values() if isinstance(part, torch.Tensor))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one without experts")
    parser.add_argument("--length", type=int, default=2048)
    options = parser.parse_args()
    print("| `quantization` | The layers' matrices | Share | Perplexity | KL |\n|---|---|---|---|---|")
    for quantization in (None, "int8", "fp8", "int4"):
        llm = LLM(options.model, quantization=quantization, num_kv_blocks=options.length // 16 + 2, verbose=False)
        token_ids = list(llm.get_tokenizer().encode(prose()))[: options.length + 1]
        prompt: Any = {"prompt_token_ids": token_ids}
        logits, targets, size = (
            llm.logits(prompt, range(options.length)),
            torch.tensor(token_ids[1:]),
            matrix_bytes(llm),
        )
        if quantization is None:
            reference, whole_size = logits, size
        perplexity = functional.cross_entropy(logits, targets).exp()
        divergence, _ = divergence_and_ratio(reference, logits, targets)
        name = f"`{quantization}`" if quantization else "None"
        print(f"| {name} | {size / 2**20:.1f} MiB | {size / whole_size:.3f} | {perplexity:.2f} | {divergence:.3f} |")


if __name__ == "__main__":
    main()
