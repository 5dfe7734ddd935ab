"""The records that go into the store and come out of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from hashlib import sha256
from math import isfinite
from statistics import median
from typing import Any, NamedTuple, Self

from longwatch.results.encoding import to_json

Params = Mapping[str, Any]

# A time is disturbed if its threads waited longer than this for a core, in seconds a second.
DISTURBING_CPU_WAIT = 0.1


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"


class RunStatus(StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    INCOMPLETE = "incomplete"

    @property
    def ended(self) -> "RunStatus":
        """The status of a copy of the run, which no process will finish."""
        return RunStatus.INCOMPLETE if self is RunStatus.RUNNING else self


class Kind(StrEnum):
    """What a series measures, which decides how it is judged."""

    LATENCY = "latency"
    MEMORY = "memory"
    THROUGHPUT = "throughput"
    ACCURACY = "accuracy"
    COUNTER = "counter"  # Exact: any change counts, on one run.
    DATA_COUNTER = "data_counter"  # Depends on the data, so a rounding can move it a little.
    PHASE = "phase"  # Explains a latency and never alerts.
    CHECK = "check"  # The error of an output check. Only its failure alerts.
    PROBE = "probe"  # Fixed work that no commit can change: it measures the machine.
    OTHER = "other"


def canonical_json(value: Any) -> str:
    return to_json(value, sort_keys=True)


@dataclass(frozen=True)
class Commit:
    """A git commit, or any label of a version where a project has no repository."""

    hash: str
    date: datetime | None = None
    subject: str = ""
    parents: tuple[str, ...] = ()
    url: str = ""

    @property
    def short(self) -> str:
        is_hash = len(self.hash) > 12 and not self.hash.strip("0123456789abcdef")
        return self.hash[:8] if is_hash else self.hash


@dataclass(frozen=True)
class Machine:
    """The fingerprint is the identity. The name is a label, and the newest one is shown."""

    fingerprint: str
    name: str
    hardware: Params = field(default_factory=dict, compare=False)

    @classmethod
    def from_hardware(cls, name: str, hardware: Params) -> Self:
        """`hardware` holds only what changes speed (CPU, cores, GPU). Where nothing is known, the name stands in."""
        identity = canonical_json(dict(hardware) or name)
        return cls(sha256(identity.encode()).hexdigest()[:16], name, hardware)


@dataclass(frozen=True)
class Cell:
    """One benchmark configuration. One execution of it yields all its metrics."""

    suite: str
    params: Params = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.suite, canonical_json(dict(self.params))))


@dataclass(frozen=True)
class Metric:
    """What was measured. `benchmark`, `params`, `version` and `unit` identify it; the rest describes it.

    Metrics with the same `suite` and `params` belong to one cell, in which `name` tells them apart.
    """

    benchmark: str
    params: Params = field(default_factory=dict)
    unit: str = "seconds"
    kind: Kind = Kind.LATENCY
    higher_is_better: bool = False
    version: str = ""
    suite: str = ""
    name: str = ""

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        identity = canonical_json([self.benchmark, dict(self.params), self.version, self.unit])
        return sha256(identity.encode()).hexdigest()[:32]

    @cached_property
    def param_set(self) -> frozenset[tuple[str, str]]:
        """The parameters, in a form that is quick to hash and compare."""
        return frozenset(zip(self.params, map(repr, self.params.values()), strict=True))

    @cached_property
    def cell(self) -> Cell:
        return Cell(self.suite or self.benchmark, self.params)


@dataclass(frozen=True, kw_only=True)
class Series(Metric):
    """A metric on one machine and in one environment. Only points of one series are ever compared."""

    id: int
    machine: Machine
    environment: str = ""

    def __hash__(self) -> int:
        return self.id


class Measurement(NamedTuple):
    """One metric from one execution. A tuple, because an import makes millions of them.

    Without a `value`, the median of the samples is stored.
    """

    metric: Metric
    value: float | None = None
    samples: tuple[float, ...] = ()
    status: Status = Status.OK
    reason: str = ""
    details: Params | None = None

    def checked(self) -> "Measurement":
        """As it is stored: with its value, or as a failure where that cannot be real."""
        metric, value, samples, status, reason, details = self
        if status != Status.OK:
            return Measurement(metric, None, samples, status, reason, details)
        if value is None and samples:
            value = next((sample for sample in samples if not isfinite(sample)), median(samples))
        if value is None:
            reason = "no value was reported"
        elif isfinite(value) and (value > 0 or _may_be(metric, value)):
            return self if value is self.value else Measurement(metric, value, samples, status, reason, details)
        else:
            reason = f"reported {value:g} {metric.unit}, which cannot be a real measurement"
        return Measurement(metric, None, samples, Status.FAILED, reason, details)


def _may_be(metric: Metric, value: float) -> bool:
    """For zero or less. No work takes no time, so that is a failed run's placeholder, but all may miss the goals."""
    is_positive = metric.kind in (Kind.LATENCY, Kind.THROUGHPUT, Kind.PROBE)
    return not is_positive or (value == 0 and metric.benchmark.endswith("goodput"))


@dataclass(frozen=True)
class Run:
    """One commit, measured once on one machine in one environment.

    `key` identifies a run across databases; the writer makes one where it is empty. Runs of one invocation share a
    `batch`. A `working_tree` run measured uncommitted code on top of `commit`, and stays out of the history, while
    `dirty` only notes that the checkout had edits.
    """

    project: str
    commit: Commit
    machine: Machine
    environment: str = ""
    source: str = "asv"
    key: str = ""
    batch: str = ""
    status: RunStatus = RunStatus.COMPLETE
    started_at: datetime | None = None
    finished_at: datetime | None = None
    host: str = ""
    profile: str = ""
    jobs: str = ""
    shard: str = ""
    dirty: bool = False
    working_tree: bool = False
    packages: Mapping[str, str] = field(default_factory=dict)
    planned: tuple[Cell, ...] = ()
    details: Params = field(default_factory=dict)
    id: int = 0  # Set on runs that come out of the store.


class Observation(NamedTuple):
    """A stored measurement."""

    series_id: int
    run_id: int
    status: Status
    value: float | None
    samples: tuple[float, ...] = ()
    reason: str = ""
    details: Params | None = None

    @property
    def is_disturbed(self) -> bool:
        return is_disturbed(self.details)


class Point(NamedTuple):
    """A series at one commit: the median over its executions, or why there is none.

    Disturbed executions count only where there is no other, and the point then `is_disturbed`.
    """

    commit: Commit
    status: Status
    value: float | None
    num_executions: int = 1
    reason: str = ""
    is_disturbed: bool = False

    @property
    def quiet_value(self) -> float | None:
        """What may blame or clear a commit."""
        return None if self.is_disturbed else self.value


@dataclass(frozen=True)
class CellOutcome:
    """How a cell fared in one run. `status` is None for a planned cell that is missing."""

    cell: Cell
    status: Status | None
    reason: str = ""


class Seen(NamedTuple):
    """One series of an alert as a person saw it. A failure has no values."""

    series_id: int
    category: str
    before: float | None
    after: float | None
    budget: float | None = None


@dataclass(frozen=True)
class Triage:
    """A person's decision on an alert, with the series that it was about. One from format 0001 has no `sizes`."""

    commit: str
    last_good: str
    series_ids: frozenset[int]
    accepted: bool
    note: str
    created_at: datetime
    sizes: tuple[Seen, ...] | None = None


def cpu_wait_of(details: Params | None) -> float:
    """An imported file may hold anything under that name."""
    wait = (details or {}).get("cpu_wait")
    return wait if isinstance(wait, int | float) else 0


def is_disturbed(details: Params | None) -> bool:
    return cpu_wait_of(details) > DISTURBING_CPU_WAIT


def least_disturbed(observations: Iterable[Observation]) -> list[Observation]:
    """The executions that succeeded, without the disturbed ones if any other is left."""
    succeeded = [one for one in observations if one.value is not None]
    return [one for one in succeeded if not one.is_disturbed] or succeeded


def by_series(observations: Iterable[Observation]) -> dict[int, list[Observation]]:
    grouped: dict[int, list[Observation]] = {}
    for observation in observations:
        grouped.setdefault(observation.series_id, []).append(observation)
    return grouped


def outcome(observations: Sequence[Observation]) -> tuple[Status, str]:
    """The newest execution that was not skipped decides, so a rerun clears a failure that was the machine's fault."""
    newest = observations[-1]
    if newest.value is None:
        newest = next((one for one in reversed(observations) if one.status is not Status.SKIPPED), newest)
    return newest.status, newest.reason


def ratio_of(before: float, after: float) -> float | None:
    """None for a change from zero, which has no ratio."""
    if before == after:
        return 1.0
    return after / before if before and abs(after / before) < float("inf") else None
