"""Runs one cell against a mock on the virtual clock."""

from dataclasses import replace

from mock_endpoint import on_virtual_clock

from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.client import Client
from longwatch.measure.load.generator import LoadGenerator
from longwatch.measure.load.plan import LoadCell, Plan
from longwatch.measure.load.server_metrics import ServerMetrics

ALONE = LoadCell(64, concurrency=1)


def measure(mock, cell=ALONE, **settings):
    usual = {"output_tokens": 6, "num_repeats": 2, "num_requests": 4 * (cell.concurrency or 1)}
    plan = Plan((cell,), **usual | settings)

    async def run():
        async with mock.serving() as url, Client(Endpoint.parse(url, {}), timeout_s=5) as client:
            generator = await LoadGenerator.prepare(client, plan)
            metrics = await ServerMetrics.find(client, "../metrics") if mock.has_metrics else None
            return await replace(generator, metrics=metrics).measure(cell)

    return on_virtual_clock(run())


def values(result, band=None):
    return {name: figure.value for name, figure in result.figures(band).items()}
