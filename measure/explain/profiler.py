"""Executes a cell or an ordinary asv benchmark under a profiler, in the measured commit's process."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from longwatch.measure.explain.memory import memory_costs
from longwatch.measure.explain.stacks import Costs
from longwatch.measure.explain.timing import is_overhead, time_costs

_ORDINARY_SAMPLE_S = 0.05


class Mode(StrEnum):
    TIME = "own time"
    PEAK = "memory held at the peak"
    HELD = "memory still held at the end"


@dataclass(frozen=True)
class Profiler:
    """`folders` hold our own copy of the profilers, for a commit whose environment has none."""

    mode: Mode
    metric: str
    folders: tuple[str, ...]

    def __call__(self, execute: Callable[[Any, Any], Any], cell: Any, bench: Any) -> tuple[Any, list[Costs]]:
        """A cell's readings, and its costs: time for each sample, and memory once for all."""
        self._prepare()
        profiles: list[Costs] = []

        def samples() -> Iterator[int]:
            for number in bench.samples():
                if self.mode is Mode.HELD and not profiles:
                    profiles.append(whole_run.enter_context(memory_costs(at_peak=False)))
                with ExitStack() as sample:
                    if self.mode is Mode.TIME:
                        profiles.append(sample.enter_context(time_costs()))
                    yield number
            whole_run.close()  # what follows checks the output

        with ExitStack() as whole_run:
            if self.mode is Mode.PEAK:
                profiles.append(whole_run.enter_context(memory_costs(at_peak=True)))
            readings = execute(cell, SimpleNamespace(**vars(bench), samples=samples))
        (metric,) = (one for one in cell.suite.metrics if one.name == self.metric)
        if function := getattr(metric, "timed_in", ""):
            file = cell.suite.workload.partition(":")[0] + ".py"
            parts = [_inside(costs, file, function) for costs in profiles]
            # A sample may repeat the function, and more often on the faster side.
            pairs = zip(parts, readings[self.metric].samples, strict=False)
            profiles = [_scaled(costs, seconds / (sum(costs.values()) or 1)) for costs, seconds in pairs]
        return readings, [_without_overhead(costs) for costs in profiles]

    def serve_ordinary(self, folder: str, name: str, work_folder: str, pipe: "Connection[Costs, None]") -> None:
        """Answers each message with the costs of one call of an asv benchmark."""
        self._prepare()
        from asv_runner.discovery import get_benchmark_from_name

        os.chdir(work_folder)
        for module in [one for one in sys.modules if one.partition(".")[0] == "longwatch"]:
            del sys.modules[module]  # a benchmark that imports it means the commit's
        pipe.recv()
        with ExitStack() as whole_run:  # as in asv, a peak includes imports and set-up
            costs = whole_run.enter_context(memory_costs(at_peak=True)) if self.mode is Mode.PEAK else {}
            benchmark = get_benchmark_from_name(folder, name)
            benchmark.set_cache(benchmark.do_setup_cache())
            if benchmark.do_setup():
                sys.exit("the benchmark skips itself")
            _call(benchmark)
        if self.mode is Mode.HELD:
            benchmark.do_teardown()
            benchmark.do_setup()
            with memory_costs(at_peak=False) as costs:
                _kept = _call(benchmark)
        while True:
            if self.mode is Mode.TIME:
                costs = _time_of_a_call(benchmark)
            benchmark.do_teardown()  # the process may be ended at any time from here on
            pipe.send(costs)
            pipe.recv()
            benchmark.do_setup()

    def _prepare(self) -> None:
        sys.path += self.folders  # last, so that the commit's own libraries come first
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # a GPU's kernel then takes its time on the line that launches it


def _time_of_a_call(benchmark: Any) -> Costs:
    num_calls, until_s = 0, time.monotonic() + _ORDINARY_SAMPLE_S
    with time_costs() as costs:
        while not num_calls or time.monotonic() < until_s:
            benchmark.do_teardown()  # a call may use up what was set up
            benchmark.do_setup()
            _call(benchmark)
            num_calls += 1
    return _without_overhead(_scaled(_inside(costs, __file__, _call.__name__), 1 / num_calls))


def _call(benchmark: Any) -> Any:
    return benchmark.func(*benchmark._build_params())


def _inside(costs: Costs, file: str, function: str) -> Costs:
    return {
        stack: cost
        for stack, cost in costs.items()
        if any(name == function and path.endswith(file) for path, _, name in stack)
    }


def _scaled(costs: Costs, factor: float) -> Costs:
    return {stack: cost * factor for stack, cost in costs.items()}


def _without_overhead(costs: Costs) -> Costs:
    return {stack: cost for stack, cost in costs.items() if not is_overhead(stack)}
