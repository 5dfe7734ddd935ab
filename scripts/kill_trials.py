"""Kills `longwatch run` and `longwatch import` with SIGKILL at random moments, and checks what is left each time.

The run measures the tests' toy suite, whose own log tells which cells had finished. Exits 1 on the first loss.
"""

import argparse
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
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/asv_runs"))
from toy_project import cell_project

START_UP_S = 1.0
NUM_FILES = 3


class Runs:
    """Measures one commit after another into one database, resuming after each kill."""

    command = ("run", "--resume")

    def __init__(self, folder: Path, num_cells: int) -> None:
        self.project = cell_project(folder / "toy")
        self.folder, self.database, self.log = self.project.root, self.project.root / "longwatch.db", folder / "log"
        self.work_s = 0.01 * num_cells
        self._lengths = list(range(1, num_cells + 1))
        self._commits: list[str] = []
        self._kept: set[tuple[str, int]] = set()
        self.project.write({"benchmarks/profiles/default.toml": f"[[toy]]\ncontext_length = {self._lengths}\n"})
        self.start_next()

    def start_next(self) -> None:
        self._commits.append(self.project.commit_toy("10 * length", f"commit{len(self._commits)}"))

    def is_at_work(self) -> bool:
        return self.log.exists()

    def check(self, has_ended: bool) -> int:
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

    def __init__(self, folder: Path, num_rows: int) -> None:
        self.folder, self.database, self.log = folder, folder / "longwatch.db", folder / "log"
        self.work_s = 0.6 + 2e-5 * NUM_FILES * num_rows
        self._num_rows = num_rows
        self._kept: set[str] = set()
        (folder / "files").mkdir()
        for file in range(NUM_FILES):
            rows = (f"v{row // 100},file{file}.time{row % 100},{row + 1},seconds\n" for row in range(num_rows))
            (folder / f"files/{file}.csv").write_text("commit,benchmark,value,unit\n" + "".join(rows))

    def start_next(self) -> None:
        self.database.unlink()
        self._kept = set()

    def is_at_work(self) -> bool:
        return Path(f"{self.database}-wal").exists()

    def check(self, has_ended: bool) -> int:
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


def query(database: Path, sql: str) -> list[Any]:
    """Straight through SQLite, after its own check of the file."""
    if not database.exists():
        return []
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []
        has_tables = connection.execute("SELECT * FROM sqlite_master").fetchall()
        return connection.execute(sql).fetchall() if has_tables else []


def attempt(job: Runs | Imports, rng: random.Random | None) -> bool:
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


def _wait_for_a_random_moment(process: "subprocess.Popen[bytes]", job: Runs | Imports, rng: random.Random) -> None:
    """Mostly where there is something to lose. By the process's CPU time, so that a busy machine moves no kill."""
    watched, in_start_up = psutil.Process(process.pid), rng.random() < 0.25
    while process.poll() is None and not in_start_up and not job.is_at_work():
        time.sleep(0.01)
    if process.returncode is None:
        until_s = sum(watched.cpu_times()[:2]) + rng.uniform(0, START_UP_S if in_start_up else job.work_s)
        while process.poll() is None and sum(watched.cpu_times()[:2]) < until_s:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def torment(job: Runs | Imports, num_kills: int, rng: random.Random) -> list[int]:
    """What is stored after each kill, and after a last attempt that is left to end."""
    counts: list[int] = []
    while len(counts) < num_kills:
        was_killed = attempt(job, rng)
        count = job.check(has_ended=not was_killed)
        if was_killed:
            counts.append(count)
        else:
            job.start_next()
    attempt(job, None)
    return [*counts, job.check(has_ended=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=25, help="how many runs to kill")
    parser.add_argument("--imports", type=int, default=25, help="how many imports to kill")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as runs, tempfile.TemporaryDirectory() as imports:
        if arguments.runs:
            print("Cells stored after each kill of a run:", *torment(Runs(Path(runs), 40), arguments.runs, rng))
        if arguments.imports:
            counts = torment(Imports(Path(imports), 10_000), arguments.imports, rng)
            print("Files stored after each kill of an import:", *counts)
    print(f"{arguments.runs + arguments.imports} kills lost nothing, left no orphan, and left the database sound.")


if __name__ == "__main__":
    main()
