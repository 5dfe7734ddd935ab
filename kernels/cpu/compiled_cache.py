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
from numba.core import caching, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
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


@global_compiler_lock
def address_of_function(module: str, name: str, define: Callable[[Any], None]) -> int:
    """Of the LLVM function that `define`, of `module`, adds to an LLVM module. The code lasts as long as the process.

    Even a small one is worth keeping on disk: compiling anything makes 40 MiB of LLVM resident.
    """
    codegen, folder = cpu_target.target_context.codegen(), cache_folder(module)
    file = caching.IndexDataCacheFile(str(folder), name, folder.name)
    with suppress(Exception):  # absent or damaged
        return int(codegen.unserialize_library(file.load(codegen.magic_tuple())).get_pointer_to_function(name))
    library = codegen.create_library(name)
    library.enable_object_caching()
    define(code := library.create_ir_module(name))
    library.add_ir_module(code)
    with event.trigger_event("numba:run_pass", {"name": name}):  # tells a benchmark that this process has compiled
        address = int(library.get_pointer_to_function(name))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            file.save(codegen.magic_tuple(), library.serialize_using_object_code())
        except Exception:
            file.flush()
    return address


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
