"""Writes Dash's HTML components and graphs as static HTML."""

import json

from dash import dcc, html
from markupsafe import escape

from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.widgets.blocks import Node

_VOID_ELEMENTS = ("img", "wbr")


def to_html(node: Node) -> str:
    if node is None:
        return ""
    if isinstance(node, str):
        return escape(node)
    if isinstance(node, list | tuple):
        return "".join(map(to_html, node))
    if isinstance(node, dcc.Graph):
        figure = json.dumps({**node.figure, "config": {**node.config, "responsive": True}})
        return f'<div style="height:100%" data-figure="{escape(figure)}"></div>'
    description = node.to_plotly_json()
    assert description["namespace"] == "dash_html_components", "a control cannot work without the server"
    element, props = description["type"].lower(), description["props"]
    children = props.pop("children", None)
    if "style" in props:
        props["style"] = ";".join(f"{name}:{value}" for name, value in props["style"].items())
    attributes = "".join(f' {"class" if name == "className" else name}="{escape(one)}"' for name, one in props.items())
    return f"<{element}{attributes}>" + ("" if element in _VOID_ELEMENTS else f"{to_html(children)}</{element}>")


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


def _alignment(column: Column) -> str:
    return "right" if column.numeric else "left"


def _content(entry: Entry | None) -> Node:
    if entry and entry.tone and not entry.interval:
        return html.Span(entry.shown, className=f"tag tone-{entry.tone}")
    return entry.shown if entry else None
