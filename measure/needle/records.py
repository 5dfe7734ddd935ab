"""One answered question, as the result file holds it. docs/needle.md describes the fields."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from statistics import fmean
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from longwatch.benchmarks.needle_tasks import SINGLE, score
from longwatch.benchmarks.workloads.needle.plan import Job, Question, Reply
from longwatch.benchmarks.workloads.needle.prompts import Prompt

Record = dict[str, Any]
Key = TypeVar("Key")
# What a record from before each of these settings was measured with.
LATER_SETTINGS = {"quantization": None, "task": SINGLE}
_Amount = Annotated[float, Meta(ge=0, le=1e18)]


@dataclass(frozen=True)
class _Origin:
    project: str
    commit: str
    dirty: bool
    machine: str
    hardware: dict[str, Any]
    edits: str = ""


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
    tensor_parallel_size: Annotated[int, Meta(ge=1)] = 1
    score: Annotated[float, Meta(ge=0, le=1)] = 0  # see `score_of`


def make_record(job: Job, question: Question, prompt: Prompt, reply: Reply, prefill: Reply) -> Record:
    """`prefill` is the reply to the round's first question, which found nothing in the cache."""
    figures = asdict(reply) | {
        "prefill_s": prefill.first_token_s,
        "prefill_cpu_s": prefill.first_token_cpu_s,
        "prefill_density": prefill.attention_density,
    }
    return {
        "context_length": question.context_length,
        "depth_percent": question.depth_percent,
        "response": figures.pop("text"),
        "answer": prompt.answer,
        "correct": (share := score(prompt.expected, reply.text)) == 1,
        "seed": question.seed,
        "score": share,
        **{name: round(value, 6) if isinstance(value, float) else value for name, value in figures.items()},
        "kv_cache_cpu": job.kv_cache_cpu,
        "tensor_parallel_size": job.tensor_parallel_size,
        "finished_at": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }


def question_of(record: Record) -> Question:
    return Question(record["context_length"], record["depth_percent"], record["seed"])


def code_of(record: Record) -> str:
    """The same for records of the same engine code. A server's code is unknown here, so its records are all alike."""
    origin = record["origin"]
    return "" if record["settings"].get("url") else digest([origin["commit"], origin["dirty"], origin.get("edits")])


def score_of(record: Record) -> float:
    """A record from before partial scores is right or wrong."""
    return float(record["score" if "score" in record else "correct"])


def mean_score(records: Iterable[Record]) -> float:
    return fmean(map(score_of, records))


def num_ranks(record: Record) -> int:
    return int(record.get("tensor_parallel_size", 1))


def is_cold(record: Record) -> bool:
    """Whether this was the question that paid for the whole prefill."""
    return bool(record["first_token_s"] == record["prefill_s"])


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def digest(content: object) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:12]
