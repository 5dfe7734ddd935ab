"""One invocation that measures: it holds the lock, the workers and the database."""

import json
import logging
import os
import platform
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asv.benchmarks import Benchmarks
from asv.environment import ExistingEnvironment
from asv.repo import get_repo
from asv.util import UserError

from longwatch.measure import probe
from longwatch.measure.asv import outcomes
from longwatch.measure.asv.environment import CheckoutEnvironment, series_environment, source_folder
from longwatch.measure.console import say
from longwatch.measure.installed import describe_commit
from longwatch.measure.machine import this_machine
from longwatch.measure.orphans import no_orphans
from longwatch.measure.runner import workspace
from longwatch.measure.runner.budget import Budget
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.worker import WorkerCommand, Workers, check_settings
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.records import Cell, Kind, Machine, Measurement, Metric, Run, RunStatus, Status
from longwatch.results.store import Store, list_projects
from longwatch.results.store.database import Database

if TYPE_CHECKING:
    from longwatch.measure.runner.priority import Past
    from longwatch.results.store.writer import Writer

_PROGRESS_EVERY_S = 10
_DISTURBING_CPU_WAIT = 0.2


class Session:
    """Making one checks the settings, and changes nothing. Measure inside `with`."""

    def __init__(
        self,
        conf: Any,
        machine_name: str | None = None,
        patterns: Sequence[str] = (),
        project: str | None = None,
        source: str = "asv",
    ) -> None:
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ResultsError(f"--bench {pattern!r} is not a regular expression: {error}.") from None
        self.conf = conf
        self.project: str = project or conf.project
        self.source = source
        self.machine = this_machine(machine_name)
        self.budget = Budget(os.environ.get("LONGWATCH_TIME_BUDGET", "") if source == "asv" else "")
        self.suite = check_settings(WorkerCommand.of(conf)) if hasattr(conf, "longwatch_worker") else {}
        self.runs: list[Run] = []
        self.has_failed = False
        # Kept with each run. "elsewhere" lets a merge name the cells of a shard that never arrived.
        self.details: dict[str, Any] = {}
        if source == "asv" and (elsewhere := _matching(self.suite.get("elsewhere", ()), patterns)):
            self.details["elsewhere"] = elsewhere
        self._batch = uuid.uuid4().hex
        self._workers: dict[str, Workers] = {}
        self._exits = ExitStack()

    def __enter__(self) -> "Session":
        self._exits.enter_context(workspace.locked(self.conf))
        self._exits.enter_context(no_orphans())
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._exits.__exit__(kind, error, traceback)
        if isinstance(error, KeyboardInterrupt) or (isinstance(error, UserError) and str(error) == "Interrupted."):
            if self.source == "asv":
                say("Interrupted. Finished cells are stored, and `longwatch run --resume` measures the rest.")
            raise KeyboardInterrupt
        if isinstance(error, UserError):
            raise ResultsError(str(error))

    @cached_property
    def database(self) -> Database:
        logging.getLogger("alembic").setLevel(logging.WARNING)  # asv prints every library's INFO records
        return Database(create=True)

    @cached_property
    def _writer(self) -> "Writer":
        from longwatch.results.store.writer import Writer  # slow to import, and bad input should be refused at once

        return Writer(self.database)

    @property
    def selection(self) -> tuple[str, str, str]:
        """The profile, jobs and shard."""
        return (
            self.suite.get("profile", ""),
            os.environ.get("LONGWATCH_JOBS", ""),
            os.environ.get("LONGWATCH_SHARD", ""),
        )

    @cached_property
    def asv_repo(self) -> Any:
        return get_repo(self.conf)

    @cached_property
    def repository(self) -> Repository | None:
        return Repository(Path(self.asv_repo._path)) if self.asv_repo.dvcs == "git" else None

    @cached_property
    def head(self) -> str | None:
        try:
            return self.repository.resolve("HEAD") if self.repository else None
        except UserError:  # an existing environment needs no repository
            return None

    @cached_property
    def is_dirty(self) -> bool:
        return self.repository is not None and self.repository.has_edits()

    def warn_if_dirty(self) -> None:
        if self.is_dirty:
            say("Warning: the working tree has uncommitted edits. Only those to the benchmarks take effect.")

    def store(self) -> Store | None:
        """What is stored by now, if anything."""
        is_known = self.project in list_projects(self.database)
        return Store(self.database, self.project) if is_known else None

    def is_own(self, run: Run) -> bool:
        """Whether a run's cells need no measuring here. A Ray cluster counts as one machine, whatever its nodes."""
        if self.details.get("ray") and run.details.get("ray"):
            return True
        return run.machine.fingerprint == self.machine.fingerprint

    def past(self) -> "Past":
        from longwatch.measure.runner.priority import Past

        store = self.store()
        fingerprints = {run.machine.fingerprint for run in (store.runs() if store else ()) if self.is_own(run)}
        return Past.read(store, fingerprints, with_alerts=self.budget.is_limited)

    def start_worker(self, env: Any) -> Workers:
        if env.name not in self._workers:
            self._workers[env.name] = self._exits.enter_context(closing(Workers(WorkerCommand.of(self.conf, env))))
        return self._workers[env.name]

    def measure(
        self, task: Task, envs: Sequence[Any], min_sampling_s: float = 0, watch: Callable[[], None] = lambda: None
    ) -> list[list[Measurement]]:
        """Has the worker execute a cell for the commit in each environment. `watch` may raise to give it up."""
        last_word = time.monotonic()

        def progress(sample: int, num_samples: int) -> None:
            nonlocal last_word
            if time.monotonic() - last_word > _PROGRESS_EVERY_S:
                last_word = time.monotonic()
                say(f"    sample {sample} of {num_samples}")

        worker = self.start_worker(envs[0]).for_cell(task.cell)
        results = worker.measure(task.cell, list(map(self._checkout, envs)), min_sampling_s, progress, watch)
        warn_if_disturbed(results)
        return [outcomes.from_worker(task.metrics.values(), outcome) for outcome in results]

    def _checkout(self, env: Any) -> dict[str, str] | None:
        if isinstance(env, CheckoutEnvironment):
            return env.checkout
        if self.head is None or self.repository is None:
            return None
        source = source_folder(self.repository.root / self.conf.repo_subdir)
        return {"root": str(self.repository.root), "source": str(source), "commit": self.head}

    @contextmanager
    def recording(
        self,
        commit_hash: str | None,
        env: Any,
        tasks: Sequence[Task],
        machine: Machine | None = None,
        packages: Mapping[str, str] | None = None,
    ) -> Iterator[Run]:
        """A run in the database, of the working tree if there is no commit. It stays incomplete if the block raises."""
        is_working_tree = commit_hash is None
        commit_hash = commit_hash or self.head
        assert commit_hash
        writer = self._writer
        if packages is None and isinstance(env, CheckoutEnvironment | ExistingEnvironment):
            packages = {"python": platform.python_version(), **self.suite.get("packages", {})}
        profile, jobs, shard = self.selection
        run = Run(
            self.project,
            self.repository.commit(commit_hash) if self.repository else describe_commit(self.asv_repo, commit_hash),
            machine or self.machine,
            series_environment(self.conf, env, is_working_tree),
            self.source,
            batch=self._batch,
            profile=profile,
            jobs=jobs,
            shard=shard,
            dirty=self.is_dirty,
            working_tree=is_working_tree,
            packages=packages or {"python": env.python, **env.requirements},
            planned=tuple(dict.fromkeys(task.cell for task in tasks)),
            details=dict(self.details),
        )
        run = writer.start_run(run)
        self.runs.append(run)
        status = RunStatus.INCOMPLETE
        try:
            if self.repository:
                writer.record_ancestry(self.project, self.repository)
            yield run
            status = RunStatus.COMPLETE
        finally:
            writer.finish_run(run, status)

    def add(self, run: Run, measurements: Sequence[Measurement]) -> None:
        self._writer.add(run, measurements)
        self.has_failed |= any(one.status is Status.FAILED for one in measurements)

    def replan(self, run: Run, cells: Sequence[Cell]) -> None:
        self._writer.replan(run, cells)


def _matching(cells: Sequence[Mapping[str, Any]], patterns: Sequence[str]) -> list[list[Any]]:
    """Those that --bench would choose, as [suite, params]."""
    return [
        [cell["suite"], cell["params"]]
        for cell in cells
        if not patterns or any(re.search(pattern, name) for pattern in patterns for name in cell["benchmarks"])
    ]


def warn_if_disturbed(outcomes: Sequence[Mapping[str, Any]]) -> None:
    if (cpu_wait := max(outcome.get("cpu_wait", 0) for outcome in outcomes)) > _DISTURBING_CPU_WAIT:
        say(f"    Warning: threads waited {cpu_wait:.2f} s a second for a core. Other work disturbs these times.")


def time_probe() -> list[Measurement]:
    done = subprocess.run([sys.executable, "-I", "-S", probe.__file__], capture_output=True, check=True)
    return [
        Measurement(
            Metric(f"probe.{name}", kind=Kind.PROBE, version=probe.VERSION, suite="probe", name=name),
            min(samples),  # a hiccup during these few milliseconds says nothing about the rest of the run
            tuple(samples),
        )
        for name, samples in json.loads(done.stdout).items()
    ]


def require_benchmarks(benchmarks: Benchmarks, patterns: Sequence[str]) -> None:
    if not benchmarks:
        names = ", ".join(list(benchmarks._all_benchmarks)[:8]) or "none"
        raise ResultsError(f"No benchmark matches --bench {' '.join(patterns)!r}: this profile has {names}.")


def say_if_not_ok(label: str, measurement: Measurement) -> None:
    if measurement.status is not Status.OK:
        say(f"    {measurement.status} {label}: {measurement.reason}".replace("\n", "\n      "))
