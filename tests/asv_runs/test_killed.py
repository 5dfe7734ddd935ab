"""SIGKILL at random moments of `longwatch run` and `longwatch import`, with a check of what is left after each.

The run measures the toy suite, whose own log tells which cells had finished.
"""

import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from toy_project import cell_project

START_UP_S = 1.0
NUM_FILES = 3


class Runs:
    """Measures one commit after another into one database, resuming after each kill."""

    command = ("run", "--resume")

    def __init__(self, folder, num_cells):
        self.project = cell_project(folder / "toy")
        self.folder, self.database, self.log = self.project.root, self.project.root / "longwatch.db", folder / "log"
        self.work_s = 0.01 * num_cells
        self._lengths = list(range(1, num_cells + 1))
        self._commits = []
        self._kept = set()
        self.project.write({"benchmarks/profiles/default.toml": f"[[toy]]\ncontext_length = {self._lengths}\n"})
        self.start_next()

    def start_next(self):
        self._commits.append(self.project.commit_toy("10 * length", f"commit{len(self._commits)}"))

    def is_at_work(self):
        return self.log.exists()

    def check(self, has_ended):
        """Returns how many cells are stored."""
        rows = query(
            self.database,
            "SELECT c.hash, json_extract(s.params, '$.context_length'), s.name, m.value FROM measurements m"
            " JOIN series s ON s.id = m.series_id JOIN runs r ON r.id = m.run_id JOIN commits c ON c.id = r.commit_id"
            " WHERE s.suite = 'toy'",
        )
        stored = {row[:2] for row in rows}
        whole = [(*cell, name, 10 * cell[1]) for cell in stored for name in ("latency", "latency.attention")]
        whole += [(*cell, "memory", 1000) for cell in stored]
        assert Counter(rows) == Counter(whole), "a cell is stored in part, twice, or with a wrong value"
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        # A cell has finished once the next has begun.
        finished = self._lengths if has_ended else list(dict.fromkeys(int(line.split()[0]) for line in lines))[:-1]
        lost = (self._kept | {(self._commits[-1], length) for length in finished}) - stored
        assert not lost, f"finished cells were lost: {lost}"
        self._kept = stored
        return len(stored)


class Imports:
    """Imports the same files again after each kill, and into a new database once they are all in."""

    command = ("import", "files")

    def __init__(self, folder, num_rows):
        self.folder, self.database, self.log = folder, folder / "longwatch.db", folder / "log"
        self.work_s = 0.6 + 2e-5 * NUM_FILES * num_rows
        self._num_rows = num_rows
        self._kept = set()
        (folder / "files").mkdir()
        for file in range(NUM_FILES):
            rows = (f"v{row // 100},file{file}.time{row % 100},{row + 1},seconds\n" for row in range(num_rows))
            (folder / f"files/{file}.csv").write_text("commit,benchmark,value,unit\n" + "".join(rows))

    def start_next(self):
        self.database.unlink()
        self._kept = set()

    def is_at_work(self):
        return Path(f"{self.database}-wal").exists()

    def check(self, has_ended):
        """Returns how many files are stored."""
        rows = query(
            self.database,
            "SELECT substr(s.benchmark, 1, 5), COUNT(*), SUM(m.value) FROM measurements m"
            " JOIN series s ON s.id = m.series_id GROUP BY 1",
        )
        whole = (self._num_rows, self._num_rows * (self._num_rows + 1) / 2)
        assert all(row[1:] == whole for row in rows), f"a file is stored in part or twice: {rows}"
        stored = {row[0] for row in rows}
        assert self._kept <= stored and (len(stored) == NUM_FILES or not has_ended), "a file was lost"
        self._kept = stored
        return len(stored)


def query(database, sql):
    """Straight through SQLite, after its own check of the file."""
    if not database.exists():
        return []
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []
        has_tables = connection.execute("SELECT * FROM sqlite_master").fetchall()
        return connection.execute(sql).fetchall() if has_tables else []


def attempt(job, rng):
    """Whether the job was killed before it ended. Without `rng` it is left to end."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("LONGWATCH_")}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "longwatch.cli", *job.command],
            cwd=job.folder,
            env=variables | {"TOY_LOG": str(job.log), "TMPDIR": str(job.log.parent)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        children = []
        if rng:
            _wait_for_a_random_moment(process, job, rng)
            children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.kill()
        code = process.wait()
        output.seek(0)
        assert code in (0, -9), output.read()
    deadline = time.monotonic() + 60
    while orphans := [child for child in children if _is_alive(child)]:
        assert time.monotonic() < deadline, f"orphans live on: {orphans}"
        time.sleep(0.05)
    return code != 0


def _wait_for_a_random_moment(process, job, rng):
    """Mostly where there is something to lose. By the process's CPU time, so that a busy machine moves no kill."""
    watched, in_start_up = psutil.Process(process.pid), rng.random() < 0.25
    while process.poll() is None and not in_start_up and not job.is_at_work():
        time.sleep(0.01)
    if process.returncode is None:
        until_s = sum(watched.cpu_times()[:2]) + rng.uniform(0, START_UP_S if in_start_up else job.work_s)
        while process.poll() is None and sum(watched.cpu_times()[:2]) < until_s:
            time.sleep(0.01)


def _is_alive(process):
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("kind", "size", "num_kills", "whole"),
    [
        (Runs, 12, 2, 12),
        (Imports, 5_000, 2, NUM_FILES),
        pytest.param(Runs, 40, 25, 40, marks=pytest.mark.slow),
        pytest.param(Imports, 10_000, 25, NUM_FILES, marks=pytest.mark.slow),
    ],
)
def test_a_kill_at_a_random_moment_loses_nothing_and_the_next_attempt_finishes(tmp_path, kind, size, num_kills, whole):
    job, rng = kind(tmp_path, size), random.Random(0)
    for _ in range(num_kills):
        while not attempt(job, rng):
            job.check(has_ended=True)
            job.start_next()
        job.check(has_ended=False)

    attempt(job, None)

    num_stored = job.check(has_ended=True)
    assert num_stored > 0 and num_stored % whole == 0
