"""Builds prompts of an exact length in tokens: a haystack, its needles, and a question about one of them."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...suite import SettingsError
from .haystack import haystack_pieces
from .plan import Job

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
    length, depths, settings = job.context_length, job.rounds()[seed], job.settings
    if settings.has_own_needle:
        from longwatch.engine.lookup_task import plant_needle

        for depth in depths:
            planted = plant_needle(length, depth, seed)
            yield Prompt(depth, planted.token_ids, planted.answer, planted.max_tokens)
        return
    haystack = Haystack(job, seed, tokenizer)
    for depth in depths:
        yield haystack.exact_prompt(depth)


class Haystack:
    """One round's text, tokenised once. Prompts are spliced from its tokens, so their lengths are exact."""

    def __init__(self, job: Job, seed: int, tokenizer: Any, *, begins_answer: bool = True) -> None:
        self._length, self._settings = job.context_length, job.settings
        self._seed, self._tokenizer, self._begins_answer = seed, tokenizer, begins_answer
        self._pieces = haystack_pieces(job.haystack_text, seed)
        self._token_ids: list[int] = []

    def exact_prompt(self, depth_percent: float) -> Prompt:
        """Asks for the needle at this depth, in exactly the job's length."""
        needles = self._needles(depth_percent)
        num_planted = sum(len(self._sentence(needle)) for needle in needles)
        taken = {needle.depth_percent: num_planted + sum(map(len, self._frame(needle.city))) for needle in needles}
        # Places are reckoned beside the longest question, so that they are the same whichever is asked.
        if (room := self._length - max(taken.values())) <= 0:
            raise SettingsError(
                f"The needles, the question and the chat template take {max(taken.values()):,} tokens, so"
                f" {self._length:,} leave no room for a haystack: raise the shortest length."
            )
        return self.prompt(depth_percent, room, self._length - taken[depth_percent])

    def prompt(self, depth_percent: float, room: int, num_filler: int) -> Prompt:
        """With `num_filler` tokens of haystack, of which the first `room` are what depths are shares of."""
        while len(self._token_ids) <= num_filler:
            if not (piece := self._continuation(next(self._pieces))):
                raise SettingsError("The tokenizer makes no tokens of a part of the haystack: give another file.")
            self._token_ids += piece
        needles = self._needles(depth_percent)
        asked = next(needle for needle in needles if needle.depth_percent == depth_percent)
        head, tail = self._frame(asked.city)
        token_ids, start = list(head), 0
        for needle in needles:
            stop = max(start, self._sentence_start(round(room * needle.depth_percent / 100)))
            token_ids += self._token_ids[start:stop] + self._sentence(needle)
            start = stop
        token_ids += self._token_ids[start:num_filler] + tail
        return Prompt(depth_percent, token_ids, str(asked.number), self._settings.answer_tokens)

    def _sentence(self, needle: _Needle) -> list[int]:
        return self._continuation(_NEEDLE.format(city=needle.city, number=needle.number))

    def _needles(self, depth_percent: float) -> list[_Needle]:
        """No two questions share a number, so a stale block of an earlier prompt cannot pass for an answer."""
        depths = sorted(self._settings.together or [depth_percent])
        draw = random.Random(f"{self._length} {self._seed} {[float(depth) for depth in depths]}").random
        cities = sorted(CITIES, key=lambda _: draw())
        return [_Needle(depth, cities[n], 1_000_000 + int(draw() * 9_000_000)) for n, depth in enumerate(depths)]

    def _frame(self, city: str) -> tuple[list[int], list[int]]:
        """The tokens before the haystack and after it."""
        tokenizer, answer_start = self._tokenizer, _ANSWER_START.format(city=city)
        text = _OPENING + _HAYSTACK_MARK + _QUESTION.format(city=city)
        has_template = bool(getattr(tokenizer, "chat_template", True))
        if has_template:
            turns = [{"role": "user", "content": text}]
            try:
                text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) + answer_start
            except Exception as error:  # a template may raise anything
                raise SettingsError(f"The model's chat template cannot be applied ({error}): mend it.") from None
        elif self._begins_answer:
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
