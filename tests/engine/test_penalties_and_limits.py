"""Penalties, the bias, top-k and top-p, against plain loops and a sort."""

import math
from collections import Counter

import pytest
import torch
from engine_cases import alone, answers, engine, greedy, prompt
from torch.overrides import TorchFunctionMode

from longwatch import SamplingParams
from longwatch.engine.core.sampler import SampleSpec, sample_tokens
from longwatch.engine.errors import EngineError
from longwatch.kernels.sampling import keep_top_k, keep_top_p

PENALTIES = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"frequency_penalty": -0.4},
    {"presence_penalty": 1.5},
    {"logit_bias": {3: 2.5, 7: -500}},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": -1, "logit_bias": {3: 3, 50: 4}},
]


def penalised(logits, prompt_ids, answer, settings):
    """vLLM's order and formulas, a token at a time."""
    counts, factor = Counter(answer), settings.get("repetition_penalty", 1)
    for token, logit in enumerate(logits):
        logit += max(settings.get("logit_bias", {}).get(token, 0), -100)
        if token in prompt_ids or token in counts:
            logit = logit / factor if logit > 0 else logit * factor
        logit -= settings.get("frequency_penalty", 0) * counts[token]
        yield logit - settings.get("presence_penalty", 0) * (token in counts)


@pytest.mark.parametrize("settings", PENALTIES, ids=str)
def test_penalties_choose_the_token_but_leave_its_log_probability_the_models_own(small, settings):
    llm, ids = engine(small), prompt(40)["prompt_token_ids"]
    plain, answer = answers(llm, [prompt(40)] * 2, [greedy(40), greedy(40, **settings)])
    tokens = [token for token, _ in answer]
    rows = llm.logits({"prompt_token_ids": ids + tokens}, range(39, 79))
    for count, (row, (token, logprob)) in enumerate(zip(rows, answer, strict=True)):
        scores = list(penalised(row.tolist(), ids, tokens[:count], settings))
        assert scores[token] == pytest.approx(max(scores), abs=1e-4)
        assert logprob == pytest.approx(row.log_softmax(-1)[token].item(), abs=1e-4)
    assert answer != plain


def test_a_penalised_answer_is_the_same_whatever_runs_beside_it_and_however_it_is_preempted(small):
    limits = [{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.1}, {}, {"top_k": 9, "top_p": 0.7}, {"temperature": 0}]
    params = [
        SamplingParams(seed=seed, max_tokens=24, logprobs=0, **PENALTIES[seed % 6], **limits[seed // 4])
        for seed in range(24)
    ]
    prompts = [prompt(10 + seed % 3) for seed in range(24)]
    llm = engine(small, num_kv_blocks=90, max_num_batched_tokens=37)
    assert answers(llm, prompts, params) == alone(small, prompts, params)
    assert llm.stats().num_preemptions > 0


def test_a_bias_outside_the_vocabulary_is_refused_before_any_work(small):
    llm = engine(small)
    with pytest.raises(EngineError, match="token id 96, outside the vocabulary's 0 to 95"):
        llm.generate(prompt(3), greedy(logit_bias={96: 1}))
    assert llm.stats().num_steps == 0


def random_scores(vocab_size):
    """Sharp rows and flat ones, and rows that are full of ties, as bfloat16 logits are."""
    logits = torch.randn(4, vocab_size, generator=torch.Generator().manual_seed(vocab_size))
    logits *= torch.tensor([[0.01], [1], [4], [40]])
    logits = torch.cat([logits, logits.bfloat16().float(), logits.round()])
    return logits - logits.amax(-1, keepdim=True)


@pytest.mark.parametrize("vocab_size", [1, 96, 20_000])
def test_top_k_and_top_p_keep_what_a_stable_sort_keeps(vocab_size):
    scores = random_scores(vocab_size)
    ranked, order = scores.double().sort(descending=True, stable=True)
    probabilities = ranked.softmax(-1)
    mass_before = probabilities.cumsum(-1) - probabilities
    for top_k in (1, 7, 5000):
        keep_top_k(kept := scores.clone(), torch.full((12, 1), top_k))
        assert (kept.gather(1, order).isfinite() == (torch.arange(vocab_size) < top_k)).all()
    for top_p in (1e-12, 0.31, 0.9, 0.999, 1):
        keep_top_p(kept := scores.clone(), torch.full((12, 1), top_p, dtype=torch.float64))
        is_kept = kept.gather(1, order).isfinite()
        assert is_kept[:, 0].all() and (is_kept[:, :-1] >= is_kept[:, 1:]).all()
        assert is_kept[mass_before < top_p - 1e-6].all() and not is_kept[mass_before > top_p + 1e-6].any()
    assert is_kept.all()


def draw(logits, settings):
    specs = [SampleSpec(SamplingParams(seed=row, **settings), 5, None) for row in range(len(logits))]
    return sample_tokens(logits, specs)[: len(logits)].long().tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0.7}, [1352, 411, 9428, 6548, 16726, 7937, 11757, 2645]),
        ({"top_k": 50}, [16909, 19872, 18034, 10142, 14358, 8240, 592, 18169]),
        ({"top_p": 0.3}, [1352, 411, 9428, 6548, 786, 4468, 11757, 2645]),
        ({"temperature": 2, "top_k": 500, "top_p": 0.9}, [4478, 18751, 6058, 14521, 786, 1764, 11757, 2645]),
    ],
    ids=str,
)
def test_a_seed_draws_the_tokens_that_it_always_has_and_sorts_nothing(settings, expected):
    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **kwargs or {})

    names, logits = set(), (torch.arange(8 * 20_000) * 7919 % 1009).view(8, -1) / 100
    with Calls():
        assert draw(logits, settings) == expected
    assert "argmax" in names and not names & {"sort", "argsort", "topk", "kthvalue"}


def test_a_row_that_is_not_finite_spoils_no_other():
    logits, settings = random_scores(96), {"top_k": 20, "top_p": 0.9, "min_p": 0.01}
    expected = draw(logits, settings)
    logits[0], logits[1, 5] = math.nan, math.inf
    assert draw(logits, settings)[2:] == expected[2:]
