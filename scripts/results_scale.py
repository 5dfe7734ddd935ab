"""Times the store, `compare` and `regressions` on a large history. The history is synthetic, and says so.

python scripts/results_scale.py /tmp/scale.db --series 2000 --commits 1000
"""

import argparse
import itertools
import random
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from hashlib import sha1
from pathlib import Path
from statistics import median

from longwatch.results.records import Commit, Kind, Machine, Measurement, Metric, Run
from longwatch.results.store import Store
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer

PROJECT = "synthetic"
MACHINE = Machine.from_hardware("synthetic", {"cpu": "none: these values are made up"})
# Every series is noisy, which is the most work for a comparison. Each has a name, unit, kind, size and noise.
METRICS = (
    ("time_to_first_token", "seconds", Kind.LATENCY, 1e-3, 0.02),
    ("time_per_output_token", "seconds", Kind.LATENCY, 1e-5, 0.03),
    ("total_time", "seconds", Kind.LATENCY, 2e-3, 0.02),
    ("peak_memory", "bytes", Kind.MEMORY, 1e6, 0.003),
)
STEP_SHARE = 0.05
NUM_BAD_COMMITS = 12


def commit_at(index: int, num_commits: int) -> Commit:
    this, parent = (sha1(str(one).encode()).hexdigest() for one in (index, index - 1))
    date = datetime.now(UTC) - timedelta(hours=6 * (num_commits - index))
    return Commit(this, date, f"Synthetic commit {index}", (parent,) if index else ())


def make_series(num_series: int) -> list[tuple[Metric, float, float]]:
    series = []
    grid = itertools.product(range(num_series), ("dense", "sparse"), ("auto", "fp8"), (1, 2, 4, 8, 16), range(9, 14))
    for model, attn_type, kv_cache_dtype, batch_size, power in itertools.islice(grid, num_series):
        params = {"model": f"model-{model}", "context_length": 2**power, "batch_size": batch_size}
        params |= {"attn_type": attn_type, "kv_cache_dtype": kv_cache_dtype}
        for name, unit, kind, size, noise in METRICS:
            metric = Metric(f"inference.{name}", params, unit, kind, suite="inference", name=name)
            series.append((metric, size * 2**power * batch_size, noise))
    return series[:num_series]


def make_runs(num_series: int, num_commits: int) -> Iterator[tuple[Run, list[Measurement]]]:
    rng, series = random.Random(0), make_series(num_series)
    bad_commits = [rng.randrange(num_commits) for _ in range(NUM_BAD_COMMITS)]
    steps = [rng.choice(bad_commits) if rng.random() < STEP_SHARE else num_commits for _ in series]
    normal = [rng.gauss(0, 1) for _ in range(50_000)]
    for index in range(num_commits):
        commit, measurements = commit_at(index, num_commits), []
        for (metric, size, noise), step, draw in zip(series, steps, rng.choices(normal, k=num_series), strict=True):
            value = size * (1.25 if index >= step else 1) * (1 + noise * draw)
            measurements.append(Measurement(metric, value, (value * (1 - noise / 2), value, value * (1 + noise / 2))))
        yield Run(PROJECT, commit, MACHINE, source="synthetic", started_at=commit.date), measurements


def command_s(*arguments: str, repeats: int = 1) -> float:
    """The median wall time of a fresh process."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "longwatch.cli", *arguments], capture_output=True, text=True)
        times.append(time.perf_counter() - start)
        if done.returncode not in (0, 1) or not done.stdout:
            sys.exit(done.stderr)
    return median(times)


def build(path: Path, num_series: int, num_commits: int) -> None:
    if path.exists():
        sys.exit(f"{path} exists; name a new file, or leave out the stage `build`")
    writer, start = Writer(Database(path, create=True)), time.perf_counter()
    counts = writer.import_runs(make_runs(num_series, num_commits))
    elapsed_s, peak_kib = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"write, making the values included: {elapsed_s:.1f} s, {counts.num_added / elapsed_s:,.0f} a second")
    print(f"peak memory: {peak_kib / 1024:.0f} MiB; file: {path.stat().st_size / 2**20:.0f} MiB")


def query(path: Path) -> None:
    db = ("--db", str(path))
    for output_format in ("table", "json"):
        elapsed_s = command_s("compare", "HEAD~1", *db, "--format", output_format, repeats=5)
        print(f"compare, {output_format}: {elapsed_s:.2f} s")
    print(f"regressions, once analysed: {command_s('regressions', *db, repeats=5):.2f} s")
    store = Store.open(path)
    rerun = Run(PROJECT, store.commits[-1], MACHINE, source="synthetic", key=f"rerun at {time.time()}")
    points = list(store.snapshot(store.commits[-1].hash).items())[:10]
    Writer(store.database).import_runs(
        [(rerun, [Measurement(store.series[one], point.value) for one, point in points])]
    )
    print(f"regressions, after {len(points)} series changed: {command_s('regressions', *db):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    parser.add_argument("--series", type=int, default=2000)
    parser.add_argument("--commits", type=int, default=1000)
    stages = ["build", "analyse", "query"]
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    arguments = parser.parse_args()
    if "build" in arguments.stages:
        build(arguments.database, arguments.series, arguments.commits)
    if "analyse" in arguments.stages:
        print(f"regressions, first analysis: {command_s('regressions', '--db', str(arguments.database)):.1f} s")
    if "query" in arguments.stages:
        query(arguments.database)


if __name__ == "__main__":
    main()
