"""Tells when two spellings of a unit, or of a parameter's value, mean the same."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any
from unicodedata import normalize

# Each is (multiplier, divisor): dividing by 1,000 is exact where multiplying by 0.001 is not.
_TIMES = {
    r"s|secs?|seconds?": (1, 1),
    r"ms|msecs?|millis|milliseconds?": (1, 10**3),
    r"[uμ]s|[uμ]secs?|micros|microseconds?": (1, 10**6),
    r"ns|nsecs?|nanos|nanoseconds?": (1, 10**9),
    r"ps|psecs?|picoseconds?": (1, 10**12),
    r"mins?|minutes?": (60, 1),
    r"h|hrs?|hours?": (3600, 1),
}
_SIZES = {
    r"b|bytes?": (1, 1),
    **{rf"{prefix}b(ytes?)?": (1000**power, 1) for power, prefix in enumerate("kmgtp", 1)},
    **{rf"{prefix}ib(ytes?)?": (1024**power, 1) for power, prefix in enumerate("kmgtp", 1)},
}
_PREFIXES = {"": 0, "k": 3, "m": 6, "g": 9, "t": 12, "p": 15}  # as powers of ten
_SMALL_PREFIXES = {"m": -3, "u": -6, "μ": -6, "n": -9, "p": -12}
_SHORT_NAMES = {"t": "token", "tok": "token", "it": "iteration", "iter": "iteration", "req": "request"}
# Only these take a prefix without a space, so that the first letter of another word is never taken for one.
_COUNTED = (
    "tok|token|it|iter|iteration|req|request|op|flop|iop|item|elem|element|row|record|sample|msg|message|event|"
    "call|frame|image|img|pixel|cycle|instruction|param|bit|hz|[fqrt]ps"
)
_COUNT = re.compile(rf"1?([kmgtp]?)(?: ?({_COUNTED})s?| (\w+?)s?|)")
_ENERGY = re.compile(r"([munμpkMG]?)(J|W|Wh)")

_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0|\.00|\.0{4,})?", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:([,\s'’_])\d{3}(?:\1\d{3}){0,4}|(?:\.\d{3}){2,5})")
_SCIENTIFIC = re.compile(r"-?[1-9]\d?([.,]\d{1,15})?e[+-]?[01]?\d", re.ASCII | re.IGNORECASE)


def to_base_unit(unit: str) -> tuple[str, int, int]:
    """Seconds or bytes, and the multiplier and divisor that lead there. Other units stay as they are."""
    for base, spellings in (("seconds", _TIMES), ("bytes", _SIZES)):
        for pattern, (multiplier, divisor) in spellings.items():
            if re.fullmatch(pattern, normalize("NFKC", unit).lower().rstrip(".")):
                return base, multiplier, divisor
    return unit, 1, 1


@lru_cache
def without_prefixes(unit: str) -> tuple[str, Fraction]:
    """One name for all multiples of a unit, and this one's size in it: ms/tok is 1/1000 of seconds/token."""
    unit = re.sub(r"(?i)^([kmgt]?)bps$", r"\1bit/s", normalize("NFKC", unit).strip())
    unit = re.sub(r"(?i)flops$", "flop/s", unit)
    # Networks are measured in Gb/s, which is an eighth of GB/s.
    unit = re.sub(r"^([KMGT])b(?= ?/)", r"\1bit", unit)
    (name, size), *divisors = map(_term, re.split(r"(?i)\s*/\s*|(?:^|[\s_-])per[\s_-]", unit))
    for other_name, other_size in divisors:
        name, size = f"{name}/{other_name}", size / other_size
    return name, size


def _term(text: str) -> tuple[str, Fraction]:
    base, multiplier, divisor = to_base_unit(text)
    if base in ("seconds", "bytes"):
        return base, Fraction(multiplier, divisor)
    if energy := _ENERGY.fullmatch(text):
        return energy[2], Fraction(10) ** _SMALL_PREFIXES.get(energy[1], _PREFIXES.get(energy[1].lower(), 0))
    word = text.lower()
    # By themselves, m is metres and t is tokens.
    if text != "m" and word != "t" and (count := _COUNT.fullmatch(word)):
        word = count[2] or count[3] or ""
        return _SHORT_NAMES.get(word, word), Fraction(10 ** _PREFIXES[count[1]])
    return _SHORT_NAMES.get(word, word.removesuffix("s")), Fraction(1)


def scaled(value: float, factor: Fraction) -> float:
    """In decimal, so that 1.602 µs are 1602 ns to the last digit."""
    return float(Decimal(repr(value)) * factor.numerator / factor.denominator)


def param_value(text: str) -> int | str:
    """Whole numbers are numbers, so that lengths and sizes can be plotted. A version such as 3.10 stays text.

    So does 128,256, which may be a list. Of such spellings only 8,000, 2,048 and other round sizes are numbers.
    """
    number = _whole_number(text)
    if number is None:
        return text
    may_be_list = _GROUPED.fullmatch(text) and not re.search(r"\D0|['’_.]", text)
    return text if may_be_list and number % 1024 else number


def param_meaning(value: Any) -> Any:
    """The same for all spellings of a value. It is for matching alone, so here 128,256 may stand for a number."""
    if isinstance(value, bool) or (isinstance(value, str) and value.lower() in ("true", "false")):
        return str(value).lower()
    if not isinstance(value, str | float):
        return value
    if (number := _whole_number(text := str(value))) is not None:
        return number
    return f"{_scientific(text):f}" if _SCIENTIFIC.fullmatch(text) else re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", text)


def ambiguity(name: str, value: Any) -> str | None:
    """What to tell the user of a value that cannot be matched with its number."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value):
        return f"{name} holds a number such as 8.000, which may mean 8 or 8000 and so stays text; drop the mark"
    return None


def _whole_number(text: str) -> int | None:
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"[^\d-]", "", text))
    if _SCIENTIFIC.fullmatch(text) and (number := _scientific(text)) == int(number) and abs(number) < 10**18:
        return int(number)
    return None


def _scientific(text: str) -> Decimal:
    return Decimal(text.replace(",", ".")).normalize()
