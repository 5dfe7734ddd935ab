"""Benchmarks and regression tracking for long-context LLM inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longwatch.engine.llm import LLM
    from longwatch.engine.params import SamplingParams

__all__ = ["LLM", "SamplingParams"]

# Lazy, so that the commands on results never pay for importing torch.
_HOMES = {"LLM": "longwatch.engine.llm", "SamplingParams": "longwatch.engine.params"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'longwatch' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
