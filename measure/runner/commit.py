"""Measures one commit's benchmarks, and stores each result as it arrives."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from asv.console import log
from asv.runner import log_benchmark_result

from longwatch.measure.console import say
from longwatch.measure.probe import time_probe
from longwatch.measure.progress import Step
from longwatch.measure.runner.asv_results import add_result
from longwatch.measure.runner.log import RunLog
from longwatch.measure.runner.ordinary import NOT_BUILT, failed, run_ordinary
from longwatch.measure.runner.plan import Slot, Task, plan, steps_of
from longwatch.measure.runner.priority import read_past
from longwatch.measure.runner.session import Session, say_if_not_ok
from longwatch.results.records import Measurement

Keep = Callable[[Sequence[Measurement]], None]
Dispatch = Callable[[Sequence[Task], Any, str, RunLog], None]


class CommitRunner:
    """`dispatch` takes the cells that would go to a worker here, and has them measured and stored elsewhere.

    `hashes` are the commits to come, which the time left depends on.
    """

    def __init__(
        self, session: Session, stores: bool = True, dispatch: Dispatch | None = None, hashes: Sequence[str] = ()
    ) -> None:
        self.session, self.stores, self.dispatch, self.log = session, stores, dispatch, RunLog(session)
        self._hashes = hashes
        self._to_come: dict[str, dict[str, list[Task]]] = {}  # by environment and commit
        self._later: Counter[Step] = Counter()

    def measure(self, benchmarks: Any, env: Any, results: Any, *, is_built: bool = True, **asv_options: Any) -> Any:
        """It takes the arguments of asv's `run_benchmarks`, and fills `results` as that does."""
        session, budget, commit_hash = self.session, self.session.budget, results.commit_hash
        # asv's profiler has to be inside the benchmark's process.
        every = plan(benchmarks, session.project.uses_worker(env) and not asv_options.get("profile"))
        self._reach(commit_hash, every, env)
        (tasks,) = self._unfinished(every, [commit_hash], env)
        if len(tasks) < len(every):
            say(f"  Resuming: {len(every) - len(tasks)} of {len(every)} cells are stored already.")
        if not tasks and (session.options.resume or session.options.pool):
            if "new" in session.details:
                # Its run was cut short after the last cell, and would keep the commit new for ever.
                with session.recording(commit_hash, env, []):
                    pass
            return results
        budget.require_time()
        if is_built and not session.apply_pins(env, commit_hash):
            return results
        if not is_built:
            tasks = [replace(task, num_rounds=1) for task in tasks]
        if budget.is_limited:
            tasks = read_past(session).most_useful_first(tasks)
        self.log.begin(every, tasks, self._later)
        if is_built and self.dispatch and (cells := [task for task in tasks if task.in_worker]):
            self.dispatch(cells, env, commit_hash, self.log)
            if not (tasks := [task for task in tasks if not task.in_worker]):
                return results
        with session.recording(commit_hash, env, tasks) if self.stores else nullcontext() as recording:
            measured: dict[Slot, Measurement] = {}

            def keep(measurements: Sequence[Measurement]) -> None:
                if recording:
                    recording.add(measurements)

            if recording:
                keep(time_probe())
            for task, measurements in self._executed(tasks, env) if is_built else map(_unbuilt, tasks):
                keep(measurements)
                self.log.report(task, measurements)
                by_metric = {measurement.metric: measurement for measurement in measurements}
                measured |= {slot: by_metric[metric] for slot, metric in task.metrics.items()}
            self._hand_to_asv(measured, benchmarks, results, asv_options)
            ordinary = [task for task in tasks if is_built and not task.in_worker]
            for group in _groups(benchmarks, ordinary) if budget.is_limited else filter(None, [ordinary]):
                report = partial(self._report_ordinary, keep)
                run_ordinary(benchmarks, group, env, report, self._around_ordinary, results=results, **asv_options)
        return results

    def _executed(self, tasks: Sequence[Task], env: Any) -> Iterator[tuple[Task, list[Measurement]]]:
        """Those that go to a worker."""
        budget, left = self.session.budget, [task for task in tasks if task.in_worker]
        while left:
            budget.require_time()
            left.remove(task := budget.choose(left))
            with self.log.running(task):
                (measurements,) = self.session.execute(task, [env])
            yield task, measurements

    def _around_ordinary(self, task: Task) -> AbstractContextManager[None]:
        self.session.budget.require_time()
        return nullcontext() if _has_asvs_log() else self.log.running(task)

    def _report_ordinary(self, keep: Keep, task: Task, measurement: Measurement) -> None:
        keep([measurement])
        if _has_asvs_log():
            say_if_not_ok(measurement.metric.benchmark, measurement.checked())
        else:
            self.log.report(task, [measurement])

    def _hand_to_asv(
        self, measured: dict[Slot, Measurement], benchmarks: Any, results: Any, asv_options: dict[str, Any]
    ) -> None:
        sample_options = {name: asv_options.get(name, False) for name in ("record_samples", "append_samples")}
        for name in sorted({name for name, _ in measured}):
            add_result(results, benchmarks[name], measured, **sample_options)
            log.step()
            if not self.stores:  # asv's table for each metric is very wide, and stored cells get one table at the end
                with log.set_level(logging.INFO):
                    log.info(name, reserve_space=True)
                    log_benchmark_result(results, benchmarks[name], asv_options.get("show_stderr", False))

    def _reach(self, commit_hash: str, tasks: list[Task], env: Any) -> None:
        """Leaves in `_later` what remains once this commit is measured in this environment."""
        if env.name not in self._to_come:
            left = list(self._unfinished(tasks, self._hashes, env))
            self._to_come[env.name] = dict(zip(self._hashes, left, strict=True))
            self._later += steps_of(chain.from_iterable(left))
        self._later -= steps_of(self._to_come[env.name].pop(commit_hash, []))

    def _unfinished(self, tasks: list[Task], hashes: Sequence[str], env: Any) -> Iterator[list[Task]]:
        """For each commit, the tasks without the metrics that --resume leaves out."""
        options = self.session.options
        store = self.session.store() if options.resume or options.pool else None
        for commit_hash in hashes:
            done: set[str] = set()
            if store:
                runs = store.runs(store.run_ids.get(commit_hash, ()))
                own = [run.id for run in runs if self.session.is_own(run) and run.environment == env.name]
                done = {store.series[observation.series_id].key for observation in store.observations(run_ids=own)}
            if not done:
                yield tasks
                continue
            yield [
                replace(task, metrics=metrics)
                for task in tasks
                if (metrics := {slot: metric for slot, metric in task.metrics.items() if metric.key not in done})
            ]


def _unbuilt(task: Task) -> tuple[Task, list[Measurement]]:
    return task, [failed(metric, NOT_BUILT) for metric in task.metrics.values()]


def _has_asvs_log() -> bool:
    """A bare `asv run` keeps asv's own lines for ordinary benchmarks."""
    return logging.getLogger().isEnabledFor(logging.INFO)


def _groups(benchmarks: Any, tasks: list[Task]) -> list[list[Task]]:
    """asv sorts what it is given by name, so it gets one benchmark at a time, or those that share a `setup_cache`."""
    groups: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        name, _ = next(iter(task.metrics))
        groups[benchmarks[name].get("setup_cache_key") or name].append(task)
    return list(groups.values())
