"""A needle test's accuracy, latency or memory over length and depth, or its change between two commits."""

import math
from collections.abc import Callable

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.style import Figure, HeatmapSquare
from longwatch.results.records import Kind, Series
from longwatch.results.sweeps.needle import Grid, Position, Square, depths_of, lengths_of
from longwatch.results.units import format_value
from longwatch.results.wording import size

_MAX_LABELLED_COLUMNS = 20
_WORSE, _BETTER = style.faded(style.WORSE, 0.7), style.faded(style.BETTER, 0.5)
# A shade runs from 0 to 1, and a failed job is always 0.
_ACCURACY_SCALE = [[0, _WORSE], [0.5, style.faded("#e6b800", 0.4)], [1, _BETTER]]
_COST_SCALE = [[0, _WORSE], [0.05, style.faded(style.MAIN, 0.1)], [1, style.faded(style.MAIN, 0.65)]]
_CHANGE_SCALE = [[0, _WORSE], [0.5, style.faded(style.NEUTRAL, 0.12)], [1, style.faded(style.MAIN, 0.7)]]


def needle_figure(grid: Grid, is_difference: bool, link: Callable[[Series], str | None]) -> Figure:
    """Depth 0 is on top, as in the prompt."""
    lengths, depths = lengths_of(grid), depths_of(grid)
    values = [square.value for square in grid.values() if square.value]
    is_accuracy = any(square.series.kind is Kind.ACCURACY for square in grid.values())

    def shade(square: Square) -> float:
        if square.value is None:
            return 0
        if is_difference:
            return 0.5 + _gain(square) / 2
        return square.value if is_accuracy else 0.1 + 0.9 * _log_share(square.value, values)

    label = _format_difference if is_difference else format_square
    squares = {
        position: HeatmapSquare(shade(one), style.plain(label(one)), _hover(position, one), link(one.series))
        for position, one in grid.items()
    }
    rows = [[squares.get(Position(length, depth), HeatmapSquare()) for length in lengths] for depth in depths]
    scale = _CHANGE_SCALE if is_difference else _ACCURACY_SCALE if is_accuracy else _COST_SCALE
    return style.figure(
        [style.heatmap(rows, _MAX_LABELLED_COLUMNS, zmin=0, zmax=1, colorscale=scale, xgap=3, ygap=3)],
        style.heatmap_axis("Context length", list(map(size, lengths)), ticks=""),
        style.heatmap_axis("Depth", list(map(depth_label, depths)), ticks="", autorange="reversed"),
    )


def depth_label(depth_percent: float | None) -> str:
    return "All" if depth_percent is None else f"{depth_percent:g}%"


def format_square(square: Square) -> str:
    if square.value is None:
        return "Failed"
    is_accuracy = square.series.kind is Kind.ACCURACY
    return f"{square.value:.0%}" if is_accuracy else format_value(square.value, square.series.unit)


def _format_difference(square: Square) -> str:
    if square.value is None or square.base is None:
        return "Failed" if square.value is None else "Base failed" if square.has_base_failed else "–"
    return style.format_difference(square.base, square.value, square.series.unit)


def _gain(square: Square) -> float:
    """From -1, much worse, to 1, much better."""
    if square.value is None or square.base is None:
        return 0
    if square.series.kind is Kind.ACCURACY:
        return square.value - square.base
    change = math.log(square.base / square.value) if min(square.base, square.value) > 0 else 0
    return max(-1, min(change / style.FULL_CHANGE, 1))


def _log_share(value: float, values: list[float]) -> float:
    """Where the value lies among the others. A grid that hardly varies stays pale."""
    low = min(values, default=1)
    return math.log(value / low) / max(math.log(max(values) / low), math.log(2)) if value > 0 and low > 0 else 0


def _hover(position: Position, square: Square) -> str:
    before = "" if square.base is None else f"{format_square(square._replace(value=square.base))} → "
    depth = "all depths" if position.depth_percent is None else f"depth {position.depth_percent:g}%"
    is_cold = square.series.name.startswith("cold_")
    remark = square.reason.partition("\n")[0] or ("With nothing cached" if is_cold else "")
    return style.hover(before + format_square(square), f"{position.context_length:,} tokens, {depth}", remark)
