"""Writes Dash's HTML components and graphs as static HTML."""

import json

from dash import dcc
from markupsafe import escape

from longwatch.dashboard.widgets import Node
from longwatch.dashboard.widgets.native import Native

_VOID_ELEMENTS = ("img", "wbr")


def to_html(node: Node) -> str:
    if node is None:
        return ""
    if isinstance(node, str):
        return escape(node)
    if isinstance(node, list | tuple):
        return "".join(map(to_html, node))
    if isinstance(node, Native):
        return escape(node.children)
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
