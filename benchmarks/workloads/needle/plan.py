"""What a needle test measures: its settings, questions, jobs and replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...needle_tasks import SINGLE, TASKS
from ...suite import SettingsError
from ...suites import NEEDLE_REVISION

LOOKUP_MODEL = "builtin:lookup"
_ENDPOINT_PREAMBLE_TOKENS = 32  # its answer cannot be begun for it, so it may come as a whole sentence


class Question(NamedTuple):
    context_length: int
    depth_percent: float
    seed: int  # the round


@dataclass(frozen=True)
class Settings:
    """What decides a result, beside the question. Only results of equal settings share a run name."""

    model: str
    attn_type: str = "dense"
    kv_cache_dtype: str = "auto"
    sparse_config: Mapping[str, Any] = field(default_factory=dict)
    pattern: str = ""  # a digest of the pattern file
    haystack: str = ""  # a digest of the haystack file's text
    together: Sequence[float] = ()  # the depths that share one haystack; empty when each has its own prompt
    device: str = "auto"
    chunk_size: int | None = None
    url: str = ""  # an endpoint's route, without credentials
    max_tokens: int | None = None
    revision: int = NEEDLE_REVISION
    quantization: str | None = None
    task: str = SINGLE

    @property
    def answer_tokens(self) -> int:
        return self.max_tokens or TASKS[self.task].answer_tokens + (_ENDPOINT_PREAMBLE_TOKENS if self.url else 0)

    @property
    def has_own_needle(self) -> bool:
        return self.model == LOOKUP_MODEL and not self.url

    def describe(self) -> str:
        config = [f"{name} {value}" for name, value in self.sparse_config.items()]
        engine = [self.attn_type, *config, "" if self.kv_cache_dtype == "auto" else f"{self.kv_cache_dtype} KV cache"]
        engine.append(f"{self.quantization} weights" if self.quantization else "")
        together = f"{len(self.together)} needles in one haystack" if self.together else ""
        task = "" if self.task == SINGLE else f"{self.task}: {TASKS[self.task].description}"
        return " · ".join(filter(None, [task, *(["endpoint"] if self.url else engine), together]))

    def check_task(self, shortest_length: int) -> None:
        if self.task != SINGLE and self.model == LOOKUP_MODEL:
            raise SettingsError(f"{LOOKUP_MODEL} knows only a needle of its own: give {self.task} a language model.")
        if shortest_length < (least := TASKS[self.task].min_length):
            raise SettingsError(
                f"A length of {shortest_length:,} tokens is too short for a haystack: start from {least}."
            )


@dataclass(frozen=True)
class Job:
    """The questions of one length, and all that a process needs to measure them."""

    settings: Settings
    questions: Sequence[Question]
    kv_cache_cpu: bool = False
    extend_context: bool = False
    pattern_path: str | None = None
    haystack_text: str | None = None
    tensor_parallel_size: int = 1

    @property
    def context_length(self) -> int:
        return self.questions[0].context_length

    @property
    def max_length(self) -> int:
        return self.context_length + self.settings.answer_tokens

    def rounds(self) -> dict[int, list[float]]:
        """Each round's depths, deepest first: a prompt then finds all that precedes its needle in the cache."""
        depths: dict[int, list[float]] = {}
        for question in sorted(self.questions, key=lambda question: (question.seed, -question.depth_percent)):
            depths.setdefault(question.seed, []).append(question.depth_percent)
        return depths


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
