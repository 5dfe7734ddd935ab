"""A table as an AG Grid. `assets/grid.js` draws its entries."""

from collections.abc import Sequence
from typing import Any

import dash_ag_grid as dag
from dash import html

from longwatch.dashboard.table import Column, Entry, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets.blocks import Node, empty_state, link_button
from longwatch.dashboard.widgets.controls import paginate

_ROW_PX, _HEADER_PX, _SCROLLBAR_PX = 38, 38, 2
_MAX_VISIBLE_ROWS = 13
_ROWS_A_PAGE = 100


def grid(view: View, table: Table) -> Node:
    """The rows that the view's search leaves, in the view's order. A page has at most one grid."""
    found = table.searched(view.get("q")).sorted(view.get("sort")).rows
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
