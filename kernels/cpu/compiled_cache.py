"""Keeps kernels' machine code on disk, shared by all processes and checkouts whose `kernels/` is the same."""

import hashlib
import os
import pickle
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

_KERNELS = Path(__file__).parents[1]
_KEEP_UNUSED_S = 30 * 86_400


@cache
def cache_folder() -> Path:
    """Named by a hash of every file in `kernels/`. Numba's own key misses a helper or a constant in another file."""
    digest = hashlib.sha256(numba.__version__.encode())
    for file in sorted(_KERNELS.rglob("[!.]*")):
        if file.is_file() and file.parent.name != "__pycache__":
            digest.update(bytes(file.relative_to(_KERNELS)) + hashlib.sha256(file.read_bytes()).digest())
    # Not platformdirs, which GPU hosts lack.
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "longwatch"
    return Path(os.environ.get("LONGWATCH_CACHE") or usual) / "numba" / digest.hexdigest()[:20]


def remove_unused_folders() -> None:
    """Each edit of `kernels/` leaves a folder behind. Loading from one renews its date."""
    for folder in cache_folder().parent.glob("[0-9a-f]" * 20):
        if folder.stat().st_mtime < time.time() - _KEEP_UNUSED_S:
            shutil.rmtree(folder, ignore_errors=True)


@cache
def has_feature(name: str) -> bool:
    """Whether the processor that code is compiled for has what LLVM calls so. NUMBA_CPU_FEATURES can change it."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@global_compiler_lock
def address_of_function(name: str, define: Callable[[Any], None]) -> int:
    """Of the LLVM function that `define` adds to an LLVM module. The code lasts as long as the process.

    Even a small one is worth keeping on disk: compiling anything makes 40 MiB of LLVM resident.
    """
    codegen, folder = cpu_target.target_context.codegen(), cache_folder()
    file = _CheckedFile(str(folder), name, folder.name)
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


class _CheckedFile(caching.IndexDataCacheFile):
    """Damaged machine code would crash the process, so it is kept compressed, which brings a checksum."""

    def _save_data(self, name: str, data: Any) -> None:
        super()._save_data(name, zlib.compress(self._dump(data), level=1))

    def _load_data(self, name: str) -> Any:
        return pickle.loads(zlib.decompress(super()._load_data(name)))


class _Locator(caching._CacheLocator):
    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return cache_folder().name

    def get_disambiguator(self) -> str:
        return "0"

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> "_Locator":
        return cls()


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class DiskCache(caching.FunctionCache):
    """The cache only saves time, so a damaged or read-only one must not stop a run."""

    _impl_class = _CacheImpl

    def __init__(self, py_func: Callable[..., Any]) -> None:
        super().__init__(py_func)
        self._cache_file = _CheckedFile(self.cache_path, self._impl.filename_base, cache_folder().name)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba would add a pickle of the closure, which differs between processes. The folder covers the source.
        return sig, codegen.magic_tuple()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(OSError):
            os.utime(self.cache_path)
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)
            remove_unused_folders()
