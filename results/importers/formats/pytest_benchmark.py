"""The JSON of pytest-benchmark, from `--benchmark-json` or `--benchmark-autosave`."""

from collections.abc import Iterable, Iterator

from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_samples, as_type, get, get_date, get_text
from longwatch.results.importers.source import BrokenFile, Source
from longwatch.results.records import Measurement, Metric, Run

NAME = "pytest-benchmark"
# A fast function has 100,000 rounds, which say no more about it than this many spread over the run.
MAX_SAMPLES = 1000


def recognises(record: Fields) -> bool:
    return "benchmarks" in record and ("machine_info" in record or "commit_info" in record)


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for record in records:
        entries = [as_type(entry, "benchmarks", dict) for entry in get(record, "benchmarks", list)]
        yield _run(record, context), [_measurement(entry, context) for entry in entries]


def _measurement(entry: Fields, context: Context) -> Measurement:
    name = get_text(entry, "fullname")
    try:
        stats = get(entry, "stats", dict)
        value, samples = get(stats, "median", float), as_samples(stats.get("data"), "data")
    except BrokenFile as fault:
        raise BrokenFile(f"{name}: {fault}", near=name) from None
    # A parameter that is no plain value is written as its `repr`, whose address changes on every run.
    params = get(entry, "params", dict)
    stable = {key: value for key, value in params.items() if " at 0x" not in str(value)}
    return Measurement(Metric(name, context.params(stable)), value, samples[:: -(-len(samples) // MAX_SAMPLES) or 1])


def _run(record: Fields, context: Context) -> Run:
    system = get(record, "machine_info", dict)
    cpu, checkout = get(system, "cpu", dict), get(record, "commit_info", dict)
    brand = get_text(cpu, "brand_raw", get_text(cpu, "brand", ""))
    hardware = {"arch": system.get("machine"), "cpu": brand, "cores": cpu.get("count"), "cpu_model": cpu.get("model")}
    label, started_at = get_text(checkout, "id", ""), get_date(record, "datetime")
    label = context.options.commit or ("" if label in ("unknown", "unversioned") else label)
    python = get_text(system, "python_version", "")
    return context.run(
        NAME,
        context.commit(label, get_date(checkout, "time") or started_at),
        context.machine(get_text(system, "node", ""), hardware if brand else None),
        started_at,
        environment=f"{get_text(system, 'python_implementation', '')} {python.rpartition('.')[0]}".strip(),
        started_at=started_at,
        dirty=checkout.get("dirty") is True,
        packages={"python": python} if python else {},
    )
