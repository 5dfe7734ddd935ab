"""Deals one commit's cells to the nodes of a Ray cluster, and stores what comes back."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longwatch.measure.asv import outcomes
from longwatch.measure.console import say
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.ray_node import Benchmarks, Code, Host, Node
from longwatch.measure.runner.session import Session, say_if_not_ok, warn_if_disturbed
from longwatch.measure.runner.worker import WorkerCommand
from longwatch.results.errors import ResultsError
from longwatch.results.records import Cell, Measurement, Run, canonical_json

MAX_ATTEMPTS = 3
_POLL_S = 1
_SLOW_START_S = 120
_CLOSE_TIMEOUT_S = 5

# A node's id, and the number of one of its GPUs.
_Place = tuple[str, int]


@dataclass
class _Seat:
    """An actor and what it is at. It has no host until it is prepared."""

    place: _Place
    actor: Any
    answer: Any
    since_s: float = field(default_factory=time.monotonic)
    host: Host | None = None
    task: Task | None = None


class Dispatcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seats: dict[_Place, _Seat] = {}
        self._failed_starts: Counter[_Place] = Counter()
        self._last_trouble = "the cluster has no node with a CPU"

    def measure(self, tasks: Sequence[Task], env: Any, commit_hash: str) -> None:
        session, budget = self._session, self._session.budget
        benchmarks = Benchmarks.pack(WorkerCommand.of(session.conf, env), session.suite["profile_text"])
        code, hardware = ray.put(Code.pack(env.checkout)), session.past().last_hardware
        # The longest first, so that the nodes finish together.
        left = list(tasks) if budget.is_limited else sorted(tasks, key=lambda task: -task.estimated_s)
        attempts: Counter[Cell] = Counter()
        with _Runs(session, commit_hash, env, tasks) as runs:
            while left or any(seat.task for seat in self._seats.values()):
                budget.require_time()
                self._fill_seats(benchmarks)
                for seat in self._seats.values():
                    if seat.host and seat.answer is None:
                        suited = [task for task in left if self._suits(seat.host, hardware.get(task.cell))]
                        if suited:
                            left.remove(task := budget.choose(suited))
                            attempts[task.cell] += 1
                            say(f"  Cell {len(tasks) - len(left)} of {len(tasks)} on {seat.host.name}: {task.label}")
                            seat.task, seat.since_s = task, time.monotonic()
                            seat.answer = seat.actor.measure.remote(task.cell, code)
                for seat in self._answered():
                    if seat.task is None:
                        self._welcome(seat)
                    elif lost := self._collect(seat, runs, may_retry=attempts[seat.task.cell] < MAX_ATTEMPTS):
                        left.insert(0, lost)

    def close(self) -> None:
        idle = [seat.actor.close.remote() for seat in self._seats.values() if seat.answer is None]
        with suppress(ray.exceptions.RayError):
            ray.get(idle, timeout=_CLOSE_TIMEOUT_S)
        for seat in list(self._seats.values()):
            self._vacate(seat)

    def _fill_seats(self, benchmarks: Benchmarks) -> None:
        """One actor a node, or one a GPU where the cluster has any. Each reserves its CPUs, to keep other jobs out."""
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        for node in [node for node in nodes if node["Resources"].get("GPU")] or nodes:
            num_cpus, num_gpus = int(node["Resources"]["CPU"]), int(node["Resources"].get("GPU", 0))
            for number in range(num_gpus or 1):
                place = (node["NodeID"], number)
                if place not in self._seats and self._failed_starts[place] < MAX_ATTEMPTS:
                    actor_class: Any = ray.remote(Node)
                    actor = actor_class.options(
                        num_cpus=num_cpus // (num_gpus or 1),
                        num_gpus=min(num_gpus, 1),
                        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
                    ).remote()
                    self._seats[place] = _Seat(place, actor, actor.prepare.remote(benchmarks))
                    say(f"  Preparing the node at {node['NodeManagerAddress']}, once no other job is on it.")
        for seat in list(self._seats.values()):
            if seat.answer is None and all(node["NodeID"] != seat.place[0] for node in nodes):
                self._vacate(seat)
        if not self._seats:
            raise ResultsError(
                f"No Ray node can measure: {self._last_trouble}. Each needs this version of Longwatch, and the model."
                " Finished cells are stored, and --resume measures the rest."
            )

    def _suits(self, host: Host, last_hardware: str | None) -> bool:
        """A cell stays on its hardware while the cluster has any, since only points of one hardware are compared."""
        if last_hardware in (None, host.machine.fingerprint):
            return True
        return not any(
            seat.host.machine.fingerprint == last_hardware
            if seat.host
            else time.monotonic() - seat.since_s < _SLOW_START_S
            for seat in self._seats.values()
        )

    def _answered(self) -> list[_Seat]:
        busy = {seat.answer: seat for seat in self._seats.values() if seat.answer is not None}
        ready, _ = ray.wait(list(busy), timeout=_POLL_S) if busy else ([], [])
        return [busy[answer] for answer in ready]

    def _welcome(self, seat: _Seat) -> None:
        try:
            seat.host, seat.answer = ray.get(seat.answer), None
        except ray.exceptions.RayError as error:
            self._failed_starts[seat.place] += MAX_ATTEMPTS if isinstance(error, ResultsError) else 1
            self._last_trouble = _summary(error)
            say(f"  Warning: a node could not be prepared: {self._last_trouble}.")
            self._vacate(seat)

    def _collect(self, seat: _Seat, runs: "_Runs", *, may_retry: bool) -> Task | None:
        """Stores the seat's cell, or returns it to be tried again."""
        assert seat.task and seat.host
        task, answer = seat.task, seat.answer
        seat.task = seat.answer = None
        try:
            outcome, probe = ray.get(answer)
        except ray.exceptions.RayError as error:
            self._last_trouble = _summary(error)
            outcome, probe = {"status": "failed", "reason": self._last_trouble, "is_lost": True}, []
            self._vacate(seat)
        if probe:
            runs.add(seat.host, probe)
        if outcome.get("is_lost"):
            say(f"  Lost the worker on {seat.host.name} during {task.label}" + (": trying again." * may_retry or "."))
            if may_retry:
                return task
            outcome["reason"] = f"its worker was lost {MAX_ATTEMPTS} times: {outcome['reason']}"
        self._session.budget.note(task, time.monotonic() - seat.since_s)
        measurements = outcomes.from_worker(task.metrics.values(), outcome)
        runs.add(seat.host, measurements)
        warn_if_disturbed([outcome])
        say_if_not_ok(task.label, measurements[0])
        return None

    def _vacate(self, seat: _Seat) -> None:
        ray.kill(seat.actor)
        del self._seats[seat.place]


class _Runs(ExitStack):
    """One commit's runs: one for each combination of hardware and package versions, begun by its first result."""

    def __init__(self, session: Session, commit_hash: str, env: Any, tasks: Sequence[Task]) -> None:
        super().__init__()
        self._session, self._commit_hash, self._env, self._tasks = session, commit_hash, env, tasks
        self._runs: dict[tuple[str, str], Run] = {}
        self._measured_in: dict[Cell, int] = {}
        self.callback(self._narrow_plans)

    def add(self, host: Host, measurements: Sequence[Measurement]) -> None:
        kind = (host.machine.fingerprint, canonical_json(dict(host.packages)))
        if kind not in self._runs:
            recording = self._session.recording(self._commit_hash, self._env, self._tasks, host.machine, host.packages)
            self._runs[kind] = self.enter_context(recording)
        self._session.add(self._runs[kind], [one._replace(details={"node": host.name}) for one in measurements])
        self._measured_in |= {one.metric.cell: self._runs[kind].id for one in measurements}

    def _narrow_plans(self) -> None:
        """What one run measured is not missing from the others."""
        for run in self._runs.values() if len(self._runs) > 1 else ():
            self._session.replan(run, [cell for cell in run.planned if self._measured_in.get(cell, run.id) == run.id])


def _summary(error: Exception) -> str:
    """Ray's own messages hold a traceback, or a page of advice."""
    cause = getattr(error, "cause", None)
    lines = str(cause or error).strip().splitlines() or [type(error).__name__]
    has_traceback = "Traceback" in str(cause or error) or "raised in its creation task" in lines[0]
    return lines[-1 if has_traceback else 0].rstrip(".")
