"""Runs the needle test's jobs one after another, and keeps each answer as it arrives."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from longwatch.benchmarks.needle.estimate import estimate
from longwatch.benchmarks.needle.options import default_run_name
from longwatch.benchmarks.needle.plan import Job
from longwatch.benchmarks.needle.process import JobFailed, measure_apart, trial_apart
from longwatch.benchmarks.needle.result_file import ResultFile
from longwatch.benchmarks.suite import SettingsError
from longwatch.results.units import format_value


def run_jobs(jobs: list[Job], folder: Path, run_name: str | None, origin: dict[str, Any]) -> int:
    file = ResultFile(folder, run_name or default_run_name(jobs[0], origin["commit"]), jobs[0].settings)
    folder.mkdir(parents=True, exist_ok=True)
    done = file.add([], origin)
    left = [replace(job, cells=cells) for job in jobs if (cells := [one for one in job.cells if one not in done])]
    if left:
        trial = trial_apart(left[-1], left[0].context_length)
        for job in left:
            expected = estimate(job, trial)
            memory, time = format_value(expected.memory_bytes, "bytes"), format_value(expected.seconds, "seconds")
            print(f"Estimate for {job.context_length:,} tokens: {memory}, {time}", file=sys.stderr)
    num_failed = 0
    for job in left:
        try:
            with closing(measure_apart(job)) as records:
                for record in records:
                    file.add([record], origin)
                    print(record, file=sys.stderr)
        except (JobFailed, SettingsError) as error:
            num_failed += 1
            print(f"The job of {job.context_length:,} tokens failed: {error}", file=sys.stderr)
    print(file.path)
    return num_failed
