"""What `longwatch export` writes, as JSON Lines or CSV. Only the columns of `REQUIRED` have to be there."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

from longwatch.results.export import unguard_formula
from longwatch.results.importers.context import Context, Piece, gather
from longwatch.results.importers.documents import parse_json
from longwatch.results.importers.fields import (
    Fields,
    as_choice,
    as_date,
    as_flag,
    as_list,
    as_number,
    as_numbers,
    as_object,
    as_stored_object,
    as_text,
    get_text,
    wrong,
)
from longwatch.results.importers.meaning import meaning_of
from longwatch.results.importers.source import Source
from longwatch.results.importers.table import Table
from longwatch.results.records import Cell, Commit, Kind, Machine, Measurement, Metric, Run, RunStatus, Status

NAME = "longwatch export"
REQUIRED = ("commit", "benchmark", "value", "unit")
_RUN_FIELDS = ("project", "commit", "machine", "environment", "fingerprint", "run")
_METRIC_FIELDS = ("benchmark", "unit", "version", "params", "kind", "higher_is_better", "suite", "name")


def recognises(record: Fields) -> bool:
    return "commit" in record and "benchmark" in record


def recognises_header(columns: Collection[str]) -> bool:
    return all(name in columns for name in (*REQUIRED, "params", "status", "samples"))


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    runs: dict[Any, Run] = {}

    def rows() -> Iterator[tuple[Any, Measurement]]:
        metrics: dict[Any, Metric] = {}
        for record in records:
            get = record.get
            run_key = (get("project"), get("commit"), get("machine"), get("environment"), get("run"))
            # Parameters by their `repr`, since 1, 1.0 and True are equal, and a list has no hash.
            metric_key = (get("benchmark"), get("unit"), get("version"), repr(get("params")))
            try:
                run, metric = runs.get(run_key), metrics.get(metric_key)
            except TypeError:
                run = metric = None  # A field is a list or an object. Its check names it.
            if run is None or get("run_info"):
                runs[run_key] = _run(record, context)
            if metric is None:
                metric = metrics[metric_key] = _metric(record, context)
            value, samples = get("value"), as_numbers(get("samples"), "samples")
            if type(value) is float and get("status") == "ok" and not get("reason") and not get("details"):
                yield run_key, Measurement(metric, value, samples)
            else:
                yield run_key, _measurement(metric, samples, record)

    return gather(rows(), runs.__getitem__)


def read_table(table: Table, source: Source, context: Context) -> Iterator[Piece]:
    runs: dict[Any, Run] = {}

    def picker(*names: str) -> Any:
        # A column that the table lacks is read from an empty field, added to the end of each row.
        return itemgetter(*(table.columns.index(name) if name in table.columns else -1 for name in names))

    def rows() -> Iterator[tuple[Any, Measurement]]:
        metrics: dict[Any, Metric] = {}
        read_value = table.numbers("value", context.options.decimal_mark).read
        run_fields, metric_fields = picker(*_RUN_FIELDS), picker(*_METRIC_FIELDS)
        own_fields = picker("value", "status", "samples", "reason", "details", "run_info")
        for row in table.rows():
            row.append("")
            run_key, metric_key = run_fields(row), metric_fields(row)
            text, status, samples_text, reason, details, run_info = own_fields(row)
            if run_info or run_key not in runs:
                runs[run_key] = _run(_decode(table.columns, row), context)
            if metric_key not in metrics:
                metrics[metric_key] = _metric(_decode(table.columns, row), context)
            samples = () if samples_text in ("", "[]") else as_numbers(parse_json(samples_text, "samples"), "samples")
            value = read_value(text)
            if status == "ok" and not reason and not details:
                yield run_key, Measurement(metrics[metric_key], value, samples)
            else:
                yield (
                    run_key,
                    _measurement(metrics[metric_key], samples, _decode(table.columns, row) | {"value": value}),
                )

    return gather(rows(), runs.__getitem__)


def _decode(columns: list[str], row: list[str]) -> Fields:
    record: Fields = {name: unguard_formula(text) for name, text in zip(columns, row, strict=False) if text}
    return record | {
        name: parse_json(record[name], name) for name in ("params", "details", "run_info") if name in record
    }


def _measurement(metric: Metric, samples: tuple[float, ...], record: Fields) -> Measurement:
    value, reason = record.get("value"), record.get("reason") or ""
    if not isinstance(reason, str):
        raise wrong("reason", "text", reason)
    if "value" not in record and not samples and record.get("status") in (None, "ok"):
        raise wrong("value", "a number or null", None)
    return Measurement(
        metric,
        None if value is None else as_number(value, "value"),
        samples,
        as_choice(record.get("status") or "ok", "status", Status),
        reason,
        as_stored_object(record.get("details"), "details") or None,
    )


def _metric(record: Fields, context: Context) -> Metric:
    unit = get_text(record, "unit", "")
    kind, higher_is_better = meaning_of(unit)
    direction = record.get("higher_is_better")
    return Metric(
        get_text(record, "benchmark"),
        context.params(record.get("params")),
        unit,
        as_choice(record.get("kind") or kind, "kind", Kind),
        higher_is_better if direction is None else as_flag(direction, "higher_is_better"),
        *(get_text(record, name, "") for name in ("version", "suite", "name")),
    )


def _run(record: Fields, context: Context) -> Run:
    info = as_stored_object(record.get("run_info"), "run_info")
    label, date = get_text(record, "commit"), as_date(record.get("date"), "date")
    key, fingerprint = get_text(record, "run", ""), get_text(record, "fingerprint", "")
    machine = context.machine(get_text(record, "machine", ""))
    run = context.run(
        get_text(info, "source", "import"),
        replace(
            Commit(label, date) if key else context.commit(label, date),
            subject=str(info.get("subject") or ""),
            parents=tuple(as_text(parent, "parents") for parent in as_list(info.get("parents"), "parents")),
            url=_web_address(get_text(info, "url", "")),
        ),
        Machine(fingerprint, machine.name, as_object(info.get("hardware"), "hardware")) if fingerprint else machine,
        environment=get_text(record, "environment", ""),
        status=_ended(as_choice(info.get("status") or RunStatus.COMPLETE, "status", RunStatus)),
        packages={name: str(version) for name, version in as_object(info.get("packages"), "packages").items()},
        planned=tuple(_cell(entry) for entry in as_list(info.get("planned"), "planned")),
        details=as_object(info.get("details"), "details"),
        **{name: get_text(info, name, "") for name in ("batch", "host", "profile", "jobs", "shard")},
        **{name: as_flag(info.get(name, False), name) for name in ("dirty", "working_tree")},
        **{name: as_date(info.get(name), name) for name in ("started_at", "finished_at")},
    )
    project = context.options.project or get_text(record, "project", context.project)
    return replace(run, project=project, key=key or run.key)


def _ended(status: RunStatus) -> RunStatus:
    """What a file holds of a run that was still going is all that will come of it here."""
    return RunStatus.INCOMPLETE if status is RunStatus.RUNNING else status


def _web_address(url: str) -> str:
    """The dashboard makes a link of it, so a file must not be able to supply a script."""
    return url if url.startswith(("https://", "http://")) else ""


def _cell(entry: Any) -> Cell:
    if not isinstance(entry, list) or len(entry) != 2:
        raise wrong("planned", "a list of [suite, params] pairs", entry)
    return Cell(as_text(entry[0], "planned"), as_object(entry[1], "planned"))
