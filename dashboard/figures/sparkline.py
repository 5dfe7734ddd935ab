"""A history the size of a word. It is an SVG image, because a page holds dozens and Plotly is slow to start each."""

from collections.abc import Sequence
from urllib.parse import quote

from longwatch.dashboard.figures.style import NEUTRAL, WORSE
from longwatch.results.records import Point, Status

WIDTH, HEIGHT = 132, 32
_EDGE = 4
_POINTS_EACH_SIDE = 24


def sparkline(points: Sequence[Point], changed_at: str, limit: float | None = None) -> str:
    """A data URL of the points around a commit: grey before it, then coloured, with a cross for each failure.

    A dashed line marks the `limit` of a broken budget.
    """
    change = next((index for index, point in enumerate(points) if point.commit.hash == changed_at), 0)
    start = max(change - _POINTS_EACH_SIDE, 0)
    points, change = points[start : change + _POINTS_EACH_SIDE], change - start
    values = {index: point.value for index, point in enumerate(points) if point.value is not None}
    limits = [] if limit is None else [limit]
    low, high = min([*values.values(), *limits], default=0), max([*values.values(), *limits], default=0)

    def y(value: float | None) -> str:
        height = (value - low) / (high - low) if value is not None and high > low else 0.5
        return f"{HEIGHT - _EDGE - height * (HEIGHT - 2 * _EDGE):.1f}"

    def place(index: int) -> str:
        return f"{_EDGE + index * (WIDTH - 2 * _EDGE) / max(len(points) - 1, 1):.1f},{y(values.get(index))}"

    before = [index for index in values if index < change]
    after = before[-1:] + [index for index in values if index >= change] if change in values else []
    failed = [index for index, point in enumerate(points) if point.status is Status.FAILED]
    shapes = [
        *(f"<path d='M0,{y(one)}H{WIDTH}' stroke-width='1' stroke-dasharray='4 3'/>" for one in limits),
        f"<polyline points='{' '.join(map(place, before[:1] + before if after else values))}' stroke='{NEUTRAL}'/>",
        f"<polyline points='{' '.join(map(place, after))}'/>",
        *([f"<path d='M{place(change)}h0' stroke-width='6'/>"] if after else []),
        *(f"<path d='M{place(index)}m-2.5,-2.5l5,5m0,-5l-5,5'/>" for index in failed[:: len(failed) // 7 + 1]),
    ]
    pen = f"fill='none' stroke='{WORSE}' stroke-width='1.5' stroke-linejoin='round' stroke-linecap='round'"
    svg = f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {HEIGHT}' {pen}>{''.join(shapes)}</svg>"
    return f"data:image/svg+xml,{quote(svg, safe=' /=,:')}"
