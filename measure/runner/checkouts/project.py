"""An asv project: its repository, environments and benchmarks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from asv.benchmarks import Benchmarks
from asv.environment import ExistingEnvironment
from asv.repo import NoRepository, get_repo
from asv.util import ProcessError, UserError
from filelock import FileLock, Timeout

from longwatch.measure.console import say
from longwatch.measure.runner.checkouts.config import InstalledPackage
from longwatch.measure.runner.checkouts.environment import CheckoutEnvironment, put_ahead, source_folder
from longwatch.measure.runner.checkouts.snapshot import commit_working_tree, lending_objects
from longwatch.measure.runner.worker.messages import BenchmarkFolder, Checkout
from longwatch.measure.target import Target
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.records import Commit


class AsvProject:
    """`conf` and each `env` are asv's own objects. `variables` choose the workers' cells."""

    def __init__(self, conf: Any, name: str, variables: Mapping[str, str]) -> None:
        self.conf, self._variables = conf, variables
        self.name: str = name or conf.project
        self.has_suites = bool(getattr(conf, "longwatch_worker", False))
        self.snapshot: str | None = None  # the commit that stands for the working tree, once there is one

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
    def has_edits(self) -> bool:
        return self.repository is not None and self.repository.has_edits()

    def warn_of_edits(self) -> None:
        if self.has_edits and not self.snapshot:
            say("Warning: the working tree has uncommitted edits. Only those to the benchmarks take effect.")

    def snapshot_working_tree(self) -> str:
        """A commit on no branch, which can be checked out like any other, and which later edits leave alone."""
        if not (self.repository and self.head and os.path.isdir(self.conf.repo)):
            raise ResultsError("WORKTREE needs a working tree on a commit: set `repo` in asv.conf.json to its folder.")
        outputs = [Path(folder) for folder in (self.conf.env_dir, self.conf.results_dir, self.conf.html_dir)]
        self.snapshot = self.snapshot or commit_working_tree(self.repository, outputs)
        return self.snapshot

    def target(self, commit_hash: str | None) -> Target:
        """None stands for the working tree."""
        commit_hash = None if commit_hash == self.snapshot else commit_hash
        revision = commit_hash or self.head
        assert revision
        if self.repository:
            commit = self.repository.commit(revision)
        else:
            commit = self.asv_repo.commit if isinstance(self.asv_repo, InstalledPackage) else Commit(revision)
        return Target(self.name, commit, self.repository, self.has_edits, working_tree=commit_hash is None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two runs would share one checkout, and store one commit's figures under another."""
        Path(self.conf.env_dir).mkdir(parents=True, exist_ok=True)
        lock = FileLock(Path(self.conf.env_dir, "longwatch.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say("Another run is measuring in this folder: waiting for it to end.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def discover(self, envs: Sequence[Any], hashes: Sequence[str | None], patterns: Sequence[str]) -> Benchmarks:
        repo = self.asv_repo if any(hashes) else NoRepository()
        return require_benchmarks(Benchmarks.discover(self.conf, repo, envs, hashes, regex=list(patterns)), patterns)

    def build(self, env: Any, commit_hash: str) -> bool:
        """Whether the commit could be installed in the environment. It starts on that environment's libraries."""
        put_ahead(env, None)
        try:
            if env.installed_commit_hash != commit_hash:
                with lending_objects(self.repository) if self.repository and self.snapshot else nullcontext():
                    env.install_project(self.conf, self.asv_repo, commit_hash)
        except ProcessError:
            return False
        return True

    def uses_worker(self, env: Any) -> bool:
        """Other environments each have libraries of their own, so there asv runs every benchmark itself."""
        return self.has_suites and isinstance(env, CheckoutEnvironment | ExistingEnvironment)

    def benchmark_folder(self, env: Any = None) -> BenchmarkFolder:
        """As one of the environments runs it, or else this Python."""
        path, variables = Path(self.conf.benchmark_dir).absolute(), {**self._variables, "ASV_CONF_DIR": os.getcwd()}
        if env is None:
            return BenchmarkFolder(path, variables)
        python = env.find_executable("python") if isinstance(env, CheckoutEnvironment) else env._executable
        return BenchmarkFolder(path, variables | env.env_vars, python)

    def checkout(self, env: Any) -> Checkout | None:
        """The code that an environment runs. None where that is whatever it has installed."""
        if isinstance(env, CheckoutEnvironment):
            return env.checkout
        if self.head is None or self.repository is None:
            return None
        return Checkout(self.repository.root, source_folder(self.repository.root / self.conf.repo_subdir), self.head)


def require_benchmarks(benchmarks: Benchmarks, patterns: Sequence[str]) -> Benchmarks:
    if not benchmarks and list(patterns) != ["just-discover"]:  # asv's way to write its list of benchmarks alone
        names = ", ".join(list(benchmarks._all_benchmarks)[:8]) or "none"
        raise ResultsError(f"No benchmark matches --bench {' '.join(patterns)!r}: this profile has {names}.")
    return benchmarks
