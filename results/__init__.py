"""Stores, judges and reports measurements. Never imports torch."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from longwatch.results.moved import MovedModules

if TYPE_CHECKING:
    from longwatch.results.detect import detect_changes

__all__ = ["detect_changes"]

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    # Lazy, because detection imports NumPy and a comparison has no use for it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("longwatch.results.detect"), name)
