"""Runs a load plan on one server or two, and stores each cell as soon as it is finished."""

import asyncio
import resource
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

from longwatch.measure.console import say
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.client import Client
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.figures import CellResult
from longwatch.measure.load.generator import LoadGenerator
from longwatch.measure.load.memory import ServerMemory
from longwatch.measure.load.paired import SIDES, judge, measure_pair
from longwatch.measure.load.plan import SUITE, Plan
from longwatch.measure.load.recorded.dataset import Dataset
from longwatch.measure.load.report import render_load, render_pairs
from longwatch.measure.load.server_metrics import ServerMetrics
from longwatch.measure.progress import Progress, Step
from longwatch.measure.recording import Recorder, Recording
from longwatch.measure.target import Target
from longwatch.results.records import Cell
from longwatch.results.settings import Settings
from longwatch.results.text import one_line


@dataclass(frozen=True)
class Server:
    """`metrics_page` is None for the one beside the API, which need not exist."""

    endpoint: Endpoint
    plan: Plan
    memory: ServerMemory | None = None
    metrics_page: Endpoint | None = None
    reads_metrics: bool = True
    target: Target | None = None
    recorder: Recorder | None = None


def run_load(servers: Sequence[Server], settings: Settings, output_format: str, show: Callable[[str], None]) -> bool:
    """Whether every cell succeeded, and B is no worse than A. `show` gets the report, however the run ends."""
    plan, is_paired, is_stored = servers[0].plan, len(servers) > 1, servers[0].target is not None
    finished: list[Sequence[CellResult]] = []

    async def measure() -> None:
        async with AsyncExitStack() as stack:
            names = [f" as {side}" for side in SIDES] if is_paired else [""]
            generators = [await _prepare(server, name, stack) for server, name in zip(servers, names, strict=True)]
            if len({one.guesses_lengths for one in generators}) > 1 and not isinstance(plan.recorded, Dataset):
                raise EndpointError("only one server counts tokens, so the two would get other prompts; use --dataset")
            if is_stored and is_paired:
                generators = _told_apart(servers, generators)
            recordings = [_record(*side, stack) for side in zip(servers, generators, strict=True)]
            steps = [Step(cell, plan.estimated_s(cell)) for cell in plan.cells]
            progress = Progress(steps)
            for number, (cell, step) in enumerate(zip(plan.cells, steps, strict=True), 1):
                text = f"Cell {number} of {len(steps)}: {plan.describe(cell, is_paired=is_paired)}"
                with progress.announced(step, text):
                    if is_paired:
                        results = await measure_pair(generators, cell, settings)
                    else:
                        results = [await generators[0].measure(cell)]
                finished.append(results)
                for recording, result in zip(recordings, results, strict=True):
                    if recording:
                        recording.add(result.measurements)
                if any(result.was_client_busy for result in results):
                    say("This client's own core was nearly full, so that cell's times may be too long.")

    _allow_many_connections()
    comparison = None
    try:
        asyncio.run(measure())
    except KeyboardInterrupt:
        say(f"Interrupted after {len(finished)} of {len(plan.cells)} cells{', which are stored' if is_stored else ''}.")
        raise
    finally:
        if finished and is_paired:
            show(render_pairs(finished, comparison := judge(finished, plan, settings), output_format))
        elif finished:
            show(render_load([result for (result,) in finished], output_format))
    for server, results in zip(servers, zip(*finished, strict=True), strict=True):
        repeats = [repeat for result in results for repeat in result.repeats]
        if server.memory and server.memory.gpus and repeats and not any(one.peak_gpu_memory_bytes for one in repeats):
            say(f"NVML lists no GPU memory for the process {server.memory.pid}. A container hides its process ids.")
    if not is_stored:
        say("Nothing was stored; --project and --commit keep the results for `compare` and the dashboard.")
    return not any(one.failure for results in finished for one in results) and not (comparison and comparison.exit_code)


async def _prepare(server: Server, name: str, stack: AsyncExitStack) -> LoadGenerator:
    client = await stack.enter_async_context(Client(server.endpoint, server.plan.timeout_s))
    generator = await LoadGenerator.prepare(client, server.plan, server.memory)
    if server.metrics_page:
        try:
            metrics = await ServerMetrics.find(await stack.enter_async_context(Client(server.metrics_page)), "")
        except EndpointError as error:
            raise EndpointError(f"--metrics-url cannot be used: {error}") from None
        generator = replace(generator, metrics=metrics)
    elif server.reads_metrics:
        with suppress(EndpointError):
            generator = replace(generator, metrics=await ServerMetrics.find(client, "../metrics"))
    watching = ", and reading its metrics" if generator.metrics else ""
    say(one_line(f"Measuring {generator.model} at {server.endpoint}{name}{watching}."))
    if generator.guesses_lengths:
        say("The server does not count prompt tokens, so lengths are estimated at 4 characters a token.")
    return generator


def _told_apart(servers: Sequence[Server], generators: list[LoadGenerator]) -> list[LoadGenerator]:
    """Two servers' results must not be stored as two runs of one."""
    commits = {server.target.commit.hash for server in servers if server.target}
    machines = {server.recorder.machine.fingerprint for server in servers if server.recorder}
    first, second = ((generator.model, generator.plan.labels) for generator in generators)
    if len(commits) > 1 or len(machines) > 1 or first != second:
        return generators
    say("The two are stored as server=A and server=B; --param NAME=A,B gives them better names.")
    return [
        replace(one, plan=replace(one.plan, labels={**one.plan.labels, "server": side}))
        for side, one in zip(SIDES, generators, strict=True)
    ]


def _record(server: Server, generator: LoadGenerator, stack: AsyncExitStack) -> Recording | None:
    target, recorder, plan = server.target, server.recorder, generator.plan
    if not (target and recorder):
        return None
    planned = tuple(Cell(SUITE, plan.params(generator.model, cell)) for cell in plan.cells)
    recording = stack.enter_context(recorder.recording(target, jobs=plan.jobs, planned=planned))
    where = f"{recorder.database} as {target.commit.short} of {target.project}"
    say(f"Storing in {where}, on machine {recorder.machine.name}.")
    return recording


def _allow_many_connections() -> None:
    """An overloaded server can hold more requests open than the usual limit of 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
