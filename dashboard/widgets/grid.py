"""A table as an AG Grid. `assets/grid.js` draws its entries."""

from typing import Any

import dash_ag_grid as dag
from dash import html

from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets.blocks import Node, empty_state, link_button

_ROW_PX, _HEADER_PX, _SCROLLBAR_PX = 38, 38, 2
_MAX_VISIBLE_ROWS = 13


def grid(view: View, table: Table) -> Node:
    """The rows that the view's search leaves, in the view's order. A page has at most one grid."""
    rows = table.searched(view.get("q")).rows
    if not rows:
        clear = link_button("Clear the filters", view.changed(q=None, show=None))
        return empty_state("Nothing matches", "Try fewer words, or another filter.", clear)
    shown = table.filled_columns
    component = dag.AgGrid(
        id={"grid": view.page},
        columnDefs=[_definition(column, view.get("sort")) for column in shown],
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
    return html.Div(component, className="grid", style={"height": f"{height}px"})


def _definition(column: Column, order: str) -> dict[str, Any]:
    return {
        "colId": column.name,
        "headerName": column.title,
        "minWidth": column.width,
        "sort": {column.name: "asc", f"-{column.name}": "desc"}.get(order),
        **({"flex": column.grow} if column.grow else {"width": column.width}),
        **({"type": "rightAligned"} if column.numeric else {}),
    }


def _packed(entry: Entry) -> list[Any]:
    fields = list(entry)
    while fields and fields[-1] is None:
        fields.pop()
    return fields
