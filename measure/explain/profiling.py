"""Chooses a cell, has both commits profile it in turns, and ranks what grew."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from longwatch.measure.console import say
from longwatch.measure.explain.profiler import Mode, Profiler
from longwatch.measure.explain.ranking import Sample, rank
from longwatch.measure.explain.sources import Sources
from longwatch.measure.explain.stacks import Costs
from longwatch.measure.progress import Progress
from longwatch.measure.runner.plan import Slot, Task
from longwatch.measure.runner.side_by_side.sides import Sides, git_repository
from longwatch.measure.runner.worker.messages import Request
from longwatch.process import Child, ChildFailed
from longwatch.results.errors import ResultsError
from longwatch.results.hotspots import Hotspots, refusal
from longwatch.results.records import Commit, Kind, Metric, Status
from longwatch.results.store.revisions import WORKING_TREE
from longwatch.results.text import reason_summary

# One process can be unlucky as a whole, so a quick cell is profiled in several.
_MAX_ROUNDS = 3
_LAST_ROUND_START_S = 12
_SAMPLING_S = 2
_MIN_ORDINARY_SAMPLES = 3


def find_hotspots(sides: Sides, commits: Sequence[Commit], metric: Metric) -> Hotspots:
    """For one of the metrics of `sides.tasks`. It stores nothing. A `ResultsError` says why it cannot profile."""
    if reason := refusal(metric):
        raise ResultsError(f"{reason}, so no profile can explain it.")
    task, slot = next(
        (task, slot) for task in sides.tasks for slot, one in task.metrics.items() if one.key == metric.key
    )
    check_out(sides, commits)
    name, mode = metric.benchmark.rpartition(".")[2], Mode.TIME
    if metric.kind is Kind.MEMORY:
        mode = Mode.HELD if name.startswith("mem_") or "growth" in name else Mode.PEAK
    specs = filter(None, map(find_spec, ("pyinstrument", "memray")))
    profiler = Profiler(mode, metric.name, tuple({str(Path(spec.origin or "").parents[1]) for spec in specs}))
    label = f"Profiling the {mode}: {sides.name_of(metric)}"
    say(f"  {label}")
    profile, started_s = _in_worker if task.in_worker else _ordinary, time.monotonic()
    profiles: list[list[Costs]] = [[], []]
    for number in range(_MAX_ROUNDS if mode is Mode.TIME else 1):
        order = [1, 0] if number % 2 else [0, 1]
        with Progress([task.step]).running(task.step, label):
            found = profile(sides, task, slot, profiler, [sides.envs[side] for side in order])
        for side, costs in zip(order, found, strict=True):
            profiles[side] += costs
        if time.monotonic() - started_s > _LAST_ROUND_START_S:
            break
    base, head = (_located(sides, env, costs) for env, costs in zip(sides.envs, profiles, strict=True))
    if not any(head):
        raise ResultsError(f"The profile of {metric.benchmark} holds none of the project's functions.")
    hashes = [WORKING_TREE if commit.hash == sides.session.project.snapshot else commit.hash for commit in commits]
    return rank(metric, hashes, "seconds" if mode is Mode.TIME else "bytes", base, head)


def check_out(sides: Sides, commits: Sequence[Commit]) -> None:
    sides.check_out(commits)
    for env, commit in zip(sides.envs, commits, strict=True):
        if env.installed_commit_hash != commit.hash:
            raise ResultsError(f"{commit.short} cannot be profiled, because it could not be built.")
    if sides.unjudgeable:
        raise ResultsError(sides.unjudgeable)


def _in_worker(sides: Sides, task: Task, slot: Slot, profiler: Profiler, envs: Sequence[Any]) -> list[list[Costs]]:
    session, sampling_s = sides.session, _SAMPLING_S if profiler.mode is Mode.TIME else 0
    request = Request((task.metrics[slot],), tuple(map(session.project.checkout, envs)), sampling_s, profiler)
    outcomes = session.workers(sides.envs[0]).measure(request, session.budget.require_time)
    for env, outcome in zip(envs, outcomes, strict=True):
        if (status := outcome.measurements[0].status) is not Status.OK:
            raise _not_profiled(task, env, f"{status}: {reason_summary(outcome.reason)}")
    return [list(outcome.profiles) for outcome in outcomes]


def _ordinary(sides: Sides, task: Task, slot: Slot, profiler: Profiler, envs: Sequence[Any]) -> list[list[Costs]]:
    """asv's own profiler sees neither lines nor memory, and its processes cannot take turns."""
    benchmark = sides.benchmarks[slot[0]]
    name = f"{slot[0]}-{slot[1]}" if benchmark["params"] else slot[0]
    timeout_s = 10 * (benchmark.get("timeout") or 60)  # for several calls, each slowed by the profiler
    with ExitStack() as stack:
        children: list[Child[None, Costs]] = []
        for env in envs:
            folder = sides.session.project.benchmark_folder(env)
            serve = partial(profiler.serve_ordinary, str(folder.path), name, stack.enter_context(TemporaryDirectory()))
            variables = {**os.environ, **env._global_env_vars, **folder.variables}
            variables["PYTHONPATH"], python = variables.get("ASV_PYTHONPATH", ""), env.find_executable("python")
            child: Child[None, Costs] = Child(serve, python=python, variables=variables, timeout_s=timeout_s)
            children.append(stack.enter_context(child))
        profiles: list[list[Costs]] = [[], []]
        until_s = time.monotonic() + _SAMPLING_S
        while len(profiles[0]) < _MIN_ORDINARY_SAMPLES or time.monotonic() < until_s:
            sides.session.budget.require_time()
            for env, child, costs in zip(envs, children, profiles, strict=True):
                try:
                    costs.append(child.ask(None))
                except ChildFailed as error:
                    raise _not_profiled(task, env, error.summary) from None
            if profiler.mode is not Mode.TIME:
                break
    return profiles


def _not_profiled(task: Task, env: Any, reason: str) -> ResultsError:
    return ResultsError(f"{task.label} cannot be profiled at {env.installed_commit_hash[:8]}: {reason}")


def _located(sides: Sides, env: Any, profiles: list[Costs]) -> list[Sample]:
    project = sides.session.project
    benchmarks, root = project.benchmark_folder().path.resolve(), git_repository(project).root.resolve()
    in_repository = benchmarks.relative_to(root if benchmarks.is_relative_to(root) else benchmarks.parent)
    sources = Sources(Path(env._path), Path(env._build_root), project.conf.repo_subdir, {benchmarks: in_repository})
    locate = cache(sources.site)
    return [[(site, cost) for stack, cost in costs.items() if (site := locate(stack))] for costs in profiles]
