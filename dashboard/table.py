"""A page's rows, as its grid, its CSV download and the report all see them."""

import csv
import io
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, NamedTuple, Self, TypeVar

from longwatch.dashboard.search import Search
from longwatch.dashboard.view import View
from longwatch.results.exchange.export import guard_formula
from longwatch.results.records import Params, Series
from longwatch.results.units import format_params
from longwatch.results.wording import Captions, metric_title, split_shared


class Entry(NamedTuple):
    """One field of a row. `value` is sorted and downloaded; `text`, where given, is shown in its place."""

    value: str | float | None
    text: str | None = None
    href: str | None = None
    tone: str | None = None  # Shows the entry as a badge.
    interval: tuple[float, float] | None = None
    params: Params | None = None  # The row's cell, which a search finds in any spelling. `text` describes it.

    @property
    def shown(self) -> str:
        return self.text if self.text is not None else "" if self.value is None else str(self.value)


@dataclass(frozen=True)
class Column:
    """A hidden column is only downloaded and searched. `sorts_by` names the column that gives this one's order."""

    name: str
    title: str = ""
    numeric: bool = False
    hidden: bool = False
    sorts_by: str = ""


Row = Mapping[str, Entry]
T = TypeVar("T")

# With the benchmark and its parameters, these tell any two series apart in a download.
ORIGIN_COLUMNS = tuple(Column(name, hidden=True) for name in ("machine", "environment", "series"))


def params_entry(params: Params, text: str) -> Entry:
    return Entry(format_params(params), text, params=params)


def series_entries(series: Series, captions: Captions, href: str | None = None) -> dict[str, Entry]:
    """For the columns `benchmark`, `params` and `unit`, and those of ORIGIN_COLUMNS."""
    return {
        "benchmark": Entry(series.benchmark, metric_title(series), href),
        "params": params_entry(series.params, captions.of(series)),
        "unit": Entry(series.unit),
        "machine": Entry(series.machine.name),
        "environment": Entry(series.environment),
        "series": Entry(series.id, ""),
    }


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

    def filtered(self, view: View) -> Self:
        """The rows that the view's search leaves, in the view's order."""
        search, rows = Search(view.get("q")), self.rows
        if search and not self.is_searched:
            # What is neither on screen nor tells any rows apart, such as the machine "bench-1", must not match "1".
            hidden = (one.name for one in self.columns if one.hidden)
            alike = {name for name in hidden if len({_value(row, name) for row in rows}) == 1}
            rows = [row for row in rows if search.finds(*_searchable(row, alike))]
        return replace(self, rows=rows).sorted(view.get("sort"))

    def sorted(self, order: str) -> Self:
        """`order` is a column's name, after a minus sign for descending. Empty fields come last."""
        if not (name := order.removeprefix("-")):
            return self
        key = next((column.sorts_by for column in self.columns if column.name == name), "") or name
        filled = [row for row in self.rows if _value(row, key) is not None]
        filled.sort(key=lambda row: _rank(row[key]), reverse=order != name)
        return replace(self, rows=filled + [row for row in self.rows if _value(row, key) is None])

    def without_shared(self) -> tuple[Self, dict[str, Entry]]:
        """What is left to show when the words that all rows share are said once, and those by their column's title."""
        rows, shared = [dict(row) for row in self.rows], {}
        columns = [column for column in self.columns if not column.hidden]
        for column in columns:
            entries = [row.get(column.name, Entry(None)) for row in rows]
            if len(rows) < 2 or column.numeric:
                continue
            common, rests = split_shared([entry.shown for entry in entries])
            if common:
                shared[column.title] = Entry(common, tone=entries[0].tone)
                for row, entry, rest in zip(rows, entries, rests, strict=True):
                    row[column.name] = entry._replace(text=rest)
        kept = [column for column in columns if any(column.name in row and row[column.name].shown for row in rows)]
        if not kept:
            return replace(self, columns=columns), {}
        return replace(self, columns=kept, rows=[_relinked(row, kept) for row in rows]), shared

    def to_csv(self) -> str:
        output = io.StringIO()
        writer = csv.writer(output)
        writer.writerow(guard_formula(column.name) for column in self.columns)
        for row in self.rows:
            values = (_value(row, column.name) for column in self.columns)
            writer.writerow(guard_formula(value) if isinstance(value, str) else value for value in values)
        return output.getvalue()


def _searchable(row: Row, left_out: Container[str]) -> tuple[list[str], Params]:
    entries = [entry for name, entry in row.items() if name not in left_out]
    texts = [entry.shown for entry in entries]
    texts += [entry.value for entry in entries if isinstance(entry.value, str) and entry.params is None]
    return texts, {name: value for entry in row.values() for name, value in (entry.params or {}).items()}


def _rank(entry: Entry) -> list[tuple[bool, Any]]:
    """Cells go by their parameters, so that 512 tokens come before 2K."""
    values = entry.params.values() if entry.params else [entry.value]
    return [(False, one) if isinstance(one, int | float) else (True, str(one).casefold()) for one in values]


def _relinked(row: Row, columns: Sequence[Column]) -> Row:
    """A link whose words are now said above the table moves to the first thing that the row still says."""
    lost = next((entry.href for entry in row.values() if entry.href and not entry.shown), None)
    said = [one.name for one in columns if one.name in row and row[one.name].shown and not row[one.name].href]
    heir = min(said, key=lambda name: row[name].tone is not None, default=None)
    kept = {name: entry for name, entry in row.items() if entry.shown}
    return kept | {heir: row[heir]._replace(href=lost)} if lost and heir else kept


def _value(row: Row, name: str) -> str | float | None:
    value = row[name].value if name in row else None
    return None if isinstance(value, float) and math.isnan(value) else value
