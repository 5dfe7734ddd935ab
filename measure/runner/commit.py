"""Measures one commit's benchmarks, and stores each result as it arrives."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from asv.console import log
from asv.runner import log_benchmark_result

from longwatch.measure.console import say
from longwatch.measure.probe import time_probe
from longwatch.measure.runner.asv_results import add_result
from longwatch.measure.runner.ordinary import NOT_BUILT, failed, run_ordinary
from longwatch.measure.runner.plan import Slot, Task, plan
from longwatch.measure.runner.priority import read_past
from longwatch.measure.runner.session import Session, say_if_not_ok
from longwatch.results.records import Measurement

Keep = Callable[[list[Measurement]], None]


@dataclass(frozen=True)
class CommitRunner:
    """`dispatch` takes the cells that would go to a worker here, and has them measured and stored elsewhere."""

    session: Session
    stores: bool = True
    dispatch: Callable[[Sequence[Task], Any, str], None] | None = None

    def measure(self, benchmarks: Any, env: Any, results: Any, *, is_built: bool = True, **asv_options: Any) -> Any:
        """It takes the arguments of asv's `run_benchmarks`, and fills `results` as that does."""
        session, budget, commit_hash = self.session, self.session.budget, results.commit_hash
        # asv's profiler has to be inside the benchmark's process.
        tasks = plan(benchmarks, is_built and session.project.uses_worker(env) and not asv_options.get("profile"))
        if (session.options.resume or session.options.pool) and not (
            tasks := self._unfinished(tasks, commit_hash, env)
        ):
            if "new" in session.details:
                # Its run was cut short after the last cell, and would keep the commit new for ever.
                with session.recording(commit_hash, env, []):
                    pass
            return results
        budget.require_time()
        if is_built and not session.apply_pins(env, commit_hash):
            return results
        if budget.is_limited:
            tasks = read_past(session).most_useful_first(tasks)
        if self.dispatch and (cells := [task for task in tasks if task.in_worker]):
            self.dispatch(cells, env, commit_hash)
            if not (tasks := [task for task in tasks if not task.in_worker]):
                return results
        with session.recording(commit_hash, env, tasks) if self.stores else nullcontext() as recording:
            keep: Keep = recording.add if recording else lambda measurements: None

            def report(measurement: Measurement) -> None:
                keep([measurement])
                say_if_not_ok(measurement.metric.benchmark, measurement)

            if recording:
                keep(time_probe())
            if is_built:
                measured = self._in_worker([task for task in tasks if task.in_worker], env, keep)
            else:
                measured = {slot: failed(metric, NOT_BUILT) for task in tasks for slot, metric in task.metrics.items()}
                for measurement in measured.values():
                    report(measurement)
            self._hand_to_asv(measured, benchmarks, results, asv_options)
            ordinary = [task for task in tasks if is_built and not task.in_worker]
            for group in _groups(benchmarks, ordinary) if budget.is_limited else filter(None, [ordinary]):
                run_ordinary(benchmarks, group, env, report, budget.require_time, results=results, **asv_options)
        return results

    def _in_worker(self, cells: list[Task], env: Any, keep: Keep) -> dict[Slot, Measurement]:
        budget = self.session.budget
        measured: dict[Slot, Measurement] = {}
        left = list(cells)
        while left:
            budget.require_time()
            left.remove(task := budget.choose(left))
            say(f"  Cell {len(cells) - len(left)} of {len(cells)}: {task.label}")
            started_s = time.monotonic()
            (measurements,) = self.session.execute(task, [env])
            budget.note(task, time.monotonic() - started_s)
            keep(measurements)
            say_if_not_ok("cell", measurements[0])
            by_metric = {measurement.metric: measurement for measurement in measurements}
            measured |= {slot: by_metric[metric] for slot, metric in task.metrics.items()}
        return measured

    def _hand_to_asv(
        self, measured: dict[Slot, Measurement], benchmarks: Any, results: Any, asv_options: dict[str, Any]
    ) -> None:
        sample_options = {name: asv_options.get(name, False) for name in ("record_samples", "append_samples")}
        for name in sorted({name for name, _ in measured}):
            add_result(results, benchmarks[name], measured, **sample_options)
            log.step()
            if not self.stores:  # asv's table for each metric is very wide, and stored cells get one table at the end
                log.info(name, reserve_space=True)
                log_benchmark_result(results, benchmarks[name], asv_options.get("show_stderr", False))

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
    groups: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        name, _ = next(iter(task.metrics))
        groups[benchmarks[name].get("setup_cache_key") or name].append(task)
    return list(groups.values())
