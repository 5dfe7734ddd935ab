"""The one place where a file's bytes become text, and where a fault in it gets its line."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from longwatch.results.errors import ResultsError
from longwatch.results.history.main_branch import MainBranch
from longwatch.results.records import Commit

MAX_RECORD_CHARACTERS = 64 * 2**20
TOO_LARGE = (
    "a line or JSON document is over the limit of 64 MiB; split it, write it as CSV or JSON Lines, "
    "or have the tool leave out its single requests"
)
_GZIP_START = b"\x1f\x8b"


class BrokenFile(ResultsError):
    """Nothing of this file is stored. `near` is a JSON key that helps to find the line."""

    def __init__(self, message: str, *, near: str | None = None) -> None:
        super().__init__(message)
        self.near = near


class UnknownFormat(BrokenFile):
    """Not benchmark results at all, which is no fault in a file that merely lies in an imported folder."""


class Source:
    """A file, read once from start to end so that pipes work. Readers keep `line` on the record that they are at."""

    def __init__(self, path: Path, text: io.TextIOBase) -> None:
        self.path = path
        self.name = unzipped_name(path.name)
        self.suffix = PurePath(self.name).suffix.lower()
        self.line = 1
        self.record_text = ""
        self.notes: list[str] = []
        # What an export says of each project's unmeasured commits and main branch.
        self.graphs: list[tuple[str, list[Commit], MainBranch | None]] = []
        self.lines = self._read_lines(text)

    def describe(self, fault: BrokenFile) -> str:
        offset = self.record_text.find(json.dumps(fault.near)) if fault.near else 0
        line = self.line + self.record_text.count("\n", 0, max(offset, 0))
        return f"{self.path}:{line}: {fault}"

    def _read_lines(self, text: io.TextIOBase) -> Iterator[str]:
        count = 0
        try:
            while line := text.readline(MAX_RECORD_CHARACTERS):
                count += 1
                if len(line) == MAX_RECORD_CHARACTERS:
                    self.line = count
                    raise BrokenFile(TOO_LARGE)
                yield line
        except UnicodeDecodeError as error:
            self.line = count + 1 + error.object.count(b"\n", 0, error.start)
            raise BrokenFile(
                f"this is not {error.encoding} text; if it is text at all, save it as UTF-8, "
                "or name its encoding, as in --encoding cp1252"
            ) from None


def unzipped_name(name: str) -> str:
    return name[:-3] if name.lower().endswith(".gz") else name


def plain_or_zipped(path: Path) -> Path | None:
    """A file that a result needs beside it, which may have been compressed along with it."""
    return next((one for one in (path, path.with_name(f"{path.name}.gz")) if one.is_file()), None)


@contextmanager
def open_source(path: Path, encoding: str | None = None) -> Iterator[Source]:
    with open_text(path, encoding, newline="") as text:
        yield Source(path, text)


@contextmanager
def open_text(path: Path, encoding: str | None = None, **options: Any) -> Iterator[io.TextIOWrapper]:
    """A gzipped file that is damaged raises an OSError, perhaps only once its end is read."""
    with path.open("rb") as file:
        raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_START else file
        try:
            encoding = encoding or json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, **options) as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise OSError(f"the gzipped data is damaged or cut short ({error}); copy or compress it again") from None
