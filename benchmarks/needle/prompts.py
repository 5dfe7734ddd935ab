"""Builds prompts of an exact length in tokens: a haystack, its needles, and a question about one of them."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..suite import SettingsError
from .haystack import haystack_pieces
from .plan import ANSWER_TOKENS, LOOKUP_MODEL, Job

CITIES = (
    *("Lisbon", "Nairobi", "Osaka", "Toronto", "Lima", "Helsinki", "Cairo", "Sydney", "Mumbai", "Warsaw", "Havana"),
    *("Seoul", "Dublin", "Bogota", "Hanoi", "Vienna", "Dakar", "Denver", "Manila", "Naples", "Ankara", "Auckland"),
    *("Quito", "Prague", "Tunis", "Jakarta", "Glasgow", "Santiago", "Riga", "Lagos", "Boston", "Taipei"),
)
_OPENING = "Read the text below. A question about it follows.\n\nText:"
_NEEDLE = " The secret number of {city} is {number}."
_QUESTION = "\n\nQuestion: What is the secret number of {city}? Answer with the number only."
# The answer is begun for the model, so that its first tokens are the number and not a preamble.
_ANSWER_START = "The secret number of {city} is"
_HAYSTACK_MARK = "<haystack>"
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]?$")
_MAX_SENTENCE_TOKENS = 1000


@dataclass(frozen=True)
class Prompt:
    depth_percent: float
    token_ids: list[int]
    answer: str
    max_tokens: int


@dataclass(frozen=True)
class _Needle:
    depth_percent: float
    city: str
    number: int


def round_prompts(job: Job, seed: int, tokenizer: Any) -> Iterator[Prompt]:
    """The job's prompts of one round, in the order that lets them share the most."""
    length, depths = job.context_length, job.rounds()[seed]
    if job.settings.model == LOOKUP_MODEL and not job.settings.url:
        from longwatch.engine.lookup_task import plant_needle

        for depth in depths:
            planted = plant_needle(length, depth, seed)
            yield Prompt(depth, planted.token_ids, planted.answer, planted.max_tokens)
        return
    haystack = Haystack(tokenizer, job.haystack_text, length, seed)
    for depth in depths:
        yield haystack.prompt(length, depth, job.settings.together)


class Haystack:
    """One round's text, tokenised once. Prompts are spliced from its tokens, so their lengths are exact."""

    def __init__(self, tokenizer: Any, text: str | None, num_tokens: int, seed: int) -> None:
        self._tokenizer, self._seed, self._num_tokens = tokenizer, seed, num_tokens
        self._token_ids: list[int] = []
        for piece in haystack_pieces(text, seed):
            self._token_ids += self._continuation(piece)
            if len(self._token_ids) > num_tokens:
                break

    def prompt(self, length: int, depth_percent: float, together: Sequence[float] = ()) -> Prompt:
        """Asks for the needle at this depth. With `together`, every one of those depths holds a needle."""
        needles = self._needles(sorted(together or [depth_percent]))
        frames = [self._frame(needle.city) for needle in needles]
        sentences = [self._continuation(_NEEDLE.format(city=one.city, number=one.number)) for one in needles]
        # Places are reckoned beside the longest question, so that they are the same whichever is asked.
        taken = sum(map(len, sentences)) + max(len(head) + len(tail) for head, tail in frames)
        if taken >= length:
            raise SettingsError(
                f"The question, the chat template and {len(needles)} needle(s) take {taken:,} tokens, so {length:,}"
                " leave no room for a haystack: raise the shortest length."
            )
        asked = [needle.depth_percent for needle in needles].index(depth_percent)
        head, tail = frames[asked]
        token_ids, start = list(head), 0
        for needle, sentence in zip(needles, sentences, strict=True):
            stop = max(start, self._sentence_start(round((length - taken) * needle.depth_percent / 100)))
            token_ids += self._token_ids[start:stop] + sentence
            start = stop
        token_ids += self._token_ids[start : start + length - len(token_ids) - len(tail)] + tail
        assert len(token_ids) == length
        return Prompt(depth_percent, token_ids, str(needles[asked].number), ANSWER_TOKENS)

    def _needles(self, depths: Sequence[float]) -> list[_Needle]:
        """No two cells share a number, so a stale block of an earlier prompt cannot pass for an answer."""
        draw = random.Random(f"{self._num_tokens} {self._seed} {[float(depth) for depth in depths]}").random
        cities = sorted(CITIES, key=lambda _: draw())
        return [_Needle(depth, cities[n], 1_000_000 + int(draw() * 9_000_000)) for n, depth in enumerate(depths)]

    def _frame(self, city: str) -> tuple[list[int], list[int]]:
        """The tokens before the haystack and after it."""
        tokenizer, answer_start = self._tokenizer, _ANSWER_START.format(city=city)
        text = _OPENING + _HAYSTACK_MARK + _QUESTION.format(city=city)
        has_template = bool(getattr(tokenizer, "chat_template", True))
        if has_template:
            turns = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) + answer_start
        else:
            text += f"\nAnswer: {answer_start}"
        head, tail = text.split(_HAYSTACK_MARK)
        # A template has written the start token, if the model has one.
        return tokenizer.encode(head, add_special_tokens=not has_template), self._continuation(tail)

    def _continuation(self, text: str) -> list[int]:
        """The tokens of `text` in the middle of a prompt. Some tokenizers put a space before a text's first word."""
        lead = self._tokenizer.encode("a", add_special_tokens=False)
        token_ids = self._tokenizer.encode("a" + text, add_special_tokens=False)
        if token_ids[: len(lead)] == lead:
            return token_ids[len(lead) :]
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _sentence_start(self, position: int) -> int:
        """The last sentence boundary up to `position`; in a text without sentences, the last between words."""
        between_words = None
        for candidate in range(position, max(position - _MAX_SENTENCE_TOKENS, -1), -1):
            if not candidate:
                return 0
            first = max(candidate - 4, 0)
            before = self._tokenizer.decode(self._token_ids[first:candidate])
            is_gap = self._tokenizer.decode(self._token_ids[first : candidate + 1])[len(before) :][:1].isspace()
            # A token may hold both a full stop and the line ends after it.
            ends_line = before.endswith("\n") and _SENTENCE_END.search(before.rstrip())
            if (is_gap and _SENTENCE_END.search(before)) or ends_line or before.endswith("\u3002"):
                return candidate
            between_words = between_words or (candidate if is_gap else None)
        return between_words or position
