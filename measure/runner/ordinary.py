"""Has asv run ordinary benchmarks, such as `time_` functions, and reports each result as it arrives."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from asv import runner, util

from longwatch.measure.runner.patching import patched
from longwatch.measure.runner.plan import Task, only
from longwatch.process import OUTPUT_TAIL_BYTES, describe_exit
from longwatch.results.records import Measurement, Metric, Status

NOT_BUILT = "the commit could not be built"


def run_ordinary(
    benchmarks: Any,
    tasks: Sequence[Task],
    env: Any,
    report: Callable[[Task, Measurement], None],
    around_each: Callable[[Task], AbstractContextManager[object]] = nullcontext,
    **asv_options: Any,
) -> None:
    """asv merges a benchmark's exit codes and output over its parameters, so two of its functions are wrapped."""
    by_slot = {slot: task for task in tasks for slot in task.metrics}
    run_one, fail_all = runner._run_benchmark_single_param, runner.fail_benchmark

    def run_and_report(benchmark: dict[str, Any], spawner: Any, index: int, **options: Any) -> Any:
        task = by_slot[slot := (benchmark["name"], index)]
        with around_each(task):
            result = run_one(benchmark, spawner, index, **options)
        report(task, measurement := _measurement(task.metrics[slot], result))
        # asv would save a returned dict, which later crashes `asv publish`, and would exit 0 on a returned None.
        if measurement.status is Status.FAILED and result.errcode == 0:
            return runner.BenchmarkResult([None], [None], [None], 1, measurement.reason, None)
        return result

    def fail_and_report(benchmark: dict[str, Any], stderr: str) -> Any:
        """asv comes here, and not above, when an import or a `setup_cache` fails."""
        for slot, task in by_slot.items():
            if slot[0] == benchmark["name"]:
                report(task, failed(task.metrics[slot], stderr))
        return fail_all(benchmark, stderr)

    with patched(runner, _run_benchmark_single_param=run_and_report, fail_benchmark=fail_and_report):
        runner.run_benchmarks(only(benchmarks, tasks), env, **asv_options)


def failed(metric: Metric, reason: str) -> Measurement:
    return Measurement(metric, status=Status.FAILED, reason=reason.strip())


def _measurement(metric: Metric, result: Any) -> Measurement:
    """`result` is asv's for one combination of parameters."""
    value, samples, output = result.result[0], result.samples[0], result.stderr[-OUTPUT_TAIL_BYTES:]
    last_line = output.strip().rpartition("\n")[2]
    if result.errcode == util.TIMEOUT_RETCODE:
        return failed(metric, f"timed out\n{output}")
    if result.errcode != 0:
        is_signal = result.errcode < 0 and result.errcode != runner.JSON_ERROR_RETCODE
        cause = describe_exit(result.errcode) if is_signal else last_line or f"exited with status {result.errcode}"
        return failed(metric, f"{cause}\n{output}")
    if samples and all(isinstance(sample, int | float) for sample in samples):
        return Measurement(metric, samples=tuple(samples))
    if samples is not None or not isinstance(value, int | float):
        return failed(metric, f"returned {value if samples is None else samples!r}, not a number"[:200])
    if math.isnan(value):
        return Measurement(metric, status=Status.SKIPPED, reason=last_line or "skipped by the benchmark")
    return Measurement(metric, float(value))
