"""Deals one commit's cells to the nodes of a Ray cluster, and stores what comes back."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longwatch.measure.console import say
from longwatch.measure.recording import Recording
from longwatch.measure.runner.log import RunLog
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.priority import read_past
from longwatch.measure.runner.ray.node import Host, Node, PackedBenchmarks, PackedCommit
from longwatch.measure.runner.session import Session
from longwatch.measure.runner.worker.messages import Outcome
from longwatch.results.errors import ResultsError
from longwatch.results.records import Cell, Measurement, Status, canonical_json

MAX_ATTEMPTS = 3
_POLL_S = 1
_SLOW_START_S = 120
_CLOSE_TIMEOUT_S = 5

# A node's id, and the number of one of its GPUs.
_Place = tuple[str, int]


@dataclass
class _Actor:
    """An actor and what it is at. It has no host until it is prepared."""

    place: _Place
    handle: Any
    answer: Any
    since_s: float = field(default_factory=time.monotonic)
    host: Host | None = None
    task: Task | None = None


class Dispatcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._actors: dict[_Place, _Actor] = {}
        self._failed_starts: Counter[_Place] = Counter()
        self._last_error = "the cluster has no node with a CPU"

    def measure(self, tasks: Sequence[Task], env: Any, commit_hash: str, log: RunLog) -> None:
        session, budget = self._session, self._session.budget
        assert session.selection
        folder, profile_text = session.project.benchmark_folder(env), session.selection.profile_text
        benchmarks = PackedBenchmarks.pack(folder, profile_text, session.options.machine)
        code, hardware = ray.put(PackedCommit.pack(env.checkout)), read_past(session).last_hardware
        # The longest first, so that the nodes finish together.
        left = list(tasks) if budget.is_limited else sorted(tasks, key=lambda task: -task.estimated_s)
        attempts: Counter[Cell] = Counter()
        with _Runs(session, commit_hash, env, tasks) as runs, log.running(None):
            while left or any(actor.task for actor in self._actors.values()):
                budget.require_time()
                self._start_actors(benchmarks)
                for actor in self._actors.values():
                    if actor.host and actor.answer is None:
                        suited = [task for task in left if self._suits(actor.host, hardware.get(task.cell))]
                        if suited:
                            left.remove(task := budget.choose(suited, len(self._actors)))
                            attempts[task.cell] += 1
                            actor.task = task
                            actor.answer = actor.handle.measure.remote(tuple(task.metrics.values()), code)
                for actor in self._answered():
                    if actor.task is None:
                        self._note_prepared(actor)
                    elif lost := self._collect(actor, runs, log, may_retry=attempts[actor.task.cell] < MAX_ATTEMPTS):
                        left.insert(0, lost)

    def close(self) -> None:
        idle = [actor.handle.close.remote() for actor in self._actors.values() if actor.answer is None]
        with suppress(ray.exceptions.RayError):
            ray.get(idle, timeout=_CLOSE_TIMEOUT_S)
        for actor in list(self._actors.values()):
            self._stop(actor)

    def _start_actors(self, benchmarks: PackedBenchmarks) -> None:
        """One actor a node, or one a GPU where the cluster has any. Each reserves its CPUs, to keep other jobs out."""
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        for node in [node for node in nodes if node["Resources"].get("GPU")] or nodes:
            num_cpus, num_gpus = int(node["Resources"]["CPU"]), int(node["Resources"].get("GPU", 0))
            for number in range(num_gpus or 1):
                place = (node["NodeID"], number)
                if place not in self._actors and self._failed_starts[place] < MAX_ATTEMPTS:
                    actor_class: Any = ray.remote(Node)
                    handle = actor_class.options(
                        num_cpus=num_cpus // (num_gpus or 1),
                        num_gpus=min(num_gpus, 1),
                        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
                    ).remote()
                    self._actors[place] = _Actor(place, handle, handle.prepare.remote(benchmarks))
                    say(f"  Preparing the node at {node['NodeManagerAddress']}, once no other job is on it.")
        for actor in list(self._actors.values()):
            if actor.answer is None and all(node["NodeID"] != actor.place[0] for node in nodes):
                self._stop(actor)
        if not self._actors:
            raise ResultsError(
                f"No Ray node can measure: {self._last_error}. Each needs this version of Longwatch, and the model."
                " Finished cells are stored, and --resume measures the rest."
            )

    def _suits(self, host: Host, last_hardware: str | None) -> bool:
        """A cell stays on its hardware while the cluster has any, since only points of one hardware are compared."""
        if last_hardware in (None, host.machine.fingerprint):
            return True
        return not any(
            actor.host.machine.fingerprint == last_hardware
            if actor.host
            else time.monotonic() - actor.since_s < _SLOW_START_S
            for actor in self._actors.values()
        )

    def _answered(self) -> list[_Actor]:
        busy = {actor.answer: actor for actor in self._actors.values() if actor.answer is not None}
        ready, _ = ray.wait(list(busy), timeout=_POLL_S) if busy else ([], [])
        return [busy[answer] for answer in ready]

    def _note_prepared(self, actor: _Actor) -> None:
        try:
            actor.host, actor.answer = ray.get(actor.answer), None
        except ray.exceptions.RayError as error:
            self._failed_starts[actor.place] += MAX_ATTEMPTS if isinstance(error, ResultsError) else 1
            self._last_error = _summary(error)
            say(f"  Warning: a node could not be prepared: {self._last_error}.")
            self._stop(actor)

    def _collect(self, actor: _Actor, runs: "_Runs", log: RunLog, *, may_retry: bool) -> Task | None:
        """Stores the actor's cell, or returns it to be tried again."""
        assert actor.task and actor.host
        task, metrics, answer = actor.task, actor.task.metrics.values(), actor.answer
        actor.task = actor.answer = None
        try:
            outcome, probe = ray.get(answer)
        except ray.exceptions.RayError as error:
            self._last_error = _summary(error)
            outcome, probe = Outcome.without_values(metrics, Status.FAILED, self._last_error, is_lost=True), []
            self._stop(actor)
        if probe:
            runs.add(actor.host, probe)
        if outcome.is_lost:
            say(f"  Lost the worker on {actor.host.name} during {task.label}" + (": trying again." * may_retry or "."))
            if may_retry:
                return task
            reason = f"its worker was lost {MAX_ATTEMPTS} times: {outcome.reason}"
            outcome = Outcome.without_values(metrics, Status.FAILED, reason)
        runs.add(actor.host, outcome.measurements)
        log.report(task, outcome.measurements, actor.host.name)
        return None

    def _stop(self, actor: _Actor) -> None:
        ray.kill(actor.handle)
        del self._actors[actor.place]


class _Runs(ExitStack):
    """One commit's runs: one for each combination of hardware and package versions, begun by its first result."""

    def __init__(self, session: Session, commit_hash: str, env: Any, tasks: Sequence[Task]) -> None:
        super().__init__()
        self._session, self._commit_hash, self._env, self._tasks = session, commit_hash, env, tasks
        self._runs: dict[tuple[str, str], Recording] = {}
        self._measured_in: dict[Cell, int] = {}
        self.callback(self._narrow_plans)

    def add(self, host: Host, measurements: Sequence[Measurement]) -> None:
        kind = (host.machine.fingerprint, canonical_json(dict(host.packages)))
        if kind not in self._runs:
            recording = self._session.recording(
                self._commit_hash, self._env, self._tasks, machine=host.machine, packages=host.packages
            )
            self._runs[kind] = self.enter_context(recording)
        self._runs[kind].add([one._replace(details={**(one.details or {}), "node": host.name}) for one in measurements])
        self._measured_in |= {one.metric.cell: self._runs[kind].run.id for one in measurements}

    def _narrow_plans(self) -> None:
        """What one run measured is not missing from the others."""
        for recording in self._runs.values() if len(self._runs) > 1 else ():
            run = recording.run
            recording.replan(cell for cell in run.planned if self._measured_in.get(cell, run.id) == run.id)


def _summary(error: Exception) -> str:
    """Ray's own messages hold a traceback, or a page of advice."""
    cause = getattr(error, "cause", None)
    lines = str(cause or error).strip().splitlines() or [type(error).__name__]
    has_traceback = "Traceback" in str(cause or error) or "raised in its creation task" in lines[0]
    return lines[-1 if has_traceback else 0].rstrip(".")
