"""What a pattern, a KV type or rounded weights do to the model's predictions, against the engine's defaults."""

import math
from typing import Any

import torch

from longwatch import LLM

from ..suite import Bench, Params, Reading, Unsupported
from .rig import Rig

NUM_SCORED = 512
_DENSE_TILE = 128  # where there is no pattern, the same tokens are scored as under the default one
_ROWS_AT_ONCE = 32


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    """Nothing here is timed, and a second sample would equal the first, so there is one."""
    if not hasattr(LLM, "logits"):
        raise Unsupported("this commit's LLM has no logits")
    length = params["context_length"]
    rig = Rig(params, length + 1, 1)
    (token_ids,) = rig.prompts(1, length)
    # The prompt's last tile is dense under every pattern, so scoring it would flatter them.
    tile = rig.llm.config.sparsity.tile if rig.llm.config.sparsity else _DENSE_TILE
    stop = (length - 1) // tile * tile
    prompt: Any = {"prompt_token_ids": token_ids}
    scored = range(stop - NUM_SCORED, stop)
    logits, density = rig.llm.logits(prompt, scored), rig.llm.stats().attention_density
    del rig  # two engines need not fit at once
    plain = {name: params[name] for name in ("model", "load_format", "device", "extend_context") if name in params}
    reference = Rig(plain, length + 1, 1).llm.logits(prompt, scored)
    divergence, ratio = divergence_and_ratio(reference, logits, torch.tensor(token_ids[scored.start + 1 : stop + 1]))
    return {"kl_divergence": Reading([divergence]), "perplexity_ratio": Reading([ratio]), "density": Reading([density])}


def divergence_and_ratio(reference: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor) -> tuple[float, float]:
    """The mean KL(reference ‖ ours) in nats, and our perplexity ÷ the reference's. Logits are [tokens, vocabulary]."""
    divergence = extra_loss = 0.0
    for theirs, ours, wanted in zip(*(one.split(_ROWS_AT_ONCE) for one in (reference, logits, targets)), strict=True):
        theirs = theirs.double().log_softmax(-1)
        gap = theirs - ours.double().log_softmax(-1)
        divergence += float((theirs.exp() * gap).sum())
        extra_loss += float(gap.gather(1, wanted[:, None]).sum())
    return max(divergence / len(targets), 0.0), math.exp(extra_loss / len(targets))
