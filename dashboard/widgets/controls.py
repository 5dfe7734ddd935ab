"""Controls. Each stands for one parameter of the URL, and `assets/navigation.js` carries a change there."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dash_mantine_components as dmc
from dash import html

from longwatch.dashboard.view import QueryValue, View
from longwatch.dashboard.widgets import Node, blocks
from longwatch.dashboard.widgets.native import Native
from longwatch.results.records import Commit
from longwatch.results.store.commands import Step
from longwatch.results.wording import commit_label

_MAX_LISTED = 60


def pin(view: View, **chosen: QueryValue | Commit) -> tuple[View, Node]:
    """Names in the URL what the page chose by itself, so that a saved link shows the same after later runs.

    Gives the view that the page's links should start from, and a part of the page, which also says where the URL
    asked for something that is not there. A commit may be asked for in any spelling.
    """
    given = {name: "" if one is None else one for name, one in chosen.items()}
    values = {name: one.short if isinstance(one, Commit) else str(one) for name, one in given.items()}
    pinned = View(view.page, {**view.query, **values})
    unmet = [
        f"{name} “{view.get(name)}”"
        for name, value in values.items()
        if view.get(name) not in ("", value) and not isinstance(chosen[name], Commit)
    ]
    if unmet:  # The URL stays as it is, so that the warning does too.
        warning = f"This link asks for {' and '.join(unmet)}, which these results lack. The page shows what there is."
        return pinned, blocks.notice(warning, "warning")
    return pinned, Native("Pin", query=values)


def toolbar(*controls: Node) -> Node:
    return html.Div([control for control in controls if control is not None], className="toolbar")


def select(
    param: str, label: str, options: Mapping[str, str], value: str, *, resets: str = "", blank: str = "", grow: int = 1
) -> Node:
    """`resets` names the parameters that a change makes meaningless. With a `blank`, nothing need be chosen."""
    return dmc.Select(
        label=label,
        data=[{"value": key, "label": text} for key, text in options.items()],
        placeholder=blank,
        clearable=bool(blank),
        clearButtonProps={"aria-label": f"Clear {label}"},
        allowDeselect=bool(blank),
        searchable=len(options) > 8,
        selectFirstOptionOnChange=True,
        limit=_MAX_LISTED,
        nothingFoundMessage="Nothing matches",
        checkIconPosition="right",
        className=f"select grow-{grow}",
        **_bound(param, label, value or None, resets),
    )


def commit_select(
    param: str, label: str, commits: Sequence[Commit], value: Commit | None, *, resets: str = "", blank: str = ""
) -> Node:
    """`commits` come oldest first, and are offered newest first."""
    options = {commit.short: commit_label(commit) for commit in reversed(commits)}
    if value:
        options.setdefault(value.short, commit_label(value))
    control = select(param, label, options, value.short if value else "", resets=resets, blank=blank, grow=2)
    control.searchable, control.filter = True, {"function": "commitsMatching"}
    return control


def commit_selects(commits: Sequence[Commit], commit: Commit, versus: Commit | None) -> Node:
    """The commit to show and, where there is a choice, a second one to hold it against."""
    second = commit_select("versus", "Overlay", commits, versus, blank="A second commit")
    return [commit_select("commit", "Commit", commits, commit), *([second] if len(commits) > 1 or versus else [])]


def menu(param: str, label: str, options: Mapping[str, str], value: str) -> Node:
    """A select whose options explain themselves, so that only a screen reader needs its label."""
    control = select(param, label, options, value)
    control.label, control.className = None, "menu"
    control.style = {"width": f"{min(max(map(len, options.values())), 30) + 8}ch"}
    setattr(control, "aria-label", label)
    return control


def filter_menu(view: View, param: str, label: str, options: Mapping[str, str]) -> Node:
    """The first option is the default."""
    return menu(param, label, options, view.choice(param, options))


def segments(param: str, label: str, options: Mapping[str, str], value: str) -> Node:
    data = [{"value": key, "label": text} for key, text in options.items()]
    return dmc.SegmentedControl(data=data, **{"aria-label": label}, **_bound(param, label, value))


def table_tools(view: View, label: str, *menus: Node) -> list[Node]:
    """A search field, the menus, and the download."""
    return [Native("Search", label=label), *menus, download(view)]


def download(view: View) -> Node:
    return html.A("CSV", href=view.download(), download="", className="button download", title="Download as CSV")


def paginate(view: View, param: str, num_items: int, page_size: int, default: int = 1) -> tuple[slice, Node]:
    """Which items to show, and the control that turns the pages, if there are several."""
    total = max(-(-num_items // page_size), 1)
    page = min(max(view.number(param) or default, 1), total)
    control = dmc.Pagination(total=total, siblings=0, size="sm", className="pages", **_bound(param, "Page", page))
    return slice((page - 1) * page_size, page * page_size), control if total > 1 else None


def command(step: Step, *, is_live: bool = True) -> Node:
    """A command to copy. A page's reader may be in any folder, and the report can have no button."""
    purpose = f"{step.purpose}, run this in {Path.cwd()}" if is_live else step.purpose
    copy = dmc.CopyButton("Copy", value=step.command, copiedChildren="Copied", variant="default", size="compact-sm")
    line = html.Div([html.Code(step.command), copy if is_live else None], className="command")
    return html.Div([html.P(f"{purpose}:", className="muted small"), line], className="step")


def _bound(param: str, label: str, value: Any, resets: str = "") -> dict[str, Any]:
    return {"id": {"param": param, "label": label, "resets": resets}, "value": value, "data-served": value}
