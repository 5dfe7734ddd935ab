"""Chooses tokens from logits, and reports their log-probabilities."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from longwatch.engine.params import SamplingParams
from longwatch.kernels.layout import upload
from longwatch.kernels.sampling import Penalties, keep_top_k, keep_top_p, penalize

LOGIT_ROWS = 64  # rows of logits that exist at once, whatever the batch or the chunk
MIN_TEMPERATURE = 1e-5  # anything lower is greedy
_RANDOM_ROWS = 16  # drawn at once, so that their temporaries fit the memory that is planned for logits


@dataclass(frozen=True, slots=True)
class SampleSpec:
    """What is wanted of one row of logits."""

    params: SamplingParams  # with a seed
    position: int  # of the token that the row predicts
    known_token: int | None  # a prompt token, which is scored and not chosen
    wants_logits: bool = False
    penalties: Penalties | None = None

    @property
    def num_alternatives(self) -> int | None:
        return self.params.logprobs if self.known_token is None else self.params.prompt_logprobs


@dataclass(frozen=True, slots=True)
class Sample:
    token_id: int
    logprob: float
    rank: int  # 0 if nobody asked for log-probabilities
    alternatives: list[tuple[int, float]]  # the likeliest tokens, in order
    logits: np.ndarray | None = None  # the whole row, if it was wanted


def sample_tokens(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    """The specs' results, flat and still on the device, so that a whole step's reach the host together."""
    penalties = {n: spec.penalties for n, spec in enumerate(specs) if spec.penalties}
    scores = penalize(logits, penalties) if penalties else logits
    # On a CPU, NumPy's argmax is vectorised and torch's is not.
    tokens = torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
    sampled = [n for n, s in enumerate(specs) if s.known_token is None and s.params.temperature >= MIN_TEMPERATURE]
    for numbers in (sampled[start : start + _RANDOM_ROWS] for start in range(0, len(sampled), _RANDOM_ROWS)):
        (rows,) = upload([np.array(numbers)], logits.device)
        tokens[rows] = _sample_randomly(scores[rows], [specs[n] for n in numbers])
    if known := [(n, spec.known_token) for n, spec in enumerate(specs) if spec.known_token is not None]:
        (pairs,) = upload([np.array(known)], logits.device)
        tokens[pairs[:, 0]] = pairs[:, 1]
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, tokens[:, None])
    wants_ranks = any(spec.num_alternatives is not None for spec in specs)
    parts = [tokens, chosen, (logprobs > chosen).sum(-1) + 1 if wants_ranks else torch.zeros_like(tokens)]
    for count, numbers in _by_num_alternatives(specs).items():
        (rows,) = upload([np.array(numbers)], logits.device)
        parts += logprobs[rows].topk(count)
    return torch.cat([part.flatten().double() for part in parts])


def unpack(values: Iterator[float], specs: Sequence[SampleSpec]) -> list[Sample]:
    """Take from `values` what `sample_tokens` gave for these specs."""
    tokens, logprobs, ranks = (list(islice(values, len(specs))) for _ in range(3))
    samples = [Sample(int(t), logprob, int(rank), []) for t, logprob, rank in zip(tokens, logprobs, ranks, strict=True)]
    for count, numbers in _by_num_alternatives(specs).items():
        best = [list(islice(values, count)) for _ in numbers]
        for number, scores in zip(numbers, best, strict=True):
            samples[number].alternatives.extend(zip(map(int, islice(values, count)), scores, strict=True))
    return samples


def _by_num_alternatives(specs: Sequence[SampleSpec]) -> dict[int, list[int]]:
    """Each count is served apart: a row pays only for its own, and `topk` breaks ties differently for each."""
    groups: dict[int, list[int]] = {}
    for number, spec in enumerate(specs):
        if spec.num_alternatives:
            groups.setdefault(spec.num_alternatives, []).append(number)
    return groups


def _sample_randomly(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    """The best token after Gumbel noise. The noise depends on seed, position and token alone, so a rounding error
    in the logits changes the choice only at a near-tie."""
    vocab_size, settings = logits.shape[1], [spec.params for spec in specs]
    floors = [math.log(one.min_p) if one.min_p else -math.inf for one in settings]
    counts = [one.top_k if 0 < one.top_k < vocab_size else vocab_size for one in settings]
    limits = np.array([[one.temperature for one in settings], floors, counts, [one.top_p for one in settings]], float)
    temperature, floor, top_k, top_p = upload([limits], logits.device)[0][..., None]
    scores = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature.float())
    if max(floors) > -math.inf:
        scores.masked_fill_(scores < floor.float(), -torch.inf)
    if min(counts) < vocab_size:
        keep_top_k(scores, top_k)
    if any(one.top_p < 1 for one in settings):
        keep_top_p(scores, top_p)
    uniform, generator = torch.empty_like(scores), torch.Generator(logits.device)
    for row, spec in zip(uniform, specs, strict=True):
        generator.manual_seed(int.from_bytes(sha256(f"{spec.params.seed} {spec.position}".encode()).digest()[:7]))
        row.uniform_(generator=generator)
    return (scores - uniform.clamp_(2.0**-30, 1 - 2.0**-24).log().neg().log()).argmax(-1)
