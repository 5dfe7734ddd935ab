"""Changes logits before a token is drawn: penalties, top-k and top-p. Nothing here sorts, or waits for the device."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longwatch.kernels.layout import upload

_KEY_BITS = 31  # of a float32 without its sign
# Probabilities are summed as integers, whose sum no order of addition can change. 2^22 of them fit 63 bits.
_MASS_UNIT = 2.0**40


class Penalties(NamedTuple):
    """One row's, with vLLM's meaning."""

    bias: Mapping[int, float]
    repetition: float  # for each token of the prompt or the answer
    frequency: float  # for each time that a token is in the answer
    presence: float  # for each token of the answer
    prompt_tokens: np.ndarray  # each once
    output_tokens: np.ndarray


def penalize(logits: Tensor, by_row: Mapping[int, Penalties]) -> Tensor:
    """A copy of `logits` [rows, vocabulary], with the bias first and then the penalties."""
    result = logits.clone()
    biases, repeated, generated = {}, {}, {}
    for row, one in by_row.items():
        tokens, counts = np.unique(one.output_tokens, return_counts=True)
        biases[row] = np.fromiter(one.bias, np.int64), np.fromiter(one.bias.values(), np.float64)
        generated[row] = tokens, one.frequency * counts + one.presence
        if one.repetition != 1:
            seen = np.concatenate([one.prompt_tokens, tokens])
            repeated[row] = seen, np.full(len(seen), one.repetition)
    _update(result, biases, torch.add)
    _update(result, repeated, lambda old, factor: torch.where(old > 0, old / factor, old * factor).nan_to_num_())
    _update(result, generated, torch.sub)
    return result


def keep_top_k(scores: Tensor, top_k: Tensor) -> None:
    """Sets all but each row's best `top_k` [rows, 1] of `scores` [rows, vocabulary] to -inf. No score is above 0."""
    _keep_leading(scores, torch.ones_like(scores, dtype=torch.int64), top_k.long())


def keep_top_p(scores: Tensor, top_p: Tensor) -> None:
    """Likewise for the fewest best scores that have `top_p` [rows, 1] of the probability. Each row's best is 0."""
    masses = scores.exp().nan_to_num_().mul_(_MASS_UNIT).long()
    wanted = (masses.sum(-1, keepdim=True) * top_p).round_().long().clamp_(min=1)
    _keep_leading(scores, masses, wanted.masked_fill_(top_p >= 1, torch.iinfo(torch.int64).max))


def _keep_leading(scores: Tensor, weights: Tensor, limit: Tensor) -> None:
    """Keeps the tokens that have less than `limit` of `weights` before them, by falling score and then by id.

    A radix selection: each pass finds more bits of the last kept score, from the weight in each value of those bits.
    """
    keys = scores.abs().view(torch.int32)  # they are ordered as their floats are
    width = 16 if scores.shape[1] > 2**14 else 8  # so that the bins are not many more than the tokens
    last_key = torch.zeros_like(limit, dtype=torch.int32)
    for shift in reversed(range(0, _KEY_BITS, width)):
        num_bins = 2 ** min(width, _KEY_BITS - shift)
        digits = (keys >> shift).bitwise_and_(num_bins - 1).long()
        ends = weights.new_zeros(len(scores), num_bins + 1)
        ends[:, 1:].scatter_add_(1, digits, weights)
        digit = (torch.searchsorted(ends.cumsum_(-1), limit) - 1).clamp_(max=num_bins - 1)
        limit = limit - ends.gather(1, digit)
        last_key += digit << shift
        weights.masked_fill_(digits != digit, 0)
    # Only the tokens that tie with the last score still have weights.
    is_late = weights.cumsum(-1).sub_(weights) >= limit
    scores.masked_fill_(keys > last_key - is_late.int(), -torch.inf)


def _update(
    logits: Tensor, by_row: Mapping[int, tuple[np.ndarray, np.ndarray]], change: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """`by_row` has tokens and an amount for each. A token that is listed twice is changed once."""
    rows = np.repeat(np.fromiter(by_row, np.int64), [len(tokens) for tokens, _ in by_row.values()] or 0)
    if len(rows):
        tokens, amounts = (np.concatenate(parts) for parts in zip(*by_row.values(), strict=True))
        *places, on_device = upload([rows, tokens.astype(np.int64), amounts], logits.device)
        logits[tuple(places)] = change(logits[tuple(places)], on_device.float())
