"""Stands in for asv's loop over one commit's benchmarks, and stores each result as it arrives."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from longwatch.measure.asv.observer import observed
from longwatch.measure.console import say
from longwatch.measure.runner.plan import Slot, Task, only, plan
from longwatch.measure.runner.session import Session, say_if_not_ok, time_probe
from longwatch.measure.runner.worker import has_worker
from longwatch.results.records import Measurement

if TYPE_CHECKING:
    from longwatch.measure.runner.ray_dispatch import Dispatcher


@dataclass(frozen=True)
class Recorder:
    session: Session
    stores: bool
    resumes: bool = False
    dispatcher: "Dispatcher | None" = None

    def wrap(self, asv_loop: Callable[..., Any], *, is_built: bool = True) -> Callable[..., Any]:
        """`asv_loop` is asv's `run_benchmarks`, or its `skip_benchmarks` for a commit that could not be built."""

        def loop(benchmarks: Any, env: Any, results: Any, **options: Any) -> Any:
            def in_asv(tasks: list[Task]) -> None:
                for group in _groups(benchmarks, tasks) if budget.is_limited else [tasks]:
                    asv_loop(only(benchmarks, group), env, results=results, **options)

            session, budget, commit_hash = self.session, self.session.budget, results.commit_hash
            # asv's profiler has to be inside the benchmark's process.
            in_worker = is_built and has_worker(session.conf, env) and not options.get("profile")
            tasks = plan(benchmarks, in_worker)
            if self.resumes and not (tasks := self._unfinished(tasks, commit_hash, env)):
                if "new" in session.details:
                    # Its run was cut short after the last cell, and would keep the commit new for ever.
                    with session.recording(commit_hash, env, []):
                        pass
                return results
            budget.require_time()
            if budget.is_limited:
                tasks = session.past().most_useful_first(tasks)
            if self.dispatcher and (cells := [task for task in tasks if task.in_worker]):
                self.dispatcher.measure(cells, env, commit_hash)
                tasks = [task for task in tasks if not task.in_worker]
            if tasks:
                self._run(tasks, env, commit_hash, in_asv)
            return results

        return loop

    def _run(self, tasks: list[Task], env: Any, commit_hash: str | None, in_asv: Callable[[list[Task]], None]) -> None:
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
            measured = self._in_worker([task for task in tasks if task.in_worker], env, store)
            metrics = {slot: metric for task in tasks for slot, metric in task.metrics.items()}
            # asv's table for each metric is very wide. Stored cells are printed in one table at the end instead.
            unprinted = {name for name, _ in measured if run}
            with observed(metrics, measured, report, unprinted, session.budget.require_time):
                in_asv(tasks)

    def _in_worker(
        self, cells: list[Task], env: Any, store: Callable[[list[Measurement]], None]
    ) -> dict[Slot, Measurement]:
        session, budget = self.session, self.session.budget
        measured: dict[Slot, Measurement] = {}
        left = list(cells)
        while left:
            budget.require_time()
            left.remove(task := budget.choose(left))
            say(f"  Cell {len(cells) - len(left)} of {len(cells)}: {task.label}")
            started_s = time.monotonic()
            (measurements,) = session.measure(task, [env], watch=budget.require_time)
            budget.note(task, time.monotonic() - started_s)
            store(measurements)
            say_if_not_ok("cell", measurements[0])
            by_metric = {measurement.metric: measurement for measurement in measurements}
            measured |= {slot: by_metric[metric] for slot, metric in task.metrics.items()}
        return measured

    def _unfinished(self, tasks: list[Task], commit_hash: str, env: Any) -> list[Task]:
        store = self.session.store()
        if store is None:
            return tasks
        runs = store.runs(store.run_ids.get(commit_hash, ()))
        own = [run.id for run in runs if self.session.is_own(run) and run.environment == env.name]
        done = {store.series[observation.series_id].key for observation in store.observations(run_ids=own)}
        left = [
            replace(task, metrics=metrics)
            for task in tasks
            if (metrics := {slot: metric for slot, metric in task.metrics.items() if metric.key not in done})
        ]
        if len(left) < len(tasks):
            say(f"  Resuming: {len(tasks) - len(left)} of {len(tasks)} cells are stored already.")
        return left


def _groups(benchmarks: Any, tasks: list[Task]) -> list[list[Task]]:
    """asv sorts what it is given by name, so it gets one benchmark at a time, or those that share a `setup_cache`."""
    groups: dict[str | None, list[Task]] = defaultdict(list)
    for task in tasks:
        name, _ = next(iter(task.metrics))
        groups[None if task.in_worker else benchmarks[name].get("setup_cache_key") or name].append(task)
    return list(groups.values())
