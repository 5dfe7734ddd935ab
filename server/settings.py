"""What `longwatch serve` was asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class EngineSettings:
    model: str
    arguments: Mapping[str, Any]  # of `LLM`; plain JSON values
    num_threads: int | None


@dataclass(frozen=True)
class ServerSettings:
    model_name: str
    max_queue: int  # answers held at once, whether they run, wait or are being sent
    max_body_bytes: int
    hang_timeout_s: float
    step_timeout_s: float
    client_timeout_s: float
    drain_timeout_s: float
    api_key: str | None = field(default=None, repr=False)
