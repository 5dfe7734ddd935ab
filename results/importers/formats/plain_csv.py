"""A table of commit, benchmark, value and unit, with a few optional columns."""

from collections.abc import Collection, Iterator
from typing import Any
from unicodedata import normalize

from longwatch.results.importers.context import Context, Piece, drain, in_batches
from longwatch.results.importers.documents import parse_json
from longwatch.results.importers.fields import Fields, as_type, get_choice, get_date, get_text
from longwatch.results.importers.formats.own_export import REQUIRED, read_metric
from longwatch.results.importers.source import BrokenFile, Source
from longwatch.results.importers.table import Table
from longwatch.results.records import Measurement, Metric, Run, Status
from longwatch.results.spelling import ambiguity, param_value, to_base_unit

_RUN_COLUMNS = ("commit", "machine", "environment")
_METRIC_COLUMNS = ("benchmark", "unit", "params", "kind", "higher_is_better", "version")
_OTHER_COLUMNS = ("value", "date", "status", "reason")
_PARAM = "param:"


def recognises_header(columns: Collection[str]) -> bool:
    """Any two will do, so that a table which lacks a column is told which."""
    return sum(name in columns for name in REQUIRED) >= 2


def read_table(table: Table, source: Source, context: Context) -> Iterator[Piece]:
    columns = table.columns
    missing = [name for name in REQUIRED if name not in columns and not (name == "commit" and context.options.commit)]
    if missing:
        hint = ", or pass --commit" if missing == ["commit"] else ""
        raise BrokenFile(f"the header has no column named {' or '.join(missing)}; add it{hint}")
    param_names = {name: name.removeprefix(_PARAM).strip("_") for name in columns if name.startswith(_PARAM)}
    known = (*_RUN_COLUMNS, *_METRIC_COLUMNS, *_OTHER_COLUMNS, *param_names, "")
    if ignored := [name for name in columns if name not in known]:
        source.notes.append(f"ignored {', '.join(ignored)}; a column that tells series apart must be named param:NAME")
    runs: dict[Any, Piece] = {}
    metrics: dict[Any, tuple[Metric, int, int]] = {}
    read_value, value_index = table.numbers("value", context.options.decimal_mark).read, columns.index("value")
    run_fields, metric_fields = table.picker(*_RUN_COLUMNS), table.picker(*_METRIC_COLUMNS, *param_names)
    status_index = columns.index("status") if "status" in columns else None
    date_index = columns.index("date") if "date" in columns else None
    for rows in in_batches(table.rows()):
        for row in rows:
            piece, known_metric = runs.get(run_fields(row)), metrics.get(metric_fields(row))
            if piece is None or (date_index is not None and piece[0].commit.date is None and row[date_index]):
                piece = runs[run_fields(row)] = (_run(_record(columns, row), context), piece[1] if piece else [])
            if known_metric is None:
                known_metric = metrics[metric_fields(row)] = _metric(
                    _record(columns, row), param_names, source, context
                )
            metric, multiplier, divisor = known_metric
            value = read_value(row[value_index])
            value = value and value * multiplier / divisor
            if status_index is None or row[status_index] == "ok":
                piece[1].append(Measurement(metric, value))
            else:
                record = _record(columns, row)
                status = get_choice(record, "status", Status.OK)
                piece[1].append(Measurement(metric, value, (), status, record.get("reason", "")))
        yield from drain(runs.values())


def _record(columns: list[str], row: list[str]) -> Fields:
    """Text that looks the same is the same, so that a stray kind of space or accent does not split a series."""
    return {name: " ".join(normalize("NFC", text).split()) for name, text in zip(columns, row, strict=True)}


def _run(record: Fields, context: Context) -> Run:
    commit = context.commit(get_text(record, "commit", ""), get_date(record, "date"))
    machine = context.machine(get_text(record, "machine", ""))
    return context.run("csv", commit, machine, environment=get_text(record, "environment", ""))


def _metric(record: Fields, param_names: dict[str, str], source: Source, context: Context) -> tuple[Metric, int, int]:
    unit, multiplier, divisor = to_base_unit(get_text(record, "unit", ""))
    params = as_type(parse_json(record.get("params") or "{}", "params"), "params", dict)
    params |= {name: param_value(record[column]) for column, name in param_names.items() if record[column]}
    for column in param_names:
        if (note := ambiguity(column, record[column])) and note not in source.notes:
            source.notes.append(note)
    fields = {name: record.get(name) for name in _METRIC_COLUMNS}
    fields |= {"unit": unit, "params": params, "higher_is_better": record.get("higher_is_better") or None}
    return read_metric(fields, context), multiplier, divisor
