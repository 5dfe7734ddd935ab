"""A series over commits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.budgets import budget_lines, near_limits
from longwatch.dashboard.figures.palette import Look
from longwatch.dashboard.figures.style import Figure
from longwatch.results.detect import Level
from longwatch.results.records import Commit, Point, Status
from longwatch.results.settings import Budget
from longwatch.results.text import reason_summary
from longwatch.results.units import format_value
from longwatch.results.wording import day

_NUM_TICKS = 3  # As many as fit on a phone.
_MAX_LABELS = 3
_LOG_BEYOND_RATIO = 20

Positions = Mapping[str, int]


@dataclass(frozen=True)
class Line:
    """One line. The indices of `levels` refer to `points`. Lines of one label share an entry in the legend."""

    label: str
    series_id: int
    points: Sequence[Point]
    look: Look
    levels: Sequence[Level] = ()


@dataclass(frozen=True)
class Annotation:
    """Something that happened at a commit. `colour` is one of the style's."""

    commit: str
    label: str
    colour: str
    sign: str = "◆"


def history_figure(
    commits: Sequence[Commit],
    lines: Sequence[Line],
    annotations: Sequence[Annotation],
    unit: str,
    selected: tuple[int, str] | None,
    link: Callable[[int, Commit], str],
    budgets: Sequence[Budget] = (),
) -> Figure:
    """`commits` is the x-axis, and what lies outside is left out. A click on a point follows its `link`."""
    positions = {commit.hash: index for index, commit in enumerate(commits)}
    values = [p.value for line in lines for p in line.points if p.value is not None and p.commit.hash in positions]
    is_wide = bool(values) and 0 < min(values) * _LOG_BEYOND_RATIO < max(values)
    limits = near_limits(budgets, values)
    yaxis = style.value_axis(values + limits, unit, log=is_wide and len(lines) > 1)
    visible = [one for one in annotations if one.commit in positions]
    # The selected change and the newest get a label, each on a row of its own above the data.
    labelled = sorted(visible, key=lambda one: bool(selected and one.commit == selected[1]))[-_MAX_LABELS:]
    yaxis["range"][1] += 0.06 * len(labelled) * (yaxis["range"][1] - yaxis["range"][0])
    floor = yaxis["range"][0] + 0.03 * (yaxis["range"][1] - yaxis["range"][0])
    firsts = {line.label: line for line in reversed(lines)}
    data = [
        *_levels(lines, positions),
        *(_line(line, positions, unit, link) | {"showlegend": firsts[line.label] is line} for line in lines),
        *_disturbed(lines, positions, unit, link),
        *_failures(lines, positions, 10**floor if yaxis["type"] == "log" else floor, link),
        *budget_lines(budgets, limits, unit, len(commits)),
        *_selection(lines, positions, selected),
    ]
    ticks = sorted({int((tick + 0.5) * len(commits) / _NUM_TICKS) for tick in range(_NUM_TICKS)})
    room = max(0.5 if len(commits) < 8 else 0, len(commits) * 0.015)
    xaxis = style.axis(
        range=[-room, len(commits) - 1 + room],
        tickvals=ticks,
        tickangle=0,
        tickfont={"size": 11},
        ticktext=[f"{style.plain(commits[tick].short, 14)}<br>{day(commits[tick].date)}" for tick in ticks],
        showgrid=False,
        fixedrange=False,
    )
    figure = style.figure(
        data,
        xaxis,
        yaxis,
        dragmode="zoom",
        showlegend=True,
        shapes=[
            style.vertical_line(positions[one.commit], color=one.colour, width=1.25, dash="4px,3px") for one in visible
        ],
        annotations=[
            *(_label(annotation, positions, row) for row, annotation in enumerate(labelled)),
            *(_sign(annotation, positions) for annotation in visible if annotation not in labelled),
        ],
        meta={"commits": [commit.short for commit in commits]},
    )
    figure["layout"]["legend"]["y"], figure["layout"]["margin"]["t"] = 1.05, 48
    return figure


def _line(line: Line, positions: Positions, unit: str, link: Callable[[int, Commit], str]) -> dict[str, Any]:
    points = [point for point in line.points if point.commit.hash in positions and point.value is not None]
    look = line.look.trace(7 if len(positions) < 40 else 5 if len(positions) < 200 else 3)
    look["line"]["width"] = 1.5 if len(positions) < 200 else 0.75
    return look | {
        "name": style.legend_name(line.label),
        "legendgroup": style.legend_name(line.label),
        "x": [positions[point.commit.hash] for point in points],
        "y": [point.value for point in points],
        "hovertext": [
            _hover(format_value(point.value, unit) + ", disturbed" * point.is_disturbed, line, point.commit)
            for point in points
        ],
        "customdata": [link(line.series_id, point.commit) for point in points],
    }


def _disturbed(
    lines: Sequence[Line], positions: Positions, unit: str, link: Callable[[int, Commit], str]
) -> list[dict[str, Any]]:
    """A mark around each point that judges no commit."""
    marked = (replace(line, points=[point for point in line.points if point.is_disturbed]) for line in lines)
    traces = [trace for line in marked if (trace := _line(line, positions, unit, link))["x"]]
    look = {"name": "Disturbed", "mode": "markers", "legendgroup": "disturbed"}
    marker = {"symbol": "diamond-open", "size": 13, "color": style.NEUTRAL, "line": {"width": 1.5}}
    return [trace | look | {"marker": marker, "showlegend": not index} for index, trace in enumerate(traces)]


def _failures(
    lines: Sequence[Line], positions: Positions, height: float, link: Callable[[int, Commit], str]
) -> list[dict[str, Any]]:
    failed = [
        (line, point)
        for line in lines
        for point in line.points
        if point.status is Status.FAILED and point.commit.hash in positions
    ]
    trace = {
        "name": "Failed",
        "mode": "markers",
        "marker": {"symbol": "x", "size": 9, "color": style.WORSE},
        "x": [positions[point.commit.hash] for _, point in failed],
        "y": [height] * len(failed),
        "hoverinfo": "text",
        "hovertext": [_hover(f"Failed: {reason_summary(point.reason)}", line, point.commit) for line, point in failed],
        "customdata": [link(line.series_id, point.commit) for line, point in failed],
    }
    return [trace] if failed else []


def _levels(lines: Sequence[Line], positions: Positions) -> list[dict[str, Any]]:
    band: list[tuple[float | None, float | None]] = []
    steps: list[tuple[float | None, float | None]] = []
    for line in lines:
        for level in line.levels:
            slope = (level.end_value - level.value) / max(level.stop - 1 - level.start, 1)
            inside = [
                (positions[point.commit.hash], level.value + slope * offset)
                for offset, point in enumerate(line.points[level.start : level.stop])
                if point.commit.hash in positions and point.value is not None
            ]
            if inside:
                (left, first), (right, last), noise = inside[0], inside[-1], level.noise
                left_x, right_x = left - 0.4, right + 0.4
                steps += [(left_x, first), (right_x, last), (None, None)]
                corners = [(left_x, first - noise), (right_x, last - noise), (right_x, last + noise)]
                band += [*corners, (left_x, first + noise), corners[0], (None, None)] if noise else []
    colour = next((line.look.colour for line in lines if line.levels), style.MAIN)
    looks = (
        ("Noise band", band, {"fill": "toself", "fillcolor": style.faded(colour, 0.14), "line": {"width": 0}}),
        ("Detected level", steps, {"line": {"color": style.NEUTRAL, "width": 2}, "zorder": 1}),
    )
    return [
        {"name": name, "mode": "lines", "hoverinfo": "skip", "legendrank": 2000, **look}
        | {"x": [x for x, _ in path], "y": [y for _, y in path]}
        for name, path, look in looks
        if path
    ]


def _selection(lines: Sequence[Line], positions: Positions, selected: tuple[int, str] | None) -> list[dict[str, Any]]:
    ring = {"symbol": "circle-open", "size": 16, "line": {"width": 2}}
    return [
        {"x": [positions[point.commit.hash]], "y": [point.value], "mode": "markers"}
        | {"marker": ring | {"color": line.look.colour}, "hoverinfo": "skip", "showlegend": False}
        for line in lines
        for point in line.points
        if (line.series_id, point.commit.hash) == selected
        and point.commit.hash in positions
        and point.value is not None
    ]


def _label(annotation: Annotation, positions: Positions, row: int) -> dict[str, Any]:
    return {
        "text": f"<b>{style.plain(annotation.label)}</b>",
        "x": positions[annotation.commit],
        "xanchor": "right" if positions[annotation.commit] > len(positions) / 4 else "left",
        "y": 1,
        "yref": "paper",
        "yanchor": "top",
        "yshift": -20 * row,
        "borderpad": 3,
        "showarrow": False,
        "font": {"color": annotation.colour},
    }


def _sign(annotation: Annotation, positions: Positions) -> dict[str, Any]:
    above = {"xanchor": "center", "yanchor": "bottom", "borderpad": 0}
    text = {"text": annotation.sign, "hovertext": style.plain(annotation.label)}
    return _label(annotation, positions, 0) | above | text


def _hover(heading: str, line: Line, commit: Commit) -> str:
    return style.hover(heading, line.label, f"{commit.short}  {day(commit.date)}", commit.subject)
