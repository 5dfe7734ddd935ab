"""The differential flame graph of two commits' profiles."""

from collections import defaultdict

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.style import Figure
from longwatch.results.hotspots import Hotspots
from longwatch.results.units import format_change, format_value

_ROW_PX = 24
_MARGINS_PX = 50
_COLOURS = [
    [0, style.faded(style.MAIN, 0.75)],
    [0.5, style.faded(style.NEUTRAL, 0.2)],
    [1, style.faded(style.WORSE, 0.85)],
]
_LETTERS_ACROSS = 150
_LEAST_SHARE = 0.02


def flame_figure(hotspots: Hotspots) -> Figure:
    """A bar is as wide as its cost at the head, below its caller. Its colour is the change in its own cost."""
    nodes, unit = hotspots.flame, hotspots.unit
    starts: list[float] = []
    depths: list[int] = []
    used: dict[int, float] = defaultdict(float)
    own_growths = [node.head - node.base for node in nodes]
    for node in nodes:
        is_root = node.parent < 0
        starts.append(used[node.parent] + (0 if is_root else starts[node.parent]))
        depths.append(0 if is_root else depths[node.parent] + 1)
        used[node.parent] += node.head
        if not is_root:
            own_growths[node.parent] -= node.head - node.base
    total = used[-1] or 1
    strongest = max([0.05 * total, *map(abs, own_growths)])  # so that noise alone stays pale
    rooms = [int(_LETTERS_ACROSS * node.head / total) for node in nodes]
    bars = {
        "type": "bar",
        "orientation": "h",
        "base": starts,
        "x": [node.head for node in nodes],
        "y": depths,
        "marker": {"color": own_growths, "colorscale": _COLOURS, "cmin": -strongest, "cmax": strongest}
        | {"line": {"width": 1, "color": style.faded(style.NEUTRAL, 0.4)}},
        "text": [style.plain(node.name, room) if room > 4 else "" for node, room in zip(nodes, rooms, strict=True)],
        "textposition": "inside",
        "insidetextanchor": "start",
        "textangle": 0,
        "hoverinfo": "text",
        "hovertext": [
            style.hover(node.name, node.place, format_change(node.base, node.head, unit), _own(growth, unit))
            for node, growth in zip(nodes, own_growths, strict=True)
        ],
    }
    # Rows of slivers below, and callers that only pass the whole cost on, would push what grew off the screen.
    least = _LEAST_SHARE * total
    legible = [depth for depth, node in zip(depths, nodes, strict=True) if max(node.head, node.base) >= least]
    telling = [
        depth
        for depth, node, growth in zip(depths, nodes, own_growths, strict=True)
        if abs(growth) >= least or least <= node.head <= total - least
    ]
    first, last = max(min(telling, default=0) - 1, 0), max(legible or depths, default=0)
    xaxis = style.value_axis([0, total], unit, from_zero=True) | {"range": [0, total], "showgrid": False}
    yaxis = style.axis(visible=False, ticktext=[], range=[last + 0.5, first - 0.5])
    layout = {"barmode": "overlay", "bargap": 0.08, "height": _MARGINS_PX + _ROW_PX * (last - first + 1)}
    # On a narrow screen Plotly would shrink a label until it is a smudge.
    return style.figure([bars], xaxis, yaxis, uniformtext={"minsize": 11, "mode": "hide"}, **layout)


def _own(growth: float, unit: str) -> str:
    return f"Its own part {'grew' if growth >= 0 else 'shrank'} by {format_value(abs(growth), unit)}"
