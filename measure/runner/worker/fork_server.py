"""The worker's own side: it imports the heavy libraries once, and forks a process for each cell."""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from longwatch.measure.runner.worker.cell_process import run_cell
from longwatch.measure.runner.worker.messages import BenchmarkFolder, Outcome, Progress, Request, Selection
from longwatch.process import Child, ChildFailed
from longwatch.results.records import Cell, Metric, Status

# Warm-up may compile some kernels, and the first full-length sample the rest.
MAX_RESTARTS = 2
MAX_SAMPLES = 40


def select(folder: BenchmarkFolder) -> Selection | str:
    """The selection, or one line that says what is wrong with it. It fetches the models, so that no cell has to."""
    selection, libraries = folder.load("selection"), folder.load("workloads.libraries")
    limit_of = functools.cache(libraries.max_model_length)
    try:
        profile = selection.selected_profile(folder.variables)
        for cell in (cell for cell in profile.cells if cell.suite.longest_request):
            need, limit = cell.suite.longest_request(cell.params), limit_of(cell.params["model"])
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


def serve(folder: BenchmarkFolder, pipe: "Connection[Progress | list[Outcome], Request]") -> None:
    profile = folder.load("selection").selected_profile(folder.variables)
    suites, preload = folder.load("suites").SUITES, folder.load("workloads.libraries").preload
    preload()
    while True:
        request = pipe.recv()
        preload(request.cell.params.get("model"))
        cell = replace(profile.cells[0], suite=suites[request.cell.suite], params=request.cell.params)
        run = functools.partial(run_cell, folder, cell, profile.num_samples, request)
        pipe.send(_measure(request, run, profile, pipe.send))


class _Execution:
    """A cell's process, as the worker follows it."""

    def __init__(self, child: Child[bool, bool | Outcome], metrics: tuple[Metric, ...]) -> None:
        self.child, self._metrics = child, metrics
        self.has_compiled = False
        self.outcome: Outcome | None = None

    def wait(self) -> None:
        """Until the process wants its next turn, ends or runs out of time."""
        try:
            message = self.child.receive()
        except ChildFailed as error:
            message = Outcome.without_values(self._metrics, Status.FAILED, error.cause)
        if isinstance(message, bool):
            self.has_compiled = message
            return
        if message.measurements[0].status is Status.FAILED:
            message = Outcome.without_values(self._metrics, Status.FAILED, f"{message.reason}\n{self.child.output()}")
        self.outcome = message
        self.child.close()


def _measure(
    request: Request, run: Callable[..., None], profile: Any, report: Callable[[Progress], None]
) -> list[Outcome]:
    """One process a checkout. They warm up together and then take turns, so that noise falls on all alike."""
    restarts_left = MAX_RESTARTS
    while True:
        with ExitStack() as stack:
            children = (
                stack.enter_context(Child(functools.partial(run, checkout), fork=True, timeout_s=profile.timeout_s))
                for checkout in request.checkouts
            )
            executions = [_Execution(child, request.metrics) for child in children]
            for execution in executions:
                execution.wait()
            turn, started = 0, time.monotonic()
            # The compiler's time and memory are not the cell's. Its output is now on disk, so start afresh.
            while not (restarts_left and any(execution.has_compiled for execution in executions)):
                running = [execution for execution in executions if execution.outcome is None]
                if not running:
                    return [execution.outcome for execution in executions if execution.outcome]
                turn += 1
                if turn <= profile.num_samples:
                    report(Progress(turn, profile.num_samples))
                wants_sample = turn <= MAX_SAMPLES and time.monotonic() - started < request.min_sampling_s
                for execution in running:
                    execution.child.send(wants_sample)
                    execution.wait()
        restarts_left -= 1
