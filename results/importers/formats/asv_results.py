"""asv's result files, of versions 1 and 2, with units and parameter names from the folder's `benchmarks.json`."""

import ast
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.documents import read_objects
from longwatch.results.importers.fields import (
    Fields,
    as_samples,
    as_stored_object,
    as_text,
    as_type,
    get,
    get_date,
    get_text,
    wrong,
)
from longwatch.results.importers.meaning import meaning_of
from longwatch.results.importers.source import BrokenFile, Source, open_source, plain_or_zipped
from longwatch.results.records import Kind, Measurement, Metric, Run, Status

NAME = "asv"
MAX_CELLS = 200_000
_MAX_LITERAL_CHARACTERS = 1000
_UNITS_BY_PREFIX = {"time": "seconds", "timeraw": "seconds", "mem": "bytes", "peakmem": "bytes"}


def recognises(record: Fields) -> bool:
    return "commit_hash" in record and "results" in record


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    folder = source.path.absolute().parent.parent
    if (NAME, folder) not in context.memo:
        context.memo[NAME, folder] = _Catalogue(folder / "benchmarks.json", context)
    catalogue = context.memo[NAME, folder]
    for record in records:
        measurements: list[Measurement] = []
        for name, results, params, version, samples in _entries(record):
            try:
                metrics = catalogue.metrics(name, params, version, MAX_CELLS - len(measurements))
                measurements += _measurements(metrics, results, samples)
            except BrokenFile as fault:
                raise BrokenFile(f"{name[:200]}: {fault}", near=name) from None
        yield _run(record, context), measurements


def _entries(record: Fields) -> Iterator[tuple[str, Any, Any, Any, Any]]:
    """Name, results, parameters, version and samples."""
    results = get(record, "results", dict)
    if record.get("version") == 2:
        columns = get(record, "result_columns", list)
        if "result" not in columns:
            raise wrong("result_columns", 'a list that holds "result"', columns or None)
        # Trailing nulls are cut from a row, and a missing column is read from beyond its end.
        padding = [None] * (len(columns) + 1)
        wanted = ("result", "params", "version", "samples")
        result, params, version, samples = (columns.index(one) if one in columns else -1 for one in wanted)
        for name, row in results.items():
            row = as_type(row, name, list) + padding
            yield name, row[result], row[params], row[version], row[samples]
    elif record.get("version") == 1:
        versions = get(record, "benchmark_version", dict)
        for name, entry in results.items():
            entry = entry if isinstance(entry, dict) else {"result": entry}
            values = entry.get("result")
            values = values if values is None or isinstance(values, list) else [values]
            yield name, values, entry.get("params"), versions.get(name), entry.get("samples")
    else:
        raise wrong("version", "1 or 2, the asv formats that are known", record.get("version"))


def _measurements(metrics: list[Metric], results: Any, samples: Any) -> list[Measurement]:
    # Where every cell failed, asv writes a single null.
    if results is None or results == [None]:
        results = [None] * len(metrics)
    if type(results) is not list or len(results) != len(metrics):
        raise wrong("result", f"a list of {len(metrics)}, one for each combination of parameters", results)
    if samples is not None and (type(samples) is not list or len(samples) != len(metrics)):
        raise wrong("samples", f"a list of {len(metrics)}, one for each result", samples)
    measurements = []
    for index, value in enumerate(results):
        if value is None:
            measurements.append(Measurement(metrics[index], None, (), Status.FAILED, "asv recorded a failure"))
        elif value != value:
            measurements.append(Measurement(metrics[index], None, (), Status.SKIPPED, "asv skipped it"))
        else:
            value = value if type(value) is float else _as_float(value)
            measurements.append(Measurement(metrics[index], value, as_samples(samples and samples[index], "samples")))
    return measurements


def _as_float(value: Any) -> float:
    """A `track_` benchmark may return a whole number or a truth value."""
    return float(value) if isinstance(value, bool) else as_type(value, "result", float)


def _run(record: Fields, context: Context) -> Run:
    described = get(record, "params", dict)
    # The size of memory and the system's version move with updates, and would split every series.
    hardware = {name: described.get(name) for name in ("arch", "cpu", "num_cpu")} if described.get("cpu") else {}
    python = get_text(record, "python", "")
    packages = {"python": python, **as_stored_object(record.get("requirements"), "requirements")}
    seconds = None if record.get("date") is None else f"{get(record, 'date', float) / 1000:09.0f}"
    return context.run(
        NAME,
        context.commit(get_text(record, "commit_hash"), get_date({"date": seconds}, "date")),
        context.machine(get_text(described, "machine", ""), hardware),
        environment=get_text(record, "env_name", python and f"py{python}"),
        packages={name: str(version) for name, version in packages.items() if version},
    )


class _Catalogue:
    """Makes each benchmark's metrics once for a whole folder."""

    def __init__(self, path: Path, context: Context) -> None:
        self._context = context
        self._described: Fields = {}
        self._metrics: dict[str, tuple[Any, Any, list[Metric]]] = {}
        if found := plain_or_zipped(path):
            with open_source(found, context.options.encoding) as source:
                try:
                    self._described = next(read_objects(source, source.lines), {})
                except BrokenFile as fault:
                    raise BrokenFile(f"its units cannot be read: {source.describe(fault)}") from None

    def metrics(self, name: str, params: Any, version: Any, room: int) -> list[Metric]:
        known = self._metrics.get(name)
        if known is None or known[0] != params or known[1] != version:
            axes = [as_type(axis, "params", list) for axis in as_type(params, "params", list)]
            if math.prod(map(len, axes)) > room:
                raise BrokenFile(f"the file is over the limit of {MAX_CELLS:,} combinations of parameters")
            known = self._metrics[name] = (params, version, self._make(name, axes, as_text(version, "version", "")))
        return known[2]

    def _make(self, name: str, axes: list[list[Any]], version: str) -> list[Metric]:
        described = self._described.get(name)
        described = described if isinstance(described, dict) else {}
        prefix = as_text(name, "the benchmark's name").rpartition(".")[2].partition("_")[0]
        unit = get_text(described, "unit", _UNITS_BY_PREFIX.get(prefix, "unit"))
        kind, higher_is_better = meaning_of(unit)
        if prefix == "track" and kind in (Kind.LATENCY, Kind.THROUGHPUT):
            kind = Kind.OTHER  # A tracked value may well be zero or negative, which these kinds would call a failure.
        names = [as_text(one, "param_names") for one in get(described, "param_names", list)]
        if len(set(names)) != len(axes):
            names = [f"param{number}" for number in range(1, len(axes) + 1)]
        combinations = product(*(map(decode_parameter, axis) for axis in axes))
        cells = (self._context.params(dict(zip(names, values, strict=False))) for values in combinations)
        return [Metric(name, params, unit, kind, higher_is_better, version) for params in cells]


def decode_parameter(text: Any) -> Any:
    """A parameter's value where its `repr` is a literal that JSON can hold, and otherwise that text."""
    if not isinstance(text, str) or len(text) > _MAX_LITERAL_CHARACTERS:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
