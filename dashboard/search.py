"""The one search. It finds what is on screen, and a cell's parameters in either spelling: "2K tokens" or 2048."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from longwatch.results.params import is_number
from longwatch.results.records import Params
from longwatch.results.wording import param_phrases, param_value, title

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?[km]?"
_NAME = r"[^\W\d][\w.]*"
# A number belongs to the word before it ("batch 4"), or else to the one after it ("2048 tokens").
_TERM = re.compile(
    rf"(?P<key>{_NAME})=(?P<value>\S*?),?(?!\S)"
    rf"|(?P<before>{_NAME}) (?P<second>{_NUMBER}),?(?!\S)"
    rf"|(?P<first>{_NUMBER}) (?P<after>{_NAME})(?!\S| {_NUMBER},?(?!\S))"
    r"|\S+"
)
_NUMBERS = re.compile(rf"(?<![^\W_])(?<!\.){_NUMBER}(?![^\W_]|\.\d)")
_MULTIPLES = {"k": (2**10, 10**3), "m": (2**20, 10**6)}
_MAX_TERMS = 20


class _Term(NamedTuple):
    """A word, a `name=value`, or a number beside a word that may be its name."""

    typed: str
    name: str = ""
    value: str = ""


class Search:
    """Every word must occur, in any order and letter case. A whole number matches only itself."""

    def __init__(self, words: str) -> None:
        self._terms = [
            _Term(one[0], one["key"] or one["before"] or one["after"], one["value"] or one["second"] or one["first"])
            for one in _TERM.finditer(" ".join(_folded(words).replace("·", " ").split()))
        ][:_MAX_TERMS]

    def __bool__(self) -> bool:
        return bool(self._terms)

    def finds(self, texts: Iterable[str], params: Params | None = None) -> bool:
        """Every row has the same parameter names, so a name counts only beside a value."""
        params = params or {}
        text = _folded(" ".join([*texts, *param_phrases(params), *map(str, params.values())]))
        return all(_holds(term, text, params) for term in self._terms)


def _holds(term: _Term, text: str, params: Params) -> bool:
    if not term.name:
        return _occurs(term.typed, text)
    named = {name: value for name, value in params.items() if term.name in _names(name, value)}
    if "=" in term.typed:
        return any(_is_value(term.value or "", *one) for one in named.items()) if named else term.typed in text
    if numbers := {name: value for name, value in named.items() if is_number(value)}:
        return any(_is_value(term.value, *one) for one in numbers.items())
    return _occurs(term.name, text) and _occurs(term.value, text)


def _names(name: str, value: object) -> set[str]:
    """For `batch_size`: that, "batch" and "size"."""
    words = f"{name} {name.rpartition('.')[2]} {title(name)} {param_phrases({name: value})[0]}"
    return set(_folded(words).split())


def _is_value(typed: str, name: str, value: object) -> bool:
    if is_number(value) and re.fullmatch(_NUMBER, typed):
        return value in _readings(typed)
    return any(typed in _folded(spelling) for spelling in (str(value), param_value(name, value)))


def _occurs(word: str, text: str) -> bool:
    if "." in word or not re.fullmatch(_NUMBER, word):
        return word in text
    wanted = _readings(word)
    is_hash = len(word) >= 4 and re.search(rf"\b(?=[0-9a-f]{{8}}){word}", text) is not None
    return is_hash or any(_readings(number)[0] in wanted for number in _NUMBERS.findall(text))


def _readings(number: str) -> list[float]:
    """The pages write 8K for 8,192, and a reader may mean 8,000."""
    return [float(number.rstrip("km").replace(",", "")) * one for one in _MULTIPLES.get(number[-1], (1,))]


def _folded(text: str) -> str:
    return text.casefold().replace("−", "-").replace("quantiz", "quantis")
