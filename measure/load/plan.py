"""What a load run is asked to do: its cells, and the settings that they share."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.recorded.dataset import Dataset
from longwatch.measure.load.recorded.trace import Trace
from longwatch.results.goals import BAND, GOALS, Goals
from longwatch.results.units import format_duration

SUITE = "endpoint"
# Raise it when a change to the prompts, the traffic or a definition moves the figures; that starts new series.
REVISION = 1
MAX_HELD_TOKENS = 500_000_000  # A repeat's made-up prompts are built before it starts.

_REQUESTS_PER_CLIENT = 2
_TRAFFIC_S = 10
_GUESSED_TOKEN_RATE = 1000  # a second
_MIN_ARRIVALS = 8
_DATASET_REQUESTS = 200
_REPEATS, _PAIRED_SEARCHES = 5, 3
_OWN_FIELDS = ("model", "prompt", "messages", "stream", "max_tokens", "ignore_eos", "n")


@dataclass(frozen=True)
class LoadCell:
    """`concurrency` clients that each wait for an answer, arrivals at `request_rate` a second, a trace's own times ×
    `time_scale`, or else the search for the highest rate. A dataset or trace has no `context_length`.
    """

    context_length: int | None
    concurrency: int | None = None
    request_rate: float | None = None
    time_scale: float | None = None

    @property
    def is_search(self) -> bool:
        return not (self.concurrency or self.request_rate or self.time_scale)

    @property
    def traffic(self) -> str:
        if self.time_scale:
            return f"recorded times × {self.time_scale:g}"
        if self.request_rate:
            return f"{self.request_rate:g} requests/s"
        return f"concurrency {self.concurrency}" if self.concurrency else "the highest rate"

    def __str__(self) -> str:
        return f"{self.context_length:,} tokens, {self.traffic}" if self.context_length else self.traffic


@dataclass(frozen=True)
class Plan:
    cells: tuple[LoadCell, ...]
    jobs: str = ""  # the range that chose them
    model: str | None = None  # None: the server's only one
    timeout_s: float = 600  # for one request
    wait_s: float = 0  # for a server that is starting
    output_tokens: int = 32
    num_requests: int | None = None
    num_repeats: int | None = None
    max_concurrency: int | None = None
    shared_prefix: int = 0
    turns: int = 1
    turn_tokens: int = 64
    chat: bool = False
    ignore_eos: bool = True
    seed: int = 0
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    recorded: Dataset | Trace | None = None
    overrides_lengths: bool = False  # `output_tokens` also holds where a recorded request has its own
    goals: Goals = field(default_factory=Goals)
    labels: Mapping[str, Any] = field(default_factory=dict)  # the user's own parameters

    def __post_init__(self) -> None:
        shortest = min(cell.context_length or math.inf for cell in self.cells)
        if self.shared_prefix >= shortest:
            raise EndpointError(
                f"--shared-prefix {self.shared_prefix} is part of the prompt, so it must be less than the "
                f"shortest --context-length, {shortest}"
            )
        if self.max_concurrency and all(cell.concurrency for cell in self.cells):
            raise EndpointError("--max-concurrency limits a --request-rate; without one, use --concurrency")
        if own := [name for name in _OWN_FIELDS if name in self.extra_body]:
            raise EndpointError(f"--extra-body cannot set {own[0]}, on which the measurement depends; leave it out")
        if own := [name for name in self.labels if name in (BAND, *self._settings("", self.cells[0]))]:
            raise EndpointError(f"--param cannot set {own[0]}, which `load` fills in itself; choose another name")
        for cell in self.cells:
            count = self.requests_in(cell)
            if count < (cell.concurrency or 0):
                raise EndpointError(f"--requests {count} cannot keep {cell.concurrency} clients busy; raise it")
            if cell.context_length and count * self.longest_request(cell) > MAX_HELD_TOKENS:
                raise EndpointError(
                    f"{count:,} requests of {self.longest_request(cell):,} tokens are too many to hold in memory; "
                    "lower --requests or the lengths"
                )

    @property
    def uses_chat(self) -> bool:
        return self.chat or self.turns > 1 or (isinstance(self.recorded, Dataset) and self.recorded.has_only_chats)

    def repeats_of(self, cell: LoadCell, *, is_paired: bool = False) -> int:
        """A trace and a search are long enough by themselves, unless their noise is to be judged at once."""
        if self.num_repeats:
            return self.num_repeats
        if cell.is_search:
            return _PAIRED_SEARCHES if is_paired else 1
        return 1 if isinstance(self.recorded, Trace) and not is_paired else _REPEATS

    def requests_in(self, cell: LoadCell) -> int:
        """In one repeat. With several turns, these are chats."""
        if cell.time_scale and self.recorded:
            return len(self.recorded)
        if self.num_requests:
            return self.num_requests
        usual = _REQUESTS_PER_CLIENT * (cell.concurrency or 1)
        if cell.request_rate:
            usual = max(_MIN_ARRIVALS, math.ceil(_TRAFFIC_S * cell.request_rate))
        if isinstance(self.recorded, Dataset):
            return max(usual, min(len(self.recorded), _DATASET_REQUESTS))
        return max(usual, len(self.recorded or ()))

    def estimated_s(self, cell: LoadCell) -> float:
        """A guess, which weighs the cells against each other until the first has shown the server's pace."""
        each_s = 1 / cell.request_rate if cell.request_rate else 1 + self.longest_request(cell) / _GUESSED_TOKEN_RATE
        return self.repeats_of(cell) * self.requests_in(cell) * each_s

    def longest_request(self, cell: LoadCell) -> int:
        """In tokens, with its answer. 0 for a dataset, whose lengths only the server knows."""
        if isinstance(trace := self.recorded, Trace):
            if self.overrides_lengths:
                return round(trace.longest_prompt * trace.length_scale) + self.output_tokens
            return round(trace.longest_request * trace.length_scale)
        if not cell.context_length:
            return 0
        return cell.context_length + self.turns * self.output_tokens + (self.turns - 1) * self.turn_tokens

    def describe(self, cell: LoadCell, *, is_paired: bool = False) -> str:
        if cell.is_search:
            return str(cell)
        count, noun = self.requests_in(cell), "chats" if self.turns > 1 else "requests"
        text = f"{cell}: {self.repeats_of(cell, is_paired=is_paired)} × {count:,} {noun}"
        if self.recorded and count != self.recorded.num_requests:
            text += f" from the file's {self.recorded.num_requests:,}"
        if cell.time_scale and isinstance(self.recorded, Trace):
            text += f", over {format_duration(self.recorded.times_s[-1] * cell.time_scale)}"
        return text

    def params(self, model: str, cell: LoadCell) -> dict[str, Any]:
        """All that makes two cells' figures comparable. Settings that are not in use are left out."""
        used = {name: value for name, value in self._settings(model, cell).items() if value is not None}
        whole = {name: int(value) for name, value in used.items() if isinstance(value, float) and value.is_integer()}
        return used | whole | dict(self.labels)

    def _settings(self, model: str, cell: LoadCell) -> dict[str, Any]:
        recorded, extra = self.recorded, json.dumps(self.extra_body, sort_keys=True)
        rate = "auto" if cell.is_search else cell.request_rate
        if cell.time_scale and isinstance(recorded, Trace):
            rate = recorded.mean_rate(cell.time_scale)
        return {
            "model": model,
            "api": "chat" if self.uses_chat else "completions",
            "dataset": recorded.digest if isinstance(recorded, Dataset) else None,
            "trace": recorded.digest if isinstance(recorded, Trace) else None,
            "length_scale": recorded.length_scale if recorded and recorded.length_scale != 1 else None,
            "context_length": cell.context_length,
            "output_tokens": self.output_tokens if self.overrides_lengths or not recorded else None,
            "concurrency": cell.concurrency,
            "request_rate": rate,
            GOALS: str(self.goals) if self.goals and cell.is_search else None,
            "time_scale": cell.time_scale,
            "max_concurrency": None if cell.concurrency else self.max_concurrency,
            "seed": None if cell.concurrency or cell.time_scale else self.seed or None,
            "num_requests": self.num_requests,
            "shared_prefix": self.shared_prefix or None,
            "turns": self.turns if self.turns > 1 else None,
            "turn_tokens": self.turn_tokens if self.turns > 1 else None,
            "ignore_eos": None if self.ignore_eos else False,
            # A digest, since the fields may be private.
            "extra_body": sha256(extra.encode()).hexdigest()[:8] if self.extra_body else None,
        }
