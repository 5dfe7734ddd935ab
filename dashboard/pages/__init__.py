"""The pages. Each is a function of a snapshot and a view, and knows nothing of the app or of callbacks."""

from collections.abc import Callable
from typing import NamedTuple

from longwatch.dashboard.pages import compare, history, load, needle, regressions, runs, scaling, tradeoffs
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node


class Page(NamedTuple):
    """`table` is what the CSV link downloads. A `live` page is drawn again when new results arrive."""

    title: str
    draw: Callable[[Snapshot, View], Node]
    table: Callable[[Snapshot, View], Table]
    live: bool = False


# By path, in the order of the menu.
PAGES = {
    "": Page("Regressions", regressions.draw, regressions.table, live=True),
    "history": Page("History", history.draw, history.table),
    "scaling": Page("Scaling", scaling.draw, scaling.table),
    "load": Page("Load", load.draw, load.table),
    "needle": Page("Needle", needle.draw, needle.table),
    "tradeoffs": Page("Trade-offs", tradeoffs.draw, tradeoffs.table),
    "compare": Page("Compare", compare.draw, compare.table),
    "runs": Page("Runs", runs.draw, runs.table, live=True),
}
