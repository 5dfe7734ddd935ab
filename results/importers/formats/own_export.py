"""What `longwatch export` writes, as JSON Lines or CSV. Only the columns of `REQUIRED` have to be there."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import msgspec

from longwatch.results.exchange.export import unguard_formula
from longwatch.results.history.main_branch import MainBranch
from longwatch.results.importers.context import Context, Piece, drain, in_batches
from longwatch.results.importers.documents import parse_json, parse_samples
from longwatch.results.importers.fields import (
    Fields,
    as_samples,
    as_stored_object,
    as_text,
    as_type,
    get,
    get_choice,
    get_date,
    get_flag,
    get_text,
    wrong,
)
from longwatch.results.importers.meaning import meaning_of
from longwatch.results.importers.source import Source
from longwatch.results.importers.table import Table
from longwatch.results.records import Cell, Commit, Machine, Measurement, Metric, Run, RunStatus, Status

REQUIRED = ("commit", "benchmark", "value", "unit")
_RUN_FIELDS = ("project", "commit", "machine", "environment", "fingerprint", "run")


def recognises(record: Fields) -> bool:
    return "commit" in record and "benchmark" in record


def recognises_header(columns: Collection[str]) -> bool:
    return all(name in columns for name in (*REQUIRED, "params", "status", "samples"))


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    runs: dict[Any, Piece] = {}
    metrics: dict[Any, Metric] = {}
    encode = msgspec.json.Encoder().encode
    for batch in in_batches(iter(records)):
        for record in batch:
            field = record.get
            run_key = (field("run"), field("commit"), field("machine"), field("environment"), field("project"))
            try:
                # As JSON, since 1, 1.0 and True are equal, and a list has no hash.
                metric_key: Any = encode((field("benchmark"), field("unit"), field("version"), field("params")))
                piece, metric = runs.get(run_key), metrics.get(metric_key)
            except (TypeError, ValueError, RecursionError):
                # A field of the wrong type, which the checks below name, or half a surrogate pair in the parameters.
                metric_key = piece = metric = None
            if piece is None or field("run_info"):
                run = _run(record, source, context)
                piece = runs[run_key] = (run, runs[run_key][1] if run_key in runs else [])
            elif piece[0].commit.date is None and field("date"):
                piece = runs[run_key] = _dated(piece, record)
            if metric is None:
                metric = metrics[metric_key] = read_metric(record, context)
            value, samples = field("value"), as_samples(field("samples"), "samples")
            if type(value) is float and field("status") == "ok" and not field("reason") and not field("details"):
                piece[1].append(Measurement(metric, value, samples))
            else:
                piece[1].append(_measurement(metric, samples, record))
        yield from drain(runs.values())


def read_table(table: Table, source: Source, context: Context) -> Iterator[Piece]:
    runs: dict[Any, Piece] = {}
    metrics: dict[Any, Metric] = {}
    columns, read_value = table.columns, table.numbers("value", context.options.decimal_mark).read
    run_fields, metric_fields = table.picker(*_RUN_FIELDS), table.picker("benchmark", "unit", "version", "params")
    own_fields = itemgetter(*map(columns.index, ("value", "status", "samples")))
    rare_fields, read_date = table.picker("reason", "details", "run_info"), table.picker("date")
    usual = rare_fields([""] * len(columns))
    for rows in in_batches(table.rows()):
        for row in rows:
            text, status, samples = own_fields(row)
            piece, metric = runs.get(run_fields(row)), metrics.get(metric_fields(row))
            if piece and piece[0].commit.date is None and read_date(row):
                piece = runs[run_fields(row)] = _dated(piece, {"date": read_date(row)})
            if piece and metric and status == "ok" and rare_fields(row) == usual:
                piece[1].append(Measurement(metric, read_value(text), parse_samples(samples or "[]")))
                continue
            record = _decode(columns, row) | {"value": read_value(text)}
            if piece is None or record.get("run_info"):
                piece = runs[run_fields(row)] = (_run(record, source, context), piece[1] if piece else [])
            if metric is None:
                metric = metrics[metric_fields(row)] = read_metric(record, context)
            piece[1].append(_measurement(metric, parse_samples(samples), record))
        yield from drain(runs.values())


def _decode(columns: list[str], row: list[str]) -> Fields:
    record: Fields = {name: unguard_formula(text) for name, text in zip(columns, row, strict=True) if text}
    return record | {
        name: parse_json(record[name], name) for name in ("params", "details", "run_info", "graph") if name in record
    }


def _measurement(metric: Metric, samples: tuple[float, ...], record: Fields) -> Measurement:
    value, reason = record.get("value"), record.get("reason") or ""
    if not isinstance(reason, str):
        raise wrong("reason", "text", reason)
    if "value" not in record and not samples and record.get("status") in (None, "ok"):
        raise wrong("value", "a number or null", None)
    return Measurement(
        metric,
        None if value is None else as_type(value, "value", float),
        samples,
        get_choice(record, "status", Status.OK),
        reason,
        as_stored_object(record.get("details"), "details") or None,
    )


def read_metric(record: Fields, context: Context) -> Metric:
    unit = get_text(record, "unit", "")
    kind, higher_is_better = meaning_of(unit)
    return Metric(
        get_text(record, "benchmark"),
        context.params(record.get("params")),
        unit,
        get_choice(record, "kind", kind),
        get_flag(record, "higher_is_better", higher_is_better),
        *(get_text(record, name, "") for name in ("version", "suite", "name")),
    )


def _run(record: Fields, source: Source, context: Context) -> Run:
    info = as_stored_object(record.get("run_info"), "run_info")
    label, date = get_text(record, "commit"), get_date(record, "date")
    key, fingerprint = get_text(record, "run", ""), get_text(record, "fingerprint", "")
    machine = context.machine(get_text(record, "machine", ""))
    run = context.run(
        get_text(info, "source", "import"),
        _described(Commit(label, date) if key else context.commit(label, date), info),
        Machine(fingerprint, machine.name, get(info, "hardware", dict)) if fingerprint else machine,
        environment=get_text(record, "environment", ""),
        status=get_choice(info, "status", RunStatus.COMPLETE).ended,
        packages={name: str(version) for name, version in get(info, "packages", dict).items()},
        planned=tuple(_cell(entry) for entry in get(info, "planned", list)),
        details=get(info, "details", dict),
        **{name: get_text(info, name, "") for name in ("batch", "host", "profile", "jobs", "shard")},
        **{name: get_flag(info, name) for name in ("dirty", "working_tree")},
        **{name: get_date(info, name) for name in ("started_at", "finished_at")},
    )
    project = context.options.project or get_text(record, "project", context.project)
    if graph := get(record, "graph", dict):
        commits = [as_type(one, "commits", dict) for one in get(graph, "commits", list)]
        known = [_described(Commit(get_text(one, "hash"), get_date(one, "date")), one) for one in commits]
        source.graphs.append((project, known, _main_branch(graph)))
    return replace(run, project=project, key=key or run.key)


def _described(commit: Commit, fields: Fields) -> Commit:
    parents = tuple(as_text(parent, "parents") for parent in get(fields, "parents", list))
    url = _web_address(get_text(fields, "url", ""))
    return replace(commit, subject=str(fields.get("subject") or ""), parents=parents, url=url)


def _main_branch(graph: Fields) -> MainBranch | None:
    tip, seen_at = get_text(graph, "tip", ""), graph.get("seen_at")
    if seen_at is not None and not 0 <= as_type(seen_at, "seen_at", float) < math.inf:
        raise wrong("seen_at", "a time in seconds", seen_at)
    past_tips = frozenset(as_text(one, "past_tips") for one in get(graph, "past_tips", list))
    return MainBranch(tip, seen_at, get_text(graph, "name", ""), past_tips) if tip else None


def _dated(piece: Piece, record: Fields) -> Piece:
    """For a run whose first row had no date."""
    run, measurements = piece
    return replace(run, commit=replace(run.commit, date=get_date(record, "date"))), measurements


def _web_address(url: str) -> str:
    """The dashboard makes a link of it, so a file must not be able to supply a script."""
    return url if url.startswith(("https://", "http://")) else ""


def _cell(entry: Any) -> Cell:
    if not isinstance(entry, list) or len(entry) != 2:
        raise wrong("planned", "a list of [suite, params] pairs", entry)
    return Cell(as_text(entry[0], "planned"), as_type(entry[1], "planned", dict))
