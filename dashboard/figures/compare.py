"""Two commits or configurations side by side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.style import FULL_CHANGE, Figure, HeatmapSquare
from longwatch.results.compare import Row
from longwatch.results.compare.explain import Move, phase_name
from longwatch.results.compare.verdict import Verdict
from longwatch.results.units import format_change, format_value
from longwatch.results.wording import describe, percent, size, title

_SIGNS = {Verdict.REGRESSED: "▲ ", Verdict.IMPROVED: "▼ ", Verdict.INCONCLUSIVE: "? "}
_MAX_LABELLED_COLUMNS = 12
_BETTER, _SAME, _WORSE = style.faded(style.MAIN, 0.7), style.faded(style.NEUTRAL, 0.12), style.faded(style.WORSE, 0.7)


def heatmap_figure(rows: Sequence[Row], across: str, down: str, link: Callable[[Row], str]) -> Figure:
    """Head ÷ base over two parameters. Where several rows share a square, it shows the first."""
    squares = {(row.series.params[across], row.series.params[down]): _square(row, link(row)) for row in reversed(rows)}
    columns, lines = sorted({x for x, _ in squares}), sorted({y for _, y in squares})
    grid = [[squares.get((x, y), HeatmapSquare(hover="")) for x in columns] for y in lines]
    colours = {"zmin": -FULL_CHANGE, "zmax": FULL_CHANGE, "colorscale": [[0, _BETTER], [0.5, _SAME], [1, _WORSE]]}
    return style.figure(
        [style.heatmap(grid, _MAX_LABELLED_COLUMNS, xgap=4, ygap=4, **colours)],
        style.heatmap_axis(title(across), [size(x) for x in columns]),
        style.heatmap_axis(title(down), [size(y) for y in lines]),
    )


def phases_figure(phases: Sequence[Move], base_name: str, head_name: str) -> Figure:
    """Each phase's time on both sides, the one that grew most on top."""
    phases = sorted(phases, key=lambda move: (move.growth, move.after))
    unit = phases[0].series.unit
    names = [style.plain(title(phase_name(move.series)), 24) for move in phases]
    sides = (
        (f"Head {head_name}", [move.after for move in phases], {"color": style.MAIN}),
        (f"Base {base_name}", [move.before for move in phases], {"color": style.faded(style.NEUTRAL, 0.5)}),
    )
    data: list[dict[str, Any]] = [
        {"type": "bar", "orientation": "h", "name": style.plain(name), "y": names, "x": values, "marker": marker}
        | {"hoverinfo": "text", "hovertext": [style.hover(format_value(value, unit), name) for value in values]}
        for name, values, marker in sides
    ]
    data[0] |= {
        "text": [_growth(move) for move in phases],
        "textposition": "outside",
        "constraintext": "none",
        "cliponaxis": False,
    }
    longest = max(max(move.before, move.after) for move in phases)
    xaxis = style.value_axis([0, longest * 1.15], unit, from_zero=True)
    yaxis = style.axis(type="category", tickvals=names, ticktext=names)
    figure = style.figure(data, xaxis, yaxis, showlegend=True, bargap=0.3, barcornerradius=2)
    figure["layout"]["legend"]["traceorder"] = "reversed"
    return figure


def _growth(move: Move) -> str:
    sign = "+" if move.growth > 0 else "−"
    return style.plain(f" {sign}{format_value(abs(move.growth), move.series.unit)}") if move.growth else ""


def _badness(row: Row) -> float:
    if row.verdict is Verdict.FAILED:
        return FULL_CHANGE
    change = math.log(row.ratio) if row.ratio and row.ratio > 0 else 0.0
    if row.verdict in (Verdict.REGRESSED, Verdict.IMPROVED):
        # A verdict must show, however small the change, and the settings may have reversed the direction.
        return max(abs(change), FULL_CHANGE / 4) * (1 if row.verdict is Verdict.REGRESSED else -1)
    return 0.0


def _square(row: Row, href: str) -> HeatmapSquare:
    label = row.verdict.words if row.ratio is None else _SIGNS.get(row.verdict, "") + percent(row.ratio)
    change = format_change(row.base, row.head, row.series.unit)
    hover = style.hover(f"{row.verdict.words.capitalize()}: {change}", describe(row.series.params), row.note)
    return HeatmapSquare(_badness(row), label, hover, href)
