"""Builds prompts of an exact length in tokens: a haystack, its needles, and a question about them."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...needle_tasks import SINGLE, TASKS, Problem, ask_one
from ...suite import SettingsError
from .haystack import haystack_pieces
from .plan import Job

_OPENING = "Read the text below. A question about it follows.\n\nText:"
_HAYSTACK_MARK = "<haystack>"
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]?$")
_MAX_SENTENCE_TOKENS = 1000


@dataclass(frozen=True)
class Prompt:
    depth_percent: float
    token_ids: list[int]
    expected: Sequence[str]
    max_tokens: int

    @property
    def answer(self) -> str:
        return ", ".join(self.expected)


def round_prompts(job: Job, seed: int, tokenizer: Any) -> Iterator[Prompt]:
    """The job's prompts of one round, in the order that lets them share the most."""
    length, depths, settings = job.context_length, job.rounds()[seed], job.settings
    if settings.has_own_needle:
        from longwatch.engine.lookup_task import plant_needle

        for depth in depths:
            planted = plant_needle(length, depth, seed)
            yield Prompt(depth, planted.token_ids, [planted.answer], planted.max_tokens)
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
        self._filled_for: float | None = None  # the depth whose own haystack those are

    def exact_prompt(self, depth_percent: float) -> Prompt:
        """The question of this depth, in exactly the job's length."""
        problems = {depth: self._problem(depth) for depth in self._settings.together or [depth_percent]}
        num_planted = sum(len(self._continuation(needle.sentence)) for needle in problems[depth_percent].needles)
        taken = {depth: num_planted + sum(map(len, self._frame(problem))) for depth, problem in problems.items()}
        # Places are reckoned beside the longest question, so that they are the same whichever is asked.
        if (room := self._length - max(taken.values())) <= 0:
            raise SettingsError(
                f"The needles, the question and the chat template take {max(taken.values()):,} tokens, so"
                f" {self._length:,} leave no room for a haystack: raise the shortest length."
            )
        return self.prompt(depth_percent, room, self._length - taken[depth_percent])

    def prompt(self, depth_percent: float, room: int, num_filler: int) -> Prompt:
        """With `num_filler` tokens of haystack, of which the first `room` are what depths are shares of."""
        problem = self._problem(depth_percent)
        if problem.haystack and self._filled_for != depth_percent:
            self._pieces, self._token_ids, self._filled_for = problem.haystack(), [], depth_percent
        while len(self._token_ids) <= num_filler:
            if not (piece := self._continuation(next(self._pieces))):
                raise SettingsError("The tokenizer makes no tokens of a part of the haystack: give another file.")
            self._token_ids += piece
        head, tail = self._frame(problem)
        token_ids, start = list(head), 0
        for needle in problem.needles:
            stop = max(start, self._sentence_start(round(room * needle.depth_percent / 100)))
            token_ids += self._token_ids[start:stop] + self._continuation(needle.sentence)
            start = stop
        token_ids += self._token_ids[start:num_filler] + tail
        return Prompt(depth_percent, token_ids, problem.expected, self._settings.answer_tokens)

    def _problem(self, depth_percent: float) -> Problem:
        """No two questions share an answer, so a stale block of an earlier prompt cannot pass for one."""
        task, depths = self._settings.task, sorted(self._settings.together or [depth_percent])
        seed = f"{self._length} {self._seed} {[float(depth) for depth in depths]}"
        draw = random.Random(seed if task == SINGLE else f"{task} {seed}").random
        return (
            ask_one(draw, depths, depth_percent) if self._settings.together else TASKS[task].make(draw, depth_percent)
        )

    def _frame(self, problem: Problem) -> tuple[list[int], list[int]]:
        """The tokens before the haystack and after it."""
        tokenizer, answer_start = self._tokenizer, problem.answer_start
        text = f"{_OPENING}{_HAYSTACK_MARK}\n\nQuestion: {problem.question}"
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
