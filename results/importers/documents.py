"""JSON in all the ways it gets saved: one document, one a line, or several appended to one file.

msgspec is tried first, at five times the speed. What it refuses goes to `json`, which reads NaN and tells the line.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

from longwatch.results.importers.fields import TOO_DEEP, Fields, as_numbers
from longwatch.results.importers.source import MAX_RECORD_CHARACTERS, TOO_LARGE, BrokenFile, Source, UnknownFormat

# Files that are joined with `cat` keep their byte-order marks.
_BLANK = " \t\r\n\ufeff"
_SPACE = re.compile(f"[{_BLANK}]*")
_SAMPLES = msgspec.json.Decoder(tuple[float, ...])
_BETWEEN_ITEMS = re.compile(f"[,{_BLANK}]*")


def read_objects(source: Source, lines: Iterable[str]) -> Iterator[Fields]:
    """The objects at the top of the file, or in the lists there. Streams for as long as each line is one object."""
    decode, lines = msgspec.json.Decoder(dict).decode, iter(lines)
    for source.line, source.record_text in enumerate(lines, 1):
        try:
            record = decode(source.record_text)
        except (ValueError, RecursionError):
            if not source.record_text.strip(_BLANK):
                continue
            try:
                record = json.loads(source.record_text.strip(_BLANK))
            except (ValueError, RecursionError):
                break
            if not isinstance(record, dict):
                break
        yield record
    else:
        return
    source.record_text = _join(chain([source.record_text], lines))
    try:
        record = decode(source.record_text)
    except (ValueError, RecursionError):
        yield from _document_objects(source, source.record_text)
    else:
        yield record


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
        return as_numbers(parse_json(text.strip() or "[]", "samples"), "samples")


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
