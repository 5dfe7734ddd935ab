"""A metric against context length, request rate or another parameter."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.budgets import budget_marks, near_limits
from longwatch.dashboard.figures.palette import Look, peer_looks
from longwatch.dashboard.figures.style import Figure
from longwatch.results.records import Kind, Series
from longwatch.results.settings import Budget
from longwatch.results.sweeps.curves import Curve, CurvePoint
from longwatch.results.sweeps.load import RATE
from longwatch.results.text import counted
from longwatch.results.units import format_value
from longwatch.results.wording import describe, size, title

# From a series' id and a line's `overlay_commit` to the address that a click on the point opens.
Link = Callable[[int, str], str | None]
BudgetOf = Callable[[int], Budget]
Trace = dict[str, Any]

_MAX_TICKS = 9
_LOG_FROM_RATIO = 6
_OVERLAY_LINE = {"dash": "dot", "width": 1.25}
_CROSS_ROOM = 0.07  # of the value axis, for each row of crosses above the data


@dataclass(frozen=True)
class Line:
    """`overlay_commit` marks a curve of a second commit, which is drawn dotted and hollow."""

    label: str
    look: Look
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
    lines: Sequence[Line],
    metric: Series,
    link: Link,
    crossover: float | None,
    peers: Sequence[Curve],
    budget_of: BudgetOf,
) -> Figure:
    """Log-log where that holds every point, so that a power law is straight. The legend gives its fitted exponent."""
    unit, is_cost = metric.unit, metric.kind is not Kind.ACCURACY
    looks = peer_looks(curve.settings["engine"].partition(",")[0] for curve in peers)
    others = [Line(curve.settings["engine"], look, curve) for curve, look in zip(peers, looks, strict=True)]
    links = [link] * len(lines) + [lambda *_: None] * len(others)
    data, crosses = [], []
    for line, own_link in zip([*lines, *others], links, strict=True):
        trace = _trace(line, line.curve.points, unit, own_link)
        if is_cost and (exponent := line.curve.exponent) is not None:
            trace["name"] += f"  n<sup>{round(exponent, 2) + 0:.2f}</sup>".replace("-", "−")
        data.append(trace | {"showlegend": False} if line.overlay_commit else trace)
        crosses += _crosses(line, unit, own_link)
    if commit := next((line.overlay_commit for line in lines if line.overlay_commit), None):
        # One entry in the legend stands for all overlaid curves.
        marker = {"color": style.NEUTRAL, "symbol": "circle-open", "size": 10}
        data.append(_key(f"at {commit}", "lines+markers", marker) | {"line": {"color": style.NEUTRAL, **_OVERLAY_LINE}})
    if crosses:
        data.append(_key("Failed", "markers", {"color": style.WORSE, "symbol": "x", "size": 11}))
    sizes = sorted({one.params[line.curve.axis] for line in (*lines, *others) for one in line.curve.points})
    xaxis = _size_axis(title(lines[0].curve.axis), sizes, is_log=sizes[0] > 0)
    values = [y for line in (*lines, *others) for y in line.curve.values.values()]
    marks, limits = _budgets(lines, budget_of, values, unit)
    whole = [0.0, 1.0] if unit == "fraction" and not is_cost else []
    yaxis = style.value_axis(values + limits + whole, unit, log=is_cost)
    _lift(crosses, yaxis, has_values=bool(values))
    shapes = [_named_line(crossover, "crossover", color=style.NEUTRAL, width=1.5, dash="4px,3px")] if crossover else []
    shapes += [_band(x, style.WORSE) for x in _failed_at(lines)]
    return style.figure(data + crosses + marks, xaxis, yaxis, showlegend=True, shapes=shapes)


def load_figure(lines: Sequence[Line], unit: str, link: Link, budget_of: BudgetOf, shown: RateMarks) -> Figure:
    """A failed cell is a cross that no line joins, and a band marks its place, so it cannot pass for a good point."""
    data = [
        _trace(line, [one._replace(value=None) if one.failure else one for one in line.curve.points], unit, link)
        for line in lines
    ]
    crosses = [cross for line in lines for cross in _crosses(line, unit, link)]
    loads = sorted({x for trace in data for x in trace["x"]})
    values = [value for line in lines for value in line.curve.values.values()]
    marks, limits = _budgets(lines, budget_of, values, unit)
    finite = [x for x in loads if x < math.inf]
    beyond = _step_beyond(finite)
    places = {x: min(x, beyond) for x in loads}
    for trace in (*data, *crosses, *marks):
        _place_unlimited(trace, beyond)
    name = "Requests a second" if lines[0].curve.axis == RATE else "Concurrent clients"
    xaxis = _size_axis(name, finite, is_log=_is_wide(finite))
    if math.inf in loads:
        xaxis |= {"tickvals": [*xaxis["tickvals"], beyond], "ticktext": [*xaxis["ticktext"], "∞"]}
    if shown.goal:
        near = near_limits([Budget(max=shown.goal)], values)
        ends = places[loads[0]], places[loads[-1]]
        marks, limits = [*marks, _goal_line(shown.goal, unit, ends, is_near=bool(near))], limits + near
    is_log = unit == "seconds" and _is_wide(values)
    yaxis = style.value_axis(values + limits, unit, log=is_log, from_zero=not is_log)
    _lift(crosses, yaxis, has_values=bool(values))
    bands = [_band(places[x], style.WORSE) for x in _failed_at(lines)]
    bands += [_band(places.get(x, x), style.NEUTRAL) for x in shown.saturated_rates if x in places or x < math.inf]
    bands += [_named_line(shown.knee, "knee", color=style.BETTER, width=2)] if shown.knee else []
    return style.figure(data + crosses + marks, xaxis, yaxis, showlegend=True, shapes=bands)


def describe_place(axis: str, x: float) -> str:
    if axis == RATE:
        return "an unlimited rate" if x == math.inf else f"{size(x)} request{'s' * (x != 1)} a second"
    return counted(int(x), "client") if axis == "concurrency" and x == int(x) else describe({axis: x})


def _step_beyond(loads: Sequence[float]) -> float:
    """Where an unlimited rate is drawn."""
    return max(loads, default=0) * (2.5 if _is_wide(loads) else 1.3) or 1


def _place_unlimited(trace: Trace, beyond: float) -> None:
    """It has no distance from the other rates, so no line leads to it."""
    if trace["x"][-1] == math.inf and "lines" in trace["mode"]:
        for name in ("x", "y", "hovertext", "customdata"):
            trace[name].insert(-1, None)
    trace["x"] = [beyond if x == math.inf else x for x in trace["x"]]


def _goal_line(goal: float, unit: str, ends: tuple[float, float], *, is_near: bool) -> Trace:
    name = f"Goal: {format_value(goal, unit)}{'' if is_near else ' (off the chart)'}"
    line = {"color": style.BETTER, "width": 1.5, "dash": "10px,4px"}
    across = [ends[0] * 0.97, ends[1] * 1.03]
    return {"name": name, "x": across, "y": [goal, goal], "mode": "lines", "line": line, "hoverinfo": "skip"}


def _budgets(
    lines: Sequence[Line], budget_of: BudgetOf, values: Sequence[float], unit: str
) -> tuple[list[Trace], list[float]]:
    budgets = [(one.params[line.curve.axis], budget_of(one.series_id)) for line in lines for one in line.curve.points]
    limits = near_limits((budget for _, budget in budgets), values)
    return budget_marks(budgets, limits, unit), limits


def _is_wide(numbers: Sequence[float]) -> bool:
    return min(numbers, default=0) > 0 and max(numbers) / min(numbers) >= _LOG_FROM_RATIO


def _size_axis(name: str, sizes: Sequence[float], *, is_log: bool) -> dict[str, Any]:
    """With a tick at each size that has room for its label."""
    place, ticks = math.log if is_log else float, list(sizes[:1])
    for x in sizes[1:]:
        if place(x) - place(ticks[-1]) > (place(sizes[-1]) - place(sizes[0])) / _MAX_TICKS:
            ticks.append(x)
    return style.titled_axis(name, ticks, map(size, ticks), type="log" if is_log else "linear")


def _trace(line: Line, points: Sequence[CurvePoint], unit: str, link: Link) -> Trace:
    """A point without a value breaks the line."""
    axis, trace = line.curve.axis, line.look.trace()

    def hover(point: CurvePoint) -> str:
        value = "Failed" if point.value is None else format_value(point.value, unit)
        return style.hover(value, line.name, describe_place(axis, point.params[axis]), point.failure)

    if line.look.symbol.endswith("-open"):
        trace["marker"] |= {"size": 9, "line": {"width": 2}}
    elif line.overlay_commit:
        trace["marker"] |= {"symbol": f"{line.look.symbol}-open", "size": 10}
        trace["line"] |= _OVERLAY_LINE
    return trace | {
        "name": style.legend_name(line.name),
        "legendgroup": style.legend_name(line.label),
        "x": [point.params[axis] for point in points],
        "y": [point.value for point in points],
        "hovertext": list(map(hover, points)),
        "customdata": [link(point.series_id, line.overlay_commit) for point in points],
    }


def _crosses(line: Line, unit: str, link: Link) -> list[Trace]:
    if not (failed := [point for point in line.curve.points if point.failure]):
        return []
    trace = _trace(line, failed, unit, link)
    trace["marker"] = {"color": line.look.colour, "symbol": "x-open" if line.overlay_commit else "x", "size": 11}
    return [trace | {"mode": "markers", "showlegend": False}]


def _lift(crosses: Sequence[Trace], yaxis: dict[str, Any], *, has_values: bool) -> None:
    """Makes room above the data for the crosses that have no value, and stacks those that share a place."""
    (low, high), rows = yaxis["range"], dict[float, int]()
    step = _CROSS_ROOM * (high - low)
    for trace in crosses:
        for index, x in enumerate(trace["x"]):
            if trace["y"][index] is None:
                rows[x] = rows.get(x, 0) + 1
                height = high + step * (rows[x] - 0.5)
                trace["y"][index] = 10**height if yaxis["type"] == "log" else height
    yaxis["range"] = [low, high + step * max(rows.values(), default=0)]
    if rows:  # A tick beside a cross would give it a value.
        top = 10**high if yaxis["type"] == "log" else high
        count = sum(tick <= top for tick in yaxis["tickvals"]) if has_values else 0
        yaxis |= {name: yaxis[name][:count] for name in ("tickvals", "ticktext")}


def _failed_at(lines: Sequence[Line]) -> list[float]:
    return sorted({x for line in lines if not line.overlay_commit for x in line.curve.failures})


def _key(name: str, mode: str, marker: Mapping[str, Any]) -> Trace:
    """An entry in the legend alone."""
    return {"name": style.plain(name), "x": [None], "y": [None], "mode": mode, "marker": marker}


def _band(position: float, colour: str) -> dict[str, Any]:
    return style.vertical_line(position, color=style.faded(colour, 0.16), width=18)


def _named_line(position: float, name: str, **line: Any) -> dict[str, Any]:
    label = {"text": f"{name} ", "textangle": 0, "textposition": "end", "xanchor": "right", "yanchor": "top"}
    return style.vertical_line(position, **line) | {"label": label, "layer": "above"}
