"""Compiles a Python function into a kernel with Numba."""

import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, get_type_hints

import numba
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from longwatch.kernels.cpu.buffers import ACTIVE
from longwatch.kernels.cpu.compiled_cache import DiskCache
from longwatch.kernels.cpu.launch import run_program
from longwatch.kernels.cpu.recording import Recording
from longwatch.kernels.cpu.simd import floats, int64s


class Kernel:
    """Decorates `body(job, item, scratch)`, which does one work item. Threads take items as they become free.

    A job is a named tuple of numbers and addresses, so that one compilation serves every type and shape. The caller
    keeps the tensors behind those addresses alive. `scratch` points to floats that are the thread's own.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._job_class = get_type_hints(body)["job"]
        self._fields = list(get_type_hints(self._job_class).values())
        self._pack = struct.Struct("qqqqq" + "".join("d" if field is float else "q" for field in self._fields)).pack

    def __call__(self, job: NamedTuple, num_items: int, work: int, num_scratch: int = 0, batch: int = 1) -> None:
        """`work` is about the number of multiply-adds, which decides whether threads pay.

        A thread takes `batch` items at once: for small ones, taking them costs as much as doing them.
        """
        stage = self._pack(self._compiled.address, -(-num_items // batch), 16 + 8 * len(job), num_items, batch, *job)
        work = work if num_items > batch else 0
        run_program(stage, work, num_scratch)
        if isinstance(recording := ACTIVE.get(), Recording):
            recording.add(self._body.__name__, stage, work, num_scratch)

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

        def entry(words: int, number: int, scratch: int) -> None:
            num_items, batch = int64s(words)[0], int64s(words)[1]
            for item in range(number * batch, min((number + 1) * batch, num_items)):
                body(load_job(words + 16), item, floats(scratch))

        entry.__qualname__ = f"{self._body.__module__}.{self._body.__name__}"  # names the symbol and the cache file
        compiled: Any = CFunc(entry, ((types.int64,) * 3, types.none), {}, {"error_model": "numpy"})
        compiled._cache = DiskCache(entry)
        compiled.compile()
        return compiled
