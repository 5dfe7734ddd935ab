"""The series that History draws beside the chosen one, and their tables."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from longwatch.dashboard.figures import style
from longwatch.dashboard.figures.history import Line
from longwatch.dashboard.figures.palette import NUM_COLOURS, Look
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import ORIGIN_COLUMNS, Column, Entry, Row, Table, series_entries
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, cells, tables
from longwatch.results.detect import Level
from longwatch.results.params import is_number, told_apart
from longwatch.results.records import Commit, Point, Series, ratio_of
from longwatch.results.sweeps.curves import FEATURES
from longwatch.results.sweeps.groups import machine_labels
from longwatch.results.sweeps.history import MACHINE, find_siblings, other_versions, traits_of
from longwatch.results.units import format_ratio, format_value
from longwatch.results.wording import describe, title

_OTHER_WORKLOAD = Look(style.NEUTRAL, "circle-open")
_POINT_NAMES = ("commit", "date", "subject", "status", "value", "unit", "reason", "benchmark", "params")


@dataclass(frozen=True)
class Overlay:
    """`members` are the chosen `series` and those that differ from it only in `trait`, or else in their workload.

    Their order is the same whichever of them is chosen.
    """

    series: Series
    trait: str
    members: Sequence[Series]

    @property
    def drawn(self) -> list[Series]:
        if not self.trait:
            return list(self.members)
        first = list(self.members[:NUM_COLOURS])
        return first if self.series in first else [*first[:-1], self.series]


def choose_overlay(snapshot: Snapshot, view: View, series: Series) -> Overlay:
    trait = view.get("overlay")
    if not (siblings := trait and find_siblings(snapshot.store, series).get(trait)):
        return Overlay(series, "", [series, *other_versions(snapshot.store, series)])

    def rank(one: Series) -> tuple[float, int]:
        return value if is_number(value := one.params.get(trait)) else 0, one.id

    return Overlay(series, trait, sorted([series, *siblings], key=rank))


def trait_title(trait: str) -> str:
    return "Machine" if trait == MACHINE else title(trait)


def overlay_lines(snapshot: Snapshot, overlay: Overlay, levels: Sequence[Level]) -> list[Line]:
    """`levels` are those of the chosen series."""
    series, drawn = overlay.series, overlay.drawn
    if overlay.trait:
        labels = _labels(snapshot, overlay)
        looks = snapshot.palette.looks({overlay.trait: traits_of(one)[overlay.trait]} for one in drawn)
    else:
        labels = {one.id: "Measured" if one == series else "Other workload" for one in drawn}
        features = {name: series.params[name] for name in FEATURES if name in series.params}
        looks = snapshot.palette.looks([features]) + [_OTHER_WORKLOAD] * (len(drawn) - 1)
    return [
        Line(labels[one.id], one.id, points, look, levels if one == series else ())
        for one, look in zip(drawn, looks, strict=True)
        if (points := snapshot.history(one.id))
    ]


def overlay_section(snapshot: Snapshot, view: View, overlay: Overlay, commit: Commit) -> list[Node]:
    """Each series at one commit, against the chosen one."""
    if not overlay.trait:
        return []
    labels, points, unit = _labels(snapshot, overlay), snapshot.points_at(commit.hash), overlay.series.unit
    rows = [
        {
            "series": Entry(labels[one.id], href=view.changed(series=one.id)),
            "value": point_entry(points[one.id], unit) if one.id in points else cells.NOT_MEASURED,
            "ratio": _ratio_entry(points.get(overlay.series.id), points.get(one.id)),
        }
        for one in overlay.members
    ]
    columns = [
        Column("series", trait_title(overlay.trait)),
        Column("value", f"At {commit.short}", numeric=True),
        Column("ratio", f"Against {labels[overlay.series.id]}", numeric=True),
    ]
    note = None
    if rest := [labels[one.id] for one in overlay.members if one not in overlay.drawn]:
        note = f"The chart holds {NUM_COLOURS} of these {len(rows)} series, and leaves out {cells.listed(rest)}."
        note += " Choose one to draw it."
    return [blocks.card(tables.plain_table(Table(columns, rows)), title="The overlaid series", note=note)]


def points_table(snapshot: Snapshot, overlay: Overlay, commits: Collection[Commit]) -> Table:
    """Every member's points at these commits. In an overlay, `ratio` is to the chosen series."""
    chosen = {point.commit: point for point in snapshot.history(overlay.series.id)}

    def row(series: Series, point: Point) -> Row:
        return series_entries(series, snapshot.captions) | {
            "commit": Entry(point.commit.hash),
            "date": Entry(point.commit.date.isoformat() if point.commit.date else None),
            "subject": Entry(point.commit.subject),
            "status": Entry(point.status),
            "value": point_entry(point, series.unit),
            "reason": Entry(point.reason),
            "ratio": _ratio_entry(chosen.get(point.commit), point),
        }

    points = ((one, point) for one in overlay.members for point in snapshot.history(one.id))
    rows = [row(one, point) for one, point in points if point.commit in commits]
    return Table([*map(Column, _POINT_NAMES), *ORIGIN_COLUMNS, *([Column("ratio")] if overlay.trait else [])], rows)


def point_entry(point: Point, unit: str) -> Entry:
    if point.value is None:
        return Entry(None, point.status.capitalize(), tone=blocks.tone_of(point.status))
    return Entry(point.value, format_value(point.value, unit))


def _ratio_entry(base: Point | None, point: Point | None) -> Entry:
    if base is None or point is None or base.value is None or point.value is None:
        return Entry(None)
    return Entry(ratio := ratio_of(base.value, point.value), format_ratio(ratio))


def _labels(snapshot: Snapshot, overlay: Overlay) -> dict[int, str]:
    if (trait := overlay.trait) == MACHINE:
        machines = machine_labels(snapshot.store)
        return {one.id: machines[one.id] for one in overlay.members}
    words = {one.id: describe({trait: one.params[trait]}) for one in overlay.members}
    traits = {one.id: {trait: repr(one.params[trait]), "workload": one.version} for one in overlay.members}
    return told_apart(words, traits)
