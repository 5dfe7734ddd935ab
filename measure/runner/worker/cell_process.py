"""A cell's own process, forked from the worker. It stops before each sample until it is given its turn."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from importlib import import_module, invalidate_caches
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from longwatch.measure.installed import PACKAGE
from longwatch.measure.runner.worker.messages import COMMIT_FILE, BenchmarkFolder, Checkout, Outcome, Pause, Request
from longwatch.process import queued_s
from longwatch.results.history.git import Repository
from longwatch.results.records import Kind, Measurement, Metric, Status

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# With less work, a wait is as likely to fall in our own book-keeping as in the sample, and too rare to move a median.
_MIN_WORK_S = 0.001
_MAX_SPIN_S = 0.25


class WrongCode(Exception):
    """The process loaded other code than the commit's."""


def run_cell(
    folder: BenchmarkFolder,
    cell: Any,
    num_samples: int,
    request: Request,
    checkout: Checkout | None,
    pipe: "Connection[Pause | Outcome, bool]",
) -> None:
    """Before each sample it sends a `Pause`, and is told whether an extra sample is wanted."""
    _steady_the_allocator()
    os.environ["OMP_DYNAMIC"] = "false"  # an engine that gave up threads would be slow beside others, and never wait
    has_compiled = _watch_kernel_cache() if "tensor_parallel_size" in cell.params else _watch_compiler()
    # Of the samples alone: warming up shares the cores with the other commit's process by design.
    cpu_wait: Callable[[], float] | None = None

    def wait_turn() -> bool:
        nonlocal cpu_wait
        pause = has_compiled(), cpu_wait() if cpu_wait else None
        if len(request.checkouts) > 1:
            _let_threads_rest()
        pipe.send(pause)
        wants_sample = pipe.recv()
        cpu_wait = _watch_cpu_wait()
        return wants_sample

    suite, metrics = folder.load("suite"), request.metrics
    try:
        if checkout and not (checkout.source / PACKAGE).is_dir():
            raise suite.Unsupported(f"this commit has no {PACKAGE} package")
        with _package_of(checkout):
            execute, bench = folder.load("execution").execute, suite.Bench(num_samples, wait_turn)
            readings, profiles = (
                request.profiler(execute, cell, bench) if request.profiler else (execute(cell, bench), ())
            )
        outcome = Outcome(list(_measurements(metrics, readings)), profiles=profiles)
    except suite.Unsupported as error:
        outcome = Outcome.without_values(metrics, Status.SKIPPED, str(error))
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome.without_values(metrics, Status.FAILED, f"{type(error).__name__}: {error}".partition("\n")[0])
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(outcome)


@contextlib.contextmanager
def _package_of(checkout: Checkout | None) -> Iterator[None]:
    """In the block, `longwatch` is the checkout's package and not the one that this file belongs to."""
    own = {name: sys.modules.pop(name) for name in _loaded_modules()}
    if checkout:
        sys.path.insert(0, str(checkout.source))
        invalidate_caches()  # the worker may have listed the folder under another commit
    try:
        yield
        if checkout:
            _prove_origin(checkout)
    finally:
        sys.modules.update(own)  # pickle looks the messages' classes up by name


def _loaded_modules() -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] == PACKAGE]


def _prove_origin(checkout: Checkout) -> None:
    root = checkout.root.resolve()
    for name in _loaded_modules():
        file = getattr(sys.modules[name], "__file__", None)
        if file and not Path(file).resolve().is_relative_to(root):
            raise WrongCode(f"{name} came from {file}, outside the checkout {root}")
    is_copy = (root / COMMIT_FILE).is_file() and not (root / ".git").exists()
    commit = (root / COMMIT_FILE).read_text() if is_copy else Repository(root).head()
    if commit != checkout.commit:
        raise WrongCode(f"the checkout {root} is at {commit}, not {checkout.commit}")


def _measurements(metrics: tuple[Metric, ...], readings: Mapping[str, Any]) -> Iterator[Measurement]:
    for metric in metrics:
        reading = readings[metric.name]
        yield Measurement(metric, samples=tuple(map(float, reading.samples)))
        for phase, samples in reading.phases.items():
            part = replace(metric, benchmark=f"{metric.benchmark}.{phase}", name=f"{metric.name}.{phase}")
            yield Measurement(replace(part, kind=Kind.PHASE), samples=tuple(map(float, samples)))
        for name, samples in reading.counters.items():
            counter = replace(metric, benchmark=f"{metric.suite}.{name}", name=name, kind=Kind.DATA_COUNTER)
            yield Measurement(counter, samples=tuple(map(float, samples)))


def _steady_the_allocator() -> None:
    """glibc raises these two limits as a process runs; set them to where it stops.

    Left alone, about half of all processes hand their working memory back after each step and fault it in again,
    and the others never do. That luck moved a short prefill by 10% between processes of the same code.
    """
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _watch_cpu_wait() -> Callable[[], float]:
    """How long the threads have waited for a core since now, in seconds a second."""
    waited_s, started_s, worked_s = queued_s(), time.monotonic(), time.process_time()

    def cpu_wait() -> float:
        if time.process_time() - worked_s < _MIN_WORK_S:
            return 0.0
        return max(queued_s() - waited_s, 0) / (time.monotonic() - started_s)

    return cpu_wait


def _let_threads_rest() -> None:
    """OpenMP's threads spin for a while after their work, and would take a core from the other commit's sample."""
    deadline_s, own = time.monotonic() + _MAX_SPIN_S, str(threading.get_native_id())
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            while path.parent.name != own and b") R " in path.read_bytes() and time.monotonic() < deadline_s:
                time.sleep(0.001)


def _watch_kernel_cache() -> Callable[[], bool]:
    """Ranks compile in processes of their own, which shows only in the commit's cache of kernels."""
    started_at = time.time()

    def has_grown() -> bool:
        folder = import_module(f"{PACKAGE}.kernels.cpu.compiled_cache").cache_folder()
        return any(file.stat().st_mtime > started_at for file in folder.rglob("*.nbc"))

    return has_grown


def _watch_compiler() -> Callable[[], bool]:
    """Whether Numba has compiled anything since now. Loading from its disk cache does not count."""
    if "numba" not in sys.modules:
        return lambda: False
    from numba.core import event

    listener = event.TimingListener()
    event.register("numba:run_pass", listener)  # "numba:compile" leaves out C callbacks
    return lambda: bool(listener.done)
