"""Runs a load plan, and stores each cell as soon as it is finished."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import ExitStack, suppress

from longwatch.measure.console import say
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.client import Client
from longwatch.measure.load.figures import CellResult
from longwatch.measure.load.generator import LoadGenerator
from longwatch.measure.load.memory import ServerMemory
from longwatch.measure.load.plan import SUITE, Plan
from longwatch.measure.load.tokens import Method
from longwatch.measure.recording import Recorder
from longwatch.measure.target import Target
from longwatch.results.records import Cell
from longwatch.results.reports.text import one_line


def run_load(
    endpoint: Endpoint,
    plan: Plan,
    memory: ServerMemory | None,
    target: Target | None,
    recorder: Recorder | None,
    show: Callable[[list[CellResult]], None],
) -> bool:
    """Whether every cell succeeded. `show` gets the finished cells, however the run ends."""
    results: list[CellResult] = []

    async def measure() -> None:
        async with Client(endpoint, plan.timeout_s) as client:
            generator = await LoadGenerator.prepare(client, plan, memory)
            say(one_line(f"Measuring {generator.model} at {endpoint}."))
            if generator.counter.method is Method.ESTIMATE:
                say("The server does not count prompt tokens, so lengths are estimated at 4 characters a token.")
            with ExitStack() as stack:
                recording = None
                if target and recorder:
                    planned = tuple(Cell(SUITE, plan.params(generator.model, cell)) for cell in plan.cells)
                    recording = stack.enter_context(recorder.recording(target, jobs=plan.jobs, planned=planned))
                    where = f"{recorder.database} as {target.commit.short} of {target.project}"
                    say(f"Storing in {where}, on machine {recorder.machine.name}.")
                for number, cell in enumerate(plan.cells, 1):
                    say(f"[{number}/{len(plan.cells)}] {plan.describe(cell)}")
                    results.append(await generator.measure(cell))
                    if recording:
                        recording.add(results[-1].measurements)
                    if results[-1].was_client_busy:
                        say("This client's own core was nearly full, so that cell's times may be too long.")

    _allow_many_connections()
    try:
        asyncio.run(measure())
    except KeyboardInterrupt:
        say(f"Interrupted after {len(results)} of {len(plan.cells)} cells{', which are stored' if target else ''}.")
        raise
    finally:
        if results:
            show(results)
    if target is None:
        say("Nothing was stored; --project and --commit keep the results for `compare` and the dashboard.")
    return not any(result.failure for result in results)


def _allow_many_connections() -> None:
    """An overloaded server can hold more requests open than the usual limit of 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
