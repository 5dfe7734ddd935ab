"""Two environments, so that two commits can be measured in turn without a checkout in between."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from asv import environment, runner, util
from asv.benchmarks import Benchmarks

from longwatch.measure.asv import outcomes
from longwatch.measure.asv.observer import observed
from longwatch.measure.console import say
from longwatch.measure.runner import workspace
from longwatch.measure.runner.plan import Task, only, plan
from longwatch.measure.runner.session import Session, require_benchmarks
from longwatch.measure.runner.worker import has_worker
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.records import Commit, Measurement


class Sides:
    """Side 0 holds the base and side 1 the head."""

    def __init__(self, session: Session, commits: Sequence[Commit], bench: str | None) -> None:
        self.session = session
        conf, second = session.conf, copy.copy(session.conf)
        second.env_dir = os.path.join(conf.env_dir, "second")
        self.envs = [_environment(conf), _environment(second)]
        if has_worker(conf, self.envs[0]):
            session.start_worker(self.envs[0])
        _ = session.database  # so that a bad one is refused before any work
        session.warn_if_dirty()
        hashes = [commit.hash for commit in reversed(commits)]
        self._benchmarks = Benchmarks.discover(conf, session.asv_repo, self.envs[1:], hashes, regex=bench)
        require_benchmarks(self._benchmarks, [bench or ""])
        self.tasks = plan(self._benchmarks, has_worker(conf, self.envs[0]))
        self._is_built = [False, False]

    def check_out(self, commits: Sequence[Commit]) -> None:
        for side, (env, commit) in enumerate(zip(self.envs, commits, strict=True)):
            try:
                env.install_project(self.session.conf, self.session.asv_repo, commit.hash)
                self._is_built[side] = True
            except util.ProcessError:
                self._is_built[side] = False

    def measure(self, task: Task, *, head_first: bool, min_sampling_s: float) -> list[list[Measurement]]:
        """One execution on each side. The worker interleaves their samples; asv runs one after the other."""
        order = [side for side in ([1, 0] if head_first else [0, 1]) if self._is_built[side]]
        if task.in_worker and order:
            measured = self.session.measure(task, [self.envs[side] for side in order], min_sampling_s)
        else:
            measured = [self._run_in_asv(task, self.envs[side]) for side in order]
        unbuilt = [outcomes.failed(metric, outcomes.NOT_BUILT) for metric in task.metrics.values()]
        return [measured[order.index(side)] if side in order else unbuilt for side in (0, 1)]

    def _run_in_asv(self, task: Task, env: Any) -> list[Measurement]:
        measurements: list[Measurement] = []
        with observed(task.metrics, {}, measurements.append):
            runner.run_benchmarks(only(self._benchmarks, [task]), env, extra_params={"rounds": 1})
        return measurements


def git_repository(session: Session) -> Repository:
    if session.repository is None:
        raise ResultsError("Measuring two commits needs a git repository: check `repo` in asv.conf.json.")
    session.asv_repo.pull()
    return session.repository


def find_commit(repository: Repository, revision: str) -> Commit:
    if repository.resolve(revision) is None:
        raise workspace.unknown_commit(repository, revision)
    return repository.commit(revision)


def _environment(conf: Any) -> Any:
    found = list(environment.get_environments(conf, None))
    if not found or not found[0].can_install_project():
        raise ResultsError('No environment here can change commit: set environment_type to "checkout" or "virtualenv".')
    if len(found) > 1:
        say(f"Of {len(found)} environments, only the first is measured: {found[0].name}.")
    found[0].create()
    return found[0]
