"""The one table widget. It is plain HTML, so cells wrap and the report holds the same; `assets/table.js` adds keys."""

from collections.abc import Sequence

from dash import html
from markupsafe import Markup

from longwatch.dashboard.table import Column, Entry, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node
from longwatch.dashboard.widgets.blocks import empty_state, link_button, tone_of
from longwatch.dashboard.widgets.controls import paginate
from longwatch.dashboard.widgets.native import Native
from longwatch.results.units import format_value

_ROWS_A_PAGE = 100
# Links are left out of the tab order, so that a table is one stop however long it is.
_LINK = Markup('<a href="{}" tabindex="-1">{}</a>')


def tag_entry(word: str) -> Entry:
    """A state, verdict or category."""
    return Entry(str(word), word.capitalize(), tone=tone_of(word))


def value_entry(value: float | None, unit: str, href: str | None = None) -> Entry:
    """Without a value, the cell failed."""
    return Entry(None, "Failed", href, "broken") if value is None else Entry(value, format_value(value, unit), href)


def grid(view: View, table: Table) -> Node:
    """The table that the view searches, sorts and turns the pages of. A page has at most one."""
    if not table.rows and not view.get("show"):
        return empty_state("No results yet", "No cell has been measured so far.")
    if not (found := table.filtered(view).rows):
        return nothing_matches(view)
    part, pages = paginate(view, "rows", len(found), _ROWS_A_PAGE)
    rows = found[part]
    count = html.Span(
        f"Rows {part.start + 1:,} to {part.start + len(rows):,} of {len(found):,}", className="muted small"
    )
    foot = html.Div([count, pages], className="grid-foot") if pages is not None else None
    return html.Div([_table(Table(table.columns, rows), view), foot])


def nothing_matches(view: View) -> Node:
    clear = link_button("Clear the filters", view.changed(q=None, show=None, kind=None))
    return empty_state("Nothing matches", "Try fewer words, or another filter.", clear)


def plain_table(table: Table, max_rows: int = _ROWS_A_PAGE) -> Node:
    """A table in a fixed order, for a card or the report. None if it has no rows."""
    if not table.rows:
        return None
    rest = f"These are the first {max_rows} of {len(table.rows):,} rows."
    foot = html.P(rest, className="muted small grid-foot") if len(table.rows) > max_rows else None
    return html.Div([_table(Table(table.columns, table.rows[:max_rows]), None), foot])


def _table(table: Table, view: View | None) -> Node:
    table, shared = table.without_shared()
    facts = Markup(" ").join(
        Markup("<span>{}{}</span>").format(name and f"{name}: ", _content(one)) for name, one in shared.items()
    )
    above = Markup('<p class="shared"><b>In these {} rows</b> {}</p>').format(len(table.rows), facts) if shared else ""
    header = Markup().join(_header(column, view) for column in table.columns)
    body = Markup().join(_row(table.columns, row) for row in table.rows)
    frame = Markup(
        '<div class="grid" tabindex="0" role="group" aria-label="Table. The arrow keys move in it.">'
        "{}<table><thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>"
    )
    return Native("Table", frame.format(above, header, body))


def _header(column: Column, view: View | None) -> Markup:
    """A click sorts up, then down, then as at first."""
    content, order = column.title, "none"
    if view and column.title:
        up, down = column.name, f"-{column.name}"
        order, following = {up: ("ascending", down), down: ("descending", None)}.get(view.get("sort"), (order, up))
        content = _LINK.format(view.changed(sort=following, rows=None), column.title)
    return Markup('<th scope="col" class="{}" aria-sort="{}">{}</th>').format(_alignment(column), order, content)


def _row(columns: Sequence[Column], row: Row) -> Markup:
    cell = Markup('<td class="{}" data-column="{}" data-title="{}">{}</td>')
    cells = (cell.format(_alignment(one), one.name, one.title, _content(row.get(one.name))) for one in columns)
    return Markup("<tr>{}</tr>").format(Markup().join(cells))


def _alignment(column: Column) -> str:
    return "number" if column.numeric else "text"


def _content(entry: Entry | None) -> str:
    if entry is None:
        return ""
    content = entry.shown
    if entry.interval and isinstance(entry.value, float | int):
        bar = Markup('<span class="interval tone-{}" style="--low:{};--high:{};--at:{}" aria-hidden="true"></span>{}')
        content = bar.format(entry.tone, *(max(one, 1e-9) for one in (*entry.interval, entry.value)), content)
    elif entry.tone:
        content = Markup('<span class="tag tone-{}">{}</span>').format(entry.tone, content)
    return _LINK.format(entry.href, content) if entry.href else content
