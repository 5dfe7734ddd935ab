"""Measures `longwatch import` on made-up histories, in a temporary folder: measurements a second, and peak memory."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from hashlib import sha1
from pathlib import Path

from longwatch.results.exchange.export import write_csv, write_jsonl

FORMS = ("csv", "csv-by-series", "asv", "export-jsonl", "export-csv")


def commit_hash(number: int) -> str:
    return sha1(str(number).encode()).hexdigest()


def write_plain(path: Path, num_series: int, num_commits: int, *, by_series: bool) -> None:
    commits, names = list(map(commit_hash, range(num_commits))), [f"suite.time_{one}" for one in range(num_series)]
    with path.open("w") as file:
        file.write("commit,benchmark,value,unit\n")
        for outer in names if by_series else commits:
            pairs = ((one, outer) for one in commits) if by_series else ((outer, one) for one in names)
            file.writelines(f"{commit},{name},{1 + random.random():.6f},ms\n" for commit, name in pairs)


def write_asv(folder: Path, num_series: int, num_commits: int) -> None:
    """Without parameters, so that each measurement has its own entry: the slowest shape."""
    (folder / "box").mkdir(parents=True)
    for number in range(num_commits):
        results = {f"suite.time_{one}": [[1 + random.random()], [], "f" * 64, 1, 0.5] for one in range(num_series)}
        content = {
            "commit_hash": commit_hash(number),
            "date": (1_700_000_000 + number) * 1000,
            "params": {"machine": "box"},
            "result_columns": ["result", "params", "version", "started_at", "duration", "samples"],
            "results": results,
            "version": 2,
        }
        (folder / "box" / f"{number}.json").write_text(json.dumps(content))


def exported_rows(num_series: int, num_commits: int) -> Iterator[dict[str, object]]:
    """Every column of a real export, with three parameters and three samples."""
    for commit in map(commit_hash, range(num_commits)):
        shared = {"project": "made-up", "commit": commit, "machine": "box", "benchmark": "suite.time", "run": commit}
        shared |= {"unit": "seconds", "status": "ok", "reason": "", "kind": "latency", "version": "1", "suite": "suite"}
        shared |= {"name": "time", "environment": "py3", "fingerprint": "f" * 16, "date": "2026-01-01T00:00:00+00:00"}
        for one in range(num_series):
            value = 1 + random.random()
            params = {"context_length": one, "batch_size": 1, "attn_type": "dense"}
            own = {"params": params, "value": value, "samples": [value * 0.99, value, value * 1.01]}
            yield {**shared, **own, "details": None, "higher_is_better": False, "run_info": None}


def write(form: str, path: Path, num_series: int, num_commits: int) -> None:
    if form == "asv":
        write_asv(path, num_series, num_commits)
    elif form.startswith("csv"):
        write_plain(path, num_series, num_commits, by_series=form == "csv-by-series")
    else:
        with path.open("w", newline="") as file:
            (write_csv if form == "export-csv" else write_jsonl)(exported_rows(num_series, num_commits), file)


def time_import(path: Path, database: Path) -> tuple[float, float]:
    """Seconds from a cold start, and peak resident megabytes."""
    command = [Path(sys.executable).with_name("longwatch"), "import", path, "--db", database]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=database.parent) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the import failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=2000)
    parser.add_argument("--commits", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--again", action="store_true", help="also time a second import of the same file")
    arguments = parser.parse_args()
    for form in arguments.forms:
        for num_commits in arguments.commits:
            with tempfile.TemporaryDirectory() as folder:
                path, count = Path(folder, "results"), arguments.series * num_commits
                write(form, path, arguments.series, num_commits)
                for label in ("first", "again")[: 1 + arguments.again]:
                    seconds, megabytes = time_import(path, Path(folder, "longwatch.db"))
                    print(
                        f"{form:14}{label} {count:11,} {seconds:6.1f} s {count / seconds:9,.0f}/s {megabytes:4.0f} MB"
                    )


if __name__ == "__main__":
    main()
