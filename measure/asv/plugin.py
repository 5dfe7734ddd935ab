"""Wraps `asv run` (and so `asv continuous`) and `asv find`."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asv import environment, machine, results
from asv.benchmarks import Benchmarks
from asv.commands import find, run
from asv.console import log

from longwatch.measure.asv.observer import replaced
from longwatch.measure.console import say
from longwatch.measure.installed import InstalledPackage
from longwatch.measure.machine import as_asv_machine, this_machine
from longwatch.measure.runner import workspace
from longwatch.measure.runner.budget import Budget, OutOfTime
from longwatch.measure.runner.commit import Recorder
from longwatch.measure.runner.new_commits import new_commits
from longwatch.measure.runner.session import Session, require_benchmarks
from longwatch.results.errors import ResultsError, error_line
from longwatch.results.reports.runs import render_runs

if TYPE_CHECKING:
    from longwatch.measure.runner.ray_dispatch import Dispatcher

_EXIT_BAD_INPUT = _EXIT_FAILED = 2
_EXIT_INTERRUPTED = 130
_ASV_RANGES = ("ALL", "EXISTING", "HEAD", "TAGS")


def install() -> None:
    # asv's own asks questions, which fails without a terminal, and remembers the answers when the hardware changes.
    machine.Machine.load = lambda machine_name=None, **_: as_asv_machine(this_machine(machine_name))
    for command, wrapper in ((run.Run, asv_run), (find.Find, asv_find)):
        if not hasattr(command.run, "__wrapped__"):
            command.run = classmethod(_as_command(command.run.__func__, wrapper))


def asv_run(
    session: Session, *, resume: bool = False, pool: bool = False, ray: str | None = None, **options: Any
) -> int:
    """`asv run` with the same options, and three of `longwatch run`. Returns its exit code: 2 if a benchmark failed."""
    conf, resume = session.conf, resume or pool
    if ray:
        if conf.environment_type != "checkout" or "profile_text" not in session.suite:
            raise ResultsError("--ray spreads the cells of Longwatch's own suites, not ordinary asv benchmarks.")
        session.details["ray"] = True
    if session.suite.get("num_cells") == 0:
        say("The profile has no cell in these jobs and this shard: nothing to measure.")
        return 0
    is_working_tree = _measures_working_tree(conf, options)
    unstored = _why_unstored(session, options)
    if unstored:
        say(f"Nothing will be stored in the database: {unstored}.")
    if label := options.get("set_commit_hash"):
        _check_label(session, label, is_working_tree)
    if not is_working_tree:
        if options.get("pull", True):
            session.asv_repo.pull()
        options["range_spec"] = _resolve_range(session, options.get("range_spec"), resume=resume, pool=pool)
        if options["range_spec"] == []:
            say("No new commit to measure.")
            return 0
        session.warn_if_dirty()
    try:
        with _dispatcher(session, ray) as dispatcher, _hooks(Recorder(session, not unstored, resume, dispatcher)):
            code = inspect.unwrap(run.Run.run.__func__)(run.Run, conf, **options) or 0
    except OutOfTime:
        say("The time budget is spent. Nothing that is left counts as failed, and --resume measures it.")
        code = 0
    code = code or _EXIT_FAILED * session.has_failed
    if any(one.working_tree for one in session.runs):
        say("This is a working-tree run, which stays out of the history: see `longwatch compare HEAD WORKTREE`.")
    if session.runs:
        say(f"Stored in {session.database}." + (" Some benchmarks failed: the reasons are above." if code else ""))
    return code


def asv_find(session: Session, **options: Any) -> int:
    if _measures_working_tree(session.conf, options):
        raise ResultsError("An existing environment cannot change commit, so `asv find` would blame the wrong one.")
    session.budget = Budget()  # half a search names no commit
    _resolve_range(session, options["range_spec"])
    session.warn_if_dirty()
    with _hooks(Recorder(session, stores=not options.get("skip_save"))):
        return inspect.unwrap(find.Find.run.__func__)(find.Find, session.conf, **options) or 0


@contextmanager
def _dispatcher(session: Session, address: str | None) -> "Iterator[Dispatcher | None]":
    if not address:
        yield None
        return
    from longwatch.measure.runner.ray_cluster import connected

    _ = session.database  # so that a bad one is refused before any work
    with connected(address):
        from longwatch.measure.runner.ray_dispatch import Dispatcher  # imports Ray, which is configured by now

        with closing(Dispatcher(session)) as dispatcher:
            yield dispatcher


def _as_command(original: Callable[..., Any], wrapper: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(original)
    def command(*args: Any, **kwargs: Any) -> int:
        options = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        del options["cls"]
        bench = options.get("bench") or []
        patterns = [bench] if isinstance(bench, str) else bench
        try:
            with Session(options.pop("conf"), options.get("machine"), patterns) as session:
                code = wrapper(session, **options)
                if session.suite and session.runs and (store := session.store()):
                    log.flush()
                    print(render_runs(store, session.runs))
                return code
        except (ResultsError, OSError) as error:
            say(f"longwatch: {error_line(error)}")
            sys.exit(_EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)

    return command


@contextmanager
def _hooks(recorder: Recorder) -> Iterator[None]:
    discover, load_data = Benchmarks.discover, results.Results.load_data

    def discover_some(*args: Any, regex: str | list[str] | None = None) -> Any:
        benchmarks = discover(*args, regex=regex)
        if regex and regex != ["just-discover"]:
            require_benchmarks(benchmarks, [regex] if isinstance(regex, str) else regex)
        return benchmarks

    def load_sound_data(self: Any, folder: str) -> None:
        workspace.set_aside_if_damaged(Path(folder, self._filename))
        load_data(self, folder)

    if recorder.stores:
        _ = recorder.session.database  # so that a bad one is refused before any work
    hooks = [
        (Benchmarks, "discover", discover_some),
        (results.Results, "load_data", load_sound_data),
        (run, "run_benchmarks", recorder.wrap(run.run_benchmarks)),
        (run, "skip_benchmarks", recorder.wrap(run.skip_benchmarks, is_built=False)),
        (find, "run_benchmarks", recorder.wrap(find.run_benchmarks)),
    ]
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(replaced(*hook))
        yield


def _measures_working_tree(conf: Any, options: dict[str, Any]) -> bool:
    found = environment.get_environments(conf, options.get("env_spec"), verbose=False)
    return any(isinstance(env, environment.ExistingEnvironment) for env in found)


def _check_label(session: Session, revision: str, is_working_tree: bool) -> None:
    if not is_working_tree:
        raise ResultsError("--set-commit-hash would file one commit's figures under another: give the commit as RANGE.")
    if session.repository and not session.repository.resolve(revision):
        raise workspace.unknown_commit(session.repository, revision)


def _why_unstored(session: Session, options: dict[str, Any]) -> str:
    if options.get("dry_run"):
        return "this is a dry run"
    if options.get("quick"):
        return "--quick takes too few samples to compare"
    if session.head is None and not options.get("set_commit_hash") and _measures_working_tree(session.conf, options):
        return "this working tree is not on a git commit"
    return ""


def _resolve_range(session: Session, range_spec: Any, *, resume: bool = False, pool: bool = False) -> Any:
    """The commits, or the range as it is where asv needs no help with it."""
    if range_spec in ("NEW", "ALL") and session.repository and session.repository.is_shallow():
        say(f"Warning: this clone is shallow, so {range_spec} may miss commits: run `git fetch --unshallow`.")
    if range_spec == "NEW":
        new = new_commits(session, resume=resume, pool=pool)
        session.details["new"] = new.spans
        return new.hashes
    is_git_range = isinstance(range_spec, str) and range_spec not in _ASV_RANGES and "HASHFILE:" not in range_spec
    if (is_git_range or range_spec == "TAGS") and isinstance(session.asv_repo, InstalledPackage):
        return [session.asv_repo.get_hash_from_name(range_spec)]  # refuses any other before a database is made
    return workspace.commits_in(session.repository, range_spec) if is_git_range and session.repository else range_spec
