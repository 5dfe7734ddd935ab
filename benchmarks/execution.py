"""Executes one cell in this process, on whichever `longwatch` it imports."""

import math
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec

from .profile import ProfileCell
from .suite import Bench, Reading, Unsupported, WrongOutput


def execute(cell: ProfileCell, bench: Bench) -> Mapping[str, Reading]:
    """A reading for each of the metrics."""
    for module in cell.suite.needs:
        if not _exists(module):
            raise Unsupported(f"this commit has no {module}")
    module, function = cell.suite.workload.split(":")
    workload = getattr(import_module(f".workloads.{module}", __package__), function)
    readings: Mapping[str, Reading] = workload({**cell.params, **cell.paths}, bench)
    for metric in cell.suite.metrics:
        samples = readings[metric.name].samples
        if not samples or not all(map(math.isfinite, samples)):
            raise WrongOutput(f"{metric.name} is {list(samples)}")
    return readings


def _exists(module: str) -> bool:
    """False only if the module or its package is absent. One that fails to import is a broken commit."""
    package = module.rpartition(".")[0]
    return (not package or _exists(package)) and find_spec(module) is not None
