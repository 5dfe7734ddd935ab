import math
from collections import Counter

import pytest
import torch
from engine_cases import answers, engine, greedy, prompt

from longwatch import SamplingParams
from longwatch.engine.core.sampler import SampleSpec, sample_tokens, unpack
from longwatch.engine.models.builtin.byte_tokenizer import ByteTokenizer
from longwatch.engine.text.detokenizer import Detokenizer

PROBABILITIES = [0.1, 0.4, 0.2, 0.3]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p * p for p in PROBABILITIES]),
        ({"top_k": 10**400}, PROBABILITIES),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"min_p": 0.6, "top_p": 0.55}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_from_the_stated_distribution(settings, weights):
    params = SamplingParams(seed=7, **settings)
    rows = sample_tokens(torch.tensor([PROBABILITIES] * 4000).log(), [SampleSpec(params, n, None) for n in range(4000)])
    counts = Counter(rows[:4000].int().tolist())
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.025)
    assert all(weights[token] for token in counts)


def test_a_seed_fixes_the_answer_whatever_else_runs(small):
    llm = engine(small)

    def params(seed):
        return SamplingParams(seed=seed, top_p=0.9, logprobs=0)

    (first,) = answers(llm, prompt(9), params(5))
    others = answers(llm, [prompt(9)] * 5, [params(6), greedy(), params(None), params(None), params(5)])
    assert others[-1] == first and len({tuple(each) for each in others}) == 5


def test_logprobs_hold_the_chosen_token_and_the_likeliest_ones(small):
    (output,) = engine(small).generate(prompt(5), SamplingParams(seed=1, logprobs=96, prompt_logprobs=2))
    for entries in output.outputs[0].logprobs:
        by_rank = sorted(entries.values(), key=lambda entry: entry.rank)
        assert [entry.rank for entry in by_rank] == list(range(1, 97))
        assert by_rank == sorted(by_rank, key=lambda entry: -entry.logprob)
        assert sum(math.exp(entry.logprob) for entry in by_rank) == pytest.approx(1, abs=1e-5)
    for token, entries in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True):
        assert {entry.rank for entry in entries.values()} == {1, 2, entries[token].rank}


def test_stop_tokens_the_end_token_and_the_length_limit_end_an_answer():
    llm = engine("builtin:tiny", max_model_len=30)
    free = llm.generate("Hello", greedy(100))[0].outputs[0]
    assert (len(free.token_ids), free.finish_reason) == (25, "length")
    assert free.text == llm.get_tokenizer().decode(free.token_ids, skip_special_tokens=True)
    token = free.token_ids[3]
    expected = free.token_ids[: free.token_ids.index(token) + 1]
    stopped = llm.generate("Hello", greedy(stop_token_ids=[token]))[0].outputs[0]
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (expected, "stop", token)
    letter = next(character for character in free.text if character.isascii())
    stopped = llm.generate("Hello", greedy(25, stop=letter))[0].outputs[0]
    assert (stopped.text, stopped.stop_reason) == (free.text.partition(letter)[0], letter)
    llm._eos_token_ids = frozenset({token})
    assert llm.generate("Hello", SamplingParams(temperature=0))[0].outputs[0].token_ids == expected
    assert llm.generate("Hello", greedy(25))[0].outputs[0].token_ids == free.token_ids


def stream(tokenizer, token_ids, stops=(), context=(), skip_special=True):
    detokenizer, texts = Detokenizer(tokenizer, context, stops, skip_special), []
    for token in token_ids:
        stopped = detokenizer.add(token)
        texts.append(detokenizer.text)
        if stopped:
            break
    detokenizer.finish()
    return [*texts, detokenizer.text]


def test_streamed_text_never_splits_a_character_or_shows_part_of_a_stop_string():
    tokenizer = ByteTokenizer()
    assert stream(tokenizer, tokenizer.encode("é🙂")) == ["", "é", "é", "é", "é", "é🙂", "é🙂"]
    assert set(stream(tokenizer, tokenizer.encode("ab###c"), stops=["###"])) == {"", "a", "ab"}
    assert stream(tokenizer, tokenizer.encode("a##"), stops=["###"])[-1] == "a##"
    assert stream(tokenizer, tokenizer.encode("abcd"), stops=["d", "bcd"])[-1] == "a"
    assert stream(tokenizer, [0x61, 0xF0], context=[0xC3])[-1] == "a\N{REPLACEMENT CHARACTER}"
    assert stream(tokenizer, tokenizer.encode("a<|end|>b"))[-1] == "ab"
    assert stream(tokenizer, tokenizer.encode("a<|end|>b"), skip_special=False)[-1] == "a<|end|>b"


def test_streaming_keeps_the_space_that_a_sentencepiece_decoder_drops_at_the_start():
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    assert stream(tokenizer, [1, 2, 0], context=[0])[-1] == " two one"


def test_chat_applies_the_template_to_one_conversation_or_several():
    llm, hello = engine("builtin:tiny"), [{"role": "user", "content": "Hi"}]
    (output,) = llm.chat(hello, greedy())
    assert output.prompt_token_ids == [256, *b"user\nHi", 257, *b"\n", 256, *b"assistant\n"]
    assert [each.outputs[0].token_ids for each in llm.chat([hello, hello], greedy())] == [
        output.outputs[0].token_ids
    ] * 2


def test_steps_return_snapshots_with_times_in_order(small):
    llm = engine(small, max_num_batched_tokens=4)
    llm.add_request("a", prompt(6), greedy(2))
    mid_prompt, (first,), (last,) = llm.step(), llm.step(), llm.step()
    assert mid_prompt == llm.step() == []
    assert (len(first.outputs[0].token_ids), first.finished, first.metrics.total_s) == (1, False, None)
    assert 0 < last.metrics.queue_s < last.metrics.first_token_s < last.metrics.total_s


def test_streaming_with_byte_fallback_keeps_spaces_and_spoils_no_earlier_character():
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁two": 256}))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    for ending in ("🙂\n", "鬱鬱"):
        assert stream(tokenizer, [256], context=[256, *ending.encode()])[-1] == " two"
    assert stream(tokenizer, [*"🙂".encode(), 0xF0])[-1] == "🙂\N{REPLACEMENT CHARACTER}"


def test_each_row_pays_only_for_its_own_alternatives():
    specs = [SampleSpec(SamplingParams(temperature=0, logprobs=count), 0, None) for count in (4, None, 1, 4)]
    values = sample_tokens(torch.tensor([PROBABILITIES] * 4).log(), specs).tolist()
    assert len(values) == 3 * 4 + 2 * (4 + 1 + 4)
    tokens = [[token for token, _ in choice.alternatives] for choice in unpack(iter(values), specs)]
    assert tokens == [[1, 3, 2, 0], [], [1], [1, 3, 2, 0]]
