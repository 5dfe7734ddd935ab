"""Configurations as numbered points of cost against quality, with their frontier."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.palette import Look, Palette
from longwatch.dashboard.figures.style import Figure
from longwatch.results.records import Params
from longwatch.results.scores import format_score, interval, num_questions
from longwatch.results.sweeps.tradeoffs import COSTS, KL, OF_REFERENCE, Configuration, TradeOffs
from longwatch.results.units import format_value
from longwatch.results.wording import describe

_LOSS_TICKS = (0, 0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_DOTTED = {"color": style.NEUTRAL, "width": 1.25, "dash": "dot"}


@dataclass(frozen=True)
class Chart:
    """`numbers` and `labels` are by a configuration's key. `limit` is the worst quality that the reader accepts."""

    shown: TradeOffs
    overlay: TradeOffs | None
    cost: str
    quality: str
    limit: float | None
    numbers: Mapping[str, int]
    labels: Mapping[str, str]

    def height(self, value: float) -> float:
        """A loss spans powers of ten and starts at 0, which a root can show and a logarithm cannot."""
        if self.quality not in OF_REFERENCE:
            return value
        loss = value - OF_REFERENCE[self.quality]
        return math.copysign(math.sqrt(abs(loss)), loss)


def format_figure(source: TradeOffs, measure: str, value: float | None) -> str:
    if value is None or measure in COSTS:
        return "Failed" if value is None else format_value(value, source.measures[measure].unit)
    if measure in OF_REFERENCE:
        return f"{value:.4f}" if measure == KL else f"{value - 1:+.2%}".replace("-", "−")
    return format_score(value, num_questions(source.measures[measure]))


def tradeoffs_figure(
    chart: Chart, titles: tuple[str, str], palette: Palette, link: Callable[[Configuration], str | None]
) -> Figure:
    """`titles` are those of the cost and the quality."""
    sources = [one for one in (chart.overlay, chart.shown) if one and one.placed(chart.cost, chart.quality)]
    data = [*_moves(chart), *(_frontier(chart, one) for one in sources)]
    placed = [point for one in sources for point in one.placed(chart.cost, chart.quality)]
    kinds = dict(sorted({describe(_kind(one)): _kind(one) for _, _, one in placed}.items()))
    looks = dict(zip(kinds, palette.looks(kinds.values()), strict=True))
    data += [trace for one in sources for trace in _points(chart, one, looks, link)]
    xaxis = style.value_axis([x for x, _, _ in placed], chart.shown.measures[chart.cost].unit)
    yaxis = _quality_axis(chart, [y for _, y, _ in placed] + ([] if chart.limit is None else [chart.limit]))
    for axis, title in zip((xaxis, yaxis), titles, strict=True):
        axis["title"] = {"text": style.plain(title), "standoff": 8}
    return style.figure(data, xaxis, yaxis, showlegend=True, shapes=_accepted_band(chart, yaxis["range"]))


def _kind(one: Configuration) -> Params:
    """What a point's colour stands for."""
    kv_type = one.settings.get("kv_cache_dtype", "auto")
    return {"attn_type": one.settings.get("attn_type", "dense")} | (
        {} if kv_type == "auto" else {"kv_cache_dtype": kv_type}
    )


def _points(
    chart: Chart, source: TradeOffs, looks: Mapping[str, Look], link: Callable[[Configuration], str | None]
) -> list[dict[str, Any]]:
    placed, is_overlay = source.placed(chart.cost, chart.quality), source is not chart.shown
    # Neighbours in cost take turns, so that their numbers do not collide.
    sides = {one.key: ("bottom left", "top right")[number % 2] for number, (_, _, one) in enumerate(placed)}
    count, traces = num_questions(source.measures[chart.quality]), []
    for kind, look in looks.items():
        if not (own := [point for point in placed if describe(_kind(point[2])) == kind]):
            continue
        trace = look.trace(11)
        trace |= {
            "name": style.legend_name(kind),
            "legendgroup": style.plain(kind),
            "showlegend": not is_overlay,
            "mode": "markers" if is_overlay else "markers+text",
            "x": [x for x, _, _ in own],
            "y": [chart.height(y) for _, y, _ in own],
            "text": [str(chart.numbers.get(one.key, "")) for _, _, one in own],
            "textposition": [sides[one.key] for _, _, one in own],
            "hovertext": [_hover(chart, source, one) for _, _, one in own],
            "customdata": [link(one) for _, _, one in own],
        }
        trace["marker"]["symbol"] += "-open" * is_overlay
        if count and not is_overlay:
            bars = [(y - low, high - y) for _, y, _ in own for low, high in [interval(y, count)]]
            below, above = map(list, zip(*bars, strict=True))
            trace["error_y"] = {"array": above, "arrayminus": below, "symmetric": False, "thickness": 1, "width": 3}
        traces.append(trace)
    return traces


def _hover(chart: Chart, source: TradeOffs, one: Configuration) -> str:
    figures = [format_figure(source, measure, one.value(measure)) for measure in (chart.cost, chart.quality)]
    return style.hover(chart.labels[one.key], " · ".join(figures), f"at {source.commit.short}")


def _frontier(chart: Chart, source: TradeOffs) -> dict[str, Any]:
    """A staircase: until the next point, nothing better is to be had."""
    frontier, is_overlay = source.frontier(chart.cost, chart.quality), source is not chart.shown
    return {
        "name": f"Frontier at {style.plain(source.commit.short)}" if is_overlay else "Frontier",
        "mode": "lines",
        "x": [one.value(chart.cost) for one in frontier],
        "y": [chart.height(one.value(chart.quality) or 0) for one in frontier],
        "line": (_DOTTED if is_overlay else {"color": style.NEUTRAL, "width": 2}) | {"shape": "hv"},
        "hoverinfo": "skip",
    }


def _moves(chart: Chart) -> list[dict[str, Any]]:
    """A line from each overlaid point to the same configuration's."""
    if chart.overlay is None:
        return []
    before = {one.key: (x, chart.height(y)) for x, y, one in chart.overlay.placed(chart.cost, chart.quality)}
    now = [(one.key, (x, chart.height(y))) for x, y, one in chart.shown.placed(chart.cost, chart.quality)]
    path = [place for key, here in now if key in before for place in (before[key], here, (None, None))]
    look = {"mode": "lines", "line": {"color": style.faded(style.NEUTRAL, 0.5), "width": 1}, "hoverinfo": "skip"}
    return [look | {"x": [x for x, _ in path], "y": [y for _, y in path], "showlegend": False}]


def _quality_axis(chart: Chart, values: list[float]) -> dict[str, Any]:
    if chart.quality in OF_REFERENCE:
        start = OF_REFERENCE[chart.quality]
        low, high = min(*map(chart.height, values), 0), max(*map(chart.height, values), 0.05)
        room = (high - low) / 14
        losses = sorted({sign * loss for loss in _LOSS_TICKS for sign in (1, -1)})
        ticks = [
            loss
            for loss in losses
            if not loss or (abs(at := chart.height(start + loss)) > room and low <= at <= high + room)
        ]
        labels = [(f"{tick:g}" if chart.quality == KL else f"{100 * tick:+g}%" if tick else "0%") for tick in ticks]
        heights = [chart.height(start + tick) for tick in ticks]
        return style.titled_axis(
            "", heights, [one.replace("-", "−") for one in labels], range=[low - room, high + room]
        )
    ticks = [0, 0.25, 0.5, 0.75, 1]
    return style.titled_axis("", ticks, map("{:.0%}".format, ticks), range=[-0.05, 1.1])


def _accepted_band(chart: Chart, shown: list[float]) -> list[dict[str, Any]]:
    if chart.limit is None:
        return []
    ends = {"y0": chart.height(chart.limit), "y1": shown[chart.quality not in OF_REFERENCE]}
    look = {"fillcolor": style.faded(style.BETTER, 0.1), "line": {"width": 0}, "layer": "below"}
    return [{"type": "rect", "xref": "paper", "x0": 0, "x1": 1, **ends, **look}]
