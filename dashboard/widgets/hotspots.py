"""The functions that grew between two commits, and their flame graph."""

from longwatch.dashboard.figures.flame import flame_figure
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.widgets import Node, blocks
from longwatch.dashboard.widgets.tables import plain_table, value_entry
from longwatch.results.hotspots import Hotspots

_COLUMNS = (
    Column("name", "Function"),
    Column("place", "Line that grew most"),
    Column("library", "Calling"),
    *(Column(name, name.capitalize(), numeric=True) for name in ("base", "head", "growth")),
)
_MAX_ROWS = 8
_LEGEND = (
    "A bar is as wide as its cost at the head. Orange: its own part grew. Blue: it shrank. "
    "The outermost callers and the rows of bars under 2% are left out."
)


def flame_card(name: str, hotspots: Hotspots) -> Node:
    figure = flame_figure(hotspots)
    chart = blocks.chart(name, figure, hotspots.conclusion, figure["layout"]["height"])
    return blocks.card(chart, title="Flame graph", note=f"{hotspots.cell}. {_LEGEND}")


def functions_table(hotspots: Hotspots) -> Node:
    rows = [
        {name: Entry(getattr(one, name)) for name in ("name", "place", "library") if getattr(one, name)}
        | {name: value_entry(getattr(one, name), one.unit) for name in ("base", "head", "growth")}
        for one in hotspots.functions[:_MAX_ROWS]
        if one.growth > 0
    ]
    return plain_table(Table(_COLUMNS, rows), _MAX_ROWS)
