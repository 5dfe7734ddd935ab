"""What the runner, its worker and a cell's process tell each other."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from longwatch.results.records import Cell, Measurement, Metric, Status

# Where a checkout has `.git`, a copy of one has this file, by which a cell proves whose code it measured.
COMMIT_FILE = "COMMIT"
# It names the folder of `Checkout.libraries` to each Python that starts in the checkout's environment.
AHEAD_VARIABLE = "LONGWATCH_LIBRARIES"

# Given `execute(cell, bench)` and those two arguments, it returns the readings and its profiles.
Profiler = Callable[[Callable[[Any, Any], Any], Any, Any], tuple[Any, Sequence[Any]]]


@dataclass(frozen=True)
class BenchmarkFolder:
    """The working tree's `benchmarks/`, whichever commit is measured. `variables` choose its cells."""

    path: Path
    variables: Mapping[str, str]
    python: str = sys.executable

    def load(self, module: str) -> ModuleType:
        """By the folder's bare name, as asv does, since `longwatch` will be the measured commit's package."""
        # asv_runner could do this, but it imports NumPy, after which a commit could no longer have its own.
        if self.path.name not in sys.modules:
            spec = spec_from_file_location(self.path.name, self.path / "__init__.py")
            assert spec and spec.loader
            sys.modules[spec.name] = package = module_from_spec(spec)
            spec.loader.exec_module(package)
        return import_module(f"{self.path.name}.{module}")


@dataclass(frozen=True)
class Selection:
    """What the profile, jobs and shard choose. `elsewhere` has the cells that they leave out, with their benchmarks."""

    profile: str
    profile_text: str
    num_cells: int
    elsewhere: list[tuple[Cell, list[str]]]
    libraries: tuple[str, ...]


@dataclass(frozen=True)
class Checkout:
    root: Path
    source: Path  # the folder that holds the package
    commit: str
    libraries: Path | None = None  # packages that the commit pins, which go ahead of the installed ones


@dataclass(frozen=True)
class Request:
    """Execute the cell of these metrics on each checkout, side by side. None stands for the installed code."""

    metrics: tuple[Metric, ...]
    checkouts: tuple[Checkout | None, ...]
    min_sampling_s: float = 0  # a quick cell takes extra samples to fill it
    profiler: Profiler | None = None

    @property
    def cell(self) -> Cell:
        return self.metrics[0].cell


# A cell's process waits for its turn: whether Numba has compiled, and the `cpu_wait` of the sample just taken, if any.
# A plain tuple, since no class of ours can be pickled while the commit's package is loaded.
Pause = tuple[bool, float | None]


@dataclass(frozen=True)
class Outcome:
    """One execution of a cell: a measurement for each metric, and one for each phase of a latency."""

    measurements: list[Measurement]
    is_lost: bool = False  # the worker died, perhaps through no fault of the cell
    profiles: Sequence[Any] = ()  # what the request's profiler found
    elapsed_s: float = 0  # without the worker's start, and without a try that had to compile kernels

    @classmethod
    def without_values(cls, metrics: Iterable[Metric], status: Status, reason: str, *, is_lost: bool = False) -> Self:
        return cls([Measurement(metric, status=status, reason=reason.strip()) for metric in metrics], is_lost=is_lost)

    @property
    def reason(self) -> str:
        return self.measurements[0].reason
