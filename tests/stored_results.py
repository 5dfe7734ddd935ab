"""Builds small stored histories and throwaway repositories for the tests of results and of the command line."""

import os
import random
import subprocess
from hashlib import sha1

from longwatch.results.alerts import find_regressions
from longwatch.results.compare.stored import compare_commits
from longwatch.results.history.git import Repository
from longwatch.results.records import Commit, Kind, Machine, Measurement, Metric, Run, Status
from longwatch.results.store import Store
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer

MACHINE = Machine.from_hardware("box", {"cpu": "Zen 1", "cores": 2})


def metric(name, kind=Kind.LATENCY, unit="seconds", higher_is_better=False, version="", **params):
    return Metric(f"suite.{name}", params, unit, kind, higher_is_better, version, "suite", name)


LATENCY = metric("ttft")
MEMORY = metric("peak_memory", Kind.MEMORY, "bytes")
STEPS = metric("steps", Kind.COUNTER, "count")
PROBE = Metric("probe.matmul", kind=Kind.PROBE, suite="probe", name="matmul")


def sha(index):
    return sha1(str(index).encode()).hexdigest()


def commit(index):
    return Commit(sha(index), subject=f"Change {index}", parents=(sha(index - 1),) if index else ())


def noisy(levels, sigma=0.01, seed=0):
    rng = random.Random(seed)
    return [level * rng.lognormvariate(0, sigma) for level in levels]


def measurement(one, reading):
    """A number is a value, a tuple holds samples, and text is the reason of a failure."""
    if isinstance(reading, Measurement):
        return reading
    if isinstance(reading, str):
        return Measurement(one, status=Status.FAILED, reason=reading)
    return Measurement(one, samples=reading) if isinstance(reading, tuple) else Measurement(one, reading)


class Results:
    def __init__(self, path, project="demo"):
        self.path, self.project = path, project
        self.database = Database(path, create=True)
        self.writer = Writer(self.database)
        self._num_runs = 0

    @property
    def store(self):
        return Store(self.database, self.project)

    def run(self, at, readings, **fields):
        self.writer.import_runs([self._run(at, readings, **fields)])

    def history(self, columns, start=0):
        """One run a commit. `columns` maps a metric to its readings, in which None is a gap."""
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        self.writer.import_runs([self._run(index, row) for index, row in enumerate(rows, start)])

    def compare(self, base=0, head=1, **options):
        return compare_commits(self.store, commit(base), commit(head), **options)

    def regressions(self, **options):
        return find_regressions(self.store, **options)

    def _run(self, at, readings, machine=MACHINE, **fields):
        self._num_runs += 1
        at = commit(at) if isinstance(at, int) else at
        run = Run(self.project, at, machine, key=f"run {self._num_runs}", **fields)
        return run, [measurement(one, reading) for one, reading in readings.items() if reading is not None]


class ToyRepository:
    def __init__(self, root):
        self.root = root
        root.mkdir(exist_ok=True)
        self.git("init", "-q", "-b", "main")
        self.repository = Repository(root)

    def git(self, *arguments, date="2020-01-01T00:00:00Z"):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        environment = os.environ | {"GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date}
        subprocess.run(["git", *identity, *arguments], cwd=self.root, env=environment, check=True, capture_output=True)

    def commit(self, subject, year=2020):
        self.git("commit", "--allow-empty", "-m", subject, date=f"{year}-01-01T00:00:00Z")
        return self.repository.commit("HEAD")
