"""Keeps kernels' machine code on disk, shared by all processes and checkouts whose sources for it are the same."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from platformdirs import user_cache_path


@cache
def cache_folder(module: str) -> Path:
    """Named by a hash of all that a module's kernels are made of. Numba's own key misses a helper in another file."""
    digest, names = hashlib.sha256(numba.__version__.encode()), [module]
    for name in names:
        imported = sys.modules[name]
        source = Path(str(imported.__file__)).read_text("utf-8")
        # From outside this package only numbers get compiled in, so their values stand in for their files.
        numbers = sorted((key, value) for key, value in vars(imported).items() if isinstance(value, int | float))
        digest.update(f"{source}{numbers}".encode())
        names += sorted(set(re.findall(r"(?m)^from (longwatch\.kernels\.cpu\.\w+) import", source)) - set(names))
    return Path(os.environ.get("LONGWATCH_CACHE") or user_cache_path("longwatch")) / "numba" / digest.hexdigest()[:20]


class _Locator(caching._CacheLocator):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get_cache_path(self) -> str:
        return str(self._folder)

    def get_source_stamp(self) -> str:
        return self._folder.name

    def get_disambiguator(self) -> str:
        return "0"

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> "_Locator":
        return cls(cache_folder(py_func.__module__))


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class DiskCache(caching.FunctionCache):
    """The cache only saves time, so a damaged or read-only one must not stop a run."""

    _impl_class = _CacheImpl

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba would add a pickle of the closure, which differs between processes. The folder covers the source.
        return sig, codegen.magic_tuple()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)
