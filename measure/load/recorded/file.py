"""Reads a file of JSON objects of any size, and keeps its requests on disk until they are sent."""

import json
import os
import pickle
import re
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TextIO, TypeVar

import msgspec

from longwatch.measure.load.errors import EndpointError
from longwatch.results.importers.source import open_text

T = TypeVar("T")

DIGEST_CHARACTERS = 12
_CHUNK_CHARACTERS = 2**20
_MAX_RECORD_CHARACTERS = 2**26
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


class BadRecord(ValueError):
    """What is wrong with one object. The reader adds where it is."""


class Spool(Generic[T]):
    """A list in a temporary file. The user's file may be a pipe, or change during the run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> T:
        self._file.flush()
        start, end = self._offsets[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def append(self, item: T) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(item)))


def read_records(path: Path, parse: Callable[[dict[str, Any]], T], advice: str) -> Iterator[T]:
    """From JSON Lines or one JSON list, which may be gzipped. `advice` says what a good record looks like."""
    try:
        # A byte that is not text then stays where it is, so that its line can be named.
        with open_text(path, errors="surrogateescape") as text:
            scanner = _Scanner(text)
            try:
                yield from map(parse, scanner.objects())
            except (BadRecord, msgspec.ValidationError) as error:
                cause = str(error).replace("`$.", "`")
                raise EndpointError(f"{path}, line {scanner.line}: {cause}; {advice}") from None
    except (OSError, UnicodeError) as error:
        raise EndpointError(f"cannot read {path} ({getattr(error, 'strerror', None) or error}); check it") from None


class _Scanner:
    """Holds about one object at a time: ShareGPT's file is one list of 670 MB. `line` is where the newest starts."""

    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text, self._held, self._position = text, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def objects(self) -> Iterator[dict[str, Any]]:
        is_in_list = False
        while first := self._next_character():
            if first == ("]" if is_in_list else "["):
                is_in_list, self._position = not is_in_list, self._position + 1
                continue
            if first != "{":
                raise BadRecord("this is not a JSON object")
            record, end = self._object()
            yield record
            self._advance(end)
        if is_in_list:
            raise BadRecord("the file is cut short")

    def _next_character(self) -> str:
        while True:
            between = _BETWEEN_RECORDS.match(self._held, self._position)
            assert between
            self._advance(between.end())
            if self._position < len(self._held) or not self._read_more():
                return self._held[self._position : self._position + 1]

    def _object(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                record, end = self._decode(self._held, self._position)
                self._held[self._position : end].encode()
                return record, end
            except UnicodeEncodeError:
                raise BadRecord("this is not UTF-8, so save the file as that") from None
            except json.JSONDecodeError as error:
                # No value goes over a line's end, so more text cannot mend a fault before one.
                if self._held.find("\n", error.pos) >= 0 or not self._read_more():
                    raise BadRecord(f"this is not valid JSON ({error.msg.removesuffix(' at').lower()})") from None
            except (ValueError, RecursionError):
                raise BadRecord("this has a number that is too long, or is nested too deeply") from None

    def _advance(self, end: int) -> None:
        self.line += self._held.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        rest = self._held[self._position :]
        if len(rest) >= _MAX_RECORD_CHARACTERS:
            raise BadRecord("this is over the limit of 64 MiB for one request")
        self._held, self._position = rest + self._text.read(max(len(rest), _CHUNK_CHARACTERS)), 0
        return len(self._held) > len(rest)
