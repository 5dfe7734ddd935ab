"""A first contact with a GPU: test the kernels, and time them and the whole engine. `make gpu-check` runs this.

Each row is printed and saved as it ends, and one that fails, crashes or hangs costs only itself. With
TRITON_INTERPRET=1 the same rows run on a CPU at tiny sizes, which shows that they work and nothing about speed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gpu_rows
from bench_kernels import target_table
from gpu_rows import Row, Samples

from longwatch.benchmarks.suite import Unsupported
from longwatch.process import Child, ChildFailed

SCRIPTS = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Outcome:
    status: str  # ok, failed or skipped
    reason: str = ""
    samples: Samples = field(default_factory=dict)

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self.samples.items()}


def measure_rows(rows: Sequence[Row], time_limit_s: float) -> Iterator[Outcome]:
    """Rows share a process until one goes wrong, since a CUDA error spoils all that follows it there."""
    deadline, child = time.monotonic() + time_limit_s, None
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    try:
        for row in rows:
            outcome, left_s = Outcome("skipped", "out of time"), deadline - time.monotonic()
            if left_s > 0:
                child = child or Child(serve, variables=variables, shows_output=True)
                child.send(row.run)
                try:
                    if child.poll(min(row.limit_s, left_s)):
                        outcome = child.receive()
                    elif row.limit_s < left_s:
                        outcome = Outcome("failed", f"no result in {row.limit_s:g} s")
                except ChildFailed as error:
                    outcome = Outcome("failed", error.summary)
                if outcome.status != "ok":
                    child.close()
                    child = None
            yield outcome
    finally:
        if child:
            child.close()


def serve(pipe: "Connection[Outcome, Callable[[], Samples]]") -> None:
    while True:
        run = pipe.recv()
        try:
            pipe.send(Outcome("ok", samples=run()))
        except (Unsupported, gpu_rows.OutOfMemoryError) as error:
            pipe.send(Outcome("skipped", str(error).partition(". ")[0]))
        except Exception as error:
            traceback.print_exc()
            pipe.send(Outcome("failed", " ".join(f"{type(error).__name__}: {error}".split())[:300]))
        gpu_rows.free_memory()


def records(row: Row, outcome: Outcome) -> Iterator[dict[str, Any]]:
    """As `longwatch export` writes them."""
    for name, unit in row.units.items():
        yield {
            "benchmark": f"gpu_check.{row.name}.{name}",
            "params": row.params,
            "value": outcome.medians.get(name),
            "unit": unit,
            "samples": list(outcome.samples.get(name, ())),
            "status": outcome.status,
            "reason": outcome.reason,
        }


def describe(row: Row, outcome: Outcome) -> str:
    figures = ", ".join(f"{name} {value:.4g} {row.units[name]}" for name, value in outcome.medians.items())
    return f"{outcome.status:8}{row.label}: {figures or outcome.reason}"


def targets(rows: Sequence[Row], outcomes: Sequence[Outcome]) -> str:
    def found(name: str, **params: object) -> list[dict[str, Any]]:
        pairs = zip(rows, outcomes, strict=True)
        own = ((row, one) for row, one in pairs if row.name == name and one.status == "ok")
        return [{**row.params, **one.medians} for row, one in own if params.items() <= row.params.items()]

    ours, theirs = found("decode", **gpu_rows.ONE_SEQUENCE), found("transformers_decode", batch_size=1)
    lead = theirs[0]["time_per_output_token"] / ours[0]["time_per_output_token"] if ours and theirs else None
    memory = found("memory")
    decode = found("kernel_decode") if memory else []
    return target_table(found("kernel_prefill"), decode, memory[0]["byte_rate"] if memory else 0, lead)


def git(*arguments: str) -> str:
    """Empty in a copy of the tree that has no repository."""
    try:
        return subprocess.check_output(["git", *arguments], cwd=SCRIPTS, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.jsonl"), help="for `longwatch import`")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the rows whose label it matches")
    parser.add_argument("--minutes", type=float, default=8, help="rows that do not fit are skipped (default: 8)")
    parser.add_argument("--commit", help="what to file the results under (default: HEAD, or else the time)")
    arguments, started = parser.parse_args(), datetime.now(UTC)
    if not (host := gpu_rows.describe_host()):
        parser.error("torch sees no GPU. To rehearse on a CPU, set TRITON_INTERPRET=1.")
    try:
        rows = [row for row in gpu_rows.all_rows() if re.search(arguments.only, row.label)]
        if not rows:
            parser.error(f"no row matches {arguments.only!r}: docs/gpu.md lists them")
        file = arguments.output.open("w")
    except (re.error, OSError) as error:
        parser.error(f"check --only and --output: {error}")
    commit = arguments.commit or git("rev-parse", "HEAD") or f"{started:%Y-%m-%d-%H%M%S}"
    is_edited = not arguments.commit and bool(git("status", "--porcelain", "--untracked-files=no"))
    shared = {"commit": commit, "date": git("show", "-s", "--format=%cI", commit) or started.isoformat()}
    info = {"packages": host.packages, "dirty": is_edited, "working_tree": is_edited, "started_at": started.isoformat()}
    show, outcomes = partial(print, flush=True), []
    show(f"{host.name}, with " + ", ".join(f"{name} {version}" for name, version in host.packages.items()))
    with file:
        for row, outcome in zip(rows, measure_rows(rows, 60 * arguments.minutes), strict=True):
            outcomes.append(outcome)
            for record in records(row, outcome):
                print(json.dumps({**shared, "machine": host.name, **record, "run_info": info}), file=file, flush=True)
            show(describe(row, outcome))
    show("\n" + targets(rows, outcomes))
    statuses = [outcome.status for outcome in outcomes]
    show(", ".join(f"{statuses.count(status)} {status}" for status in ("ok", "failed", "skipped")), end=". ")
    show(f"To store the results: longwatch import {arguments.output}")
    return int("failed" in statuses)


if __name__ == "__main__":
    import gpu_check  # by its name, under which the child finds `serve`

    sys.exit(gpu_check.main())
