"""Compiles kernels with Numba, keeps the machine code on disk, and runs it on torch's number of threads."""

import hashlib
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic
from platformdirs import user_cache_path

from longwatch.kernels.cpu.simd import claim, floats, instruction

# Below this many multiply-adds, waking other threads costs more than it saves.
MIN_PARALLEL_WORK = 200_000

helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@cache
def cache_folder() -> Path:
    """Named by a hash of all CPU kernel sources. Numba's own key misses an edit to a helper in another file."""
    digest = hashlib.sha256(numba.__version__.encode())
    here = Path(__file__).parent
    for source in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]):  # constants are compiled in from both
        digest.update(source.name.encode() + source.read_bytes())
    return Path(os.environ.get("LONGWATCH_CACHE") or user_cache_path("longwatch")) / "numba" / digest.hexdigest()[:20]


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


class _DiskCache(caching.FunctionCache):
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


class Kernel:
    """Decorates `body(job, item, scratch)`, which does one work item. Threads take items as they become free.

    A job is a named tuple of numbers and addresses, so that one compilation serves every type and shape. The caller
    keeps the tensors behind those addresses alive. `scratch` points to floats that are the thread's own.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._job_class = get_type_hints(body)["job"]
        self._fields = list(get_type_hints(self._job_class).values())
        self._pack = struct.Struct("".join("d" if field is float else "q" for field in self._fields)).pack

    def __call__(self, job: NamedTuple, num_items: int, work: int, num_scratch: int = 0) -> None:
        num_threads = _follow_torch(threading.get_ident(), torch.get_num_threads())
        if work < MIN_PARALLEL_WORK or num_items == 1:
            num_threads = 1
        _launch(self._compiled.address, self._pack(*job), num_items, num_threads, num_scratch)

    @cached_property
    def _compiled(self) -> Any:
        """A C function: called through its address, it is not optimised all over again inside the parallel loop."""
        body = numba.njit(inline="always")(self._body)
        job_type = types.BaseTuple.from_types([numba.typeof(field()) for field in self._fields], self._job_class)

        @intrinsic
        def load_job(_: Any, address: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
                return builder.load(builder.inttoptr(values[0], context.get_value_type(job_type).as_pointer()))

            return job_type(types.int64), generate

        def entry(job: int, item: int, scratch: int) -> None:
            body(load_job(job), item, floats(scratch))

        entry.__qualname__ = f"entry{self._body.__name__}"  # names the symbol and the cache file
        compiled: Any = CFunc(entry, ((types.int64,) * 3, types.none), {}, {"error_model": "numpy"})
        compiled._cache = _DiskCache(entry)
        compiled.compile()
        return compiled


@instruction(types.none(types.int64, types.int64, types.int64, types.int64))
def _call(builder: Any, function: Any, *arguments: Any) -> None:
    signature = ir.FunctionType(cgutils.voidptr_t, [argument.type for argument in arguments])
    builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)


@helper
def _work(function: int, job: np.ndarray, num_items: int, counter: np.ndarray, scratch: np.ndarray) -> None:
    item = claim(counter)
    while item < num_items:
        _call(function, job.ctypes.data, item, (np.int64(scratch.ctypes.data) + 63) // 64 * 64)
        item = claim(counter)


@numba.njit(parallel=True, nogil=True)
def _launch(function: int, job: bytes, num_items: int, num_threads: int, num_scratch: int) -> None:
    counter, fields = np.empty(1, np.int64), np.frombuffer(job, np.uint8)
    counter[0] = 0
    scratch = np.empty((num_threads, num_scratch + 32), np.float32)
    if num_threads == 1:
        _work(function, fields, num_items, counter, scratch[0])
    else:
        for thread in numba.prange(num_threads):
            _work(function, fields, num_items, counter, scratch[thread])


_launch._cache = _DiskCache(_launch.py_func)


@lru_cache(maxsize=1)
def _follow_torch(caller: int, num_threads: int) -> int:
    """Numba's thread count is per calling thread, and slow to set."""
    usable = min(num_threads, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(usable)
    if torch.get_num_threads() != num_threads:  # Numba's start-up resets the OpenMP runtime that both share
        torch.set_num_threads(num_threads)
    return usable
