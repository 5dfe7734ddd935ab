"""One invocation that measures commits: it holds the lock, the workers and the recorder."""

import logging
import os
import platform
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, redirect_stdout
from functools import partial
from typing import Any, Self

from asv import util
from asv.console import log
from asv.environment import ExistingEnvironment
from asv.plugin_manager import plugin_manager
from asv.util import UserError

from longwatch.measure.console import say
from longwatch.measure.machine import this_machine
from longwatch.measure.progress import Progress
from longwatch.measure.recording import Recorder, Recording, package_versions
from longwatch.measure.runner.asv_results import write_json
from longwatch.measure.runner.budget import Budget
from longwatch.measure.runner.checkouts.config import PLUGIN, config_folder, folder_config, installed_config
from longwatch.measure.runner.checkouts.environment import CheckoutEnvironment, series_environment, versions_ahead
from longwatch.measure.runner.checkouts.pinning import pin_commit
from longwatch.measure.runner.checkouts.pins import PinsError
from longwatch.measure.runner.checkouts.project import AsvProject
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.orphans import no_orphans
from longwatch.measure.runner.patching import patched, with_variables
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.worker.messages import Request, Selection
from longwatch.measure.runner.worker.pool import Workers, check_selection
from longwatch.results.errors import ResultsError
from longwatch.results.records import DISTURBING_CPU_WAIT, Cell, Measurement, Run, Series, Status, cpu_wait_of
from longwatch.results.reports.runs import cell_names
from longwatch.results.store import Store

PLAIN_RUN = "asv"  # the source of runs that measure commits one after another


class Session:
    """Making one checks the settings, and changes nothing. Measure inside `with`."""

    def __init__(self, conf: Any, options: RunOptions, source: str = PLAIN_RUN) -> None:
        self.options = options
        self.project = AsvProject(conf, options.project, options.selection_variables)
        self.recorder = Recorder(options.db, source, this_machine(options.machine))
        self.budget = Budget(options.time_budget if source == PLAIN_RUN else "")
        self.selection = check_selection(self.project.benchmark_folder()) if self.project.has_suites else None
        # Kept with each run. "elsewhere" lets a merge name the cells of a shard that never arrived.
        self.details: dict[str, Any] = {"ray": True} if options.ray else {}
        if source == PLAIN_RUN and self.selection and (elsewhere := _left_out(self.selection, options.bench)):
            self.details["elsewhere"] = elsewhere
        self.num_unpinned = 0
        self._workers: dict[str, Workers] = {}
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        logging.getLogger("alembic").setLevel(logging.WARNING)  # asv prints every library's INFO records
        self._exits.enter_context(self.project.locked())
        self._exits.enter_context(no_orphans())
        self._exits.enter_context(patched(util, write_json=write_json))
        # A profile's paths count from here, and asv does not tell the benchmarks that under --python=same.
        self._exits.enter_context(with_variables({"ASV_CONF_DIR": os.getcwd()}))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._exits.__exit__(kind, error, traceback)
        if isinstance(error, KeyboardInterrupt) or (isinstance(error, UserError) and str(error) == "Interrupted."):
            if self.recorder.source == PLAIN_RUN:
                # With other commits, another profile or another database it would measure something else.
                rest = "" if self.options.resume else ": to measure the rest, add --resume to the same `longwatch run`"
                say(f"Interrupted. Finished cells are stored{rest}.")
            raise KeyboardInterrupt
        if isinstance(error, UserError):
            raise ResultsError(str(error))

    @property
    def profile(self) -> str:
        return self.selection.profile if self.selection else ""

    def store(self) -> Store | None:
        return self.recorder.store(self.project.name)

    def is_own(self, run: Run) -> bool:
        """Whether a run's cells need no measuring here. A Ray cluster counts as one machine, whatever its nodes."""
        if self.options.ray and run.details.get("ray"):
            return True
        return run.machine.fingerprint == self.recorder.machine.fingerprint

    def apply_pins(self, env: Any, commit_hash: str | None) -> bool:
        """For a plain run. False if the commit cannot be measured on its own pins, as --pins follow demands."""
        try:
            if commit_hash and env.can_install_project():
                pin_commit(self.project, env, commit_hash, follow=self.options.pins == "follow")
        except PinsError as error:
            say(f"  Not measured, as its pins cannot be followed: {error}.")
            self.num_unpinned += 1
            return False
        return True

    def workers(self, env: Any) -> Workers:
        if env.name not in self._workers:
            self._workers[env.name] = self._exits.enter_context(closing(Workers(self.project.benchmark_folder(env))))
        return self._workers[env.name]

    def execute(self, task: Task, envs: Sequence[Any], min_sampling_s: float = 0) -> list[list[Measurement]]:
        """Has a worker execute a cell for the commit in each environment, until the time budget is spent."""
        request = Request(tuple(task.metrics.values()), tuple(map(self.project.checkout, envs)), min_sampling_s)
        started_s = time.monotonic()
        outcomes = self.workers(envs[0]).measure(request, self.budget.require_time)
        self.budget.pace.one_off_s += time.monotonic() - started_s - outcomes[0].elapsed_s
        return [outcome.measurements for outcome in outcomes]

    def progress(self) -> Progress:
        return Progress(pace=self.budget.pace, limit_s=self.budget.left_s)

    def cell_names(self, tasks: Sequence[Task]) -> dict[Cell, str]:
        """In the words that their stored series will have."""
        series = partial(Series, id=0, machine=self.recorder.machine)
        metrics = (metric for task in tasks for metric in task.metrics.values())
        return cell_names([series(one.benchmark, one.params, suite=one.suite) for one in metrics])

    def recording(
        self, commit_hash: str | None, env: Any, tasks: Sequence[Task], **fields: Any
    ) -> AbstractContextManager[Recording]:
        """A run of these tasks, of the working tree if there is no commit. `fields` replace those of the run."""
        if isinstance(env, CheckoutEnvironment | ExistingEnvironment):
            packages = installed_packages(self.selection)
        else:
            packages = {"python": env.python, **env.requirements}
        packages |= versions_ahead(env)
        return self.recorder.recording(
            self.project.target(commit_hash),
            environment=series_environment(self.project.conf, env, commit_hash is None),
            profile=self.profile,
            jobs=self.options.jobs,
            shard=self.options.shard,
            planned=tuple(dict.fromkeys(task.cell for task in tasks)),
            details=dict(self.details),
            **{"packages": packages} | fields,
        )


@contextmanager
def open_session(options: RunOptions, source: str = PLAIN_RUN) -> Iterator[Session]:
    """For the `longwatch` commands: the current folder's project, with only asv's warnings, on standard error."""
    # Only a plain run can do with the installed package: the other commands need two commits.
    conf = installed_config() if source == PLAIN_RUN and config_folder() is None else folder_config()
    for plugin in conf.plugins:
        if plugin != PLUGIN:  # ours only hands asv's own commands over to the runner
            plugin_manager.import_plugin(plugin)
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    # The environment is all that asv hands on to the benchmarks that it discovers and runs.
    with with_variables(options.selection_variables), redirect_stdout(sys.stderr), patched(type(log), dot=lambda _: 0):
        log.enable()
        root.setLevel(logging.WARNING)
        try:
            with Session(conf, options, source) as session:
                yield session
        finally:
            log.flush()
            root.handlers[:] = handlers
            root.setLevel(level)


def installed_packages(selection: Selection | None) -> dict[str, str]:
    return {"python": platform.python_version(), **package_versions(selection.libraries if selection else ())}


def disturbance(measurements: Iterable[Measurement]) -> str:
    """Empty if the times were taken in peace."""
    wait = max((cpu_wait_of(one.details) for one in measurements), default=0)
    return f"disturbed: threads waited {wait:.2f} s a second for a core" if wait > DISTURBING_CPU_WAIT else ""


def say_if_not_ok(label: str, measurement: Measurement) -> None:
    if measurement.status is not Status.OK:
        say(f"    {measurement.status} {label}: {measurement.reason}".replace("\n", "\n      "))


def _left_out(selection: Selection, patterns: Sequence[str]) -> list[list[Any]]:
    """The cells of other jobs and shards that --bench would choose, as [suite, params]."""
    return [
        [cell.suite, cell.params]
        for cell, benchmarks in selection.elsewhere
        if not patterns or any(re.search(pattern, name) for pattern in patterns for name in benchmarks)
    ]
