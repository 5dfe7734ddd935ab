"""Latency or throughput against request rate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.wording import size
from longwatch.results.units import format_value

_MAX_TICKS = 10
_LOG_FROM_RATIO = 6


class RatePoint(NamedTuple):
    """Where requests failed, `failure` says how, and `value` covers only the others, if there were any."""

    rate: float
    value: float | None
    series_id: int
    failure: str = ""


@dataclass(frozen=True)
class RateLine:
    label: str
    style_index: int
    points: Sequence[RatePoint]
    is_overlay: bool = False


def rate_figure(lines: Sequence[RateLine], unit: str, link: Callable[[int], str], *, from_zero: bool = False) -> Figure:
    """A failed cell is a cross that no line joins, and a band marks its rate, so it cannot pass for a good point."""
    points = [point for line in lines for point in line.points]
    rates, values = sorted({one.rate for one in points}), [one.value for one in points if one.value is not None]
    ticks = rates[:: len(rates) // _MAX_TICKS + 1]
    xaxis = style.axis(
        type="log" if _is_wide(rates) else "linear",
        tickvals=ticks,
        ticktext=[size(tick) for tick in ticks],
        title={"text": "Requests a second", "standoff": 8},
    )
    is_log = _is_wide(values) and not from_zero
    yaxis = style.value_axis(values, unit, log=is_log, from_zero=not is_log)
    data = [_line(line, unit, link) for line in lines]
    data += [_crosses(line, unit, link) for line in lines if any(point.failure for point in line.points)]
    failed = sorted({one.rate for line in lines for one in line.points if one.failure and not line.is_overlay})
    band = {"color": style.faded(style.WORSE, 0.14), "width": 18}
    shapes = [
        {"type": "line", "line": band, "layer": "below", "x0": rate, "x1": rate, "yref": "paper", "y0": 0, "y1": 1}
        for rate in failed
    ]
    return {"data": data, "layout": style.layout(xaxis=xaxis, yaxis=yaxis, showlegend=True, shapes=shapes)}


def _is_wide(numbers: Sequence[float]) -> bool:
    return min(numbers, default=0) > 0 and max(numbers) / min(numbers) >= _LOG_FROM_RATIO


def _line(line: RateLine, unit: str, link: Callable[[int], str]) -> dict[str, Any]:
    whole = [point._replace(value=None) if point.failure else point for point in line.points]
    trace = _trace(line, whole, unit, link)
    if line.is_overlay:
        trace["marker"] |= {"symbol": f"{trace['marker']['symbol']}-open", "size": 10}
        trace["line"] |= {"dash": "dot", "width": 1.25}
    return trace


def _crosses(line: RateLine, unit: str, link: Callable[[int], str]) -> dict[str, Any]:
    trace = _trace(line, [point for point in line.points if point.failure], unit, link)
    trace["marker"] |= {"symbol": "x-open" if line.is_overlay else "x", "size": 11}
    return trace | {"mode": "markers", "showlegend": False}


def _trace(line: RateLine, points: Sequence[RatePoint], unit: str, link: Callable[[int], str]) -> dict[str, Any]:
    return style.line_style(line.style_index) | {
        "name": style.plain(line.label, 36),
        "legendgroup": style.plain(line.label),
        "x": [point.rate for point in points],
        "y": [point.value for point in points],
        "hovertext": [
            style.hover(format_value(one.value, unit), line.label, f"{size(one.rate)} requests/s", one.failure)
            for one in points
        ],
        "customdata": [link(point.series_id) for point in points],
    }
