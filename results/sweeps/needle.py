"""Needle results as squares of length and depth, from `longwatch needle` and from the asv suite alike."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from longwatch.results.params import is_number
from longwatch.results.records import Params, Point, Series, Status
from longwatch.results.scores import num_questions
from longwatch.results.store import Store
from longwatch.results.sweeps.groups import group_series

SUITES = ("needle", "needle_job")
# Where a square has both times, the later name counts.
_MEASURES = {
    "accuracy": "accuracy",
    "cold_time_to_first_token": "latency",
    "time_to_first_token": "latency",
    "peak_memory": "memory",
}


class Position(NamedTuple):
    """Where a square lies. Any mapping with these keys is a grid to `lengths_of` and `depths_of`."""

    context_length: int
    depth_percent: float | None  # None: the figure is the whole job's


class Square(NamedTuple):
    """`value` is None where the job failed. `base` is its value at a second commit, or in another test."""

    series: Series
    value: float | None
    base: float | None = None
    reason: str = ""
    has_base_failed: bool = False


Grid = dict[Position, Square]


@dataclass(frozen=True)
class NeedleTest:
    """The series that differ only in length and depth."""

    key: str
    settings: Params
    series: Sequence[Series]


class Accuracy(NamedTuple):
    """A whole grid's. `reliable_length` is the longest context up to which every needle was found."""

    mean: float | None
    num_squares: int
    num_failed_jobs: int
    reliable_length: int | None
    num_questions: int  # 0 without error bars


def lengths_of(grid: Iterable[Position]) -> list[int]:
    return sorted({position.context_length for position in grid})


def depths_of(grid: Iterable[Position]) -> list[float | None]:
    return sorted({position.depth_percent for position in grid}, key=lambda one: math.inf if one is None else one)


def overall_accuracy(grid: Grid) -> Accuracy:
    # A job's own figure is the mean of its depths, and would count them twice.
    squares = {position: one for position, one in grid.items() if position.depth_percent is not None} or grid
    scores = [square.value for square in squares.values() if square.value is not None]
    failed = lengths_of(position for position, square in squares.items() if square.value is None)
    missed = lengths_of(position for position, square in squares.items() if square.value != 1)
    reliable = [length for length in lengths_of(squares) if not missed or length < missed[0]]
    count = sum(num_questions(square.series) for square in squares.values() if square.value is not None)
    return Accuracy(fmean(scores) if scores else None, len(scores), len(failed), max(reliable, default=None), count)


def read_grids(test: NeedleTest, points: Mapping[int, Point]) -> dict[str, Grid]:
    """A grid for each of accuracy, latency and memory that was measured. The points are those of one commit."""
    grids: dict[str, Grid] = {measure: {} for measure in _MEASURES.values()}
    # Where a commit was measured with two versions of the workload, the newer wins.
    for series in sorted(test.series, key=lambda one: (list(_MEASURES).index(_locate(one)[0]), one.id)):
        if (point := points.get(series.id)) and point.status is not Status.SKIPPED:
            name, position = _locate(series)
            grids[_MEASURES[name]][position] = Square(series, point.value, reason=point.reason)
    return {measure: grid for measure, grid in grids.items() if grid}


def with_bases(grids: Mapping[str, Grid], base: NeedleTest, points: Mapping[int, Point]) -> dict[str, Grid]:
    """Each square beside the base's of the same place, metric and version: a cold time never meets a cached one."""
    found = {(*_locate(one), one.version): points[one.id] for one in base.series if one.id in points}

    def beside(square: Square) -> Square:
        point = found.get((*_locate(square.series), square.series.version))
        return square._replace(base=point.value, has_base_failed=point.status is Status.FAILED) if point else square

    return {measure: {position: beside(one) for position, one in grid.items()} for measure, grid in grids.items()}


def find_tests(store: Store) -> dict[str, NeedleTest]:
    """By key, the most recently stored first."""
    groups = group_series(filter(_is_needle, store.series.values()), _settings)
    newest = {key: max(store.runs_measuring(one.id for one in series), default=0) for key, series in groups.items()}
    return {
        key: NeedleTest(key, _settings(groups[key][0]), groups[key])
        for key in sorted(groups, key=lambda key: -newest[key])
    }


def _is_needle(series: Series) -> bool:
    coordinates = series.params.get("context_length"), series.params.get("depth_percent", 0)
    return series.suite in SUITES and all(map(is_number, coordinates)) and _locate(series)[0] in _MEASURES


def _locate(series: Series) -> tuple[str, Position]:
    """What the series measures, and where. The asv suite has a cell a length, and names a metric for each depth."""
    match = re.fullmatch(r"accuracy_at_depth_([0-9]{1,3})", series.name)
    depth = int(match[1]) if match else series.params.get("depth_percent")
    return "accuracy" if match else series.name, Position(series.params["context_length"], depth)


def _settings(series: Series) -> Params:
    return {name: value for name, value in series.params.items() if name not in Position._fields}
