"""Runs the needle test's jobs one after another, and keeps each answer as it arrives."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from longwatch.benchmarks.suite import SettingsError
from longwatch.benchmarks.workloads.needle.plan import Job
from longwatch.engine.errors import EngineError
from longwatch.measure.console import say
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.machine import server_machine, this_machine
from longwatch.measure.needle.estimate import estimate
from longwatch.measure.needle.local import JobFailed, measure_in_child, trial_in_child
from longwatch.measure.needle.options import Options, default_run_name, plan_jobs, refuse_engine_flags
from longwatch.measure.needle.origin import describe_origin, edits_digest, engine_digest, engine_target
from longwatch.measure.needle.records import Record, num_ranks, question_of
from longwatch.measure.needle.remote import measure_remote, route_of, served_model
from longwatch.measure.needle.result_file import ResultFile, Results
from longwatch.measure.needle.store import SUITE, NeedleRecorder
from longwatch.measure.needle.summary import by_length, summary_table
from longwatch.measure.progress import Progress, Step
from longwatch.measure.recording import Recorder, say_if_working_tree
from longwatch.measure.target import Target
from longwatch.results.errors import DatabaseError, ResultsError
from longwatch.results.text import plain_table
from longwatch.results.units import format_duration, format_value

Measure = Callable[[Job, Callable[[Record], None]], None]


def run_needle(options: Options, show: Callable[[str], None]) -> bool:
    """Whether every job ran. `show` gets the table of results, even if they cannot be stored."""
    target: Target | None
    measure: Measure
    if options.url is None:
        jobs, measure, edits = plan_jobs(options), measure_in_child, edits_digest()
        target, machine = engine_target(options), this_machine(options.machine, options.device)
    else:
        refuse_engine_flags(options)
        endpoint = Endpoint.parse(options.url, os.environ)
        target = Target.named(options.project, options.commit, None, options.db)
        machine, route = server_machine(options.machine, is_local=endpoint.is_local), route_of(endpoint, options.url)
        served = served_model(endpoint, route, options.model)
        jobs = plan_jobs(replace(options, model=served.name, url=route), served.max_length)
        measure, edits = partial(measure_remote, endpoint), ""
    origin = describe_origin(target, machine, edits)
    name = default_run_name(jobs[0], origin["commit"], edits) if options.run_name is None else options.run_name
    file = ResultFile(options.output_path, name, jobs[0].settings, origin)
    project = target.project if target and options.project else None
    depths = frozenset(question.depth_percent for question in jobs[0].questions)
    needles = NeedleRecorder(Recorder(options.db, SUITE, machine), file, target, project, options.rounds, depths)
    return _NeedleRun(file, needles, measure).run(jobs, show)


@dataclass(frozen=True)
class _NeedleRun:
    file: ResultFile
    needles: NeedleRecorder
    measure: Measure
    engine_code: str = field(default_factory=engine_digest)

    def run(self, jobs: Sequence[Job], show: Callable[[str], None]) -> bool:
        file, target, done = self.file, self.needles.target, self.file.merge()
        self._say_what_is_kept(jobs, done)
        left = [rest for job in jobs if (rest := _unanswered(job, done)).questions]
        if left and target:
            self.needles.recorder.check()
        estimates_s = _say_estimates(left) if left and not file.settings.url else None
        steps = [
            Step(job.context_length, estimates_s[number] if estimates_s else job.context_length * len(job.questions))
            for number, job in enumerate(left)
        ]
        progress, have_run = Progress(steps), []
        for number, (job, step) in enumerate(zip(left, steps, strict=True), 1):
            with progress.announced(step, f"Job {number} of {len(left)}: {job.context_length:,} tokens"):
                have_run.append(self._run_job(job))
        if results := list(file.merge().values()):
            table = summary_table(file.settings, by_length(results))
            show(f"{table}\nResults: {file.path}\nHeatmap: {file.heatmap_path}")
        self.needles.store([*file.read_other_code(), *results])
        if target:
            say_if_working_tree(target, self.needles.recorder)
        else:
            say("Not stored in the database: --project and --commit say which server and version this is.")
        return all(have_run)

    def _run_job(self, job: Job) -> bool:
        if not (job := _unanswered(job, self.file.read())).questions:  # another process has been here
            return True
        if not job.settings.url and engine_digest() != self.engine_code:  # each job's process imports it anew
            raise ResultsError("The engine's code has changed since this run began: run the command again.")
        failure = None
        try:
            self.measure(job, self._keep)
        except (JobFailed, EndpointError, EngineError, SettingsError) as error:
            failure = str(error)
            say(f"  Failed: {failure}".replace("\n", "\n    "))
        results = self.file.read()
        try:
            self.needles.store(results.values())
            if failure:
                self.needles.store_failure(_unanswered(job, results), failure)
        except DatabaseError as error:
            say(f"  Not stored yet, but safe in the result file: {error}")
        return failure is None

    def _keep(self, record: Record) -> None:
        self.file.add(record)
        missed = f"scored {record['score']:.0%} of" if record["score"] else "missed"
        verdict = "found" if record["correct"] else f"{missed} {record['answer']}, said {record['response'][:60]!r}"
        cached = "" if record["cached_tokens"] is None else f", {record['cached_tokens']:,} tokens cached"
        time = format_duration(record["first_token_s"])
        say(f"  Round {record['seed']}, depth {record['depth_percent']:g}%: {verdict} ({time}{cached})")

    def _say_what_is_kept(self, jobs: Sequence[Job], done: Results) -> None:
        file, questions = self.file, {question for job in jobs for question in job.questions}
        if stale := questions.intersection(map(question_of, file.read_other_code())) - done.keys():
            say(f"Asking {len(stale):,} questions again: their answers in {file.folder} are from other code.")
        if not (kept := [done[question] for question in questions if question in done]):
            return
        say(f"{len(kept):,} of {len(questions):,} answers are in {file.path}. Another --run_name measures afresh.")
        if others := sorted({record["origin"]["commit"] for record in kept} - {file.origin["commit"]}):
            say(f"  Some were measured at {', '.join(one[:12] or 'no named commit' for one in others)}, and stay so.")
        if any(record["kv_cache_cpu"] != jobs[0].kv_cache_cpu for record in kept):
            say(f"  Some were measured {'without' if jobs[0].kv_cache_cpu else 'with'} --kv_cache_cpu, and stay so.")
        if any(num_ranks(record) != jobs[0].tensor_parallel_size for record in kept):
            say("  Some were measured with another --tensor_parallel_size, and stay so.")


def _unanswered(job: Job, results: Results) -> Job:
    return replace(job, questions=[question for question in job.questions if question not in results])


def _say_estimates(jobs: Sequence[Job]) -> list[float] | None:
    """Refuses the run if its longest job cannot fit. Returns each job's seconds."""
    say("Loading the model, to check that the longest job fits and to time a short prefill.")
    try:
        trial = trial_in_child(jobs[-1], jobs[0].context_length)
    except JobFailed as error:
        say(f"No estimate, since that failed: {str(error).splitlines()[0]}")
        return None
    expected = [estimate(job, trial) for job in jobs]
    rows = [
        (
            f"{job.context_length:,}",
            str(len(job.questions)),
            format_value(one.memory_bytes, "bytes"),
            format_value(one.offloaded_bytes, "bytes") if one.offloaded_bytes else "",
            format_duration(one.seconds),
        )
        for job, one in zip(jobs, expected, strict=True)
    ]
    say(
        f"Expected: {format_value(max(one.memory_bytes for one in expected), 'bytes')} of memory on {trial.device}, and"
        f" {format_duration(sum(one.seconds for one in expected))}. This is an estimate, from the model's shape and"
        f" {trial.num_tokens:,} tokens in {format_duration(trial.seconds)}."
    )
    say("\n".join(plain_table(("Tokens", "Questions", "Memory", "Offloaded", "Time"), rows, "  ")))
    return [one.seconds for one in expected]
