"""Stands in for asv's loop over one commit's benchmarks, and stores each result as it arrives."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from longwatch.results.asv_plugin.console import say
from longwatch.results.asv_plugin.observer import observed
from longwatch.results.asv_plugin.plan import Slot, Task, only, plan
from longwatch.results.asv_plugin.session import Session, say_if_not_ok, time_probe
from longwatch.results.asv_plugin.worker import has_worker
from longwatch.results.records import Measurement


@dataclass(frozen=True)
class Recorder:
    session: Session
    stores: bool
    resumes: bool = False

    def wrap(self, asv_loop: Callable[..., Any], *, is_built: bool = True) -> Callable[..., Any]:
        """`asv_loop` is asv's `run_benchmarks`, or its `skip_benchmarks` for a commit that could not be built."""

        def loop(benchmarks: Any, env: Any, results: Any, **options: Any) -> Any:
            # asv's profiler has to be inside the benchmark's process.
            in_worker = is_built and has_worker(self.session.conf, env) and not options.get("profile")
            tasks = plan(benchmarks, in_worker)
            if self.resumes:
                tasks = self._unfinished(tasks, results.commit_hash, env)
            if tasks:
                narrowed = only(benchmarks, tasks)
                self._run(tasks, env, results.commit_hash, lambda: asv_loop(narrowed, env, results=results, **options))
            return results

        return loop

    def _run(self, tasks: list[Task], env: Any, commit_hash: str | None, asv_loop: Callable[[], Any]) -> None:
        session = self.session
        with session.recording(commit_hash, env, tasks) if self.stores else nullcontext() as run:

            def store(measurements: list[Measurement]) -> None:
                if run:
                    session.add(run, measurements)

            def report(measurement: Measurement) -> None:
                store([measurement])
                say_if_not_ok(measurement.metric.benchmark, measurement)

            if run:
                store(time_probe())
            measured: dict[Slot, Measurement] = {}
            cells = [task for task in tasks if task.in_worker]
            for number, task in enumerate(cells, 1):
                say(f"  Cell {number} of {len(cells)}: {task.label}")
                (measurements,) = session.measure(task, [env])
                store(measurements)
                say_if_not_ok("cell", measurements[0])
                by_metric = {measurement.metric: measurement for measurement in measurements}
                measured |= {slot: by_metric[metric] for slot, metric in task.metrics.items()}
            metrics = {slot: metric for task in tasks for slot, metric in task.metrics.items()}
            # asv's table for each metric is very wide. Stored cells are printed in one table at the end instead.
            with observed(metrics, measured, report, unprinted={name for name, _ in measured if run}):
                asv_loop()

    def _unfinished(self, tasks: list[Task], commit_hash: str, env: Any) -> list[Task]:
        store = self.session.store()
        if store is None:
            return tasks
        stored = (store.series[series_id] for series_id in store.snapshot(commit_hash))
        here = (self.session.machine.fingerprint, env.name)
        done = {series.key for series in stored if (series.machine.fingerprint, series.environment) == here}
        left = [
            replace(task, metrics=metrics)
            for task in tasks
            if (metrics := {slot: metric for slot, metric in task.metrics.items() if metric.key not in done})
        ]
        if len(left) < len(tasks):
            say(f"  Resuming: {len(tasks) - len(left)} of {len(tasks)} cells are stored already.")
        return left
