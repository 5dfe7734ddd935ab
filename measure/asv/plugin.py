"""Wraps `asv run` (and so `asv continuous`) and `asv find`. asv keeps its flags and its loop over commits."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asv import environment, machine, results
from asv.benchmarks import Benchmarks
from asv.commands import find, run
from asv.console import log

from longwatch.measure.console import say
from longwatch.measure.machine import as_asv_machine, this_machine
from longwatch.measure.runner.asv_results import load_results
from longwatch.measure.runner.budget import Budget
from longwatch.measure.runner.checkouts.project import require_benchmarks
from longwatch.measure.runner.commit import CommitRunner
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.patching import patched
from longwatch.measure.runner.ranges import resolve_range, unknown_commit
from longwatch.measure.runner.run import NOT_ON_A_COMMIT, Hashes, run_commits, run_report
from longwatch.measure.runner.session import Session
from longwatch.results.errors import ResultsError, error_line

_EXIT_BAD_INPUT = _EXIT_FAILED = 2
_EXIT_INTERRUPTED = 130

# asv's own command, which takes the arguments that should differ from those that it was given.
AsvCommand = Callable[..., int | None]


def install() -> None:
    # asv's own asks questions, which fails without a terminal, and remembers the answers when the hardware changes.
    machine.Machine.load = lambda machine_name=None, **_: as_asv_machine(this_machine(machine_name))
    for command, wrapper in ((run.Run, _run), (find.Find, _find)):
        if not hasattr(command.run, "__wrapped__"):
            command.run = classmethod(_as_command(command.run.__func__, wrapper))


def _run(session: Session, asv_run: AsvCommand, flags: dict[str, Any]) -> int:
    project, given, exit_code = session.project, flags.get("range_spec"), 0
    is_working_tree = _measures_working_tree(session, flags)
    if label := flags.get("set_commit_hash"):
        if not is_working_tree:
            raise ResultsError(
                "--set-commit-hash would file one commit's figures under another: give the commit as RANGE."
            )
        if project.repository and not project.repository.resolve(label):
            raise unknown_commit(project.repository, label)

    def choose() -> Hashes:
        if is_working_tree:
            return None
        if flags.get("pull", True):
            project.asv_repo.pull()
        return given if isinstance(given, list) else resolve_range(session, given)  # a list from `asv continuous`

    def loop(runner: CommitRunner, hashes: Hashes) -> None:
        nonlocal exit_code
        with _measured_by(runner):
            exit_code = asv_run(range_spec=hashes or given) or 0

    why_unstored = ""
    if flags.get("dry_run"):
        why_unstored = "this is a dry run"
    elif flags.get("quick"):
        why_unstored = "--quick takes too few samples to compare"
    elif is_working_tree and not label and project.head is None:
        why_unstored = NOT_ON_A_COMMIT
    run_commits(session, choose, loop, why_unstored)
    return exit_code or _EXIT_FAILED * session.recorder.has_failed


def _find(session: Session, asv_find: AsvCommand, flags: dict[str, Any]) -> int:
    if _measures_working_tree(session, flags):
        raise ResultsError("An existing environment cannot change commit, so `asv find` would blame the wrong one.")
    session.budget = Budget()  # half a search names no commit
    resolve_range(session, flags["range_spec"])
    session.project.warn_of_edits()
    if stores := not flags.get("skip_save"):
        session.recorder.check()
    with _measured_by(CommitRunner(session, stores)):
        return asv_find() or 0


def _as_command(original: AsvCommand, wrapper: Callable[[Session, AsvCommand, dict[str, Any]], int]) -> AsvCommand:
    @functools.wraps(original)
    def command(*args: Any, **kwargs: Any) -> int:
        flags = inspect.signature(original).bind(*args, **kwargs).arguments
        try:
            options = RunOptions.from_flags(flags.get("bench"), machine=flags.get("machine"))
            with Session(flags["conf"], options) as session:
                exit_code = wrapper(session, functools.partial(original, **flags), flags)
                if session.project.has_suites and (report := run_report(session)):
                    log.flush()
                    print(report)
                return exit_code
        except (ResultsError, OSError) as error:
            say(f"longwatch: {error_line(error)}")
            sys.exit(_EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)

    return command


@contextmanager
def _measured_by(runner: CommitRunner) -> Iterator[None]:
    """asv's commands hand each commit to the runner, and get its checks on patterns and on result files."""
    discover, patterns = Benchmarks.discover, runner.session.options.bench

    def discover_some(*args: Any, **kwargs: Any) -> Any:
        benchmarks = discover(*args, **kwargs)
        return require_benchmarks(benchmarks, patterns) if patterns else benchmarks

    unbuilt = functools.partial(runner.measure, is_built=False)
    with (
        patched(run, run_benchmarks=runner.measure, skip_benchmarks=unbuilt),
        patched(find, run_benchmarks=runner.measure),
        patched(Benchmarks, discover=discover_some),
        patched(results.Results, load_data=load_results),
    ):
        yield


def _measures_working_tree(session: Session, flags: dict[str, Any]) -> bool:
    found = environment.get_environments(session.project.conf, flags.get("env_spec"), verbose=False)
    return any(isinstance(env, environment.ExistingEnvironment) for env in found)
