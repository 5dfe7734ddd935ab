"""Prints what runs measured: a table for each suite, with a row for each cell."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from longwatch.results.params import differences, varied_names
from longwatch.results.records import Cell, Kind, Params, Point, Run, Series, Status, by_series
from longwatch.results.settings import UNJUDGED_KINDS
from longwatch.results.store import Store, to_point
from longwatch.results.text import one_line, plain_table, reason_summary
from longwatch.results.units import format_metric, format_value
from longwatch.results.wording import Captions, commit_label, describe, joined, title

_LENGTH = "context_length"
_DISTURBED = "*"

Points = Mapping[Series, Point]


def render_runs(store: Store, runs: Sequence[Run]) -> str:
    return "\n\n".join(_render_run(run, read_points(store, [run])) for run in runs)


def read_points(store: Store, runs: Sequence[Run]) -> Points:
    """Of runs of one commit, without the phases and the probe."""
    found = by_series(store.observations(run_ids=[run.id for run in runs]))
    points = {store.series[one]: to_point(runs[0].commit, observations) for one, observations in found.items()}
    return {series: point for series, point in points.items() if series.kind not in UNJUDGED_KINDS}


def cell_names(series: Collection[Series]) -> dict[Cell, str]:
    """What tells each cell from the others. The suite that has most of our own cells goes without saying."""
    counts = Counter(one.suite for one in series if one.suite and _LENGTH in one.params)
    usual = max(counts, key=counts.__getitem__, default="")
    return {
        cell: joined(cell.suite if cell.suite != usual or not text else "", text)
        for cell, text in configurations(series).items()
    }


def configurations(series: Collection[Series]) -> dict[Cell, str]:
    """Without the settings that a whole suite shares, and with a model only where it is not the first cell's."""
    captions, suites = Captions(series), defaultdict(list)
    for cell, suite in {one.cell: one.suite for one in series}.items():
        suites[suite].append(cell)
    model = next((one.params["model"] for one in series if "model" in one.params), None)
    names: dict[Cell, str] = {}
    for suite, cells in suites.items():
        unsaid = {**_shared(cells), "model": model} if suite else {}  # ordinary asv benchmarks have no suite
        names |= {cell: captions.of_cell(Cell(suite, differences(cell.params, unsaid))) for cell in cells}
    return names


def _shared(cells: Collection[Cell]) -> Params:
    """But for the length, which every row says."""
    said = {_LENGTH, *varied_names(cell.params for cell in cells)}
    return {name: value for name, value in next(iter(cells)).params.items() if name not in said}


def _render_run(run: Run, points: Points) -> str:
    # Ordinary asv benchmarks have one figure each, and share a table.
    suites: dict[str, dict[Series, Point]] = defaultdict(dict)
    for series, point in points.items():
        suites[series.suite if series.name else ""][series] = point
    lines = [one_line(commit_label(run.commit)), one_line(f"Measured on {joined(run.machine.name, run.environment)}")]
    for suite, own in suites.items():
        lines += ["", *(_suite_table(suite, own) if suite else _benchmark_table(own)), *_troubles(own)]
    return "\n".join(lines)


def _suite_table(suite: str, points: Points) -> list[str]:
    # Counts and checks are for `compare`; a reader wants the times and sizes.
    shown = [one for one in points if one.kind is not Kind.CHECK and one.unit != "count"] or list(points)
    figures: dict[Cell, dict[str, str]] = defaultdict(dict)
    for series in shown:
        figures[series.cell][title(series.name)] = _figure(series, points[series])
    header, names = list(dict.fromkeys(name for row in figures.values() for name in row)), configurations(shown)
    cells = sorted(figures, key=lambda cell: cell.params.get(_LENGTH, 0))
    rows = [[names[cell], *(figures[cell].get(name, "") for name in header)] for cell in cells]
    model = {name: value for name, value in shown[0].params.items() if name == "model"}  # rows name any other
    heading = joined(title(suite), describe({**model, **_shared(cells)}))
    return [one_line(heading), *plain_table(["Configuration", *header], rows, "  ")]


def _benchmark_table(points: Points) -> list[str]:
    rows = [[series.benchmark, describe(series.params), _figure(series, point)] for series, point in points.items()]
    return plain_table(["Benchmark", "Configuration", "Result"], rows, "  ")


def _figure(series: Series, point: Point) -> str:
    if point.status is not Status.OK:
        return point.status
    return format_value(point.value, series.unit) + _DISTURBED * point.is_disturbed


def _troubles(points: Points) -> list[str]:
    """A cell is named as --bench finds it."""
    lines: dict[Cell | None, str] = {}
    for series, point in points.items():
        if point.status is not Status.OK:
            lines.setdefault(series.cell, f"{point.status} {format_metric(series)}: {reason_summary(point.reason)}")
    if any(point.is_disturbed for point in points.values()):
        lines[None] = f"{_DISTURBED} The machine was busy with other work, so this time may be too long."
    return [f"  {one_line(text)}" for text in lines.values()]
