"""One answered question, as the result file holds it. docs/needle.md describes the fields."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta

from .plan import Cell, Job

Record = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """None stands for what an endpoint does not tell."""

    text: str
    prompt_tokens: int | None
    total_s: float
    first_token_s: float
    cpu_s: float | None = None
    first_token_cpu_s: float | None = None
    cached_tokens: int | None = None
    attention_density: float | None = None
    peak_memory_bytes: int | None = None
    peak_device_bytes: int | None = None


_Amount = Annotated[float, Meta(ge=0, le=1e18)]


@dataclass(frozen=True)
class _Origin:
    project: str
    commit: str
    dirty: bool
    machine: str
    hardware: dict[str, Any]


@dataclass(frozen=True)
class StoredRecord:
    """What a record from a file must hold to be used."""

    context_length: Annotated[int, Meta(ge=1)]
    depth_percent: Annotated[float, Meta(ge=0, le=100)]
    correct: bool
    seed: int
    total_s: _Amount
    first_token_s: _Amount
    prefill_s: _Amount
    prefill_cpu_s: _Amount | None
    prefill_density: _Amount | None
    peak_memory_bytes: _Amount | None
    peak_device_bytes: _Amount | None
    kv_cache_cpu: bool
    finished_at: Annotated[datetime, Meta(tz=True)]
    settings: dict[str, Any]
    origin: _Origin


def make_record(job: Job, cell: Cell, answer: str, reply: Reply, prefill: Reply) -> Record:
    """`prefill` is the reply to the round's first question, which found nothing in the cache."""
    figures = asdict(reply) | {
        "prefill_s": prefill.first_token_s,
        "prefill_cpu_s": prefill.first_token_cpu_s,
        "prefill_density": prefill.attention_density,
    }
    return {
        "context_length": cell.context_length,
        "depth_percent": cell.depth_percent,
        "response": figures.pop("text"),
        "answer": answer,
        "correct": answer in reply.text,
        "seed": cell.seed,
        **{name: round(value, 6) if isinstance(value, float) else value for name, value in figures.items()},
        "kv_cache_cpu": job.kv_cache_cpu,
        "finished_at": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }


def cell_of(record: Mapping[str, Any]) -> Cell:
    return Cell(record["context_length"], record["depth_percent"], record["seed"])


def is_cold(record: Mapping[str, Any]) -> bool:
    """Whether this was the question that paid for the whole prefill."""
    return bool(record["first_token_s"] == record["prefill_s"])
