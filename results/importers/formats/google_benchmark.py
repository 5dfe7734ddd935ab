"""The JSON of Google Benchmark, from `--benchmark_out` or `--benchmark_format=json`."""

from collections.abc import Iterable, Iterator

from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_type, get, get_date, get_text, wrong
from longwatch.results.importers.meaning import meaning_of
from longwatch.results.importers.source import BrokenFile, Source
from longwatch.results.records import Measurement, Metric, Run, Status
from longwatch.results.spelling import to_base_unit

NAME = "Google Benchmark"
_RATES = {"bytes_per_second": "bytes/s", "items_per_second": "items/s"}


def recognises(record: Fields) -> bool:
    return "benchmarks" in record and "context" in record


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for record in records:
        measurements: list[Measurement] = []
        for name, rows in _repetitions(get(record, "benchmarks", list)).items():
            try:
                measurements += _measurements(name, rows, context)
            except BrokenFile as fault:
                raise BrokenFile(f"{name}: {fault}", near=name) from None
        yield _run(get(record, "context", dict), context), measurements


def _repetitions(entries: list[object]) -> dict[str, list[Fields]]:
    """Each benchmark's own rows or, where only aggregates were reported, its median."""
    rows: dict[str, list[Fields]] = {}
    medians: dict[str, list[Fields]] = {}
    for entry in entries:
        row = as_type(entry, "benchmarks", dict)
        name = get_text(row, "name")
        if row.get("run_type") != "aggregate" and "big_o" not in row and "rms" not in row:
            rows.setdefault(name, []).append(row)
        elif name.endswith("_median"):
            medians[name.removesuffix("_median")] = [row]
    return medians | rows


def _measurements(name: str, rows: list[Fields], context: Context) -> Iterator[Measurement]:
    params = context.params({})
    time = Metric(name, params, suite=name, name="real_time")
    for row in rows:
        if row.get("error_occurred"):
            yield Measurement(time, None, (), Status.FAILED, str(row.get("error_message") or "an error occurred"))
            return
        if row.get("skipped"):
            yield Measurement(time, None, (), Status.SKIPPED, str(row.get("skip_message") or ""))
            return
    yield _summary(time, [_seconds(row) for row in rows])
    for key, unit in _RATES.items():
        if key in rows[0]:
            metric = Metric(f"{name}.{key}", params, unit, *meaning_of(unit), suite=name, name=key)
            yield _summary(metric, [get(row, key, float) for row in rows])


def _seconds(row: Fields) -> float:
    unit, multiplier, divisor = to_base_unit(get_text(row, "time_unit", "ns"))
    if unit != "seconds":
        raise wrong("time_unit", "ns, us, ms or s", unit)
    return get(row, "real_time", float) * multiplier / divisor


def _summary(metric: Metric, samples: list[float]) -> Measurement:
    """Without a value, the store takes the median, and fails the measurement if a sample is NaN."""
    return Measurement(metric, None, tuple(samples)) if len(samples) > 1 else Measurement(metric, samples[0])


def _run(described: Fields, context: Context) -> Run:
    # The CPU has no name here, and its clock differs from run to run. Its caches tell models apart.
    caches = [as_type(cache, "caches", dict).get("size") for cache in get(described, "caches", list)]
    hardware = {"cores": described.get("num_cpus"), "cache_bytes": caches} if caches else None
    date = get_date(described, "date")
    # A commit can be put there with --benchmark_context=commit=SHA.
    commit = context.commit(context.options.commit or get_text(described, "commit", ""), date)
    return context.run(
        NAME, commit, context.machine(get_text(described, "host_name", ""), hardware), date, started_at=date
    )
