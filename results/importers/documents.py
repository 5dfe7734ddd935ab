"""JSON in all the ways it gets saved: one document, one a line, or several appended to one file.

msgspec is tried first, at five times the speed. What it refuses goes to `json`, which reads NaN and tells the line.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from longwatch.results.importers.fields import TOO_DEEP, Fields, as_samples
from longwatch.results.importers.source import MAX_RECORD_CHARACTERS, TOO_LARGE, BrokenFile, Source, UnknownFormat

_OBJECT = msgspec.json.Decoder(dict)
_SAMPLES = msgspec.json.Decoder(tuple[float, ...])
_SPACE = re.compile(r"[ \t\r\n]*")
_BETWEEN_ITEMS = re.compile(r"[, \t\r\n]*")


def read_objects(source: Source, lines: Iterable[str]) -> Iterator[Fields]:
    """The objects at the top of the file, or in the lists there. Streams for as long as each line is one object."""
    lines = iter(lines)
    for source.line, line in enumerate(lines, 1):
        source.record_text, record = line, _one_object(line)
        if record is not None:
            yield record
        elif line.strip():
            source.record_text = _join(chain([line], lines))
            record = _one_object(source.record_text)
            yield from _document_objects(source, source.record_text) if record is None else [record]


def parse_json(text: str, name: str) -> Any:
    """A value that a CSV field holds as JSON."""
    try:
        return json.loads(text)
    except RecursionError:
        raise BrokenFile(TOO_DEEP) from None
    except ValueError:
        raise BrokenFile(f"`{name}` must be JSON, not {text[:60]!r}") from None


def parse_samples(text: str) -> tuple[float, ...]:
    try:
        return _SAMPLES.decode(text)
    except (ValueError, RecursionError):
        return as_samples(parse_json(text.strip() or "[]", "samples"), "samples")


def _one_object(text: str) -> Fields | None:
    """None if the text holds anything else, or more."""
    try:
        return _OBJECT.decode(text)
    except (ValueError, RecursionError):
        with suppress(ValueError, RecursionError):
            return json.loads(text) if text.lstrip().startswith("{") else None
    return None


def _join(lines: Iterable[str]) -> str:
    # Appended to in place: a list of millions of short lines would take many times the file's size.
    text = ""
    for line in lines:
        text += line
        if len(text) > MAX_RECORD_CHARACTERS:
            raise BrokenFile(TOO_LARGE)
    return text


def _document_objects(source: Source, text: str) -> Iterator[Fields]:
    decoder, counted = json.JSONDecoder(), 0

    def decode_at(start: int) -> tuple[Any, int]:
        nonlocal counted
        source.line += text.count("\n", counted, start)
        counted, source.record_text = start, ""
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise BrokenFile(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            source.line += text.count("\n", start, min(error.pos, len(text.rstrip())))
            is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            cause = "the file is cut short" if is_cut else f"{error.msg.lower()} (column {error.colno})"
            raise BrokenFile(f"not valid JSON: {cause}; mend it, or write it again") from None
        except ValueError:
            raise BrokenFile("a number has thousands of digits") from None
        source.record_text = text[start:end]
        return value, end

    position = _skip(_SPACE, text, 0)
    while position < len(text):
        value, end = decode_at(position)
        if isinstance(value, list):
            # Decoded again item by item, which tells each one's line.
            for _ in range(len(value)):
                item, item_end = decode_at(_skip(_BETWEEN_ITEMS, text, position + 1))
                position = item_end - 1
                yield _as_object(item)
        else:
            yield _as_object(value)
        position = _skip(_SPACE, text, end)


def _as_object(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise UnknownFormat(f"expected a JSON object, not {json.dumps(value)[:40]}")
    return value


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    assert match
    return match.end()
