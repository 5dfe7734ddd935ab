"""Files the needle test's records in the database. Doing so again adds nothing."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from longwatch.benchmarks.needle.plan import Job, Settings, digest
from longwatch.benchmarks.needle.records import Record, is_cold
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.server_identity import Filing, choose_filing, server_machine
from longwatch.measure.needle.summary import peak_memory
from longwatch.results.history.git import Repository
from longwatch.results.project import folder_project
from longwatch.results.records import Commit, Kind, Machine, Measurement, Metric, Run, Status, canonical_json
from longwatch.results.store.database import Database

SUITE = "needle"
_METRICS = {
    "accuracy": ("fraction", Kind.ACCURACY),
    # Apart, because which depth pays for the whole prefill depends on where a job was resumed.
    "cold_time_to_first_token": ("seconds", Kind.LATENCY),
    "time_to_first_token": ("seconds", Kind.LATENCY),
    "peak_memory": ("bytes", Kind.MEMORY),
    "density": ("fraction", Kind.DATA_COUNTER),
}


@dataclass(frozen=True)
class Archive:
    """Where one invocation's results go. Without a `filing`, they stay in the result file."""

    filing: Filing | None
    machine: Machine
    db: str | None
    names_project: bool
    is_dirty: bool = False

    @classmethod
    def for_engine(cls, project: str | None, commit: str | None, machine: str | None, db: str | None) -> Self:
        """Outside a repository, the commit is the installed package's, as it is for `longwatch run`."""
        from longwatch.measure.installed import installed_commit
        from longwatch.measure.machine import this_machine

        repository = Repository.find()
        is_head = commit is None and repository is not None and repository.resolve("HEAD") is not None
        if commit is None:
            commit = "HEAD" if is_head else installed_commit(Path(__file__).parents[2]).hash
        filing = choose_filing(project if project is not None else folder_project() or "longwatch", commit, None, db)
        is_dirty = bool(is_head and repository and repository.has_edits())
        return cls(filing, this_machine(machine), db, project is not None, is_dirty)

    @classmethod
    def for_endpoint(
        cls, endpoint: Endpoint, project: str | None, commit: str | None, machine: str | None, db: str | None
    ) -> Self:
        return cls(choose_filing(project, commit, None, db), server_machine(endpoint, machine), db, project is not None)

    @cached_property
    def origin(self) -> dict[str, Any]:
        """It travels with each record, so that a copied file is stored as it would have been at home."""
        return {
            "project": self.filing.project if self.filing else "",
            "commit": self.filing.commit.hash if self.filing else "",
            "dirty": self.is_dirty,
            "machine": self.machine.name,
            "hardware": dict(self.machine.hardware),
            "batch": uuid.uuid4().hex,
        }

    @cached_property
    def database(self) -> Database:
        return Database(self.db, create=True)

    def store(self, records: Iterable[Record], settings: Settings, num_rounds: int) -> None:
        """A length and depth is stored once all its rounds are there, since accuracy is their mean."""
        squares: dict[tuple[int, float], list[Record]] = {}
        for record in records:
            if record["seed"] < num_rounds and record["origin"]["commit"]:
                squares.setdefault((record["context_length"], record["depth_percent"]), []).append(record)
        runs: dict[str, list[list[Record]]] = {}
        for rounds in (part for found in squares.values() if len(found) == num_rounds for part in _alike(found)):
            last = max(rounds, key=lambda record: record["finished_at"])
            runs.setdefault(_run_key(last["origin"], last["run_name"]), []).append(rounds)
        self._write(
            [
                (self._run_of(key, found), [one for rounds in found for one in _measurements(rounds, settings)])
                for key, found in runs.items()
            ]
        )

    def store_failure(self, job: Job, run_name: str, num_rounds: int, reason: str) -> None:
        """`job` holds the cells that it left unanswered."""
        if not self.filing:
            return
        failures = [
            Measurement(_metric("accuracy", job.settings, params), status=Status.FAILED, reason=reason)
            for depth in sorted({cell.depth_percent for cell in job.cells})
            for params in [_params(job.settings, job.context_length, depth, num_rounds, job.kv_cache_cpu)]
        ]
        now = datetime.now(UTC)
        self._write([(self._run(_run_key(self.origin, run_name), self.origin, run_name, now, now), failures)])

    def _write(self, runs: Sequence[tuple[Run, list[Measurement]]]) -> None:
        if not runs:
            return
        from longwatch.results.store.writer import Writer

        writer = Writer(self.database)
        writer.import_runs(runs)
        if repository := Repository.find():
            for project in {run.project for run, _ in runs}:
                writer.record_ancestry(project, repository)

    def _run_of(self, key: str, squares: Sequence[Sequence[Record]]) -> Run:
        records = sorted((record for rounds in squares for record in rounds), key=lambda record: record["finished_at"])
        first, last = (datetime.fromisoformat(record["finished_at"]) for record in (records[0], records[-1]))
        started_at = first - timedelta(seconds=records[0]["total_s"])
        return self._run(key, records[-1]["origin"], records[-1]["run_name"], started_at, last)

    def _run(self, key: str, origin: dict[str, Any], run_name: str, started_at: datetime, finished_at: datetime) -> Run:
        filing = self.filing
        run = Run(
            filing.project if filing and self.names_project else origin["project"],
            Commit(origin["commit"], started_at),
            Machine.from_hardware(origin["machine"], origin["hardware"]),
            source=SUITE,
            key=key,
            started_at=started_at,
            finished_at=finished_at,
            dirty=origin["dirty"],
            details={"run_name": run_name},
        )
        is_in_git = filing and filing.repository and filing.commit.hash == origin["commit"]
        return replace(run, commit=filing.commit) if filing and is_in_git else run


def _run_key(origin: dict[str, Any], run_name: str) -> str:
    return f"{SUITE}-{digest([run_name, origin])}"


def _alike(rounds: Iterable[Record]) -> Iterable[list[Record]]:
    """Rounds that were measured at two commits, on two machines, or with and without offload, are stored apart."""
    groups: dict[str, list[Record]] = {}
    for record in rounds:
        where = [record["origin"][name] for name in ("project", "commit", "hardware")]
        groups.setdefault(canonical_json([*where, record["kv_cache_cpu"]]), []).append(record)
    return groups.values()


def _measurements(rounds: Sequence[Record], settings: Settings) -> Iterator[Measurement]:
    first, cold = rounds[0], [record for record in rounds if is_cold(record)]
    params = _params(settings, first["context_length"], first["depth_percent"], len(rounds), first["kv_cache_cpu"])
    densities = [record["prefill_density"] for record in cold if record["prefill_density"] is not None]
    # Rounds are different questions, not repeats of one, so only their times are samples of anything.
    values = {
        "accuracy": fmean(record["correct"] for record in rounds),
        "peak_memory": peak_memory(rounds),
        "density": fmean(densities) if densities and settings.attn_type != "dense" else None,
    }
    times = {
        "cold_time_to_first_token": tuple(record["first_token_s"] for record in cold),
        "time_to_first_token": tuple(record["first_token_s"] for record in rounds if not is_cold(record)),
    }
    for name in _METRICS:
        if values.get(name) is not None or times.get(name):
            yield Measurement(_metric(name, settings, params), values.get(name), times.get(name, ()))


def _metric(name: str, settings: Settings, params: dict[str, Any]) -> Metric:
    unit, kind = _METRICS[name]
    return Metric(f"{SUITE}.{name}", params, unit, kind, kind is Kind.ACCURACY, str(settings.revision), SUITE, name)


def _params(settings: Settings, length: int, depth: float, num_rounds: int, offload: bool) -> dict[str, Any]:
    """A server's address is left out: it may change from night to night."""
    engine = {"attn_type": settings.attn_type, "kv_cache_dtype": settings.kv_cache_dtype}
    route = {"endpoint": "chat" if settings.url.endswith("/chat/completions") else "completions"}
    unusual = {
        "offload": "on" if offload else None,
        "sparse_config": canonical_json(dict(settings.sparse_config)) if settings.sparse_config else None,
        "pattern": settings.pattern,
        "haystack": settings.haystack,
        "together": ",".join(f"{one:g}" for one in settings.together),
        "device": None if settings.device == "auto" else settings.device,
        "chunk_size": settings.chunk_size,
        "max_tokens": settings.max_tokens,
    }
    cell = {"model": settings.model, "context_length": length, "depth_percent": depth, "rounds": num_rounds}
    return cell | (route if settings.url else engine) | {name: value for name, value in unusual.items() if value}
