"""A table as an AG Grid, whose entries `assets/grid.js` draws, or as plain HTML."""

from collections.abc import Sequence
from typing import Any

import dash_ag_grid as dag
from dash import html

from longwatch.dashboard.table import Column, Entry, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node
from longwatch.dashboard.widgets.blocks import empty_state, link_button, tone_of
from longwatch.dashboard.widgets.controls import paginate
from longwatch.results.units import format_value

_ROW_PX, _HEADER_PX, _SCROLLBAR_PX = 38, 38, 2
_MAX_VISIBLE_ROWS = 13
_ROWS_A_PAGE = 100


def tag_entry(word: str) -> Entry:
    """A state, verdict or category."""
    return Entry(str(word), word.capitalize(), tone=tone_of(word))


def value_entry(value: float | None, unit: str, href: str | None = None) -> Entry:
    """Without a value, the cell failed."""
    return Entry(None, "Failed", href, "broken") if value is None else Entry(value, format_value(value, unit), href)


def grid(view: View, table: Table) -> Node:
    """A page has at most one grid."""
    found = table.filtered(view).rows
    if not found:
        clear = link_button("Clear the filters", view.changed(q=None, show=None))
        return empty_state("Nothing matches", "Try fewer words, or another filter.", clear)
    part, pages = paginate(view, "rows", len(found), _ROWS_A_PAGE)
    rows = found[part]
    shown = Table(table.columns, rows).filled_columns
    component = dag.AgGrid(
        id={"grid": view.page},
        columnDefs=[_definition(column, rows, view.get("sort")) for column in shown],
        rowData=[{column.name: _packed(row[column.name]) for column in shown if column.name in row} for row in rows],
        defaultColDef={
            "cellRenderer": "Entry",
            "valueGetter": {"function": "entryValue(params)"},
            "suppressKeyboardEvent": {"function": "leavesGrid(params)"},
            "suppressHeaderKeyboardEvent": {"function": "leavesGrid(params)"},
            "suppressMovable": True,
            "cellDataType": False,
        },
        dashGridOptions={
            "rowHeight": _ROW_PX,
            "headerHeight": _HEADER_PX,
            "rowBuffer": 2,
            "animateRows": False,
            "suppressMultiSort": True,
            "enableCellTextSelection": True,
            "ensureDomOrder": True,
        },
        style={"height": "100%"},
    )
    height = _HEADER_PX + _SCROLLBAR_PX + _ROW_PX * min(len(rows), _MAX_VISIBLE_ROWS + 0.5) + 1
    count = html.Span(
        f"Rows {part.start + 1:,} to {part.start + len(rows):,} of {len(found):,}", className="muted small"
    )
    foot = html.Div([count, pages], className="grid-foot") if pages is not None else None
    return html.Div([html.Div(component, className="grid", style={"height": f"{height}px"}), foot])


def plain_table(table: Table, max_rows: int) -> Node:
    """A table that needs no script, or None if it has no rows."""
    if not table.rows:
        return None
    shown = table.rows[:max_rows]
    columns = Table(table.columns, shown).filled_columns
    header = html.Tr([html.Th(column.title, className=_alignment(column)) for column in columns])
    rows = [
        html.Tr([html.Td(_content(row.get(column.name)), className=_alignment(column)) for column in columns])
        for row in shown
    ]
    rest = f"The first {max_rows} of {len(table.rows):,} rows; the dashboard has them all."
    caption = html.Caption(rest) if len(table.rows) > max_rows else None
    return html.Div(
        html.Table([caption, html.Thead(header), html.Tbody(rows)], className="plain"), className="card scrolls flush"
    )


def numbers_table(content: Node) -> Node:
    """A few rows inside a card, which are neither searched nor downloaded."""
    return html.Div(html.Table(content, className="numbers"), className="scrolls")


def _alignment(column: Column) -> str:
    return "right" if column.numeric else "left"


def _content(entry: Entry | None) -> Node:
    if entry and entry.tone and not entry.interval:
        return html.Span(entry.shown, className=f"tag tone-{entry.tone}")
    return entry.shown if entry else None


def _definition(column: Column, rows: Sequence[Row], order: str) -> dict[str, Any]:
    longest = max(len(row[column.name].shown) for row in rows if column.name in row)
    return {
        "colId": column.name,
        "headerName": column.title,
        "minWidth": column.width,
        "sort": {column.name: "asc", f"-{column.name}": "desc"}.get(order),
        **({"flex": column.grow * min(longest + 4, 60)} if column.grow else {"width": column.width}),
        **({"type": "rightAligned"} if column.numeric else {}),
    }


def _packed(entry: Entry) -> list[Any]:
    fields = list(entry)
    while fields and fields[-1] is None:
        fields.pop()
    return fields
