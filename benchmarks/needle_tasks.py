"""The needle test's tasks: the single needle, and the synthetic kinds of the RULER benchmark, in our own words."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

SINGLE = "single"
CITIES = (
    *("Lisbon", "Nairobi", "Osaka", "Toronto", "Lima", "Helsinki", "Cairo", "Sydney", "Mumbai", "Warsaw", "Havana"),
    *("Seoul", "Dublin", "Bogota", "Hanoi", "Vienna", "Dakar", "Denver", "Manila", "Naples", "Ankara", "Auckland"),
    *("Quito", "Prague", "Tunis", "Jakarta", "Glasgow", "Santiago", "Riga", "Lagos", "Boston", "Taipei"),
)
_CONSONANTS, _VOWELS = "bdfgjklmnprstvz", "aeiou"
_NUM_NEEDLES, _NUM_VARIABLES = 4, 5
_NUM_WORDS, _NUM_FREQUENT, _WORDS_A_PIECE = 200, 3, 200
_FILLER = "..."

# `Random.random`, the one method whose stream Python promises to keep.
Draw = Callable[[], float]


class Needle(NamedTuple):
    depth_percent: float
    sentence: str


@dataclass(frozen=True)
class Problem:
    """One question. Its answer is begun for the model, so that the first tokens are what counts and not a preamble."""

    needles: Sequence[Needle]  # by depth
    question: str
    answer_start: str
    expected: Sequence[str]
    haystack: Callable[[], Iterator[str]] | None = None  # in place of the round's


@dataclass(frozen=True)
class Task:
    description: str
    make: Callable[[Draw, float], Problem]  # at a depth
    answer_tokens: int
    min_length: int
    has_own_haystack: bool = False


def score(expected: Sequence[str], response: str) -> float:
    """The share of the expected strings that the response holds, in any letter case."""
    return sum(one.casefold() in response.casefold() for one in expected) / len(expected)


def ask_one(draw: Draw, depths: Sequence[float], asked: float) -> Problem:
    """A city and its number at each depth."""
    cities, numbers = _shuffled(draw, CITIES), _distinct(len(depths), partial(_number, draw))
    city, number = cities[depths.index(asked)], numbers[depths.index(asked)]
    question = f"What is the secret number of {city}? Answer with the number only."
    return Problem(_secrets(depths, cities, numbers), question, f"The secret number of {city} is", [number])


def _multivalue(draw: Draw, depth: float) -> Problem:
    city, numbers = _shuffled(draw, CITIES)[0], _distinct(_NUM_NEEDLES, partial(_number, draw))
    places = zip(_depths(draw, depth, _NUM_NEEDLES), numbers, strict=True)
    needles = [Needle(at, f" One of the secret numbers of {city} is {number}.") for at, number in places]
    question = f"What are all the secret numbers of {city}? Answer with the numbers only."
    return Problem(needles, question, f"The secret numbers of {city} are", numbers)


def _multiquery(draw: Draw, depth: float) -> Problem:
    cities, numbers = _shuffled(draw, CITIES)[:_NUM_NEEDLES], _distinct(_NUM_NEEDLES, partial(_number, draw))
    *first, last = _shuffled(draw, cities)
    asked = f"{', '.join(first)} and {last}"
    question = f"What are the secret numbers of {asked}? Answer with the numbers only."
    needles = _secrets(_depths(draw, depth, _NUM_NEEDLES), cities, numbers)
    return Problem(needles, question, f"The secret numbers of {asked} are", numbers)


def _variables(draw: Draw, depth: float) -> Problem:
    names = _distinct(_NUM_VARIABLES, lambda: "".join(_pick(draw, _CONSONANTS) for _ in range(5)).upper())
    number = _number(draw)
    sources = [number, *(f"variable {name}" for name in names[:-1])]
    chain = zip(_depths(draw, depth, _NUM_VARIABLES), names, sources, strict=True)
    needles = [Needle(at, f" Variable {name} = {source}.") for at, name, source in chain]
    question = (
        f"Which variables get the value {number}, directly or from another variable? Answer with all their names."
    )
    return Problem(needles, question, f"The {_NUM_VARIABLES} variables with the value {number} are", names)


def _frequent_words(draw: Draw, depth: float) -> Problem:
    """It has no needle, so another depth is only another question."""
    words = _distinct(_NUM_WORDS, lambda: "".join(_pick(draw, letters) for letters in (_CONSONANTS, _VOWELS) * 3))
    question = (
        "The text has made-up words between dots. Which three words occur most often? Answer with the words only."
    )
    haystack = partial(_zipf_text, [_FILLER, *words], draw())
    return Problem((), question, "The three most frequent words are", words[:_NUM_FREQUENT], haystack)


def _zipf_text(words: Sequence[str], seed: float) -> Iterator[str]:
    """The word of rank k falls once into each stretch of k² units, so the ranks hold wherever the text is cut."""
    draw = random.Random(seed).random

    def occurrences(word: str, rank: int) -> Iterator[tuple[float, str]]:
        return (((count + draw()) * rank**2, word) for count in itertools.count())

    text = heapq.merge(*(occurrences(word, rank) for rank, word in enumerate(words, 1)))
    while True:
        yield "".join(f" {word}" for _, word in itertools.islice(text, _WORDS_A_PIECE))


def _secrets(depths: Sequence[float], cities: Sequence[str], numbers: Sequence[str]) -> list[Needle]:
    found = zip(depths, cities, numbers, strict=False)
    return [Needle(depth, f" The secret number of {city} is {number}.") for depth, city, number in found]


def _depths(draw: Draw, depth: float, count: int) -> list[float]:
    """The question's own among others that fall anywhere."""
    return sorted([depth, *(100 * draw() for _ in range(count - 1))])


def _number(draw: Draw) -> str:
    return str(1_000_000 + int(draw() * 9_000_000))


def _pick(draw: Draw, letters: str) -> str:
    return letters[int(draw() * len(letters))]


def _shuffled(draw: Draw, items: Sequence[str]) -> list[str]:
    return sorted(items, key=lambda _: draw())


def _distinct(count: int, make: Callable[[], str]) -> list[str]:
    made: dict[str, None] = {}
    while len(made) < count:
        made[make()] = None
    return list(made)


# An answer has room for a token a digit or letter, and for some words around them.
TASKS = {
    SINGLE: Task("one needle", lambda draw, depth: ask_one(draw, [depth], depth), 16, 200),
    "multikey": Task(
        "one of four needles", lambda draw, depth: ask_one(draw, _depths(draw, depth, _NUM_NEEDLES), depth), 16, 200
    ),
    "multivalue": Task("four values of one key", _multivalue, 64, 200),
    "multiquery": Task("four keys at once", _multiquery, 80, 200),
    "variables": Task("a chain of five variables", _variables, 64, 200),
    "frequent_words": Task("the three most frequent words", _frequent_words, 48, 1000, has_own_haystack=True),
}
