"""Takes checked values out of a parsed record, so that a wrong one is named and never reaches the database."""

import re
import reprlib
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, TypeVar

import msgspec

from longwatch.results.importers.source import BrokenFile

Fields = dict[str, Any]
T = TypeVar("T")
Choice = TypeVar("Choice", bound=StrEnum)

MAX_DEPTH = 32
MAX_NAME_CHARACTERS = 10_000
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels"
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_SAMPLES = tuple[float, ...]
_TYPE_WORDS: dict[Any, str] = {float: "a number", dict: "an object", list: "a list"}
# Beyond these, a date cannot be shifted into every time zone.
_YEARS = range(2, 9999)


def wrong(name: str, expected: str, value: Any) -> BrokenFile:
    found = "it is missing" if value is None else f"it is {reprlib.repr(value)}"
    return BrokenFile(f"`{name}` must be {expected}, but {found}", near=name)


def as_type(value: Any, name: str, expected: type[T]) -> T:
    """A `float`, which must be there, or a `dict` or `list`, which is empty where it is absent."""
    if type(value) is expected:  # `convert` would copy it, which slows a large import
        return value
    if value is None and expected is not float:
        return expected()
    try:
        return msgspec.convert(value, expected)
    except (ValueError, OverflowError):
        raise wrong(name, _TYPE_WORDS[expected], value) from None


def get(fields: Fields, name: str, expected: type[T]) -> T:
    return as_type(fields.get(name), name, expected)


def get_number(fields: Fields, name: str) -> float | None:
    return None if fields.get(name) is None else get(fields, name, float)


def get_objects(fields: Fields, name: str) -> list[Fields]:
    return [as_type(item, name, dict) for item in get(fields, name, list)]


def dig(fields: Fields, *names: str) -> Fields:
    """The object at a path of keys. It is empty where one of them is absent."""
    for name in names:
        fields = get(fields, name, dict)
    return fields


def as_samples(values: Any, name: str) -> tuple[float, ...]:
    try:
        return msgspec.convert(values, _SAMPLES) if values else ()
    except (ValueError, OverflowError):
        raise wrong(name, "a list of numbers", values) from None


def as_text(value: Any, name: str, default: str | None = None) -> str:
    """A name or label. Without a default, it must not be empty."""
    if value in (None, "") and default is not None:
        return default
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) or not value or len(value) > MAX_NAME_CHARACTERS or _UNSTORABLE.search(value):
        raise wrong(name, f"text of 1 to {MAX_NAME_CHARACTERS:,} characters", value)
    return value


def get_text(fields: Fields, name: str, default: str | None = None) -> str:
    return as_text(fields.get(name), name, default)


def as_stored_object(value: Any, name: str) -> Fields:
    """An object that is kept as it is, such as parameters."""
    level: list[Any] = [as_type(value, name, dict)]
    for _ in range(MAX_DEPTH):
        children = (child for one in level for child in (one.values() if isinstance(one, dict) else one))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value or {}
    raise BrokenFile(f"`{name}`: {TOO_DEEP}", near=name)


def get_choice(fields: Fields, name: str, default: Choice) -> Choice:
    """A member of the default's enumeration, in any letter case."""
    value, choices = fields.get(name) or default, type(default)
    try:
        return choices(value.strip().lower())
    except (ValueError, AttributeError):
        raise wrong(name, f"one of {', '.join(choices)}", value) from None


def get_flag(fields: Fields, name: str, default: bool = False) -> bool:
    if (value := fields.get(name)) is None:
        return default
    word = str(value).strip().lower()
    if word not in ("true", "false", "yes", "no", "1", "0"):
        raise wrong(name, "true or false", value)
    return word in ("true", "yes", "1")


def get_date(fields: Fields, name: str) -> datetime | None:
    """Year first, 31.01.2026, or seconds since 1970. Not 01/02/2026, which has two readings."""
    if (value := fields.get(name)) in (None, ""):
        return None
    text = str(value).strip()
    try:
        if re.fullmatch(r"\d{9,10}(\.\d+)?", text):
            return datetime.fromtimestamp(float(text), UTC)
        text = re.sub(r"^(\d\d)\.(\d\d)\.(\d{4})", r"\3-\2-\1", text)
        moment = datetime.fromisoformat(re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", text))
        if moment.year in _YEARS:
            return moment
    except ValueError:
        pass
    raise wrong(name, "a date with the year first, such as 2026-01-31 or 2026-01-31T12:00:00Z", value)
