"""Turns records into rows within one transaction, fast enough for millions of measurements."""

import time
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from sqlalchemy import Connection, Table, bindparam, select, text

from longwatch.results.encoding import pack_samples, storable, to_epoch, to_json
from longwatch.results.records import (
    Cell,
    Commit,
    Machine,
    Measurement,
    Metric,
    Run,
    RunStatus,
    Status,
    is_disturbed,
)
from longwatch.results.store import schema
from longwatch.results.store.matching import Spellings, converted, factor_between

_COLUMNS = ("run_id", "series_id", "status", "value", "samples", "reason", "details", "disturbed")
_ROWS_PER_STATEMENT = 100
_FIELDS_PER_FLUSH = 20_000 * len(_COLUMNS)

# A source that knows less about a commit, such as a shallow clone, erases nothing. Git's date outranks a file's.
_MERGE_COMMIT = text("""
    INSERT INTO commits (project_id, hash, subject, parents, url, date, recorded_at)
    VALUES (:project_id, :hash, :subject, :parents, :url, :date, :recorded_at)
    ON CONFLICT (project_id, hash) DO UPDATE SET
        subject = COALESCE(NULLIF(excluded.subject, ''), commits.subject),
        parents = COALESCE(NULLIF(excluded.parents, ''), commits.parents),
        url = COALESCE(NULLIF(excluded.url, ''), commits.url),
        date = COALESCE(CASE WHEN excluded.parents <> '' THEN excluded.date END, commits.date, excluded.date)
""")
_FIND_COMMIT = text("SELECT id FROM commits WHERE project_id = :project_id AND hash = :hash")
_FIND_RUN = text("SELECT id FROM runs WHERE project_id = :project_id AND key = :key")


class Ingest:
    """Call `finish` after the last `add`. With `skip_known`, what a run already holds is not added again."""

    def __init__(self, connection: Connection, *, skip_known: bool = False, any_spelling: bool = False) -> None:
        self.num_added = 0
        self.num_known = 0
        self._connection = connection
        self._mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
        self._skip_known = skip_known
        self._any_spelling = any_spelling
        self._project_ids: dict[str, int] = {}
        self._machine_ids: dict[Machine, int] = {}
        self._run_ids: dict[tuple[str, str], int] = {}
        self._series_ids: dict[tuple[int, int, str], dict[str, int]] = {}
        self._spellings: dict[tuple[int, int, str], Spellings] = {}
        self._factors: dict[tuple[int, str], Fraction] = {}  # From a metric's unit to that of its series.
        self._known: dict[int, Counter[int]] = {}
        self._pending: list[Any] = []  # The fields of rows, one row after another.
        self._changed_series: set[int] = set()

    def add(self, run: Run, measurements: Iterable[Measurement]) -> None:
        run_id = self.run_id(run)
        scope = (self.project_id(run.project), self._machine_id(run.machine), run.environment)
        series_ids = self._series_ids.setdefault(scope, {})
        known, pending, ok, no_samples = self._known.get(run_id), self._pending, Status.OK, pack_samples(())
        measurements, factors = list(measurements), self._factors
        for measurement in measurements:
            metric, value, samples, status, reason, details = measurement
            series_id = series_ids.get(metric.key)
            if series_id is None:
                # A table's rows are typed one by one, so there two spellings in one run are still one cell.
                other_cells = () if run.source == "csv" else measurements
                series_id = series_ids[metric.key] = self._series_id(scope, metric, other_cells)
            if factors and (factor := factors.get((series_id, metric.key))):
                # An asv folder gives today's unit to its older files too, whose values are stored already.
                is_known = known and run.source == "asv" and _digest(series_id, *_fields(measurement)[:3]) in known
                metric, value, samples, *_ = measurement = measurement if is_known else converted(measurement, factor)
            # The usual case is spelled out because it is most of an import's time.
            if status is ok and value is not None and 0 < value < 1e308 and not reason and not details:
                packed = pack_samples(samples) if samples else no_samples
                row: tuple[Any, ...] = (run_id, series_id, "ok", value, packed, "", "", False)
            else:
                row = (run_id, series_id, *_fields(measurement), is_disturbed(details))
            if known and _take(known, _digest(*row[1:5])):
                self.num_known += 1
                continue
            pending += row
            if len(pending) >= _FIELDS_PER_FLUSH:
                self._flush()
        if known is not None and not known:
            del self._known[run_id]

    def finish(self) -> None:
        self._flush()
        if self._changed_series:
            table = schema.series
            bump = table.update().where(table.c.id == bindparam("changed")).values(revision=table.c.revision + 1)
            self._connection.execute(bump, [{"changed": one} for one in sorted(self._changed_series)])

    def project_id(self, name: str) -> int:
        if name not in self._project_ids:
            self._project_ids[name] = self._put(schema.projects, {"name": name}, {}, {})
        return self._project_ids[name]

    def add_commits(self, project: str, commits: Iterable[Commit]) -> None:
        if rows := [self._commit_row(project, commit) for commit in commits]:
            self._connection.execute(_MERGE_COMMIT, rows)

    def run_id(self, run: Run) -> int:
        if (run.project, run.key) not in self._run_ids:
            identity = {"project_id": self.project_id(run.project), "key": storable(run.key)}
            run_id = self._connection.scalar(_FIND_RUN, identity)
            if run_id is None:
                run_id = self._put(schema.runs, identity, {}, self._run_row(run))
            elif self._skip_known:
                self._resume_import(run_id, run)
            self._run_ids[run.project, run.key] = run_id
        return self._run_ids[run.project, run.key]

    def _commit_row(self, project: str, commit: Commit) -> dict[str, Any]:
        texts = {"hash": commit.hash, "subject": commit.subject, "parents": " ".join(commit.parents), "url": commit.url}
        times = {"date": to_epoch(commit.date), "recorded_at": time.time()}
        return {"project_id": self.project_id(project), **{name: storable(one) for name, one in texts.items()}, **times}

    def _run_row(self, run: Run) -> dict[str, Any]:
        commit = self._commit_row(run.project, run.commit)
        self._connection.execute(_MERGE_COMMIT, commit)
        as_they_are = {name: value for name, value in vars(run).items() if name in schema.runs.c and name != "id"}
        return as_they_are | {
            "commit_id": self._connection.scalar(_FIND_COMMIT, commit),
            "machine_id": self._machine_id(run.machine),
            "started_at": to_epoch(run.started_at),
            "finished_at": to_epoch(run.finished_at),
            "updated_at": time.time(),
            "packages": to_json(dict(run.packages)),
            "details": to_json(dict(run.details)),
            "planned": cells_json(run.planned),
        }

    def _resume_import(self, run_id: int, run: Run) -> None:
        columns, runs = schema.measurements.c, schema.runs
        stored = select(columns.series_id, columns.status, columns.value, columns.samples)
        rows = self._connection.execute(stored.where(columns.run_id == run_id))
        self._known[run_id] = Counter(_digest(*row) for row in rows)
        if run.status is not RunStatus.RUNNING:
            unfinished = runs.update().where(runs.c.id == run_id, runs.c.status != RunStatus.COMPLETE)
            self._connection.execute(unfinished.values(status=run.status, finished_at=to_epoch(run.finished_at)))

    def _machine_id(self, machine: Machine) -> int:
        if machine not in self._machine_ids:
            self._machine_ids[machine] = self._put(
                schema.machines,
                {"fingerprint": machine.fingerprint},
                {"name": machine.name},
                {"hardware": to_json(dict(machine.hardware))},
            )
        return self._machine_ids[machine]

    def _series_id(self, scope: tuple[int, int, str], given: Metric, other_cells: Iterable[Measurement]) -> int:
        metric = given
        if self._any_spelling:
            if scope not in self._spellings:
                self._spellings[scope] = Spellings(self._connection, *scope)
            metric = self._spellings[scope].stored_as(given, other_cells)
        identity = dict(zip(("project_id", "machine_id", "environment", "key"), (*scope, metric.key), strict=True))
        description = {name: getattr(metric, name) for name in ("kind", "higher_is_better", "suite", "name")}
        fixed = {name: getattr(metric, name) for name in ("benchmark", "version", "unit")}
        fixed |= {"params": to_json(dict(metric.params)), "revision": 0}
        series_id = self._put(schema.series, identity, description, fixed)
        if metric is not given and (factor := factor_between(given.unit, metric.unit)) != 1:
            self._factors[series_id, given.key] = factor
        return series_id

    def _put(self, table: Table, identity: dict[str, Any], latest: dict[str, Any], first: dict[str, Any]) -> int:
        """The id of the row with this identity. `latest` is always written, and `first` only to a new row."""
        # No upsert, which on PostgreSQL uses up an id each time. The writers' lock keeps the two steps together.
        where = " AND ".join(f"{name} = {self._mark}" for name in identity)
        if latest:
            changes = ", ".join(f"{name} = {self._mark}" for name in latest)
            find = f"UPDATE {table.name} SET {changes} WHERE {where} RETURNING id"
        else:
            find = f"SELECT id FROM {table.name} WHERE {where}"
        row = identity | latest | first
        insert = f"{self._insert_sql(table, row)} RETURNING id"
        return self._id(find, [*latest.values(), *identity.values()]) or self._id(insert, row.values())

    def _id(self, sql: str, values: Iterable[Any]) -> int:
        """0 if there is no such row. Plain SQL, since a large import has thousands, and compiling each is slow."""
        stored = tuple(storable(value) if isinstance(value, str) else value for value in values)
        return self._connection.exec_driver_sql(sql, stored).scalar() or 0

    def _insert_sql(self, table: Table, columns: Iterable[str], num_rows: int = 1) -> str:
        row = f"({', '.join(self._mark for _ in columns)})"
        return f"INSERT INTO {table.name} ({', '.join(columns)}) VALUES {', '.join([row] * num_rows)}"

    def _flush(self) -> None:
        pending, width = self._pending, len(_COLUMNS)
        self._changed_series.update(pending[_COLUMNS.index("series_id") :: width])
        self.num_added += len(pending) // width
        # Many rows a statement where there are that many, which saves a fifth of the driver's time.
        for num_rows in (_ROWS_PER_STATEMENT, 1):
            size = num_rows * width
            batches = [tuple(pending[start : start + size]) for start in range(0, len(pending) - size + 1, size)]
            if batches:
                self._connection.exec_driver_sql(self._insert_sql(schema.measurements, _COLUMNS, num_rows), batches)
                del pending[: len(batches) * size]


def cells_json(cells: Iterable[Cell]) -> str:
    return to_json([[cell.suite, dict(cell.params)] for cell in cells])


def _fields(measurement: Measurement) -> tuple[Any, ...]:
    _, value, samples, status, reason, details = measurement.checked()
    return str(status), value, pack_samples(samples), storable(reason), to_json(dict(details)) if details else ""


def _digest(series_id: int, status: str, value: float | None, samples: bytes) -> int:
    # A hash in place of the row keeps a repeated import of millions of rows within memory.
    # The last digits do not count, since a way through another database's unit may have changed them.
    return hash((series_id, status, value is None or f"{value + 0.0:.12g}", len(samples)))


def _take(counts: Counter[int], key: int) -> bool:
    count = counts.pop(key, 0)
    if count > 1:
        counts[key] = count - 1
    return count > 0
