"""A plain run: measures a range of commits, one after another. `longwatch run` and a bare `asv run` both come here."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from asv.commands.setup import Setup
from asv.console import log
from asv.environment import get_environments, is_existing_only
from asv.results import Results

from longwatch.measure.console import say
from longwatch.measure.machine import as_asv_machine
from longwatch.measure.recording import say_if_working_tree
from longwatch.measure.runner.asv_results import load_results
from longwatch.measure.runner.budget import OutOfTime
from longwatch.measure.runner.commit import CommitRunner
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.ranges import resolve_range
from longwatch.measure.runner.session import Session, open_session
from longwatch.results.errors import ResultsError
from longwatch.results.extras import require
from longwatch.results.reports.runs import render_runs

NOT_ON_A_COMMIT = "this working tree is not on a git commit"

Hashes = list[str] | None  # None stands for the working tree
CommitLoop = Callable[[CommitRunner, Hashes], None]  # builds each commit, and has the runner measure it


def run(options: RunOptions, range_spec: str | None) -> tuple[str, bool]:
    """`longwatch run`. Returns the table of what it stored, and whether a benchmark failed."""
    if options.pool and range_spec != "NEW":
        raise ResultsError("--pool only changes what NEW means: run `longwatch run NEW --pool`.")
    if options.ray:
        require("ray", "ray")
    with open_session(options) as session:
        project, envs = session.project, list(get_environments(session.project.conf, None))
        if options.ray and not (project.has_suites and project.conf.environment_type == "checkout"):
            raise ResultsError("--ray spreads the cells of Longwatch's own suites, not ordinary asv benchmarks.")
        if not envs:
            raise ResultsError("asv.conf.json describes no environment that this machine can make.")
        if (is_working_tree := is_existing_only(envs)) and range_spec:
            raise ResultsError("No range spec may be specified if benchmarking in an existing environment")

        def choose() -> Hashes:
            if is_working_tree:
                return None
            project.asv_repo.pull()
            return resolve_range(session, range_spec, is_lone_name_one_commit=True)

        why_unstored = NOT_ON_A_COMMIT if is_working_tree and project.head is None else ""
        run_commits(session, choose, partial(_measure_each, envs), why_unstored)
        return results_table(session), session.recorder.has_failed


def run_commits(session: Session, choose: Callable[[], Hashes], loop: CommitLoop, why_unstored: str) -> None:
    """Has `loop` measure the commits that `choose` gives, and says what came of it."""
    if session.selection and session.selection.num_cells == 0:
        say("The profile has no cell in these jobs and this shard: nothing to measure.")
        return
    if why_unstored:
        say(f"Nothing will be stored in the database: {why_unstored}.")
    if (hashes := choose()) == []:
        say("No new commit to measure.")
        return
    if hashes:
        session.project.warn_of_edits()
    if not why_unstored:
        session.recorder.check()
    try:
        with _commit_runner(session, stores=not why_unstored) as runner:
            loop(runner, hashes)
    except OutOfTime:
        say("The time budget is spent. Nothing that is left counts as failed, and --resume measures it.")
    recorder = session.recorder
    if any(run.working_tree for run in recorder.runs):
        say_if_working_tree(session.project.target(None), recorder)
    if recorder.runs:
        say(f"Stored in {recorder.database}." + " Some benchmarks failed: the reasons are above." * recorder.has_failed)
    if session.num_unpinned:
        raise ResultsError(f"{session.num_unpinned} of the commits went unmeasured: mend their pins, or drop --pins.")


def results_table(session: Session) -> str:
    store = session.store() if session.recorder.runs else None
    return render_runs(store, session.recorder.runs) if store else ""


@contextmanager
def _commit_runner(session: Session, *, stores: bool) -> Iterator[CommitRunner]:
    if not session.options.ray:
        yield CommitRunner(session, stores)
        return
    from longwatch.measure.runner.ray.cluster import connected

    with connected(session.options.ray):
        from longwatch.measure.runner.ray.dispatch import Dispatcher  # imports Ray, which is configured by now

        with closing(Dispatcher(session)) as dispatcher:
            yield CommitRunner(session, stores, dispatcher.measure)


def _measure_each(envs: list[Any], runner: CommitRunner, hashes: Hashes) -> None:
    project = runner.session.project
    conf, machine = project.conf, as_asv_machine(runner.session.recorder.machine)
    machine.save(conf.results_dir)
    Setup.perform_setup(envs, parallel=1)
    benchmarks = project.discover(envs, hashes or [None], runner.session.options.bench)
    benchmarks.save()
    if not benchmarks:
        return
    num_rounds = max(benchmark.get("rounds", 1) for benchmark in benchmarks.values())
    log.set_nitems(len(hashes or [None]) * len(envs) * len(benchmarks) * num_rounds)
    if hashes is None:
        runner.measure(benchmarks, envs[0], Results.unnamed(), launch_method=conf.launch_method)
    for commit_hash in hashes or ():
        log.info(f"For {conf.project} commit {project.asv_repo.get_decorated_hash(commit_hash, 8)}:")
        for env in envs:
            params = vars(machine) | {"python": env.python} | env.requirements
            date = project.asv_repo.get_date(commit_hash)
            results = Results(params, env.requirements, commit_hash, date, env.python, env.name, env.env_vars)
            load_results(results, conf.results_dir)
            started_s = time.monotonic()
            with log.set_level(logging.WARNING):
                is_built = project.build(env, commit_hash)
            results.set_build_duration(time.monotonic() - started_s)
            runner.measure(benchmarks, env, results, is_built=is_built, launch_method=conf.launch_method)
            results.save(conf.results_dir)
