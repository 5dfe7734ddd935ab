"""Two environments, so that two commits can be measured in turn without a checkout in between."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from asv.environment import get_environments

from longwatch.measure.console import say
from longwatch.measure.runner.checkouts.environment import put_ahead
from longwatch.measure.runner.checkouts.pinning import pin_sides
from longwatch.measure.runner.checkouts.pins import PinsError
from longwatch.measure.runner.checkouts.project import AsvProject
from longwatch.measure.runner.ordinary import NOT_BUILT, failed, run_ordinary
from longwatch.measure.runner.plan import Task, plan
from longwatch.measure.runner.ranges import unknown_commit
from longwatch.measure.runner.session import Session
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.records import Commit, Measurement, Metric
from longwatch.results.store.revisions import WORKING_TREE, split_range
from longwatch.results.wording import joined, metric_title


class Sides:
    """Side 0 holds the base and side 1 the head."""

    def __init__(self, session: Session, commits: Sequence[Commit]) -> None:
        self.session = session
        project, second = session.project, copy.copy(session.project.conf)
        second.env_dir = os.path.join(project.conf.env_dir, "second")
        self.envs = [_environment(conf) for conf in (project.conf, second)]
        if uses_worker := project.uses_worker(self.envs[0]):
            session.workers(self.envs[0])  # which imports its libraries meanwhile
        session.recorder.check()
        project.warn_of_edits()
        self.unjudgeable = ""  # why the sides are not on their own pins
        self.notes: list[str] = []
        self._hashes: list[str] = []
        self._is_built = [False, False]
        self.check_out(commits)  # the benchmarks may import what only the head pins
        hashes = [commit.hash for commit in reversed(commits)]
        self.benchmarks = project.discover(self.envs[1:], hashes, session.options.bench)
        self.tasks = plan(self.benchmarks, uses_worker)
        self.cell_names = session.cell_names(self.tasks)

    def name_of(self, metric: Metric) -> str:
        """In plain words. An ordinary benchmark is its cell."""
        return joined(metric_title(metric) if metric.name else "", self.cell_names[metric.cell])

    def check_out(self, commits: Sequence[Commit]) -> None:
        """Each side gets its own version of the packages that the two pin differently, or else both the installed."""
        project, hashes = self.session.project, [commit.hash for commit in commits]
        if hashes == self._hashes == [env.installed_commit_hash for env in self.envs]:
            return
        self._hashes, self._is_built = hashes, list(map(project.build, self.envs, hashes))
        self.unjudgeable, self.notes = "", []
        try:
            self.notes = pin_sides(project, self.envs, hashes, follow=self.session.options.pins != "installed")
        except PinsError as error:
            self.unjudgeable = f"Cannot judge: {error}."
            for env in self.envs:
                put_ahead(env, None)

    def measure(self, task: Task, *, head_first: bool, min_sampling_s: float) -> list[list[Measurement]]:
        """One execution on each side. The worker interleaves their samples; asv runs one after the other."""
        order = [side for side in ([1, 0] if head_first else [0, 1]) if self._is_built[side]]
        if task.in_worker and order:
            self.session.budget.require_time()  # a quick cell ends before the worker's first look at it
            measured = self.session.execute(task, [self.envs[side] for side in order], min_sampling_s)
        else:
            measured = [self._run_in_asv(task, self.envs[side]) for side in order]
        unbuilt = [failed(metric, NOT_BUILT) for metric in task.metrics.values()]
        return [measured[order.index(side)] if side in order else unbuilt for side in (0, 1)]

    def _run_in_asv(self, task: Task, env: Any) -> list[Measurement]:
        self.session.budget.require_time()
        measurements: list[Measurement] = []
        run_ordinary(self.benchmarks, [task], env, lambda _, one: measurements.append(one), extra_params={"rounds": 1})
        return measurements


def git_repository(project: AsvProject) -> Repository:
    if project.repository is None:
        raise ResultsError("Measuring two commits needs a git repository: check `repo` in asv.conf.json.")
    project.asv_repo.pull()
    return project.repository


def find_pair(session: Session, base: str, head: str | None) -> list[Commit]:
    """The commits of `BASE [HEAD]`, `BASE..HEAD` or `BASE...HEAD`. Either may be WORKTREE."""
    repository = git_repository(session.project)
    base, head, wants_merge_base = split_range(base, head)
    names = (session.project.snapshot_working_tree() if name == WORKING_TREE else name for name in (base, head))
    commits = [find_commit(repository, name) for name in names]
    if wants_merge_base:
        fork = repository.merge_base(*(commit.hash for commit in commits))
        if fork is None:
            raise ResultsError(f"{base} and {head} have no merge base here: run `git fetch --unshallow`, or name both.")
        commits[0] = repository.commit(fork)
    return commits


def find_commit(repository: Repository, revision: str) -> Commit:
    if repository.resolve(revision) is None:
        raise unknown_commit(repository, revision)
    return repository.commit(revision)


def _environment(conf: Any) -> Any:
    found = list(get_environments(conf, None))
    if not found or not found[0].can_install_project():
        raise ResultsError('No environment here can change commit: set environment_type to "checkout" or "virtualenv".')
    if len(found) > 1:
        say(f"Of {len(found)} environments, only the first is measured: {found[0].name}.")
    found[0].create()
    return found[0]
