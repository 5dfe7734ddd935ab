"""What `longwatch serve` was asked for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from longwatch.engine.errors import EngineError

KEY_VARIABLE = "LONGWATCH_API_KEY"


@dataclass(frozen=True)
class EngineSettings:
    model: str
    arguments: Mapping[str, Any]  # of `LLM`; plain JSON values
    num_threads: int | None

    @property
    def weights(self) -> dict[str, Any]:
        """The arguments that decide which files the model needs, and whether it is refused."""
        return {name: self.arguments[name] for name in ("quantization", "load_format") if name in self.arguments}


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


def choose_api_key(flag: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if key is not None and not key.strip():
        raise EngineError(f"The API key is empty: give one, or leave out both --api-key and {KEY_VARIABLE}.")
    return key and key.strip()
