"""A plain run: measures a range of commits, one after another. `longwatch run` and a bare `asv run` both come here."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from asv.commands.setup import Setup
from asv.environment import get_environments, is_existing_only
from asv.results import Results

from longwatch.measure.console import say
from longwatch.measure.machine import as_asv_machine
from longwatch.measure.recording import say_if_working_tree
from longwatch.measure.runner.asv_results import load_results
from longwatch.measure.runner.budget import OutOfTime
from longwatch.measure.runner.checkouts.config import InstalledPackage
from longwatch.measure.runner.checkouts.environment import CheckoutEnvironment
from longwatch.measure.runner.commit import CommitRunner, Dispatch
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.ranges import resolve_range
from longwatch.measure.runner.session import Session, open_session
from longwatch.results.errors import ResultsError
from longwatch.results.extras import require
from longwatch.results.reports.highlights import render_highlights
from longwatch.results.reports.runs import render_runs
from longwatch.results.store.commands import Commands
from longwatch.results.text import one_line
from longwatch.results.wording import commit_label

NOT_ON_A_COMMIT = "this working tree is not on a git commit"

Hashes = list[str] | None  # None stands for the working tree
CommitLoop = Callable[[CommitRunner, Hashes], None]  # builds each commit, and has the runner measure it


def run(options: RunOptions, range_spec: str | None) -> tuple[str, bool]:
    """`longwatch run`. Returns the report of what it stored, and whether a benchmark failed."""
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
        return run_report(session), session.recorder.has_failed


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
    with _dispatch(session) as dispatch:
        runner = CommitRunner(session, not why_unstored, dispatch, hashes or ())
        try:
            loop(runner, hashes)
        except OutOfTime:
            say("The time budget is spent. Nothing that is left counts as failed, and --resume measures it.")
    recorder = session.recorder
    if any(run.working_tree for run in recorder.runs):
        say_if_working_tree(session.project.target(None), recorder)
    stored = f"Stored in {recorder.database}." if recorder.runs else ""
    if ending := f"{runner.log.summary()} {stored}".strip():
        say(f"{ending}\n")
    if session.num_unpinned:
        raise ResultsError(f"{session.num_unpinned} of the commits went unmeasured: mend their pins, or drop --pins.")


def run_report(session: Session) -> str:
    """A table for each commit, and then what was found."""
    runs = [run for run in session.recorder.runs if run.planned]  # an empty one only marks its commit as done
    if not runs or (store := session.store()) is None:
        return ""
    # Oldest first, so that the newest commit's table stands next to what is said of it.
    runs = sorted(runs, key=lambda run: store.commit_position.get(run.commit.hash, 0))
    is_resumed = session.options.resume or session.options.pool
    parts = [render_runs(store, runs), render_highlights(store, runs, with_earlier_runs=is_resumed)]
    if len({run.commit.hash for run in runs}) > 1:
        parts.append(": ".join(Commands.of(store).step("To see what got worse, and at which commit", "regressions")))
    return "\n\n".join(parts)


@contextmanager
def _dispatch(session: Session) -> Iterator[Dispatch | None]:
    if not session.options.ray:
        yield None
        return
    from longwatch.measure.runner.ray.cluster import connected

    with connected(session.options.ray):
        from longwatch.measure.runner.ray.dispatch import Dispatcher  # imports Ray, which is configured by now

        with closing(Dispatcher(session)) as dispatcher:
            yield dispatcher.measure


def _measure_each(envs: list[Any], runner: CommitRunner, hashes: Hashes) -> None:
    project = runner.session.project
    conf, machine = project.conf, as_asv_machine(runner.session.recorder.machine)
    machine.save(conf.results_dir)
    if conf.dvcs == InstalledPackage.dvcs:
        say("This folder has no asv.conf.json, so this measures the installed Longwatch's own engine.")
        say("For your own code, add Longwatch's plugin to an asv project. For a server, use `longwatch load URL`.")
    if conf.environment_type != CheckoutEnvironment.tool_name and hashes:
        say("Preparing asv's environments, which can take minutes the first time.")
    Setup.perform_setup(envs, parallel=1)
    benchmarks = project.discover(envs, hashes or [None], runner.session.options.bench)
    benchmarks.save()
    if not benchmarks:
        return
    if hashes is None:
        runner.measure(benchmarks, envs[0], Results.unnamed(), launch_method=conf.launch_method)
    for number, commit_hash in enumerate(hashes or (), 1):
        heading = f"Commit {number} of {len(hashes)}:" if hashes and len(hashes) > 1 else "Measuring"
        heading += f" {commit_label(project.target(commit_hash).commit)}"
        for env in envs:
            say(one_line(heading + f" ({env.name})" * (len(envs) > 1)))
            params = vars(machine) | {"python": env.python} | env.requirements
            date = project.asv_repo.get_date(commit_hash)
            results = Results(params, env.requirements, commit_hash, date, env.python, env.name, env.env_vars)
            load_results(results, conf.results_dir)
            started_s = time.monotonic()
            is_built = project.build(env, commit_hash)
            results.set_build_duration(time.monotonic() - started_s)
            runner.measure(benchmarks, env, results, is_built=is_built, launch_method=conf.launch_method)
            results.save(conf.results_dir)
