"""A metric against context length, request rate or another parameter."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.budgets import budget_marks, near_limits
from longwatch.dashboard.figures.style import Figure
from longwatch.results.settings import Budget
from longwatch.results.sweeps.curves import Curve, CurvePoint
from longwatch.results.units import format_value
from longwatch.results.wording import describe, size, title

# From a series' id to the address that a click on its point opens.
Link = Callable[[int], str | None]
BudgetOf = Callable[[int], Budget]

_MAX_SCALING_TICKS, _MAX_RATE_TICKS = 8, 10
_LOG_FROM_RATIO = 6
_OVERLAY_LINE = {"dash": "dot", "width": 1.25}
_PEER_MARKS = {
    "llama.cpp": ("x-thin-open", "longdash"),
    "transformers": ("asterisk-open", "dashdot"),
    "openvino": ("y-up-open", "dot"),
}


@dataclass(frozen=True)
class Line:
    """`overlay_commit` marks a curve of a second commit, which is drawn dotted and hollow."""

    label: str
    style_index: int
    curve: Curve
    overlay_commit: str = ""

    @property
    def name(self) -> str:
        return f"{self.label} at {self.overlay_commit}" if self.overlay_commit else self.label


@dataclass(frozen=True)
class RateMarks:
    """`goal` is a level on the value axis, and `knee` the highest rate that holds."""

    goal: float | None = None
    knee: float | None = None
    saturated_rates: Collection[float] = ()


def scaling_figure(
    lines: Sequence[Line], unit: str, link: Link, crossover: float | None, peers: Sequence[Curve], budget_of: BudgetOf
) -> Figure:
    """Log-log, so that a power law is a straight line. Each legend entry gives its fitted exponent."""
    data = [_fitted_trace(line, unit, link) for line in lines] + [_peer_trace(curve, unit) for curve in peers]
    if commit := next((line.overlay_commit for line in lines if line.overlay_commit), None):
        # One entry in the legend stands for all overlaid curves.
        marker = {"color": style.NEUTRAL, "symbol": "circle-open", "size": 10}
        look = {"mode": "lines+markers", "marker": marker, "line": {"color": style.NEUTRAL, **_OVERLAY_LINE}}
        data.append({"name": f"at {style.plain(commit)}", "x": [None], "y": [None], **look})
    curves = [line.curve for line in lines]
    sizes = sorted({x for curve in curves for x in curve.values})
    xaxis = _size_axis(title(curves[0].axis), sizes, _MAX_SCALING_TICKS, is_log=sizes[0] > 0)
    values = [y for curve in (*curves, *peers) for y in curve.values.values()]
    marks, limits = _budgets(lines, budget_of, values, unit)
    yaxis = style.value_axis(values + limits, unit, log=True)
    return style.figure(
        data + marks, xaxis, yaxis, showlegend=True, shapes=[_crossover(crossover)] if crossover else []
    )


def rate_figure(lines: Sequence[Line], unit: str, link: Link, budget_of: BudgetOf, shown: RateMarks) -> Figure:
    """A failed cell is a cross that no line joins, and a band marks its rate, so it cannot pass for a good point."""

    def trace(line: Line, points: Sequence[CurvePoint]) -> dict[str, Any]:
        return _trace(line, points, unit, link, lambda rate: f"{size(rate)} requests/s")

    data, crosses, failed_rates = [], [], set[float]()
    for line in lines:
        whole = trace(line, [point._replace(value=None) if point.failure else point for point in line.curve.points])
        data.append(_as_overlay(whole) if line.overlay_commit else whole)
        if failed := [point for point in line.curve.points if point.failure]:
            cross = trace(line, failed)
            cross["marker"] |= {"symbol": "x-open" if line.overlay_commit else "x", "size": 11}
            crosses.append(cross | {"mode": "markers", "showlegend": False})
            failed_rates.update(() if line.overlay_commit else cross["x"])
    rates = sorted({rate for one in data for rate in one["x"]})
    values = [value for line in lines for value in line.curve.values.values()]
    xaxis = _size_axis("Requests a second", _spaced(rates), _MAX_RATE_TICKS, is_log=_is_wide(rates))
    is_log = unit == "seconds" and _is_wide(values)
    marks, limits = _budgets(lines, budget_of, values, unit)
    if shown.goal:
        near = near_limits([Budget(max=shown.goal)], values)
        marks, limits = [*marks, _goal_line(shown.goal, unit, rates, is_near=bool(near))], limits + near
    yaxis = style.value_axis(values + limits, unit, log=is_log, from_zero=not is_log)
    bands = [style.vertical_line(rate, color=style.faded(style.WORSE, 0.14), width=18) for rate in sorted(failed_rates)]
    faint = style.faded(style.NEUTRAL, 0.18)
    bands += [style.vertical_line(rate, color=faint, width=18) for rate in shown.saturated_rates]
    bands += [_named_line(shown.knee, "knee", color=style.BETTER, width=2)] if shown.knee else []
    return style.figure(data + crosses + marks, xaxis, yaxis, showlegend=True, shapes=bands)


def _spaced(rates: Sequence[float]) -> list[float]:
    """A search leaves its rates too close together for each to have a label."""
    place, kept = math.log if _is_wide(rates) else float, list(rates[:1])
    for rate in rates[1:]:
        if place(rate) - place(kept[-1]) > (place(rates[-1]) - place(rates[0])) / _MAX_RATE_TICKS:
            kept.append(rate)
    return kept


def _goal_line(goal: float, unit: str, rates: Sequence[float], *, is_near: bool) -> dict[str, Any]:
    name = f"Goal: {format_value(goal, unit)}{'' if is_near else ' (off the chart)'}"
    line = {"color": style.BETTER, "width": 1.5, "dash": "10px,4px"}
    ends = [rates[0] * 0.97, rates[-1] * 1.03]
    return {"name": name, "x": ends, "y": [goal, goal], "mode": "lines", "line": line, "hoverinfo": "skip"}


def _budgets(
    lines: Sequence[Line], budget_of: BudgetOf, values: Sequence[float], unit: str
) -> tuple[list[dict[str, Any]], list[float]]:
    budgets = [(one.params[line.curve.axis], budget_of(one.series_id)) for line in lines for one in line.curve.points]
    limits = near_limits((budget for _, budget in budgets), values)
    return budget_marks(budgets, limits, unit), limits


def _is_wide(numbers: Sequence[float]) -> bool:
    return min(numbers, default=0) > 0 and max(numbers) / min(numbers) >= _LOG_FROM_RATIO


def _size_axis(name: str, sizes: Sequence[float], max_ticks: int, *, is_log: bool) -> dict[str, Any]:
    ticks = sizes[:: len(sizes) // max_ticks + 1]
    return style.titled_axis(name, ticks, map(size, ticks), type="log" if is_log else "linear")


def _trace(
    line: Line, points: Sequence[CurvePoint], unit: str, link: Link, describe_x: Callable[[float], str]
) -> dict[str, Any]:
    axis = line.curve.axis
    return style.line_style(line.style_index) | {
        "name": style.plain(line.name, 36),
        "legendgroup": style.plain(line.name),
        "x": [point.params[axis] for point in points],
        "y": [point.value for point in points],
        "hovertext": [
            style.hover(format_value(point.value, unit), line.name, describe_x(point.params[axis]), point.failure)
            for point in points
        ],
        "customdata": [link(point.series_id) for point in points],
    }


def _as_overlay(trace: dict[str, Any]) -> dict[str, Any]:
    marker = trace["marker"] | {"symbol": f"{trace['marker']['symbol']}-open", "size": 10}
    return trace | {"marker": marker, "line": trace["line"] | _OVERLAY_LINE}


def _fitted_trace(line: Line, unit: str, link: Link) -> dict[str, Any]:
    points = [point for point in line.curve.points if point.value is not None]
    trace = _trace(line, points, unit, link, lambda x: describe({line.curve.axis: x}))
    if (exponent := line.curve.exponent) is not None:
        trace["name"] += f"  n<sup>{round(exponent, 2) + 0:.2f}</sup>".replace("-", "−")
    if line.overlay_commit:
        return _as_overlay(trace) | {"showlegend": False, "legendgroup": style.plain(line.label)}
    return trace


def _peer_trace(curve: Curve, unit: str) -> dict[str, Any]:
    """In grey, so that colour stays with our own settings."""
    label = curve.settings["engine"]
    symbol, dash = _PEER_MARKS.get(label.partition(",")[0], ("cross-thin-open", "dash"))
    marker = {"color": style.NEUTRAL, "symbol": symbol, "size": 9, "line": {"width": 2}}
    line = {"color": style.NEUTRAL, "width": 1.5, "dash": dash}
    return _fitted_trace(Line(label, 0, curve), unit, lambda _: None) | {"marker": marker, "line": line}


def _crossover(position: float) -> dict[str, Any]:
    return _named_line(position, "crossover", color=style.NEUTRAL, width=1, dash="4px,3px")


def _named_line(position: float, name: str, **line: Any) -> dict[str, Any]:
    label = {"text": f"{name} ", "textangle": 0, "textposition": "end", "xanchor": "right", "yanchor": "top"}
    return style.vertical_line(position, **line) | {"label": label}
