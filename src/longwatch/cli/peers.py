"""`longwatch peers`: the engine beside transformers and llama.cpp, on this machine's CPU."""

import os
import sys
import tempfile
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from longwatch.cli.options import Db, MachineName
from longwatch.measure.peers.cases import CASES, LLAMA_CPP, MEMORY, OURS, PEERS, START, choose_cases
from longwatch.results.extras import require

if TYPE_CHECKING:
    from longwatch.measure.peers.race import Outcome
    from longwatch.results.records import Commit, Measurement

_CASES_HELP = f"With commas: table, all, or any of {', '.join(case.name for case in CASES)}."


def peers(
    cases: Annotated[str, Option(metavar="NAMES", help=_CASES_HELP)] = "table",
    repeats: Annotated[
        int | None, Option(metavar="N", min=1, help="Runs of each prefill and command. Default: 5, and 1 for granite.")
    ] = None,
    against: Annotated[str, Option(metavar="PEERS", help="With commas.")] = ",".join(PEERS),
    threads: Annotated[int, Option(metavar="N", min=1, help="For every engine.")] = min(2, os.cpu_count() or 1),
    model: Annotated[str | None, Option(metavar="NAME", help="A hub name or folder, in place of the cases'.")] = None,
    commit: Annotated[str | None, Option(metavar="SHA", help="To file the results under. Default: HEAD.")] = None,
    db: Db = None,
    machine: MachineName = None,
) -> None:
    """Time the engine beside transformers and llama.cpp on the CPU, and store the results for the Scaling page."""
    from longwatch.measure.machine import this_machine
    from longwatch.results.errors import ResultsError
    from longwatch.results.project import PEERS_PROJECT
    from longwatch.results.records import Run, RunStatus
    from longwatch.results.store.database import Database
    from longwatch.results.store.writer import Writer

    chosen = choose_cases(cases, against, repeats, model)
    if any(LLAMA_CPP in case.peers for case in chosen):
        require("peers", "llama_cpp", "gguf")
    if threads > (num_cores := os.cpu_count() or 1):
        raise ResultsError(f"--threads {threads} is more than this machine's {num_cores} cores; lower it")
    packages = _versions("torch", "numba", "transformers", "llama-cpp-python")
    planned = Run(
        PEERS_PROJECT, _commit(commit), this_machine(machine), f"{threads} threads", "peers", packages=packages
    )
    writer = Writer(Database(db, create=True))

    from longwatch.measure.peers.race import Race
    from longwatch.measure.peers.report import table
    from longwatch.measure.peers.worker import PeerFailure

    outcomes, run = [], None
    try:
        with tempfile.TemporaryDirectory(prefix="longwatch-peers-") as folder:
            for outcome in Race(threads, Path(folder), lambda line: print(line, file=sys.stderr)).run(chosen):
                outcomes.append(outcome)
                run = run or writer.start_run(planned)
                writer.add(run, measurements(outcome))
    except PeerFailure as failure:
        print(f"longwatch: {failure}", file=sys.stderr)
        raise Exit(1) from None
    finally:
        if run:
            print(table(sorted(outcomes, key=lambda outcome: chosen.index(outcome.case))))
            writer.finish_run(run, RunStatus.COMPLETE if len(outcomes) == len(chosen) else RunStatus.INCOMPLETE)


def measurements(outcome: "Outcome") -> list["Measurement"]:
    from longwatch.results.records import Kind, Measurement, Metric

    case, found = outcome.case, []
    unit, kind = ("bytes", Kind.MEMORY) if case.metric == MEMORY else ("seconds", Kind.LATENCY)
    for engine, entry in outcome.entries.items():
        params: dict[str, object] = {"model": case.load.model, "engine": engine}
        if case.metric != START:
            params |= {"context_length": case.load.length, "batch_size": case.load.batch_size}
            params |= {"attn_type": "dense", "kv_cache_dtype": "auto", **(entry.settings if engine == OURS else {})}
        details: dict[str, object] = {"case": case.name, "settings": dict(entry.settings)}
        details["limits"] = asdict(outcome.limits)
        details |= {"least_time_s": outcome.least_time_s} if engine == OURS else {"logprob_error": entry.logprob_error}
        metric = Metric(f"peers.{case.metric}", params, unit, kind, suite="peers", name=case.metric)
        found.append(Measurement(metric, samples=tuple(entry.samples), details=details))
    return found


def _commit(revision: str | None) -> "Commit":
    """A commit of the repository that holds this code; without one, a label."""
    from longwatch.measure.installed import installed_commit
    from longwatch.results.history.git import Repository
    from longwatch.results.records import Commit

    repository = Repository.find(Path(__file__).parent)
    if repository and Path(__file__).resolve().is_relative_to(repository.root / "src"):
        return repository.commit(revision or "HEAD")
    return Commit(revision, datetime.now(UTC)) if revision else installed_commit(Path(__file__).parents[1])


def _versions(*packages: str) -> dict[str, str]:
    from importlib.metadata import distributions

    return {name: found.version for name in packages for found in distributions(name=name)}
