"""What surrounds every page: the bar on top, the triage dialog, and the states in which no page can be drawn."""

from collections.abc import Sequence

import dash_mantine_components as dmc
from dash import dcc, html

from longwatch.dashboard.access import TOKEN_VARIABLE, Access
from longwatch.dashboard.figures.style import FONT
from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls
from longwatch.results.alerts.triage import MAX_NOTE_LENGTH
from longwatch.results.store.commands import Commands

_POLL_MS = 3000
_OFFLINE = "The dashboard does not answer, so nothing here is up to date. This page recovers by itself when it is back."
_BLUES = ["#eaf2fe", "#d3e3fb", "#a8c6f6", "#7aa8f0", "#5490ea", "#3d7fe0", "#2563c9", "#1d54ae", "#174691", "#123874"]
_THEME = {"fontFamily": FONT, "primaryColor": "brand", "primaryShade": 6, "colors": {"brand": _BLUES}}


def layout(access: Access) -> Node:
    toggle = dmc.ColorSchemeToggle(
        lightIcon=html.Span(className="icon sun"),
        darkIcon=html.Span(className="icon moon"),
        variant="default",
        size="lg",
        **{"aria-label": "Switch between light and dark"},
    )
    tools = html.Div([html.Div(id="project"), toggle], className="actions")
    bar = html.Div([html.Span("Longwatch", className="brand"), html.Nav(id="menu"), tools], className="frame")
    waiting = html.P("Reading results. The first look at a long history takes a while.", className="muted waiting")
    return dmc.MantineProvider(
        [
            html.A("Skip to the content", href="#page", className="skip button"),
            html.Header(bar, className="bar"),
            html.Div(blocks.notice(_OFFLINE, "warning"), className="frame offline"),
            html.Main(waiting, id="page", className="frame stack", tabIndex=-1),
            _triage_dialog(access),
            dmc.NotificationContainer(id="notices"),
            html.Div(id="preload", className="preload", **{"aria-hidden": "true"}),
            dcc.Interval(id="poll", interval=_POLL_MS, disabled=True),
            *(dcc.Store(id=name) for name in ("url", "title", "drawn", "stamp")),
        ],
        theme={**_THEME, "defaultRadius": "md"},
        defaultColorScheme="auto",
    )


def menu(view: View) -> Node:
    return [
        html.A(page.title, href=view.link(path), **{"aria-current": "page" if path == view.page else "false"})
        for path, page in PAGES.items()
    ]


def project_switch(projects: Sequence[str], current: str) -> Node:
    if len(projects) < 2:
        return html.Span(current, className="muted project")
    return controls.menu("project", "Project", {name: name for name in projects}, current)


def welcome(commands: Commands) -> Node:
    advice = "Measure this project, or import another tool's results. This page fills in by itself."
    steps = commands.step("To measure", "run"), commands.step("To import the file or folder PATH", "import", "PATH")
    lines = html.Div([controls.command(step) for step in steps], className="stack")
    return blocks.empty_state("No results yet", advice, lines)


def problem(message: str, way_out: str) -> Node:
    text = blocks.with_code(f"{message[:1].upper()}{message[1:]}.")
    return blocks.empty_state(
        "This view cannot be shown", text, blocks.link_button("Start afresh", way_out), tone="warning"
    )


def _triage_dialog(access: Access) -> Node:
    note = dmc.Textarea(id="triage-note", label="Note", description="Why, for whoever reads this later.", minRows=3)
    note.inputProps = {"maxLength": MAX_NOTE_LENGTH, "data-autofocus": True, "rows": 3}
    token = dmc.PasswordInput(id="triage-token", label="Token", persistence=True, persistence_type="session")
    read_only = f"This dashboard is read-only. To allow changes, start it with `{TOKEN_VARIABLE}` set."
    buttons = [dmc.Button("Cancel", id="triage-cancel", variant="default"), dmc.Button(id="triage-save")]
    buttons[1].disabled = access.read_only
    fields = [
        html.P(id="triage-summary", className="muted"),
        dmc.CheckboxGroup([], id="triage-kinds", label="Kinds", description="The decision covers only those ticked."),
        blocks.notice(blocks.with_code(read_only), "warning") if access.read_only else None,
        html.Div(note, hidden=access.read_only),
        html.Div(token, hidden=not access.token),
        html.P(id="triage-error", className="error", role="alert"),
        dmc.Group(buttons, justify="flex-end"),
    ]
    close = {"aria-label": "Close"}
    return dmc.Modal(html.Div(fields, className="stack"), id="triage", centered=True, closeButtonProps=close)
