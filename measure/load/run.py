"""Runs a load plan, and stores each cell as soon as it is finished."""

import asyncio
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from longwatch.cli.options import ReportFormat
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.client import Client
from longwatch.measure.load.figures import CellResult, Figure
from longwatch.measure.load.generator import LoadGenerator
from longwatch.measure.load.memory import ServerMemory
from longwatch.measure.load.plan import SUITE, Plan
from longwatch.measure.load.report import render_load
from longwatch.measure.load.server_identity import Filing
from longwatch.measure.load.tokens import Method
from longwatch.results.records import Cell, Kind, Machine, Measurement, Metric, Run, RunStatus, Status
from longwatch.results.reports.text import one_line
from longwatch.results.store.database import Database


@dataclass(frozen=True)
class Recorder:
    db: str | None
    filing: Filing
    machine: Machine
    jobs: str

    @contextmanager
    def recording(self, generator: LoadGenerator) -> Iterator[Callable[[CellResult], None]]:
        """The run is incomplete unless the block ends by itself."""
        from longwatch.results.store.writer import Writer

        database, filing, plan = Database(self.db, create=True), self.filing, generator.plan
        writer, status = Writer(database), RunStatus.INCOMPLETE
        planned = tuple(Cell(SUITE, plan.params(generator.model, cell)) for cell in plan.cells)
        run = Run(filing.project, filing.commit, self.machine, source="load", jobs=self.jobs, planned=planned)
        run = writer.start_run(run)
        if filing.repository:
            writer.record_ancestry(filing.project, filing.repository)
        _say(f"Storing in {database} as {filing.commit.short} of {filing.project}, on machine {self.machine.name}.")

        def keep(result: CellResult) -> None:
            writer.add(run, [_measurement(figure, result, generator.version) for figure in result.figures])

        try:
            yield keep
            status = RunStatus.COMPLETE
        finally:
            writer.finish_run(run, status)


def run_plan(
    endpoint: Endpoint,
    plan: Plan,
    model: str | None,
    memory: ServerMemory | None,
    recorder: Recorder | None,
    output_format: ReportFormat,
    *,
    timeout_s: float,
    wait_s: float,
) -> bool:
    """Whether every cell succeeded. Finished cells are printed however the run ends."""
    results: list[CellResult] = []

    async def measure() -> None:
        async with Client(endpoint, timeout_s) as client:
            generator = await LoadGenerator.prepare(client, plan, model, memory, wait_s)
            _say(f"Measuring {generator.model} at {endpoint}.")
            if generator.counter.method is Method.ESTIMATE:
                _say("The server does not count prompt tokens, so lengths are estimated at 4 characters a token.")
            with recorder.recording(generator) if recorder else nullcontext() as keep:
                for number, cell in enumerate(plan.cells, 1):
                    _say(f"[{number}/{len(plan.cells)}] {plan.describe(cell)}")
                    results.append(await generator.measure(cell))
                    if keep:
                        keep(results[-1])
                    if results[-1].was_client_busy:
                        _say("This client's own core was nearly full, so that cell's times may be too long.")

    _allow_many_connections()
    try:
        asyncio.run(measure())
    except KeyboardInterrupt:
        _say(f"Interrupted after {len(results)} of {len(plan.cells)} cells{', which are stored' if recorder else ''}.")
        raise
    finally:
        if results:
            print(render_load(results, output_format))
    if recorder is None:
        _say("Nothing was stored; --project and --commit keep the results for `compare` and the dashboard.")
    return not any(result.failure for result in results)


def _allow_many_connections() -> None:
    """An overloaded server can hold more requests open than the usual limit of 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _measurement(figure: Figure, result: CellResult, version: str) -> Measurement:
    name, kind = figure.name, Kind(figure.kind)
    metric = Metric(f"{SUITE}.{name}", result.params, figure.unit, kind, kind is Kind.THROUGHPUT, version, SUITE, name)
    details = None if figure.of_completed is None else {"of_completed": figure.of_completed}
    return Measurement(metric, figure.value, figure.samples, Status(figure.status), figure.reason, details)


def _say(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)
