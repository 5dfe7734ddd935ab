"""Takes checked values out of a parsed record, so that a wrong one is named and never reaches the database."""

import re
import reprlib
from datetime import UTC, datetime
from typing import Any

from longwatch.results.importers.source import BrokenFile

Fields = dict[str, Any]

MAX_DEPTH = 32
MAX_NAME_CHARACTERS = 10_000
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels"
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_NUMBER_TYPES = frozenset((float, int))
# Beyond these, a date cannot be shifted into every time zone.
_YEARS = range(2, 9999)


def wrong(name: str, expected: str, value: Any) -> BrokenFile:
    found = "it is missing" if value is None else f"it is {reprlib.repr(value)}"
    return BrokenFile(f"`{name}` must be {expected}, but {found}", near=name)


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


def as_number(value: Any, name: str) -> float:
    try:
        if type(value) in _NUMBER_TYPES:
            return float(value)
    except OverflowError:
        pass
    raise wrong(name, "a number", value)


def get_number(fields: Fields, name: str) -> float:
    return as_number(fields.get(name), name)


def as_numbers(values: Any, name: str) -> tuple[float, ...]:
    """Samples, which may be absent."""
    if not values:
        return ()
    try:
        if type(values) is list and _NUMBER_TYPES.issuperset(map(type, values)):
            return tuple(map(float, values))
    except OverflowError:
        pass
    raise wrong(name, "a list of numbers", values)


def as_object(value: Any, name: str) -> Fields:
    """An object, which may be absent."""
    if value is not None and not isinstance(value, dict):
        raise wrong(name, "an object", value)
    return value or {}


def as_list(value: Any, name: str) -> list[Any]:
    """A list, which may be absent."""
    if value is not None and not isinstance(value, list):
        raise wrong(name, "a list", value)
    return value or []


def as_stored_object(value: Any, name: str) -> Fields:
    """An object that is kept as it is, such as parameters."""
    level: list[Any] = [as_object(value, name)]
    for _ in range(MAX_DEPTH):
        children = (child for one in level for child in (one.values() if isinstance(one, dict) else one))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value or {}
    raise BrokenFile(f"`{name}`: {TOO_DEEP}", near=name)


def as_choice(value: Any, name: str, choices: Any) -> Any:
    """A member of the enumeration `choices`, in any letter case."""
    try:
        return choices(value.strip().lower())
    except (ValueError, AttributeError):
        raise wrong(name, f"one of {', '.join(choices)}", value) from None


def as_flag(value: Any, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "yes", "no", "1", "0"):
        raise wrong(name, "true or false", value)
    return word in ("true", "yes", "1")


def as_date(value: Any, name: str) -> datetime | None:
    """Year first, 31.01.2026, or seconds since 1970. Not 01/02/2026, which has two readings."""
    if value in (None, ""):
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
