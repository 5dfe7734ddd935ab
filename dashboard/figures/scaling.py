"""A metric against context length, batch size or another axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.wording import param_phrases, size, title
from longwatch.results.sweeps.curves import Curve
from longwatch.results.units import format_value

_MAX_TICKS = 8
_PEER_MARKS = {"llama.cpp": ("x-thin-open", "longdash"), "transformers": ("asterisk-open", "dashdot")}


@dataclass(frozen=True)
class Line:
    """`overlay` is the same curve at a second commit."""

    label: str
    style_index: int
    curve: Curve
    overlay: Curve | None = None


def scaling_figure(
    lines: Sequence[Line],
    unit: str,
    link: Callable[[int], str] | None = None,
    overlay_name: str = "",
    crossover: float | None = None,
    peers: Sequence[Curve] = (),
) -> Figure:
    """Log-log, so that a power law is a straight line. Each legend entry gives its fitted exponent."""
    curves = [curve for line in lines for curve in (line.curve, line.overlay) if curve]
    positions = sorted({x for curve in curves for x in curve.points})
    curves += peers
    ticks = positions[:: len(positions) // _MAX_TICKS + 1]
    data = [_trace(line.curve, line.label, line.style_index, unit, link) for line in lines]
    for line in lines:
        if line.overlay:
            ghost = _trace(line.overlay, f"{line.label} at {overlay_name}", line.style_index, unit, link)
            ghost["marker"] |= {"symbol": f"{ghost['marker']['symbol']}-open", "size": 10}
            ghost["line"] |= {"dash": "dot", "width": 1.25}
            data.append(ghost | {"showlegend": False, "legendgroup": style.plain(line.label)})
    data += [_peer_trace(curve, unit) for curve in peers]
    if any(line.overlay for line in lines):
        key = {"color": style.NEUTRAL, "symbol": "circle-open", "size": 10}
        dotted = {"color": style.NEUTRAL, "dash": "dot", "width": 1.25}
        name = f"at {style.plain(overlay_name)}"
        data.append({"name": name, "x": [None], "y": [None], "mode": "lines+markers", "marker": key, "line": dotted})
    xaxis = style.axis(
        type="log" if min(positions, default=0) > 0 else "linear",
        tickvals=ticks,
        ticktext=[size(tick) for tick in ticks],
        title={"text": style.plain(title(lines[0].curve.axis)), "standoff": 8},
    )
    yaxis = style.value_axis([y for curve in curves for y in curve.points.values()], unit, log=True)
    shapes = [_crossover(crossover)] if crossover else []
    return {"data": data, "layout": style.layout(xaxis=xaxis, yaxis=yaxis, showlegend=True, shapes=shapes)}


def _trace(curve: Curve, label: str, index: int, unit: str, link: Callable[[int], str] | None) -> dict[str, Any]:
    readings = [reading for reading in curve.readings if reading.value is not None]
    exponent = curve.exponent
    fit = "" if exponent is None else f"  n<sup>{round(exponent, 2) + 0:.2f}</sup>".replace("-", "−")
    return style.line_style(index) | {
        "name": style.plain(label, 36) + fit,
        "legendgroup": style.plain(label),
        "x": [reading.params[curve.axis] for reading in readings],
        "y": [reading.value for reading in readings],
        "hovertext": [
            style.hover(format_value(one.value, unit), label, *param_phrases({curve.axis: one.params[curve.axis]}))
            for one in readings
        ],
        "customdata": [link(reading.series_id) if link else None for reading in readings],
    }


def _peer_trace(curve: Curve, unit: str) -> dict[str, Any]:
    """In grey, so that colour stays with our own settings."""
    label = curve.settings["engine"]
    symbol, dash = _PEER_MARKS.get(label.partition(",")[0], ("cross-thin-open", "dash"))
    marker = {"color": style.NEUTRAL, "symbol": symbol, "size": 9, "line": {"width": 2}}
    line = {"color": style.NEUTRAL, "width": 1.5, "dash": dash}
    return _trace(curve, label, 0, unit, None) | {"marker": marker, "line": line}


def _crossover(position: float) -> dict[str, Any]:
    label = {"text": "crossover ", "textangle": 0, "textposition": "end", "xanchor": "right", "yanchor": "top"}
    line = {"color": style.NEUTRAL, "width": 1, "dash": "4px,3px"}
    ends = {"x0": position, "x1": position, "yref": "paper", "y0": 0, "y1": 1}
    return {"type": "line", "line": line, "label": label, "layer": "below", **ends}
