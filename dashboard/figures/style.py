"""What all figures share. The style sheet colours text and grid lines; the data's colours suit both themes."""

import html
import math
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from longwatch.results.records import ratio_of
from longwatch.results.units import display_unit, format_value, unit_suffix
from longwatch.results.wording import percent, shorten

Figure = dict[str, Any]

FONT = "Inter, -apple-system, BlinkMacSystemFont, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif"
MAIN, WORSE, BETTER, NEUTRAL = "#3d7fe0", "#e0620d", "#12a187", "#8a93a3"
# The change, as a logarithm, at which a heatmap's colour is at its strongest.
FULL_CHANGE = math.log(1.5)
_LEGEND_LETTERS, _LEGEND_LINE_PX = 34, 16
_POINTS_IN = {"fraction": 100, "%": 1}


class HeatmapSquare(NamedTuple):
    """Without a `shade`, it is a gap."""

    shade: float | None = None
    label: str = ""
    hover: str | None = None
    href: str | None = None


def plain(text: str, limit: int = 80) -> str:
    """Plotly reads a subset of HTML in every label, links included."""
    return html.escape(shorten(text, limit), quote=False)


def legend_name(text: str) -> str:
    """Wrapped to a phone's width. Labels that were cut could read alike."""
    return "<br>".join(map(plain, textwrap.wrap(text, _LEGEND_LETTERS, break_on_hyphens=False)))


def height(figure: Figure, least: int = 320) -> int:
    """In pixels, with room for a legend that has a line an entry, as on a phone."""
    names = [trace["name"] for trace in figure["data"] if "name" in trace and trace.get("showlegend", True)]
    return least + _LEGEND_LINE_PX * max(sum(1 + name.count("<br>") for name in names) - 4, 0)


def hover(heading: str, *lines: str) -> str:
    return "<br>".join([f"<b>{plain(heading)}</b>", *(plain(line) for line in lines if line)])


def format_difference(before: float, after: float, unit: str) -> str:
    """Shares differ in points, which unlike a ratio also holds for a share of 0."""
    if unit not in _POINTS_IN:
        return percent(ratio) if (ratio := ratio_of(before, after)) is not None else "up" if after > 0 else "down"
    points = round(_POINTS_IN[unit] * (after - before))
    return f"{points:+} pts".replace("-", "−") if points else "same"


def faded(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def vertical_line(x: float, **line: Any) -> dict[str, Any]:
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line, "layer": "below"}


def heatmap(rows: Sequence[Sequence[HeatmapSquare]], max_labelled_columns: int, **settings: Any) -> dict[str, Any]:
    return {
        "type": "heatmap",
        "z": [[square.shade for square in row] for row in rows],
        "text": [[square.label for square in row] for row in rows],
        "texttemplate": "%{text}" if len(rows[0]) <= max_labelled_columns else "",
        "hovertext": [[square.hover for square in row] for row in rows],
        "customdata": [[square.href for square in row] for row in rows],
        "hoverinfo": "text",
        "hoverongaps": False,
        "showscale": False,
        **settings,
    }


def axis(**settings: Any) -> dict[str, Any]:
    return {"fixedrange": True, "zeroline": False, "ticklabelstandoff": 6, **settings}


def titled_axis(title: str, at: Iterable[float], labels: Iterable[str], **settings: Any) -> dict[str, Any]:
    return axis(title={"text": plain(title), "standoff": 8}, tickvals=list(at), ticktext=list(labels), **settings)


def heatmap_axis(title: str, labels: Sequence[str], **settings: Any) -> dict[str, Any]:
    return titled_axis(title, range(len(labels)), labels, showgrid=False, **settings)


def value_axis(values: Collection[float], unit: str, *, log: bool = False, from_zero: bool = False) -> dict[str, Any]:
    """Ticks at round numbers of the unit that people read, such as ms or GiB."""
    low, high = min(values, default=0.0), max(values, default=1.0)
    log = log and low > 0
    if log and high / low >= 6:
        ticks = _log_ticks(low, high, unit)
        texts = [format_value(tick, unit) for tick in ticks]
    else:
        # A flat line would otherwise be magnified until its rounding errors look like changes.
        margin = max(0.05 * abs(high) - (high - low), 0) / 2 if high else 1 if high == low else 0
        floor = 0 if low >= 0 else -math.inf
        low, high = min(low, 0) if from_zero else max(low - margin, floor), high + margin
        scale, name = display_unit(max(abs(low), abs(high)), unit)
        steps = _round_steps(low / scale, high / scale)
        suffix = unit_suffix(plain(name, 12))
        ticks, texts = [step * scale for step in steps], [f"{step:,.10g}{suffix}" for step in steps]
    ends = (math.log10(low), math.log10(high)) if log else (low, high)
    room = (ends[1] - ends[0]) * 0.08
    shown = [ends[0] - (0 if from_zero else room), ends[1] + room]
    return axis(type="log" if log else "linear", range=shown, tickvals=ticks, ticktext=texts)


def figure(data: list[dict[str, Any]], xaxis: dict[str, Any], yaxis: dict[str, Any], **settings: Any) -> Figure:
    """`settings` go into the layout."""
    # Plotly can find margins itself, but then draws everything twice.
    left = 14 + 7 * max(map(len, yaxis["ticktext"]), default=0) + (24 if "title" in yaxis else 0)
    layout = {
        "xaxis": xaxis,
        "yaxis": yaxis,
        "autosize": True,
        "font": {"family": FONT, "size": 12, "color": NEUTRAL},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "margin": {"l": left, "r": 14, "t": 42 if settings.get("showlegend") else 4, "b": 46},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "tracegroupgap": 0},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "#1b2230", "bordercolor": "#465063", "font": {"color": "#fff", "family": FONT}},
        "dragmode": False,
    }
    return {"data": data, "layout": layout | settings}


def _round_steps(low: float, high: float) -> list[float]:
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough * 0.999)
    return [round(count * step, 12) for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _log_ticks(low: float, high: float, unit: str) -> list[float]:
    ticks: Iterable[float]
    if unit == "bytes":
        first, last = math.floor(math.log2(low)), math.ceil(math.log2(high))
        ticks = (2.0**power for power in range(first, last + 1, math.ceil((last - first) / 7)))
    else:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        factors = (1, 2, 5) if high / low < 300 else (1,)
        ticks = (factor * 10.0**power for power in range(first, last + 1) for factor in factors)
    return list(ticks)
