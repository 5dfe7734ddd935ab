"""A series over commits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.style import Figure
from longwatch.dashboard.wording import day
from longwatch.results.detect import Level
from longwatch.results.records import Commit, Point, Status
from longwatch.results.reports.text import reason_summary
from longwatch.results.units import format_value

_NUM_TICKS = 4  # As many as fit on a phone.
_MAX_LABELLED_MARKS = 3
_LOG_BEYOND_RATIO = 20

Places = Mapping[str, int]


@dataclass(frozen=True)
class Track:
    """One line. The indices of `levels` refer to `points`."""

    label: str
    series_id: int
    points: Sequence[Point]
    levels: Sequence[Level] = ()
    style_index: int = 0


@dataclass(frozen=True)
class Mark:
    """Something that happened at a commit. `colour` is one of the style's."""

    commit: str
    label: str
    colour: str
    sign: str = "◆"


def history_figure(
    commits: Sequence[Commit],
    tracks: Sequence[Track],
    marks: Sequence[Mark],
    unit: str,
    selected: tuple[int, str] | None,
    link: Callable[[int, Commit], str],
) -> Figure:
    """`commits` is the x-axis, and what lies outside is left out. A click on a point follows its `link`."""
    places = {commit.hash: index for index, commit in enumerate(commits)}
    values = [p.value for track in tracks for p in track.points if p.value is not None and p.commit.hash in places]
    is_wide = bool(values) and 0 < min(values) * _LOG_BEYOND_RATIO < max(values)
    yaxis = style.value_axis(values, unit, log=is_wide and len(tracks) > 1)
    visible = [mark for mark in marks if mark.commit in places]
    # The selected change and the newest get a label, each on a row of its own above the data.
    labelled = sorted(visible, key=lambda mark: bool(selected and mark.commit == selected[1]))[-_MAX_LABELLED_MARKS:]
    yaxis["range"][1] += 0.06 * len(labelled) * (yaxis["range"][1] - yaxis["range"][0])
    floor = yaxis["range"][0] + 0.03 * (yaxis["range"][1] - yaxis["range"][0])
    data = [
        *_levels(tracks, places),
        *(_line(track, places, unit, link) for track in tracks),
        *_failures(tracks, places, 10**floor if yaxis["type"] == "log" else floor, link),
        *_selection(tracks, places, selected),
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
            style.vertical_line(places[one.commit], color=one.colour, width=1.25, dash="4px,3px") for one in visible
        ],
        annotations=[
            *(_flag(mark, places, row) for row, mark in enumerate(labelled)),
            *(_sign(mark, places) for mark in visible if mark not in labelled),
        ],
        meta={"commits": [commit.short for commit in commits]},
    )
    figure["layout"]["legend"]["y"], figure["layout"]["margin"]["t"] = 1.05, 48
    return figure


def _line(track: Track, places: Places, unit: str, link: Callable[[int, Commit], str]) -> dict[str, Any]:
    points = [point for point in track.points if point.commit.hash in places and point.value is not None]
    look = style.line_style(track.style_index, 7 if len(places) < 40 else 5 if len(places) < 200 else 3)
    look["line"]["width"] = 1.5 if len(places) < 200 else 0.75
    return look | {
        "name": style.plain(track.label, 40),
        "x": [places[point.commit.hash] for point in points],
        "y": [point.value for point in points],
        "hovertext": [_hover(format_value(point.value, unit), point.commit) for point in points],
        "customdata": [link(track.series_id, point.commit) for point in points],
    }


def _failures(
    tracks: Sequence[Track], places: Places, height: float, link: Callable[[int, Commit], str]
) -> list[dict[str, Any]]:
    failed = [
        (track.series_id, point)
        for track in tracks
        for point in track.points
        if point.status is Status.FAILED and point.commit.hash in places
    ]
    trace = {
        "name": "Failed",
        "mode": "markers",
        "marker": {"symbol": "x", "size": 9, "color": style.WORSE},
        "x": [places[point.commit.hash] for _, point in failed],
        "y": [height] * len(failed),
        "hoverinfo": "text",
        "hovertext": [_hover(f"Failed: {reason_summary(point.reason)}", point.commit) for _, point in failed],
        "customdata": [link(series_id, point.commit) for series_id, point in failed],
    }
    return [trace] if failed else []


def _levels(tracks: Sequence[Track], places: Places) -> list[dict[str, Any]]:
    band: list[tuple[float | None, float | None]] = []
    line: list[tuple[float | None, float | None]] = []
    for track in tracks:
        for level in track.levels:
            slope = (level.end_value - level.value) / max(level.stop - 1 - level.start, 1)
            inside = [
                (places[point.commit.hash], level.value + slope * offset)
                for offset, point in enumerate(track.points[level.start : level.stop])
                if point.commit.hash in places and point.value is not None
            ]
            if inside:
                (left, first), (right, last), noise = inside[0], inside[-1], level.noise
                left_x, right_x = left - 0.4, right + 0.4
                line += [(left_x, first), (right_x, last), (None, None)]
                corners = [(left_x, first - noise), (right_x, last - noise), (right_x, last + noise)]
                band += [*corners, (left_x, first + noise), corners[0], (None, None)] if noise else []
    looks = (
        ("Noise band", band, {"fill": "toself", "fillcolor": style.faded(style.MAIN, 0.14), "line": {"width": 0}}),
        ("Detected level", line, {"line": {"color": style.NEUTRAL, "width": 2}, "zorder": 1}),
    )
    return [
        {"name": name, "mode": "lines", "hoverinfo": "skip", "legendrank": 2000, **look}
        | {"x": [x for x, _ in path], "y": [y for _, y in path]}
        for name, path, look in looks
        if path
    ]


def _selection(tracks: Sequence[Track], places: Places, selected: tuple[int, str] | None) -> list[dict[str, Any]]:
    ring = {"symbol": "circle-open", "size": 16, "color": style.MAIN, "line": {"width": 2}}
    return [
        {"x": [places[point.commit.hash]], "y": [point.value], "mode": "markers", "marker": ring}
        | {"hoverinfo": "skip", "showlegend": False}
        for track in tracks
        for point in track.points
        if (track.series_id, point.commit.hash) == selected and point.commit.hash in places and point.value is not None
    ]


def _flag(mark: Mark, places: Places, row: int) -> dict[str, Any]:
    return {
        "text": f"<b>{style.plain(mark.label)}</b>",
        "x": places[mark.commit],
        "xanchor": "right" if places[mark.commit] > len(places) / 4 else "left",
        "y": 1,
        "yref": "paper",
        "yanchor": "top",
        "yshift": -20 * row,
        "borderpad": 3,
        "showarrow": False,
        "font": {"color": mark.colour},
    }


def _sign(mark: Mark, places: Places) -> dict[str, Any]:
    place = {"xanchor": "center", "yanchor": "bottom", "borderpad": 0}
    return _flag(mark, places, 0) | place | {"text": mark.sign, "hovertext": style.plain(mark.label)}


def _hover(heading: str, commit: Commit) -> str:
    return style.hover(heading, f"{commit.short}  {day(commit.date)}", commit.subject)
