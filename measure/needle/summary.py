"""A run's records as text, by length, for the table and the heatmap."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from statistics import median

from longwatch.benchmarks.workloads.needle.plan import Settings
from longwatch.measure.needle.records import Record, grouped, is_cold, mean_score
from longwatch.results.scores import format_score
from longwatch.results.text import one_line, plain_table
from longwatch.results.units import format_duration, format_value

ByLength = Mapping[int, Sequence[Record]]


def by_length(records: Iterable[Record]) -> ByLength:
    return grouped(records, itemgetter("context_length"))


def num_correct(records: Iterable[Record]) -> int:
    return sum(record["correct"] for record in records)


def describe_score(settings: Settings, records: Sequence[Record]) -> str:
    return format_score(mean_score(records), 0 if settings.has_own_needle else len(records))


def peak_memory(records: Iterable[Record]) -> float | None:
    """On the device, if that is a GPU."""
    return max((one["peak_device_bytes"] or one["peak_memory_bytes"] or 0 for one in records), default=0) or None


def summary_table(settings: Settings, lengths: ByLength) -> str:
    def missed_depths(records: Sequence[Record]) -> str:
        return " ".join(dict.fromkeys(f"{one['depth_percent']:g}%" for one in records if not one["correct"]))

    columns = {
        "Tokens": [f"{length:,}" for length in lengths],
        "Found": [f"{num_correct(records)}/{len(records)}" for records in lengths.values()],
        **figures(lengths),
        "Score": [describe_score(settings, records) for records in lengths.values()],
        "Missed at depth": [missed_depths(records) for records in lengths.values()],
    }
    table = plain_table(list(columns), list(zip(*columns.values(), strict=True)))
    return "\n".join([one_line(f"{settings.model} · {settings.describe()}"), *table])


def figures(lengths: ByLength) -> dict[str, list[str]]:
    """Each length's own figures, by their title. Those that nothing measured are left out."""
    kinds = {
        "Prefill": (lambda records: _prefill(records, "prefill_s"), format_duration),
        "Prefill CPU": (lambda records: _prefill(records, "prefill_cpu_s"), format_duration),
        "Density": (lambda records: _prefill(records, "prefill_density"), "{:.2g}".format),
        "Peak memory": (peak_memory, lambda value: format_value(value, "bytes")),
    }
    texts = {
        title: ["" if value is None else show(value) for value in map(read, lengths.values())]
        for title, (read, show) in kinds.items()
    }
    return {title: row for title, row in texts.items() if any(row)}


def _prefill(records: Sequence[Record], field: str) -> float | None:
    """The median over the questions that found nothing cached."""
    values = [one[field] for one in list(filter(is_cold, records)) or records if one[field] is not None]
    return median(values) if values else None
