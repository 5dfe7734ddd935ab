"""Text, stops and log-probabilities with a tokenizer whose tokens read differently alone than in a text."""

import random
from itertools import accumulate, chain

import pytest
import torch
from engine_cases import TURN, engine, write_piece_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import StopStringCriteria

from longwatch import SamplingParams
from longwatch.engine.models.builtin.byte_tokenizer import ByteTokenizer
from longwatch.engine.text.detokenizer import Detokenizer

BAD = "\N{REPLACEMENT CHARACTER}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer = write_piece_model(folder)
    return engine(folder, backend="reference"), tokenizer


def ids(tokenizer, *pieces):
    return tokenizer.convert_tokens_to_ids(list(pieces))


def as_bytes(text):
    return [3 + byte for byte in text.encode()]


def answer(llm, prompt, **settings):
    params = SamplingParams(**{"max_tokens": 40, "seed": 1, "temperature": 2} | settings)
    return llm.generate({"prompt_token_ids": prompt}, params)[0]


def follow(tokenizer, prompt, tokens, skip_special=True):
    """The text, each token's part of it, and the text so far after each token."""
    detokenizer, parts, texts = Detokenizer(tokenizer, prompt, (), skip_special), [], []
    for number, token in enumerate(tokens, 1):
        parts.append(detokenizer.preview(token, number == len(tokens)))
        detokenizer.add(token)
        texts.append(detokenizer.text)
    detokenizer.finish()
    return detokenizer.text, parts, texts


@pytest.mark.parametrize("skip", [False, True])
def test_an_answers_tokens_join_to_the_text_that_transformers_decodes(model, skip):
    llm, tokenizer = model
    prompt = ids(tokenizer, "<s>", "▁a", "▁red")
    result = answer(llm, prompt, logprobs=9, skip_special_tokens=skip).outputs[0]
    before, whole = (tokenizer.decode(each, skip_special_tokens=skip) for each in (prompt, prompt + result.token_ids))
    assert before + result.text == whole
    chosen = [entries[token] for entries, token in zip(result.logprobs, result.token_ids, strict=True)]
    assert TURN in [entry.decoded_token for entry in chosen]
    parts = ["" if skip and entry.decoded_token == TURN else entry.decoded_token for entry in chosen]
    assert "".join(parts) == result.text
    assert [entry.text_offset for entry in chosen] == [0, *accumulate(map(len, parts))][:-1]
    spaced, plain = ids(tokenizer, "▁red", "red")
    assert (result.logprobs[0][spaced].decoded_token, result.logprobs[0][plain].decoded_token) == (" red", "red")


def test_a_prompts_tokens_join_to_its_text(model):
    llm, tokenizer = model
    prompt = [*ids(tokenizer, "▁a", "▁red", "fox"), *as_bytes("é🙂"), *ids(tokenizer, TURN, "▁fox")]
    logprobs = answer(llm, prompt, prompt_logprobs=1, max_tokens=1).prompt_logprobs
    parts = [entries[token].decoded_token for entries, token in zip(logprobs[1:], prompt[1:], strict=True)]
    assert parts == [" red", "fox", "", "é", "", "", "", "🙂", TURN, " fox"]
    assert "a" + "".join(parts) == tokenizer.decode(prompt)


@pytest.mark.parametrize("skip", [False, True])
def test_a_stop_string_with_a_special_token_stops_where_transformers_does(model, skip):
    llm, tokenizer = model
    prompt = ids(tokenizer, "<s>", "▁a")
    free = answer(llm, prompt).outputs[0].token_ids
    place = free.index(*ids(tokenizer, TURN), 1)
    around = tokenizer.decode(prompt + free[: place + 2])
    for stop in (TURN, around[around.rindex(TURN) - 1 :]):
        is_done = StopStringCriteria(tokenizer, [stop])
        length = next(n for n in range(1, 41) if is_done(torch.tensor([prompt + free[:n]]), None))
        result = answer(llm, prompt, stop=stop, skip_special_tokens=skip).outputs[0]
        assert (result.token_ids, result.stop_reason) == (free[:length], stop)
        text = tokenizer.decode(prompt + free).removeprefix(tokenizer.decode(prompt)).partition(stop)[0]
        assert result.text == (text.replace(TURN, "") if skip else text)


def test_random_pieces_and_characters_stream_to_the_text_that_transformers_decodes(model):
    tokenizer, rng = model[1], random.Random(0)
    units = [[token] for token in range(259, len(tokenizer))] + [
        as_bytes(text) for text in ("\n", "é", "鬱", "🙂", BAD)
    ]
    rare = [ids(tokenizer, BAD), as_bytes(BAD), as_bytes("🙂")]
    for _ in range(300):
        pool, skip = rng.choice([units, rare]), rng.random() < 0.5
        prompt = [*ids(tokenizer, "▁a"), *chain(*rng.choices(units[:7] + units[8:-1], k=rng.randrange(9)))]
        tokens = list(chain(*rng.choices(pool, k=12)))
        text, _, texts = follow(tokenizer, prompt, tokens, skip)
        before, whole = (tokenizer.decode(each, skip_special_tokens=skip) for each in (prompt, prompt + tokens))
        assert before + text == whole and all(map(text.startswith, texts))


def test_tokens_that_all_end_inside_a_character_still_stream():
    (letters, _), *_ = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("鬱")
    tokenizer = Tokenizer(models.WordLevel({letters[:1]: 0, letters[1:] + letters[:1]: 1, letters[1:]: 2}))
    tokenizer.decoder = decoders.ByteLevel()
    text, parts, texts = follow(tokenizer, [], [0, *[1] * 30, 2])
    assert text == "".join(parts) == "鬱" * 31 and len(texts[-2]) > 20


@pytest.mark.parametrize("token", [0xFF, 0xE2, 257], ids=["stray byte", "first byte", "special"])
def test_an_answer_that_never_ends_in_a_whole_character_streams_in_linear_time(token):
    class Counting(ByteTokenizer):
        num_decoded = 0

        def decode(self, token_ids, skip_special_tokens=False):
            self.num_decoded += len(token_ids)
            return super().decode(token_ids, skip_special_tokens)

    short, long = Counting(), Counting()
    follow(short, [97], [token] * 100)
    text, _, texts = follow(long, [97], [token] * 1000)
    assert text == ByteTokenizer().decode([token] * 1000, True) and len(text) - len(texts[-1]) < 8
    assert long.num_decoded < 11 * short.num_decoded
