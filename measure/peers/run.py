"""Runs the comparison with other engines, and stores each case as soon as it is finished."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from longwatch.measure.installed import installed_commit
from longwatch.measure.machine import this_machine
from longwatch.measure.peers.cases import MEMORY, OPENVINO_SPARSE, OURS, START, Case, engine_of
from longwatch.measure.peers.report import table
from longwatch.measure.peers.runner import CaseResult, CaseRunner
from longwatch.measure.peers.variants import PRECISION_SETTINGS
from longwatch.measure.recording import Recorder, package_versions, say_if_working_tree
from longwatch.measure.target import Target
from longwatch.results.history.git import Repository
from longwatch.results.project import PEERS_PROJECT
from longwatch.results.records import Commit, Kind, Measurement, Metric

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = ("torch", "numba", "transformers", "llama-cpp-python", "openvino-genai")


def run_peers(
    cases: Sequence[Case],
    num_threads: int,
    revision: str | None,
    machine: str | None,
    db: str | None,
    show: Callable[[str], None],
) -> None:
    """`show` gets the table of the finished cases, however the run ends. Without any, no run is stored."""
    target, recorder = _own_target(revision), Recorder(db, "peers", this_machine(machine, device="cpu"))
    recorder.check()
    run = recorder.recording(target, environment=f"{num_threads} threads", packages=package_versions(_LIBRARIES))
    results, recording = [], None
    with ExitStack() as stack, tempfile.TemporaryDirectory(prefix="longwatch-peers-") as folder:
        try:
            for result in CaseRunner(num_threads, Path(folder)).run(cases):
                results.append(result)
                recording = recording or stack.enter_context(run)
                recording.add(measurements(result))
        finally:
            if recording:
                show(table(sorted(results, key=lambda result: cases.index(result.case))))
                say_if_working_tree(target, recorder)


def measurements(result: CaseResult) -> list[Measurement]:
    case, found = result.case, []
    unit, kind = ("bytes", Kind.MEMORY) if case.metric == MEMORY else ("seconds", Kind.LATENCY)
    for name, entry in result.entries.items():
        params: dict[str, object] = {"model": case.load.model, "engine": engine_of(name)}
        if case.metric != START:
            params |= {"context_length": case.load.length, "batch_size": case.load.batch_size}
            params |= {"attn_type": "xattention" if name == OPENVINO_SPARSE else "dense", "kv_cache_dtype": "auto"}
            params |= entry.settings if engine_of(name) == OURS else PRECISION_SETTINGS[case.precision]
        if name == OURS and case.beside_busy_process:
            params["busy_processes"] = 1
        details: dict[str, object] = {"case": case.name, "settings": dict(entry.settings), "kl": entry.kl}
        details["limits"] = asdict(result.limits)
        details |= {"least_time_s": result.least_time_s} if name == OURS else {"logprob_error": entry.logprob_error}
        metric = Metric(f"peers.{case.metric}", params, unit, kind, suite="peers", name=case.metric)
        found.append(Measurement(metric, samples=tuple(entry.samples), details=details))
    return found


def _own_target(revision: str | None) -> Target:
    """A commit of the repository that holds this code; without one, a label."""
    repository = Repository.find(_PACKAGE)
    if repository and _PACKAGE.resolve().is_relative_to(repository.root / "src"):
        return Target.in_place(PEERS_PROJECT, repository, revision or "HEAD")
    return Target(PEERS_PROJECT, Commit(revision, datetime.now(UTC)) if revision else installed_commit(_PACKAGE))
