"""What an engine is given: a model with settings, and prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Prompts = Sequence[Sequence[int]]  # of one length
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Setup:
    engine: str
    model: str  # a folder, a name or, for llama.cpp and OpenVINO, a GGUF file
    settings: Settings
    num_threads: int
    batch_size: int
    max_length: int
    num_layers: int | None = None  # only the first so many, for a trial of settings. A GGUF file is cut beforehand.
