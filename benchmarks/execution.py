"""Executes one cell in this process, and proves whose code it measured."""

import math
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from .profile import Cell
from .suite import Bench, Reading, Unsupported, WrongOutput

PACKAGE = "longwatch"


class WrongCode(Exception):
    """The process loaded other code than the commit's."""


@dataclass(frozen=True)
class Checkout:
    root: str
    source: str  # the folder that holds the package
    commit: str


def execute(cell: Cell, bench: Bench, checkout: Checkout | None = None) -> Mapping[str, Reading]:
    """Measure the code of `checkout`, or else whatever is installed. Returns a reading for each of the metrics."""
    if checkout:
        sys.path.insert(0, checkout.source)
        invalidate_caches()  # the worker may have listed the folder under another commit
        if not Path(checkout.source, PACKAGE).is_dir():
            raise Unsupported(f"this commit has no {PACKAGE} package")
    for module in cell.suite.needs:
        if not _exists(module):
            raise Unsupported(f"this commit has no {module}")
    module, function = cell.suite.workload.split(":")
    readings: Mapping[str, Reading] = getattr(import_module(f".workloads.{module}", __package__), function)(
        cell.params, bench
    )
    if checkout:
        _prove_origin(checkout)
    for metric in cell.suite.metrics:
        samples = readings[metric.name].samples
        if not samples or not all(map(math.isfinite, samples)):
            raise WrongOutput(f"{metric.name} is {list(samples)}")
    return readings


def _exists(module: str) -> bool:
    """False only if the module or its package is absent. One that fails to import is a broken commit."""
    package = module.rpartition(".")[0]
    return (not package or _exists(package)) and find_spec(module) is not None


def _prove_origin(checkout: Checkout) -> None:
    root = Path(checkout.root).resolve()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.partition(".")[0] == PACKAGE else None
        if file and not Path(file).resolve().is_relative_to(root):
            raise WrongCode(f"{name} came from {file}, outside the checkout {root}")
    if (commit := _commit_at(root)) != checkout.commit:
        raise WrongCode(f"the checkout {root} is at {commit}, not {checkout.commit}")


def _commit_at(root: Path) -> str:
    if (root / "COMMIT").is_file() and not (root / ".git").exists():  # a copy of the installed package
        return (root / "COMMIT").read_text()
    return subprocess.check_output(["git", "-C", root, "rev-parse", "HEAD"], text=True).strip()
