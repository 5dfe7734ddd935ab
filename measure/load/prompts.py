"""Prompts that no cache has seen, yet always of one size.

A prompt is a few random words and then a fixed set of sentences in a random order. Tokenizers split text before a
space, so the order does not change the count.
"""

import random
import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice

from longwatch.benchmarks.prose import prose
from longwatch.measure.load.tokens import TokenCounter

# Each is one token in common vocabularies, with or without a space before it, and four in a vocabulary of bytes.
_WORD_LIST = (
    "area auth back bank base bind blue body book call card case cell char city code cold copy core cost dark data "
    "date deep down draw drop edge edit face fact fail fast file fill find fire fish five flag flat flow fold font "
    "food foot form four free from full game gold good grid half hand hard have head help here high hold home host "
    "hour info item join just keep kind land last left life like line link list live load lock long look loop love "
    "made mail main make many mark mask mean mode more most move name near need next node note once only open over "
    "pack page pair park part pass path plan play plot pool port post pull push rank rate read real rest ring"
)
WORDS = _WORD_LIST.split()
_TAG_WORDS = 5
_MAX_SENTENCE_CHARACTERS = 500
_TURN_OPENING = "Also"


@dataclass(frozen=True)
class Sizes:
    """Characters of prose in the shared prefix, if there is one, in a prompt's own part, and in a later turn."""

    prefix: int | None = None
    own: int = 0
    turn: int = 0


class Prompts:
    """Unseeded on purpose: a server that stays up must not know tonight's prompts from last night."""

    def __init__(self) -> None:
        self._random = random.Random()
        self._openings = cycle(self._random.sample(WORDS, len(WORDS)))

    def prefix(self, sizes: Sizes) -> str:
        return "" if sizes.prefix is None else self._passage(sizes.prefix, 0) + " "

    def chat(self, sizes: Sizes, prefix: str, turns: int) -> list[str]:
        """What the user says in each turn."""
        later = (_TURN_OPENING + self._shuffled(sizes.turn, 2) for _ in range(turns - 1))
        return [prefix + self._passage(sizes.own, 1), *later]

    def tag(self) -> str:
        """Text that starts with it misses every cache."""
        return " ".join([next(self._openings), *self._random.choices(WORDS, k=_TAG_WORDS - 1)])

    def _passage(self, num_characters: int, third: int) -> str:
        return self.tag() + self._shuffled(num_characters, third)

    def _shuffled(self, num_characters: int, third: int) -> str:
        *whole, cut = _filler(num_characters, third)
        self._random.shuffle(whole)
        return "".join(whole) + cut


async def size_shared_parts(counter: TokenCounter, prefix_tokens: int, turn_tokens: int) -> Sizes:
    sizes = Sizes()
    if prefix_tokens:
        fit = await counter.fit(lambda size: _plain_passage(size, 0), prefix_tokens)
        sizes = replace(sizes, prefix=fit.num_characters)
    if turn_tokens:
        # The count includes the chat template, which a later turn does not repeat.
        length = await counter.count(_TURN_OPENING) - 1 + turn_tokens
        fit = await counter.fit(lambda size: _TURN_OPENING + "".join(_filler(size, 2)), length)
        sizes = replace(sizes, turn=fit.num_characters)
    return sizes


async def size_prompt(counter: TokenCounter, shared: Sizes, context_length: int) -> Sizes:
    fit = await counter.fit(lambda size: plain_prompt(replace(shared, own=size)), context_length)
    return replace(shared, own=fit.num_characters)


def plain_prompt(sizes: Sizes) -> str:
    """As long as those of `Prompts`, but always the same, so that every run finds the same sizes."""
    prefix = "" if sizes.prefix is None else _plain_passage(sizes.prefix, 0) + " "
    return prefix + _plain_passage(sizes.own, 1)


def _plain_passage(num_characters: int, third: int) -> str:
    return " ".join(["text"] * _TAG_WORDS) + "".join(_filler(num_characters, third))


def _filler(num_characters: int, third: int) -> list[str]:
    """Sentences from the start of one third of the prose. The last is cut to length, and may be empty."""
    sentences, chosen = _sentences(), []
    for sentence in islice(cycle(sentences), third * len(sentences) // 3, None):
        if len(sentence) >= num_characters:
            break
        chosen.append(sentence)
        num_characters -= len(sentence)
    return [*chosen, sentence[:num_characters].rstrip()]


@cache
def _sentences() -> tuple[str, ...]:
    """Each begins with a space. Tables, headings and long listings are left out."""
    sentences = re.split(r"(?<=\.)(?= [A-Z])", prose())[1:-1]
    return tuple(one for one in sentences if len(one) <= _MAX_SENTENCE_CHARACTERS and not re.search(r"[-=*]{4}", one))
