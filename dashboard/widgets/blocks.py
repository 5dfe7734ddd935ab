"""Headings, cards and labels. They are plain HTML elements, so that the report can hold them too."""

import re
from collections.abc import Iterable

from dash import dcc, html

from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.widgets import Node
from longwatch.results.records import Commit

_GRAPH_CONFIG = {"displayModeBar": False, "doubleClick": False, "showTips": False}
# Each tone has an icon as well as a colour.
_TONES = {
    "bad": ("regressed", "confirmed"),
    "broken": ("failed", "failure"),
    "warning": ("suspected", "inconclusive", "incomplete", "missing"),
    "good": ("fixed", "done", "complete", "accepted"),
    "gain": ("improved",),
    "busy": ("running", "pending"),
    "latency": ("latency", "throughput"),
    "memory": ("memory",),
}


def tone_of(word: str) -> str:
    return next((tone for tone, words in _TONES.items() if word in words), "plain")


def tag(word: str, text: str | None = None) -> Node:
    """A state, verdict or category."""
    return html.Span(text or word.capitalize(), className=f"tag tone-{tone_of(word)}")


def heading(text: str, subtitle: Node = None, actions: Node = None) -> Node:
    words = html.Div([html.H1(breakable(text)), html.P(subtitle, className="muted") if subtitle else None])
    return html.Div([words, _actions(actions)], className="heading")


def section(text: str, note: Node = None, actions: Node = None) -> Node:
    words = html.Div([html.H2(text), html.P(note, className="muted") if note else None])
    return html.Div([words, _actions(actions)], className="heading section")


def _actions(actions: Node) -> Node:
    # Not `if actions`: a Dash component without children is false.
    return None if actions is None else html.Div(actions, className="actions")


def card(*children: Node, title: str | None = None, note: Node = None) -> Node:
    top = [html.H3(title), html.P(note, className="muted small") if note else None] if title else []
    return html.Section([*top, *children], className="card")


def columns(children: Iterable[Node]) -> Node:
    return html.Div(list(children), className="columns")


def tiles(*children: Node) -> Node:
    return html.Div(list(children), className="tiles")


def tile(label: str, value: Node, detail: Node = None, href: str | None = None) -> Node:
    parts = [html.Span(label, className="label"), html.Strong(value), html.Span(detail, className="muted small")]
    return html.A(parts, href=href, className="card tile") if href else html.Div(parts, className="card tile")


def notice(text: Node, tone: str = "plain") -> Node:
    return html.Div(html.Span(text), className=f"notice tone-{tone}", role="status")


def empty_state(title: str, advice: Node, *actions: Node, tone: str = "plain") -> Node:
    """Says why there is nothing to see, and what to do next."""
    links = html.Div(list(actions), className="actions") if actions else None
    return html.Div([html.H2(title), html.P(advice, className="muted"), links], className=f"card empty tone-{tone}")


def with_code(text: str) -> Node:
    """Our own messages put commands between backticks."""
    return [html.Code(part) if index % 2 else part for index, part in enumerate(text.split("`"))]


def breakable(name: str) -> Node:
    """Lets a long dotted name wrap at its dots."""
    return (
        [piece for part in re.split(r"(?<=\.)", name) for piece in (html.Wbr(), part)][1:] if len(name) > 30 else name
    )


def link_button(text: str, href: str) -> Node:
    return html.A(text, href=href, className="button")


def facts(pairs: Iterable[tuple[str, Node]]) -> Node:
    return html.Dl([part for name, value in pairs if value for part in (html.Dt(name), html.Dd(value))])


def commit_link(commit: Commit) -> Node:
    # An imported file chooses the address, so it could be a script.
    if commit.url.startswith(("https://", "http://")):
        return html.A(commit.short, href=commit.url, target="_blank", rel="noreferrer", className="hash")
    return html.Span(commit.short, className="hash")


def chart(name: str, figure: Figure, description: str, height: int = 320) -> Node:
    graph = dcc.Graph(id={"chart": name}, figure=figure, config=_GRAPH_CONFIG, style={"height": f"{height}px"})
    return html.Div(
        graph, className="chart", role="img", style={"height": f"{height}px"}, **{"aria-label": description}
    )
