"""CSV as people and spreadsheets save it: any of the usual separators, titles above the header, decimal commas."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from longwatch.results.importers.fields import wrong
from longwatch.results.importers.source import MAX_RECORD_CHARACTERS, BrokenFile, Source
from longwatch.results.text import counted

HEADER_WITHIN_LINES = 50
_LOOK_AHEAD_LINES = 1000
_SEPARATORS = ",;\t|"


def column_name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


class Table:
    """The rows under a header. `columns` are the headings in lower case, with underscores for spaces."""

    def __init__(self, source: Source, header: list[str], dialect: dict[str, Any], lines: Iterable[str]) -> None:
        self.headings = [heading.strip() for heading in header]
        self.columns = [column_name(heading) for heading in header]
        self.separator: str = dialect["delimiter"]
        self._source, self._header_line, self._dialect = source, source.line, dialect
        lines = iter(lines)
        self._ahead = list(islice(lines, _LOOK_AHEAD_LINES))
        self._lines = chain(self._ahead, lines)
        if repeated := next((one for one in self.columns if one and self.columns.count(one) > 1), None):
            raise BrokenFile(f"the header has two columns named {repeated!r}; rename or remove one")

    def picker(self, *names: str) -> Callable[[list[str]], Any]:
        """Takes from a row those of the named columns that the table has, as something to look up by."""
        indices = [index for index, name in enumerate(self.columns) if name in names]
        return itemgetter(*indices) if indices else lambda row: None

    def numbers(self, column: str, mark: str | None) -> "Numbers":
        """A reader for the numbers of `column`, which has seen the first rows."""
        index, numbers = self.columns.index(column), Numbers(column, self.separator, mark)
        with suppress(csv.Error):  # `rows` names it, with its line.
            for row in csv.reader(self._ahead, **self._dialect):
                if index < len(row):
                    numbers.learn_from(row[index])
        return numbers

    def rows(self) -> Iterator[list[str]]:
        """Each as long as the header. Empty rows, comments and repeats of the header are left out."""
        source, width, offset = self._source, len(self.columns), self._header_line + 1
        last = max(index for index, name in enumerate(self.columns) if name)
        # The second field tells most rows from empty ones, comments and headers at a glance.
        unusual = ("", self.headings[1])
        reader = csv.reader(self._lines, **self._dialect, strict=True)
        source.line = offset
        try:
            for row in reader:
                is_plain = len(row) == width == last + 1 and row[1].strip() not in unusual
                if is_plain or self._fit(row, last + 1):
                    yield row
                source.line = offset + reader.line_num
        except csv.Error as error:
            raise BrokenFile(f"not valid CSV: {error}; check the quotes in this row") from None

    def _fit(self, row: list[str], needed: int) -> bool:
        filled = [index for index, field in enumerate(row) if field.strip()]
        if not filled or (row[0].startswith("#") and (filled == [0] or len(row) < needed)):
            return False
        if column_name(row[0]) == self.columns[0] and list(map(column_name, row[:needed])) == self.columns[:needed]:
            return False
        if len(row) < needed or filled[-1] >= needed:
            hint = f"put quotes around a value that holds {self.separator!r}" if len(row) > needed else "complete it"
            raise BrokenFile(f"this row has {counted(len(row), 'field')} and the header {needed}; {hint}")
        row += [""] * (len(self.columns) - len(row))
        return True


def find_table(source: Source, lines: Iterable[str], is_header: Callable[[set[str]], bool]) -> Table | None:
    """The separator is the one that yields a header. `csv.Sniffer` would be misled by titles and decimal commas."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = iter(lines)
    for source.line, line in enumerate(islice(lines, HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            # "a, b" is spaced out by hand. Elsewhere a leading space is part of the text.
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            header = next(csv.reader([line[:10_000].rstrip("\r\n")], **dialect), [])
            if is_header(set(map(column_name, header))):
                return Table(source, header, dialect, lines)
    source.line = 1
    return None


class Numbers:
    """Reads a column's numbers with one decimal mark throughout, and refuses to guess what 1,234 means."""

    _MISSING = frozenset(("", "-", "n/a", "na", "#n/a", "null", "none"))
    _EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    _GAP = r"[{group} '’\xa0\u202f]"
    # Digits, plain or in groups (of two in India, the last aside), then a fraction and an exponent.
    _SHAPE = r"[+-]?(\d*|[1-9]\d{{0,2}}(" + _GAP + r"\d{{2,3}})*" + _GAP + r"\d{{3}})([{mark}]\d*)?(e[+-]?\d+)?"

    def __init__(self, column: str, separator: str, mark: str | None) -> None:
        self._column, self._mark = column, mark
        # A spreadsheet separates with semicolons exactly where the comma is taken.
        self._usual_mark = "," if separator == ";" else "."
        self._shapes = {
            mark: re.compile(self._SHAPE.format(mark=mark, group=group), re.IGNORECASE) for mark, group in (".,", ",.")
        }

    def learn_from(self, text: str) -> None:
        if self._mark is None:
            fitting = [mark for mark, shape in self._shapes.items() if shape.fullmatch(_plain(text))]
            self._mark = fitting[0] if len(fitting) == 1 else None

    def read(self, text: str) -> float | None:
        """None for a value that is missing."""
        if self._mark == "." or text.isdigit():
            try:
                return float(text)
            except ValueError:
                pass
        text = _plain(text)
        if text.lower() in self._MISSING:
            return None
        self.learn_from(text)
        if self._mark is None and self._EITHER.fullmatch(text):
            if self._usual_mark not in text:
                raise BrokenFile(
                    f"{text!r} may hold a decimal mark or a thousands mark; pass --decimal . or --decimal ,"
                )
            self._mark = self._usual_mark
        mark = self._mark or "."
        try:
            if self._shapes[mark].fullmatch(text):
                return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))
            if text.lstrip("+-").isalpha():
                return float(text)
        except ValueError:
            pass
        raise wrong(self._column, f"a number with {mark!r} as its decimal mark" if self._mark else "a number", text)


def _plain(text: str) -> str:
    return text.strip().replace("−", "-")
