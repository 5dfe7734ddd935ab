"""Groups asv's selected benchmarks into cells, and names their metrics."""

import ast
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

from longwatch.measure.progress import Step
from longwatch.results.importers.formats.asv_results import decode_parameter
from longwatch.results.importers.meaning import meaning_of
from longwatch.results.records import Cell, Kind, Metric
from longwatch.results.units import format_params

# A benchmark's name in asv, and the index of a combination of its parameters.
Slot = tuple[str, int]


@dataclass(frozen=True)
class Task:
    """One execution's worth of work."""

    cell: Cell
    metrics: dict[Slot, Metric]
    in_worker: bool
    estimated_s: float = 0  # on a slow machine; 0 where the benchmark does not say
    num_rounds: int = 1  # how often a plain run executes it

    @cached_property
    def step(self) -> Step:
        return Step(self.label, self.estimated_s)

    @property
    def label(self) -> str:
        return f"{self.cell.suite}({format_params(self.cell.params)})" if self.cell.params else self.cell.suite


def plan(benchmarks: Any, has_worker: bool) -> list[Task]:
    tasks: dict[Cell | Slot, Task] = {}
    for name, benchmark in benchmarks.items():
        in_worker = has_worker and "longwatch" in benchmark
        num_rounds = 1 if in_worker else int(benchmark.get("rounds", 1))
        for index in benchmarks.benchmark_selection.get(name) or [0]:
            metric = _declared_metric(benchmark, index) if "longwatch" in benchmark else _asv_metric(benchmark, index)
            estimates_s = benchmark.get("longwatch", {}).get("estimated_s")
            task = Task(metric.cell, {}, in_worker, estimates_s[index] if estimates_s else 0, num_rounds)
            tasks.setdefault(metric.cell if in_worker else (name, index), task).metrics[name, index] = metric
    return list(tasks.values())


def steps_of(tasks: Iterable[Task]) -> Counter[Step]:
    """With how often a plain run takes each."""
    return Counter(task.step for task in tasks for _ in range(task.num_rounds))


def only(benchmarks: Any, tasks: Iterable[Task]) -> Any:
    """asv's selection, narrowed to the tasks."""
    indices: dict[str, list[int]] = {}
    for task in tasks:
        for name, index in task.metrics:
            indices.setdefault(name, []).append(index)
    narrowed = benchmarks.filter_out(set(benchmarks) - set(indices))
    narrowed.benchmark_selection.update({name: indices[name] for name in indices if benchmarks[name]["params"]})
    return narrowed


def _declared_metric(benchmark: dict[str, Any], index: int) -> Metric:
    declared = benchmark["longwatch"]
    return Metric(
        benchmark["name"],
        declared["params"][index],
        benchmark["unit"],
        Kind(declared["kinds"][index]),
        declared["higher_is_better"],
        benchmark["version"],
        declared["suite"],
        declared["name"],
    )


def _asv_metric(benchmark: dict[str, Any], index: int) -> Metric:
    combination = next(itertools.islice(itertools.product(*benchmark["params"]), index, None))
    params = dict(zip(benchmark["param_names"], map(decode_parameter, combination), strict=False))
    kind, higher_is_better = meaning_of(benchmark["unit"])
    return Metric(benchmark["name"], params, benchmark["unit"], kind, higher_is_better, _version(benchmark))


def _version(benchmark: dict[str, Any]) -> str:
    """asv's default version hashes the source text, so a comment would drop the history. Hash the syntax instead."""
    code = benchmark.get("code", "")
    if benchmark["version"] != sha256(code.encode()).hexdigest():
        return str(benchmark["version"])
    try:
        return sha256(ast.unparse(ast.parse(code)).encode()).hexdigest()
    except SyntaxError:
        return str(benchmark["version"])
