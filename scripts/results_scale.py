"""Times `import`, `compare` and `regressions` on a large history. The history is synthetic, and says so.

python scripts/results_scale.py /tmp/scale.db --series 2000 --commits 1000 --merges

It uses only the command line and the export format, so it also times other versions of Longwatch.
"""

import argparse
import itertools
import json
import random
import resource
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha1
from pathlib import Path
from statistics import median
from typing import Any

from command import longwatch

Row = dict[str, Any]

# Every series is noisy, which is the most work for a comparison. Each has a name, unit, kind, size and noise.
METRICS = (
    ("time_to_first_token", "seconds", "latency", 1e-3, 0.02),
    ("time_per_output_token", "seconds", "latency", 1e-5, 0.03),
    ("total_time", "seconds", "latency", 2e-3, 0.02),
    ("peak_memory", "bytes", "memory", 1e6, 0.003),
)
LATENCIES = ("time_to_first_token", "time_per_output_token", "inter_token_time", "end_to_end_time")
STEP_SHARE = 0.05
NUM_BAD_COMMITS = 12
NUM_MEASURED_AGAIN = 10


def parents_of(index: int, merges: bool) -> list[int]:
    """With `merges`, of every ten commits three are on a branch, which forks three commits back and is then merged."""
    steps = {6: [4], 9: [4, 1]}.get(index % 10, [1]) if merges else [1]
    return [index - step for step in steps] if index else []


def make_run(index: int, num_commits: int, parents: list[int]) -> tuple[Row, Row]:
    """The fields that a run's rows share, and its `run_info`."""
    commit, *hashes = (sha1(str(one).encode()).hexdigest() for one in (index, *parents))
    date = (datetime.now(UTC) - timedelta(hours=6 * (num_commits - index))).isoformat()
    shared = {"project": "synthetic", "machine": "synthetic", "commit": commit, "date": date, "run": uuid.uuid4().hex}
    return shared, {"subject": f"Synthetic commit {index}", "parents": hashes, "started_at": date}


def make_series(num_series: int) -> list[tuple[Row, float, float]]:
    series = []
    grid = itertools.product(range(num_series), ("dense", "sparse"), ("auto", "fp8"), (1, 2, 4, 8, 16), range(9, 14))
    for model, attn_type, kv_cache_dtype, batch_size, power in itertools.islice(grid, num_series):
        params = {"model": f"model-{model}", "context_length": 2**power, "batch_size": batch_size}
        params |= {"attn_type": attn_type, "kv_cache_dtype": kv_cache_dtype}
        for name, unit, kind, size, noise in METRICS:
            metric = {"benchmark": f"inference.{name}", "suite": "inference", "name": name, "params": params}
            series.append((metric | {"unit": unit, "kind": kind, "status": "ok"}, size * 2**power * batch_size, noise))
    return series[:num_series]


def make_other_suites() -> Iterator[tuple[Row, float, float]]:
    """What the dashboard's Load, Needle and Trade-offs pages draw."""

    def one(suite: str, name: str, unit: str, kind: str, size: float, **params: object) -> tuple[Row, float, float]:
        metric = {"benchmark": f"{suite}.{name}", "suite": suite, "name": name, "unit": unit, "kind": kind}
        return metric | {"params": {"model": "model-0", **params}, "status": "ok"}, size, 0.01

    for rate, latency, percentile in itertools.product((1, 2, 4, 8, 16), LATENCIES, ("p50", "p99")):
        yield one("endpoint", f"{latency}_{percentile}", "seconds", "latency", 0.1 * rate, request_rate=rate)
    for power, depth in itertools.product(range(11, 21), range(0, 101, 25)):
        square = {"context_length": 2**power, "depth_percent": depth}
        yield one("needle", "accuracy", "fraction", "accuracy", 0.7, **square)
        yield one("needle", "time_to_first_token", "seconds", "latency", 1e-3 * 2**power, **square)
    for attn_type, kv_cache_dtype in (("dense", "fp8"), ("sparse", "auto"), ("sparse", "fp8")):
        settings = {"context_length": 8192, "attn_type": attn_type, "kv_cache_dtype": kv_cache_dtype}
        yield one("quality", "kl_divergence", "nats", "accuracy", 0.01, **settings)


def make_rows(series: Sequence[tuple[Row, float, float]], num_commits: int, merges: bool) -> Iterator[Row]:
    rng = random.Random(0)
    bad_commits = [rng.randrange(num_commits) for _ in range(NUM_BAD_COMMITS)]
    steps = [rng.choice(bad_commits) if rng.random() < STEP_SHARE else num_commits for _ in series]
    normal = [rng.gauss(0, 1) for _ in range(50_000)]
    ancestors: list[set[int]] = []
    for index in range(num_commits):
        parents = parents_of(index, merges)
        ancestors.append({index}.union(*(ancestors[one] for one in parents)))
        run, run_info = make_run(index, num_commits, parents)
        first_row_only = {"run_info": run_info}
        for (metric, size, noise), step, draw in zip(series, steps, rng.choices(normal, k=len(series)), strict=True):
            value = size * (1.25 if step in ancestors[index] else 1) * (1 + noise * draw)
            samples = [value * (1 - noise / 2), value, value * (1 + noise / 2)]
            yield run | metric | {"value": value, "samples": samples} | first_row_only
            first_row_only = {}


def import_s(rows: Iterable[Row], database: Path) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl", dir=database.parent) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        return longwatch("import", file.name, "--db", database).elapsed_s


def command_s(database: Path, *arguments: str, repeats: int = 1) -> float:
    return median(longwatch(*arguments, "--db", database).elapsed_s for _ in range(repeats))


def build(database: Path, num_series: int, num_commits: int, merges: bool, every_page: bool) -> None:
    if database.exists():
        sys.exit(f"{database} exists; name a new file, or leave out the stage `build`")
    others = list(make_other_suites())[:num_series] if every_page else []
    elapsed_s = import_s(make_rows([*make_series(num_series - len(others)), *others], num_commits, merges), database)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"import: {num_series * num_commits / elapsed_s:,.0f} measurements a second, in {peak_bytes / 1e6:.0f} MB")
    print(f"size of the database: {database.stat().st_size / 2**20:.0f} MiB")


def query(database: Path, num_commits: int, merges: bool) -> None:
    for output_format in ("table", "json"):
        elapsed_s = command_s(database, "compare", "HEAD~1", "--format", output_format, repeats=5)
        print(f"compare, {output_format}: {elapsed_s:.2f} s")
    print(f"regressions, once analysed: {command_s(database, 'regressions', repeats=5):.2f} s")
    import_s(list(make_rows(make_series(NUM_MEASURED_AGAIN), num_commits, merges))[-NUM_MEASURED_AGAIN:], database)
    print(f"regressions, after {NUM_MEASURED_AGAIN} series changed: {command_s(database, 'regressions'):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    parser.add_argument("--series", type=int, default=2000)
    parser.add_argument("--commits", type=int, default=1000)
    parser.add_argument("--merges", action="store_true", help="put three commits in ten on merged branches")
    parser.add_argument("--every-page", action="store_true", help="include load, needle and quality series")
    stages = ["build", "analyse", "query"]
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    arguments = parser.parse_args()
    if "build" in arguments.stages:
        build(arguments.database, arguments.series, arguments.commits, arguments.merges, arguments.every_page)
    if "analyse" in arguments.stages:
        print(f"regressions, first analysis: {command_s(arguments.database, 'regressions'):.1f} s")
    if "query" in arguments.stages:
        query(arguments.database, arguments.commits, arguments.merges)


if __name__ == "__main__":
    main()
