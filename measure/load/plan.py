"""What a load run is asked to do: its cells, and the settings that they share."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from longwatch.measure.load.errors import EndpointError

SUITE = "endpoint"
# Raise it when a change to the prompts, the traffic or a definition moves the figures; that starts new series.
REVISION = 1

_REQUESTS_PER_CLIENT = 2
_TRAFFIC_S = 10
_MIN_ARRIVALS = 8
_MAX_HELD_TOKENS = 500_000_000  # A repeat's prompts are built before it starts.
_OWN_FIELDS = ("model", "prompt", "messages", "stream", "max_tokens", "ignore_eos", "n")


@dataclass(frozen=True)
class LoadCell:
    """Either `concurrency` clients that each wait for an answer, or arrivals at `request_rate` a second."""

    context_length: int
    concurrency: int | None = None
    request_rate: float | None = None

    @property
    def traffic(self) -> str:
        return f"{self.request_rate:g} requests/s" if self.request_rate else f"concurrency {self.concurrency}"


@dataclass(frozen=True)
class Plan:
    cells: tuple[LoadCell, ...]
    jobs: str = ""  # the range that chose them
    model: str | None = None  # None: the server's only one
    timeout_s: float = 600  # for one request
    wait_s: float = 0  # for a server that is starting
    output_tokens: int = 32
    num_requests: int | None = None
    num_repeats: int = 5
    max_concurrency: int | None = None
    shared_prefix: int = 0
    turns: int = 1
    turn_tokens: int = 64
    chat: bool = False
    ignore_eos: bool = True
    seed: int = 0
    extra_body: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shortest = min(cell.context_length for cell in self.cells)
        if self.shared_prefix >= shortest:
            raise EndpointError(
                f"--shared-prefix {self.shared_prefix} is part of the prompt, so it must be less than the "
                f"shortest --context-length, {shortest}"
            )
        if self.max_concurrency and not any(cell.request_rate for cell in self.cells):
            raise EndpointError("--max-concurrency limits a --request-rate; without one, use --concurrency")
        if own := [name for name in _OWN_FIELDS if name in self.extra_body]:
            raise EndpointError(f"--extra-body cannot set {own[0]}, on which the measurement depends; leave it out")
        for cell in self.cells:
            count = self.requests_in(cell)
            if count < (cell.concurrency or 0):
                raise EndpointError(f"--requests {count} cannot keep {cell.concurrency} clients busy; raise it")
            if count * self.longest_request(cell) > _MAX_HELD_TOKENS:
                raise EndpointError(
                    f"{count:,} requests of {self.longest_request(cell):,} tokens are too many to hold in memory; "
                    "lower --requests or the lengths"
                )

    @property
    def uses_chat(self) -> bool:
        return self.chat or self.turns > 1

    def requests_in(self, cell: LoadCell) -> int:
        """In one repeat. With several turns, these are chats."""
        if self.num_requests:
            return self.num_requests
        if cell.request_rate:
            return max(_MIN_ARRIVALS, math.ceil(_TRAFFIC_S * cell.request_rate))
        return _REQUESTS_PER_CLIENT * (cell.concurrency or 1)

    def longest_request(self, cell: LoadCell) -> int:
        return cell.context_length + self.turns * self.output_tokens + (self.turns - 1) * self.turn_tokens

    def describe(self, cell: LoadCell) -> str:
        amount = f"{self.num_repeats} × {self.requests_in(cell):,} {'chats' if self.turns > 1 else 'requests'}"
        return f"{cell.context_length:,} tokens, {cell.traffic}: {amount}"

    def params(self, model: str, cell: LoadCell) -> dict[str, Any]:
        """All that makes two cells' figures comparable. Settings that are not in use are left out."""
        rate, extra = cell.request_rate, json.dumps(self.extra_body, sort_keys=True)
        params = {
            "model": model,
            "api": "chat" if self.uses_chat else "completions",
            "context_length": cell.context_length,
            "output_tokens": self.output_tokens,
            "concurrency": cell.concurrency,
            "request_rate": int(rate) if rate and rate == int(rate) else rate,
            "max_concurrency": self.max_concurrency if rate else None,
            "seed": (self.seed or None) if rate else None,
            "num_requests": self.num_requests,
            "shared_prefix": self.shared_prefix or None,
            "turns": self.turns if self.turns > 1 else None,
            "turn_tokens": self.turn_tokens if self.turns > 1 else None,
            "ignore_eos": None if self.ignore_eos else False,
            # A digest, since the fields may be private.
            "extra_body": sha256(extra.encode()).hexdigest()[:8] if self.extra_body else None,
        }
        return {name: value for name, value in params.items() if value is not None}
