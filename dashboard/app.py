"""Wires the pages into a Dash app. One callback draws whatever the URL names; `routes.py` has the rest."""

import logging
import time
from contextlib import suppress
from typing import Any

from dash import ALL, ClientsideFunction, Dash, Input, Output, State, _dash_renderer, no_update
from flask import Flask

from longwatch.dashboard import shell
from longwatch.dashboard.access import Access
from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.routes import add_routes
from longwatch.dashboard.snapshot import SnapshotCache
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import ASSETS, Node
from longwatch.results.errors import DatabaseError, NoResultsError, ResultsError

_INDEX = """<!DOCTYPE html>
<html lang="en">
<head>{%metas%}<title>{%title%}</title><link rel="icon" href="assets/logo.svg">{%css%}</head>
<body><noscript>The dashboard needs JavaScript.</noscript>{%app_entry%}{%config%}{%scripts%}{%renderer%}</body>
</html>"""


def build_app(snapshots: SnapshotCache, access: Access | None = None, prefix: str = "/") -> Flask:
    """The WSGI application. `prefix` begins and ends with a slash."""
    access = access or Access()
    # Mantine needs React 19, and Dash has no public way to choose it.
    _dash_renderer._set_react_version("19.2.4")
    app = Dash(
        __name__,
        assets_folder=str(ASSETS),
        url_base_pathname=prefix,
        title="Longwatch",
        update_title=None,
        index_string=_INDEX,
        suppress_callback_exceptions=True,
        compress=False,
        enable_mcp=False,
        add_log_handler=False,
    )
    app.renderer = "var renderer = new DashRenderer({callback_resolved: dash_clientside.navigation.answered});"
    app.layout = shell.layout(access)
    _add_drawing(app, snapshots)
    _add_browser_callbacks(app)
    add_routes(app.server, snapshots, access, prefix, app.csp_hashes())
    return app.server


def warm_up(snapshots: SnapshotCache) -> None:
    """Does the home page's analysis before the first reader asks. A problem is left for that page to explain."""
    with suppress(ResultsError):
        PAGES[""].draw(snapshots.snapshot(), View())


def _add_drawing(app: Dash, snapshots: SnapshotCache) -> None:
    @app.callback(
        *(Output(name, "children") for name in ("page", "menu", "project")),
        Output("title", "data"),
        Output("drawn", "data"),
        Output("poll", "disabled"),
        Input("url", "data"),
        Input("stamp", "data"),
        # A poll that found news would start a slow drawing over, again and again.
        running=[(Output("poll", "max_intervals"), 0, -1)],
    )
    def draw(url: str | None, _: Any) -> tuple[Any, ...]:
        view = View.parse(url or "")
        page = PAGES.get(view.page)
        stamp = ""
        project: Node = None
        is_live = page is not None and page.live
        try:
            snapshot = snapshots.snapshot(view.get("project"))
            stamp = snapshot.stamp()
            project = shell.project_switch(snapshots.projects(), snapshot.store.project)
            content = page.draw(snapshot, view) if page else shell.problem("there is no such page", view.link(""))
        except NoResultsError as error:
            content, is_live, stamp = shell.welcome(snapshots.commands), True, str(error)
        except ResultsError as error:
            content = shell.problem(str(error), "./" if project is None else view.link(view.page))
            is_live, stamp = isinstance(error, DatabaseError), str(error)
        except Exception:
            logging.getLogger(__name__).exception("Drawing %r failed", view)
            content = shell.problem("this is a fault in Longwatch; the dashboard's terminal has the details", "./")
        title = f"{page.title if page else 'Not found'} · Longwatch"
        return content, shell.menu(view), project, title, stamp, not is_live

    @app.callback(
        Output("stamp", "data"),
        Input("poll", "n_intervals"),
        State("url", "data"),
        State("drawn", "data"),
        prevent_initial_call=True,
    )
    def poll(_: int, url: str | None, drawn: str | None) -> Any:
        try:
            stamp = snapshots.snapshot(View.parse(url or "").get("project")).stamp()
        except ResultsError as error:
            stamp = str(error)
        return no_update if stamp == drawn else time.time()


def _add_browser_callbacks(app: Dash) -> None:
    controls = {"param": ALL, "label": ALL, "resets": ALL}
    charts = {"chart": ALL}
    callbacks = {
        "navigation.control": [Input(controls, "value"), State(controls, "data-served"), State(controls, "id")],
        "navigation.point": [Input(charts, "clickData")],
        "navigation.zoom": [Input(charts, "relayoutData"), State(charts, "figure")],
        "navigation.drawn": [Input("title", "data")],
        "triage.save": [
            Input("triage-save", "n_clicks"),
            State("triage-note", "value"),
            State("triage-token", "value"),
            State("triage-kinds", "value"),
        ],
        "triage.cancel": [Output("triage", "opened"), Input("triage-cancel", "n_clicks")],
    }
    for name, dependencies in callbacks.items():
        app.clientside_callback(ClientsideFunction(*name.split(".")), *dependencies, prevent_initial_call=True)
    app.clientside_callback(ClientsideFunction("navigation", "start"), Output("url", "data"), Input("url", "id"))
