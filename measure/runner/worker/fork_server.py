"""The worker's own side: it imports the heavy libraries once, and forks a process for each cell."""

import functools
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from longwatch.measure.runner.worker.cell_process import WrongCode, run_cell
from longwatch.measure.runner.worker.messages import (
    AHEAD_VARIABLE,
    BenchmarkFolder,
    Checkout,
    Outcome,
    Pause,
    Request,
    Selection,
)
from longwatch.measure.runner.worker.retakes import Retakes
from longwatch.process import Child, ChildFailed, call
from longwatch.results.records import Cell, Metric, Status
from longwatch.results.settings import TIMED_KINDS

# Warm-up may compile some kernels, and the first full-length sample the rest.
MAX_RESTARTS = 2
MAX_SAMPLES = 40
# Two pools of spinning threads slow each other's short steps tenfold. Longer work, such as compiling, may overlap.
_WARM_UP_ALONE_S = 4


def select(folder: BenchmarkFolder) -> Selection | str:
    """The selection, or one line that says what is wrong with it. It fetches the models, so that no cell has to."""
    selection, libraries = folder.load("selection"), folder.load("workloads.libraries")
    limit_of = functools.cache(libraries.max_model_length)
    try:
        profile = selection.selected_profile(folder.variables)
        for cell in (cell for cell in profile.cells if cell.suite.longest_request):
            weights = {name: cell.params[name] for name in ("quantization", "load_format") if name in cell.params}
            need, limit = cell.suite.longest_request(cell.params), limit_of(cell.params["model"], **weights)
            if need > limit:
                return (
                    f"{cell.suite.name}({cell.label}) needs {need} tokens and the model takes {limit}:"
                    " choose shorter lengths with --jobs or --profile, or another --model."
                )
    except folder.load("suite").SettingsError as error:
        return str(error)
    elsewhere = [
        (
            Cell(cell.suite.name, cell.params),
            [f"{cell.suite.name}.{one.name}({cell.label})" for one in cell.suite.metrics],
        )
        for cell in selection.whole_profile(folder.variables).cells
        if cell not in profile.cells
    ]
    return Selection(profile.name, profile.text, len(profile.cells), elsewhere, libraries.PACKAGES)


def serve(folder: BenchmarkFolder, shares_libraries: bool, pipe: "Connection[list[Outcome], Request]") -> None:
    profile = folder.load("selection").selected_profile(folder.variables)
    suites, preload = folder.load("suites").SUITES, folder.load("workloads.libraries").preload
    if shares_libraries:
        preload()
    was_ever_quiet = True
    while True:
        request = pipe.recv()
        load = functools.partial(preload, request.cell.params.get("model"))
        # A cell with the same pattern file, or likewise with none, knows where that lies.
        alike = (one for one in profile.cells if one.params.get("pattern") == request.cell.params.get("pattern"))
        own = next(alike, profile.cells[0])
        cell = replace(own, suite=suites[request.cell.suite], params=request.cell.params)
        run = functools.partial(run_cell, folder, cell, profile.num_samples, request)
        if shares_libraries:
            load()
        else:
            run = functools.partial(_on_own_libraries, load, run)
        outcomes, was_ever_quiet = _measure(request, run, profile, was_ever_quiet)
        pipe.send(outcomes)


def _on_own_libraries(preload: Callable[[], None], run: Callable[..., None], checkout: Checkout, pipe: Any) -> None:
    """The cell's process is forked after the imports here too, since its peak memory would otherwise be higher."""
    if checkout.libraries:
        if early := [one.name for one in pkgutil.iter_modules([str(checkout.libraries)]) if one.name in sys.modules]:
            raise WrongCode(f"{early[0]} was imported before the commit's own: import it in a workload or `preload`")
        sys.path.insert(0, str(checkout.libraries))
        os.environ[AHEAD_VARIABLE] = str(checkout.libraries)
    preload()
    call(functools.partial(run, checkout, pipe), fork=True, shows_output=True)


class _Execution:
    """A cell's process, as the worker follows it."""

    def __init__(self, child: Child[bool, Pause | Outcome], metrics: tuple[Metric, ...]) -> None:
        self.child, self._metrics = child, metrics
        self.has_compiled = False
        self.cpu_wait: float | None = None
        self.outcome: Outcome | None = None

    def wait(self) -> None:
        """Until the process wants its next turn, ends or runs out of time."""
        self.cpu_wait = None
        try:
            message = self.child.receive()
        except ChildFailed as error:
            message = Outcome.without_values(self._metrics, Status.FAILED, error.cause)
        if isinstance(message, tuple):
            self.has_compiled, self.cpu_wait = message
            return
        if message.measurements[0].status is Status.FAILED:
            message = Outcome.without_values(self._metrics, Status.FAILED, f"{message.reason}\n{self.child.output()}")
        self.outcome = message
        self.child.close()


def _measure(
    request: Request, run: Callable[..., None], profile: Any, was_ever_quiet: bool
) -> tuple[list[Outcome], bool]:
    """One process a checkout. They warm up and then take turns, so that noise falls on all alike.

    It also returns whether any turn was undisturbed.
    """
    is_timed = not request.profiler and any(metric.kind in TIMED_KINDS for metric in request.metrics)
    limit_s = profile.timeout_s / 3 if is_timed else 0  # retakes must never make a cell time out
    restarts_left = MAX_RESTARTS
    while True:
        with ExitStack() as stack:
            begun_s = time.monotonic()
            executions: list[_Execution] = []
            for checkout in request.checkouts:
                if executions:
                    executions[-1].child.poll(_WARM_UP_ALONE_S)
                start = functools.partial(run, checkout)
                child = stack.enter_context(Child(start, fork=True, timeout_s=profile.timeout_s))
                executions.append(_Execution(child, request.metrics))
            for execution in executions:
                execution.wait()
            turn, started = 0, time.monotonic()
            retakes = Retakes(profile.num_samples, limit_s, was_ever_quiet)
            # The compiler's time and memory are not the cell's. Its output is now on disk, so start afresh.
            while not (restarts_left and any(execution.has_compiled for execution in executions)):
                running = [execution for execution in executions if execution.outcome is None]
                if not running:
                    outcomes = [retakes.sift(one.outcome, side) for side, one in enumerate(executions) if one.outcome]
                    elapsed_s = time.monotonic() - begun_s
                    return [replace(one, elapsed_s=elapsed_s) for one in outcomes], bool(retakes.quiet_turns)
                turn += 1
                wants_sample = turn <= MAX_SAMPLES and time.monotonic() - started < request.min_sampling_s
                wants_sample = wants_sample or retakes.wants_sample()
                for execution in running:
                    execution.child.send(wants_sample)
                    execution.wait()
                if any(execution.cpu_wait is not None for execution in running):
                    retakes.note([execution.cpu_wait or 0 for execution in executions])
        restarts_left -= 1
