"""Stores the needle test's records in the database. Doing so again adds nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from operator import itemgetter
from statistics import fmean
from typing import Any

from longwatch.benchmarks.needle_tasks import SINGLE
from longwatch.benchmarks.workloads.needle.plan import Job, Settings
from longwatch.measure.needle.records import Record, code_of, digest, grouped, is_cold, mean_score, num_ranks
from longwatch.measure.needle.result_file import ResultFile
from longwatch.measure.needle.summary import peak_memory
from longwatch.measure.recording import Recorder
from longwatch.measure.target import Target
from longwatch.results.history.git import Repository
from longwatch.results.records import Commit, Kind, Machine, Measurement, Metric, Run, Status, canonical_json

SUITE = "needle"
_METRICS = {
    "accuracy": ("fraction", Kind.ACCURACY),
    "score": ("fraction", Kind.ACCURACY),  # over a length's depths, whose error bars are narrower than one square's
    # Apart, because which depth pays for the whole prefill depends on where a job was resumed.
    "cold_time_to_first_token": ("seconds", Kind.LATENCY),
    "time_to_first_token": ("seconds", Kind.LATENCY),
    "peak_memory": ("bytes", Kind.MEMORY),
    "density": ("fraction", Kind.DATA_COUNTER),
}
# Records, and the measurements that they give.
_Part = tuple[Sequence[Record], list[Measurement]]


@dataclass(frozen=True)
class NeedleRecorder:
    """Each record goes under its own origin, but for `project`, where the user names one."""

    recorder: Recorder
    file: ResultFile
    target: Target | None
    project: str | None
    num_rounds: int
    depths: frozenset[float]

    def store(self, records: Iterable[Record]) -> None:
        """A length and depth is stored once all its rounds are there, since accuracy is their mean."""
        wanted = [record for record in records if record["seed"] < self.num_rounds and record["origin"]["commit"]]
        squares = grouped(wanted, lambda one: (code_of(one), one["context_length"], one["depth_percent"])).values()
        settings, complete = self.file.settings, (found for found in squares if len(found) == self.num_rounds)
        parts = [(rounds, [*_measurements(rounds, settings)]) for found in complete for rounds in _alike(found)]
        runs: dict[str, list[_Part]] = {}
        for part in [*parts, *self._scores(wanted)]:
            runs.setdefault(self._key(max(part[0], key=itemgetter("finished_at"))["origin"]), []).append(part)
        if runs:
            self.recorder.record_finished([self._run_of(found) for found in runs.values()])

    def _scores(self, records: Sequence[Record]) -> Iterator[_Part]:
        """Of each length that has answered all of this grid's questions under one set-up."""
        asked = [one for one in records if one["depth_percent"] in self.depths]
        lengths = grouped(asked, lambda one: (code_of(one), one["context_length"])).values()
        for found in (part for length in lengths for part in _alike(length)):
            if len(found) == self.num_rounds * len(self.depths) and not self.file.settings.has_own_needle:
                params = _params_of(found[0], self.file.settings, self.num_rounds)
                del params["depth_percent"]
                params["depths"] = ",".join(f"{one:g}" for one in sorted(self.depths))
                yield found, [Measurement(_metric("score", self.file.settings, params), mean_score(found))]

    def store_failure(self, job: Job, reason: str) -> None:
        """`job` holds the questions that it left unanswered."""
        failures = [
            Measurement(_metric("accuracy", job.settings, params), status=Status.FAILED, reason=reason)
            for depth in sorted({question.depth_percent for question in job.questions})
            for params in [
                _params(
                    job.settings, job.context_length, depth, self.num_rounds, job.kv_cache_cpu, job.tensor_parallel_size
                )
            ]
        ]
        if self.target and failures:
            now = datetime.now(UTC)
            self.recorder.record_finished([(*self._describe(self.file.origin, now, now), failures)])

    def _run_of(self, parts: Sequence[_Part]) -> tuple[Target, Run, list[Measurement]]:
        records = sorted((record for found, _ in parts for record in found), key=itemgetter("finished_at"))
        first, last = (datetime.fromisoformat(record["finished_at"]) for record in (records[0], records[-1]))
        target, run = self._describe(records[-1]["origin"], first - timedelta(seconds=records[0]["total_s"]), last)
        return target, run, [one for _, measurements in parts for one in measurements]

    def _describe(self, origin: Mapping[str, Any], started_at: datetime, finished_at: datetime) -> tuple[Target, Run]:
        own, is_edited = self.target, origin["dirty"]
        is_in_git = own and own.repository and own.commit.hash == origin["commit"]
        commit = own.commit if own and is_in_git else Commit(origin["commit"], started_at)
        target = Target(self.project or origin["project"], commit, Repository.find(), is_edited, is_edited)
        run = self.recorder.describe(
            target,
            machine=Machine.from_hardware(origin["machine"], origin["hardware"]),
            key=self._key(origin),
            started_at=started_at,
            finished_at=finished_at,
            details={"run_name": self.file.run_name},
        )
        if self._is_this_working_tree(origin):  # which is the newest, however old its answers are
            run = replace(run, started_at=datetime.now(UTC), finished_at=datetime.now(UTC))
        return target, run

    def _key(self, origin: Mapping[str, Any]) -> str:
        return self._working_tree_key if self._is_this_working_tree(origin) else _run_key(self.file.run_name, origin)

    def _is_this_working_tree(self, origin: Mapping[str, Any]) -> bool:
        return origin["dirty"] and _run_key("", origin) == _run_key("", self.file.origin)

    @cached_property
    def _working_tree_key(self) -> str:
        """WORKTREE means the newest working-tree run, so edits that come back after others need a new one."""
        origin = self.file.origin
        key, store = _run_key(self.file.run_name, origin), self.recorder.store(origin["project"])
        stored = [run.key for run in store.runs(store.working_tree_run_ids)] if store else []
        if key not in stored:
            return key
        return stored[0] if stored[0].startswith(key) else f"{key}-{origin['batch']}"


def _run_key(run_name: str, origin: Mapping[str, Any]) -> str:
    """Each invocation makes a run. Those on one working tree share theirs, since `compare` reads only one."""
    return f"{SUITE}-{digest([run_name, {**origin, 'batch': ''} if origin['dirty'] else origin])}"


def _alike(rounds: Iterable[Record]) -> Iterable[list[Record]]:
    """Rounds that were measured at two commits, on two machines, or with another offload or ranks, are stored apart."""
    where = itemgetter("project", "commit", "hardware")
    return grouped(
        rounds, lambda one: canonical_json([*where(one["origin"]), one["kv_cache_cpu"], num_ranks(one)])
    ).values()


def _measurements(rounds: Sequence[Record], settings: Settings) -> Iterator[Measurement]:
    cold, params = [record for record in rounds if is_cold(record)], _params_of(rounds[0], settings, len(rounds))
    densities = [record["prefill_density"] for record in cold if record["prefill_density"] is not None]
    # Rounds are different questions, not repeats of one, so only their times are samples of anything.
    values = {
        "accuracy": mean_score(rounds),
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


def _params_of(record: Record, settings: Settings, num_rounds: int) -> dict[str, Any]:
    place = record["context_length"], record["depth_percent"]
    return _params(settings, *place, num_rounds, record["kv_cache_cpu"], num_ranks(record))


def _params(
    settings: Settings, length: int, depth: float, num_rounds: int, offload: bool, ranks: int
) -> dict[str, Any]:
    """A server's address is left out: it may change from night to night."""
    engine = {"attn_type": settings.attn_type, "kv_cache_dtype": settings.kv_cache_dtype}
    route = {"endpoint": "chat" if settings.url.endswith("/chat/completions") else "completions"}
    unusual = {
        "task": None if settings.task == SINGLE else settings.task,
        "offload": "on" if offload else None,
        "tensor_parallel_size": ranks if ranks > 1 else None,
        "sparse_config": canonical_json(dict(settings.sparse_config)) if settings.sparse_config else None,
        "pattern": settings.pattern,
        "haystack": settings.haystack,
        "together": ",".join(f"{one:g}" for one in settings.together),
        "device": None if settings.device == "auto" else settings.device,
        "chunk_size": settings.chunk_size,
        "quantization": settings.quantization,
        "max_tokens": settings.max_tokens,
    }
    cell = {"model": settings.model, "context_length": length, "depth_percent": depth, "rounds": num_rounds}
    return cell | (route if settings.url else engine) | {name: value for name, value in unusual.items() if value}
