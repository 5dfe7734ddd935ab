"""What profiling two commits on one cell found: the functions and lines whose cost grew."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from longwatch.results.records import Kind, Metric
from longwatch.results.units import format_change, format_params

# These bound a stored record to about 100 KB.
MAX_HOTSPOTS = 20
MAX_FLAME_NODES = 400


def refusal(metric: Metric) -> str:
    """Why no profile can explain the metric, or nothing."""
    if metric.kind not in (Kind.LATENCY, Kind.MEMORY):
        return f"{metric.benchmark} is neither a latency nor memory"
    if metric.benchmark.rpartition(".")[2].startswith("timeraw_"):
        return f"{metric.benchmark} runs in a Python of its own"
    return ""


@dataclass(frozen=True)
class Hotspot:
    """A function's or a line's own cost. `file` is relative to the repository, unless it is a library's."""

    name: str
    file: str
    line: int
    base: float
    head: float
    unit: str
    library: str = ""  # the library's function in which the line's cost grew, if it did not grow in the line itself

    @property
    def growth(self) -> float:
        return self.head - self.base

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def __str__(self) -> str:
        return f"{self.name} ({self.place}): {format_change(self.base, self.head, self.unit)}"


@dataclass(frozen=True)
class FlameNode:
    """A function on one call path, with the cost of all that it calls. `parent` is an earlier node's index, or -1."""

    parent: int
    name: str
    place: str
    base: float
    head: float


@dataclass(frozen=True)
class Hotspots:
    """`functions` and `lines` have the largest growth first. `base` and `head` are the two profiles' totals."""

    benchmark: str
    params: Mapping[str, Any]
    base_commit: str
    head_commit: str
    unit: str
    base: float
    head: float
    functions: tuple[Hotspot, ...]
    lines: tuple[Hotspot, ...]
    flame: tuple[FlameNode, ...]
    is_clear: bool  # whether the first function's growth stands out from the profiles' noise
    notes: tuple[str, ...] = ()

    @property
    def culprit(self) -> Hotspot | None:
        return self.functions[0] if self.functions and self.is_clear else None

    @property
    def cell(self) -> str:
        return f"{self.benchmark}({format_params(self.params)})" if self.params else self.benchmark

    @property
    def title(self) -> str:
        return f"{self.base_commit[:8]} → {self.head_commit[:8]}  {self.cell}"

    @property
    def conclusion(self) -> str:
        what = "A sample's time" if self.unit == "seconds" else "Allocated memory"
        return f"{what} under the profiler: {format_change(self.base, self.head, self.unit)}; {self}."

    def __str__(self) -> str:
        """One line of plain text, which holds names from the measured code: escape it."""
        return f"grew most in {self.culprit}" if self.culprit else "no single function grew clearly"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Raises a `ValueError` that names the field which is wrong."""
        import msgspec

        return msgspec.convert(fields, cls)
