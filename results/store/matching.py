"""Keeps a series whole when its unit or its parameters are spelled in another way. The first spelling stays."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, Row, select

from longwatch.results.encoding import from_json, pack_samples, to_json, unpack_samples
from longwatch.results.records import Measurement, Metric, Series, canonical_json
from longwatch.results.spelling import param_meaning, scaled, without_prefixes
from longwatch.results.store import schema

_SERIES = select(schema.series).order_by(schema.series.c.id)


def meaning(metric: Metric) -> str:
    """What `Metric.key` would be if spelling did not count."""
    params = {name: param_meaning(value) for name, value in metric.params.items()}
    return canonical_json([metric.benchmark, params, metric.version, without_prefixes(metric.unit)[0]])


def factor_between(unit: str, other: str) -> Fraction:
    return without_prefixes(unit)[1] / without_prefixes(other)[1]


def converted(measurement: Measurement, factor: Fraction) -> Measurement:
    value, samples = measurement.value, tuple(scaled(sample, factor) for sample in measurement.samples)
    return measurement._replace(value=value and scaled(value, factor), samples=samples)


class Spellings:
    """The series of one project, machine and environment."""

    def __init__(self, connection: Connection, project_id: int, machine_id: int, environment: str) -> None:
        query = _SERIES.filter_by(project_id=project_id, machine_id=machine_id, environment=environment)
        self._rows = {row.key: row for row in connection.execute(query)}

    def stored_as(self, metric: Metric, other_cells: Iterable[Measurement]) -> Metric:
        """`other_cells` were measured beside it. Where a tool ran both 1 and "1", they are two cells."""
        if metric.key in self._rows:
            return metric
        first = self._first.setdefault(meaning(metric), metric)
        if first.key == metric.key:
            return metric
        if first.param_set != metric.param_set and any(one.metric.key == first.key for one in other_cells):
            return metric
        return replace(metric, params=first.params, unit=first.unit)

    @cached_property
    def _first(self) -> dict[str, Metric]:
        return {meaning(metric): metric for metric in map(_metric, reversed(self._rows.values()))}


def counterparts(theirs: Iterable[Series], ours: Iterable[Series]) -> dict[int, Series]:
    """For the ids of another database's series, those that took their measurements here."""
    found: dict[tuple[str, str, str], Series] = {}
    for one in ours:
        for key in (one.key, meaning(one)):
            found.setdefault((one.machine.fingerprint, one.environment, key), one)
    return {
        one.id: match
        for one in theirs
        for key in (meaning(one), one.key)  # the same spelling wins
        if (match := found.get((one.machine.fingerprint, one.environment, key)))
    }


def join_split_series(connection: Connection) -> None:
    """For format 0001, which made a series of each spelling."""
    alike = defaultdict(list)
    for row in connection.execute(_SERIES):
        alike[row.project_id, row.machine_id, row.environment, meaning(_metric(row))].append(row)
    measurements, runs = schema.measurements, schema.runs
    for first, *later in alike.values():
        for row in later:
            # asv's folder knows only today's unit, so its older results may have been stored under both.
            sources = select(runs.c.source).join(measurements).where(measurements.c.series_id == row.id)
            if "asv" not in connection.scalars(sources.distinct()).all():
                _move(connection, row, first)


def _move(connection: Connection, old: Row[Any], new: Row[Any]) -> None:
    measurements, series, triage = schema.measurements, schema.series, schema.triage
    factor = factor_between(old.unit, new.unit)
    for row in connection.execute(measurements.select().filter_by(series_id=old.id)).all():
        one = converted(Measurement(_metric(new), row.value, unpack_samples(row.samples)), factor)
        values = {"series_id": new.id, "value": one.value, "samples": pack_samples(one.samples)}
        connection.execute(measurements.update().filter_by(id=row.id).values(values))
    for row in connection.execute(triage.select()).all():
        if old.id in (ids := set(from_json(row.series_ids))):
            moved = to_json(sorted(ids - {old.id} | {new.id}))
            connection.execute(triage.update().filter_by(id=row.id).values(series_ids=moved))
    connection.execute(series.update().filter_by(id=new.id).values(revision=series.c.revision + old.revision))
    connection.execute(series.delete().filter_by(id=old.id))


def _metric(row: Row[Any]) -> Metric:
    return Metric(row.benchmark, from_json(row.params), row.unit, version=row.version)
