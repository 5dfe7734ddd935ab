"""What the app needs to know of a page."""

from collections.abc import Callable
from dataclasses import dataclass

from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets.blocks import Node


@dataclass(frozen=True)
class Page:
    """`table` is what the CSV link downloads. A `live` page is drawn again when new results arrive."""

    path: str
    title: str
    draw: Callable[[Snapshot, View], Node]
    table: Callable[[Snapshot, View], Table]
    live: bool = False
