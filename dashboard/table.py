"""A page's rows, as its grid, its CSV download and the report all see them."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, NamedTuple, Self, TypeVar

from longwatch.dashboard.view import View
from longwatch.results.exchange.export import guard_formula


class Entry(NamedTuple):
    """One field of a row. `value` is sorted and downloaded; `text`, where given, is shown in its place."""

    value: str | float | None
    text: str | None = None
    href: str | None = None
    tone: str | None = None  # Shows the entry as a badge.
    interval: tuple[float, float] | None = None

    @property
    def shown(self) -> str:
        return self.text if self.text is not None else "" if self.value is None else str(self.value)


@dataclass(frozen=True)
class Column:
    """`width` is the least, in pixels; `grow` weighs its claim on the rest. A hidden column is only downloaded."""

    name: str
    title: str
    width: int = 120
    grow: int = 0
    numeric: bool = False
    hidden: bool = False


Row = Mapping[str, Entry]
T = TypeVar("T")


class LazyRows(Sequence[Row], Generic[T]):
    """Makes a row when it is asked for. Most readers see the first page of thousands, and never search or sort."""

    def __init__(self, items: Sequence[T], make: Callable[[T], Row]) -> None:
        self._items = items
        self._row = cache(lambda index: make(items[index]))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return [self._row(one) for one in range(len(self))[index]] if isinstance(index, slice) else self._row(index)


@dataclass(frozen=True)
class Table:
    """`is_searched` says that the page has applied the reader's search in its own way."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    is_searched: bool = False

    @property
    def filled_columns(self) -> list[Column]:
        """The columns to show: an empty one would only take room."""
        shown = [column for column in self.columns if not column.hidden]
        return [one for one in shown if any(one.name in row and row[one.name].shown for row in self.rows)]

    def filtered(self, view: View) -> Self:
        """The rows that the view's search leaves, in the view's order."""
        words, rows = view.get("q"), self.rows
        if words.strip() and not self.is_searched:
            rows = [row for row in rows if matches(words, _searchable_text(row))]
        return replace(self, rows=rows).sorted(view.get("sort"))

    def sorted(self, order: str) -> Self:
        """`order` is a column's name, after a minus sign for descending. Empty fields come last."""
        if not (name := order.removeprefix("-")):
            return self
        filled = [row for row in self.rows if _value(row, name) is not None]
        filled.sort(key=lambda row: (isinstance(row[name].value, str), row[name].value), reverse=order != name)
        return replace(self, rows=filled + [row for row in self.rows if _value(row, name) is None])

    def to_csv(self) -> str:
        output = io.StringIO()
        writer = csv.writer(output)
        writer.writerow(guard_formula(column.name) for column in self.columns)
        for row in self.rows:
            values = (_value(row, column.name) for column in self.columns)
            writer.writerow(guard_formula(value) if isinstance(value, str) else value for value in values)
        return output.getvalue()


def matches(words: str, text: str) -> bool:
    """Whether every word occurs in the text, in any order and letter case."""
    # Every row has the same parameter names, so they count only in a search such as "batch_size=4".
    folded = (text if "=" in words else re.sub(r"\w+=", "", text)).casefold()
    return all(word in folded for word in words.casefold().split())


def _searchable_text(row: Row) -> str:
    return " ".join(f"{entry.shown} {entry.value if isinstance(entry.value, str) else ''}" for entry in row.values())


def _value(row: Row, name: str) -> str | float | None:
    value = row[name].value if name in row else None
    return None if isinstance(value, float) and math.isnan(value) else value
