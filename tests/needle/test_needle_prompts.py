"""The needle test's grid, haystacks and prompts, without an engine."""

import itertools
import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from longwatch.benchmarks.profile import load_profile
from longwatch.benchmarks.suite import SettingsError
from longwatch.benchmarks.workloads.needle.haystack import haystack_pieces
from longwatch.benchmarks.workloads.needle.prompts import round_prompts
from longwatch.engine.models.builtin.byte_tokenizer import ByteTokenizer
from longwatch.measure.needle.haystack_file import read_haystack
from longwatch.measure.needle.options import Options, plan_jobs

NEEDLE = re.compile(r" The secret number of (\w+) is (\d{7})\.")


class Subwords:
    """Like SentencePiece, it puts a space before any text's first word. It has no chat template."""

    chat_template = None

    def __init__(self):
        self.inner = Tokenizer(models.BPE())
        self.inner.pre_tokenizer, self.inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.BpeTrainer(
            vocab_size=400, initial_alphabet=list(map(chr, range(10, 127))), show_progress=False
        )
        self.inner.train_from_iterator(itertools.islice(haystack_pieces(None, 9), 5), trainer)

    def encode(self, text, add_special_tokens=True):
        return self.inner.encode(text).ids

    def decode(self, token_ids):
        return self.inner.decode(token_ids)


def prompts(tokenizer, length, seed=0, **options):
    (job,) = plan_jobs(Options(model="builtin:tiny", context_lengths=str(length), **options))
    return list(round_prompts(job, seed, tokenizer))


def shared_tokens(first, second):
    return next(number for number, (a, b) in enumerate(zip(first.token_ids, second.token_ids, strict=True)) if a != b)


def test_the_grid_and_its_job_slices_are_minferences():
    jobs = plan_jobs(Options(model="builtin:tiny", max_length=1_000_000))

    lengths = [job.context_length for job in jobs]
    assert lengths == np.linspace(1000, 1_000_000, 15).round().tolist()
    assert lengths == load_profile("million").context_lengths
    assert jobs[0].rounds() == {seed: [100, 89, 78, 67, 56, 44, 33, 22, 11, 0] for seed in range(3)}
    sliced = plan_jobs(Options(model="builtin:tiny", max_length=1_000_000, jobs="4-15"))
    assert sliced == jobs[4:] and sliced[0].context_length == 286_429


def test_only_a_length_past_the_models_own_extends_the_context():
    jobs = plan_jobs(Options(model="builtin:tiny", context_lengths=f"{2**20 - 16},{2**20}", extend_context=True))

    assert [job.extend_context for job in jobs] == [False, True]


def test_the_default_grid_leaves_a_server_room_for_the_answer_and_for_an_inexact_count():
    jobs = plan_jobs(Options(model="any", url="http://127.0.0.1/v1/completions"), served_length=4096)

    assert jobs[-1].context_length == 4096 - 48 - 32


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), Subwords()], ids=["bytes", "subwords"])
@pytest.mark.parametrize("length", [777, 20_001])
def test_a_prompt_has_its_exact_length_and_one_needle_between_sentences_at_its_depth(tokenizer, length):
    for prompt in prompts(tokenizer, length, num_depths=5):
        text = tokenizer.decode(prompt.token_ids)
        (needle,) = NEEDLE.finditer(text)
        start, stop = text.index("Text:") + 5, text.index("\n\nQuestion")

        assert len(prompt.token_ids) == length
        assert re.findall(r"\d+", text) == [prompt.answer]
        assert f"What is the secret number of {needle[1]}?" in text[stop:]
        assert text[needle.start() - 1] in ".:" and re.match(r" [A-Z]| ?\n", text[needle.end() :])
        wanted = (stop - start - len(needle[0])) * prompt.depth_percent / 100
        assert needle.start() - start == pytest.approx(wanted, abs=120 + length / 40)


def test_spliced_tokens_are_those_of_the_whole_text():
    tokenizer = Subwords()
    (prompt,) = prompts(tokenizer, 5000, depth_percents="50")

    assert tokenizer.encode(tokenizer.decode(prompt.token_ids))[:4900] == prompt.token_ids[:4900]


def test_a_million_tokens_are_exact_and_depths_share_all_before_the_needle():
    deep, middle, top = prompts(ByteTokenizer(), 1_000_000, num_depths=3)

    assert {len(one.token_ids) for one in (deep, middle, top)} == {1_000_000}
    assert shared_tokens(deep, middle) == pytest.approx(500_000, abs=300)
    assert len({one.answer for one in (deep, middle, top)}) == 3


def test_rounds_differ_and_repeat():
    first, again, second = (prompts(ByteTokenizer(), 900, seed, depth_percents="50") for seed in (0, 0, 1))

    assert first == again
    assert shared_tokens(first[0], second[0]) < 100


def test_together_every_question_has_the_same_haystack_and_its_own_city():
    asked = prompts(ByteTokenizer(), 3000, num_depths=5, together=True)

    for prompt in asked:
        text = ByteTokenizer().decode(prompt.token_ids)
        numbers = dict(NEEDLE.findall(text))
        assert len(prompt.token_ids) == 3000
        assert list(numbers.values()) == [one.answer for one in reversed(asked)]
        assert numbers[re.search(r"number of (\w+)\?", text)[1]] == prompt.answer
    assert min(shared_tokens(asked[0], other) for other in asked[1:]) > 3000 - 180


def test_a_length_that_the_question_would_fill_is_refused():
    with pytest.raises(SettingsError, match="200 leave no room for a haystack"):
        prompts(ByteTokenizer(), 200)


@pytest.mark.parametrize("text", ["Dr? No! It rains.", "no full stop anywhere", "x", "雨が降る。風が吹く。"])
def test_a_short_haystack_file_is_repeated_to_the_length(tmp_path, text):
    (tmp_path / "mine.txt").write_text(text, encoding="utf-8")

    (prompt,) = prompts(ByteTokenizer(), 9000, depth_percents="50", haystack_file=tmp_path / "mine.txt")

    before, after = ByteTokenizer().decode(prompt.token_ids).split("The secret number of")[:2]
    assert len(prompt.token_ids) == 9000 and "\ufffd" not in before
    assert min(before.count(text), after.count(text)) > 4000 / (len(text.encode()) + 2)


LINES = json.dumps({"text": "Café one.\u2028", "id": 1}, ensure_ascii=False) + '\n\n{"text": "Two."}\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "Café one.\n\nTwo.\n".encode()),
        ("a.txt", "Café one.\r\n\r\nTwo.\r\n".encode("utf-8-sig")),
        ("a.txt", "Café one.\r\n\r\nTwo.".encode("utf-16")),
        ("a.jsonl", LINES.encode()),
        ("a", LINES.replace("\n", "\r\n").encode("utf-16")),
    ],
)
def test_text_and_json_lines_read_alike_however_they_were_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)

    assert read_haystack(tmp_path / name) == "Café one.\n\nTwo."


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no text"),
        ("Café one.".encode("cp1252"), "save it as UTF-8"),
        (b"PK\3\4 zip\0\0", "not a text file"),
        (b'{"text": "One."}\n{"body": "Two."}', "Line 2 of"),
        (b'{"text": 7}', "Line 1 of"),
        (b'{"text": "\\ud800"}', "Line 1 of"),
    ],
)
def test_a_haystack_that_cannot_be_read_is_refused(tmp_path, data, message):
    (tmp_path / "mine").write_bytes(data)

    with pytest.raises(SettingsError, match=message):
        read_haystack(tmp_path / "mine")
