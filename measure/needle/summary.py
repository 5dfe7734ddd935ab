"""A run's records, gathered by length and depth for the table and the heatmap."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from longwatch.benchmarks.needle.records import Record, is_cold


@dataclass(frozen=True)
class Square:
    """The rounds of one length and depth."""

    num_correct: int
    num_asked: int
    first_token_s: float


@dataclass(frozen=True)
class Column:
    """One length. The prefill figures are medians over the questions that found nothing cached."""

    context_length: int
    squares: Mapping[float, Square]
    prefill_s: float | None
    prefill_cpu_s: float | None
    density: float | None
    peak_memory_bytes: float | None  # on the device, if that is a GPU

    @property
    def num_correct(self) -> int:
        return sum(square.num_correct for square in self.squares.values())

    @property
    def num_asked(self) -> int:
        return sum(square.num_asked for square in self.squares.values())


def summarise(records: Iterable[Record]) -> list[Column]:
    by_length = _grouped(records, "context_length")
    return [_column(length, by_length[length]) for length in sorted(by_length)]


def _grouped(records: Iterable[Record], field: str) -> dict[int, list[Record]]:
    groups: dict[int, list[Record]] = {}
    for record in records:
        groups.setdefault(record[field], []).append(record)
    return groups


def peak_memory(records: Iterable[Record]) -> float | None:
    return max((one["peak_device_bytes"] or one["peak_memory_bytes"] or 0 for one in records), default=0) or None


def _column(length: int, records: Sequence[Record]) -> Column:
    def prefill(field: str) -> float | None:
        values = [one[field] for one in list(filter(is_cold, records)) or records if one[field] is not None]
        return median(values) if values else None

    squares: dict[float, Square] = {
        depth: Square(sum(one["correct"] for one in found), len(found), median(one["first_token_s"] for one in found))
        for depth, found in _grouped(records, "depth_percent").items()
    }
    return Column(
        length,
        squares,
        prefill("prefill_s"),
        prefill("prefill_cpu_s"),
        prefill("prefill_density"),
        peak_memory(records),
    )


def format_duration(seconds: float) -> str:
    for least, size, unit in ((6000, 3600, "h"), (100, 60, "min"), (1, 1, "s")):
        if seconds >= least:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def format_size(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:,.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:,.0f} MiB"


def figure_rows(columns: Sequence[Column]) -> dict[str, list[str]]:
    """Each length's own figures as text, by their title. Those that nothing measured are left out."""
    rows: dict[str, list[tuple[float | None, Callable[[float], str]]]] = {
        "Prefill": [(one.prefill_s, format_duration) for one in columns],
        "Prefill CPU": [(one.prefill_cpu_s, format_duration) for one in columns],
        "Density": [(one.density, "{:.2g}".format) for one in columns],
        "Peak memory": [(one.peak_memory_bytes, format_size) for one in columns],
    }
    texts = {name: ["" if value is None else show(value) for value, show in row] for name, row in rows.items()}
    return {name: row for name, row in texts.items() if any(row)}
