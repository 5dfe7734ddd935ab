"""Runs the needle test's jobs one after another, and keeps each answer as it arrives."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from longwatch.benchmarks.needle.plan import Job, JobFailed
from longwatch.benchmarks.needle.records import Record
from longwatch.benchmarks.suite import SettingsError
from longwatch.measure.needle.estimate import estimate
from longwatch.measure.needle.process import trial_apart
from longwatch.measure.needle.result_file import ResultFile, Results
from longwatch.measure.needle.store import Archive
from longwatch.measure.needle.summary import figure_rows, format_duration, format_size, summarise
from longwatch.results.errors import DatabaseError
from longwatch.results.reports.text import one_line, plain_table, printable

Measure = Callable[[Job], Generator[Record, None, None]]


@dataclass(frozen=True)
class NeedleRun:
    file: ResultFile
    archive: Archive
    measure: Measure
    num_rounds: int

    def run(self, jobs: Sequence[Job]) -> int:
        """Returns how many jobs failed."""
        done = self.file.merge()
        self._say_what_is_kept(jobs, done)
        if left := [rest for job in jobs if (rest := _unanswered(job, done)).cells]:
            if self.archive.filing:
                self.archive.database.check()  # a database that cannot be used is refused before the work
            if not self.file.settings.url:
                _say_estimates(left)
            if self.archive.is_dirty:
                _say(
                    "Warning: the working tree has uncommitted edits. The results are marked so, and filed under HEAD."
                )
        num_failed = sum(not self._run_job(job, f"Job {n} of {len(left)}") for n, job in enumerate(left, 1))
        results = self.file.merge()
        self._print(results)
        self.archive.store(results.values(), self.file.settings, self.num_rounds)
        if not self.archive.filing:
            _say("Not stored in the database: --project and --commit say which server and version this is.")
        return num_failed

    def _run_job(self, job: Job, label: str) -> bool:
        results, failure = self.file.read(), None
        if not (job := _unanswered(job, results)).cells:  # another process has been here
            return True
        _say(f"{label}: {job.context_length:,} tokens")
        with closing(self.measure(job)) as records:
            while not failure:
                try:
                    record = next(records)
                except StopIteration:
                    break
                except (JobFailed, SettingsError) as error:
                    failure = str(error)
                    _say(f"  Failed: {failure}".replace("\n", "\n    "))
                else:
                    results = self.file.add(record, self.archive.origin)
                    _say(_progress(record))
        try:
            self.archive.store(results.values(), self.file.settings, self.num_rounds)
            if failure and (rest := _unanswered(job, results)).cells:
                self.archive.store_failure(rest, self.file.run_name, self.num_rounds, failure)
        except DatabaseError as error:
            _say(f"  Not stored yet, but safe in the result file: {error}")
        return failure is None

    def _say_what_is_kept(self, jobs: Sequence[Job], done: Results) -> None:
        cells = [cell for job in jobs for cell in job.cells]
        if not (kept := [done[cell] for cell in cells if cell in done]):
            return
        _say(f"{len(kept):,} of {len(cells):,} answers are in {self.file.path}. Another --run_name measures afresh.")
        if others := sorted({record["origin"]["commit"] for record in kept} - {self.archive.origin["commit"]}):
            _say(f"  Some were measured at {', '.join(one[:12] or 'no named commit' for one in others)}, and stay so.")
        if any(record["kv_cache_cpu"] != jobs[0].kv_cache_cpu for record in kept):
            _say(f"  Some were measured {'without' if jobs[0].kv_cache_cpu else 'with'} --kv_cache_cpu, and stay so.")

    def _print(self, results: Results) -> None:
        if not (columns := summarise(results.values())):
            return
        fields = {
            "Tokens": [f"{one.context_length:,}" for one in columns],
            "Found": [f"{one.num_correct}/{one.num_asked}" for one in columns],
            **figure_rows(columns),
            "Missed at depth": [
                " ".join(
                    f"{depth:g}%" for depth, square in one.squares.items() if square.num_correct < square.num_asked
                )
                for one in columns
            ],
        }
        print(one_line(f"{self.file.settings.model} · {self.file.settings.describe()}"))
        print("\n".join(plain_table(list(fields), list(zip(*fields.values(), strict=True)))))
        print(f"Results: {self.file.path}\nHeatmap: {self.file.heatmap_path}")


def _unanswered(job: Job, results: Results) -> Job:
    return replace(job, cells=[cell for cell in job.cells if cell not in results])


def _say_estimates(jobs: Sequence[Job]) -> None:
    """Refuses the run if its longest job cannot fit."""
    _say("Loading the model, to check that the longest job fits and to time a short prefill.")
    try:
        trial = trial_apart(jobs[-1], jobs[0].context_length)
    except JobFailed as error:
        _say(f"No estimate, since that failed: {str(error).splitlines()[0]}")
        return
    expected = [estimate(job, trial) for job in jobs]
    rows = [
        (
            f"{job.context_length:,}",
            str(len(job.cells)),
            format_size(one.memory_bytes),
            format_size(one.offloaded_bytes) if one.offloaded_bytes else "",
            format_duration(one.seconds),
        )
        for job, one in zip(jobs, expected, strict=True)
    ]
    _say(
        f"Expected: {format_size(max(one.memory_bytes for one in expected))} of memory on {trial.device}, and"
        f" {format_duration(sum(one.seconds for one in expected))}. This is an estimate, from the model's shape and"
        f" {trial.num_tokens:,} tokens in {format_duration(trial.seconds)}."
    )
    _say("\n".join(plain_table(("Tokens", "Questions", "Memory", "Offloaded", "Time"), rows, "  ")))


def _progress(record: Record) -> str:
    verdict = "found" if record["correct"] else f"missed {record['answer']}, said {record['response'][:60]!r}"
    cached = "" if record["cached_tokens"] is None else f", {record['cached_tokens']:,} tokens cached"
    time = format_duration(record["first_token_s"])
    return f"  Round {record['seed']}, depth {record['depth_percent']:g}%: {verdict} ({time}{cached})"


def _say(message: str) -> None:
    """What a model or a library wrote is quoted here, and must not steer the terminal."""
    print(printable(message, keep="\n"), file=sys.stderr, flush=True)
