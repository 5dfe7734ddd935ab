"""Shows a suite to asv: one benchmark a metric, whose single parameter is the cell."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asv_runner.benchmarks.mark import SkipNotImplemented

from .cost import estimated_s
from .execution import execute
from .profile import Profile, ProfileCell
from .prose import prose_hash
from .selection import selected_profile
from .suite import Bench, Metric, Unsupported


@dataclass(frozen=True, repr=False)
class _Parameter:
    cell: ProfileCell

    def __repr__(self) -> str:
        """asv prints this, and matches --bench against it."""
        return self.cell.label


def asv_benchmarks(suite_name: str) -> dict[str, Callable[..., Any]]:
    """The attributes under which asv finds them. There are none if this run has no cell of the suite."""
    profile = selected_profile(os.environ)
    cells = [cell for cell in profile.cells if cell.suite.name == suite_name]
    metrics = cells[0].suite.metrics if cells else ()
    return {f"track_{metric.name}": _benchmark(metric, cells, profile) for metric in metrics}


def _benchmark(metric: Metric, cells: list[ProfileCell], profile: Profile) -> Callable[..., Any]:
    def track(parameter: _Parameter) -> dict[str, Any]:
        # The runner never calls this: it has a worker execute a cell once for all its metrics. `asv profile` does.
        try:
            reading = execute(parameter.cell, Bench(profile.num_samples))[metric.name]
        except Unsupported as error:
            raise SkipNotImplemented(str(error)) from None
        return {"samples": list(reading.samples), "number": 1}

    suite = cells[0].suite
    track.__name__ = metric.name
    vars(track).update(
        params=[_Parameter(cell) for cell in cells],
        param_names=["cell"],
        unit=metric.unit,
        timeout=profile.timeout_s,
        version=f"{suite.revision}-{prose_hash()}" if suite.longest_request else str(suite.revision),
        # asv's discovery hands this on to the runner.
        longwatch={
            "suite": suite.name,
            "name": metric.name,
            "higher_is_better": metric.higher_is_better,
            "params": [dict(cell.params) for cell in cells],
            "estimated_s": [estimated_s(suite, cell.params, profile.num_samples) for cell in cells],
            "kinds": ["data_counter" if metric.depends_on_data(cell.params) else metric.kind for cell in cells],
        },
    )
    return track
