"""Turns what asv's runner or the worker reports into measurements, and back."""

import math
import signal
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from asv import runner, util

from longwatch.results.records import Kind, Measurement, Metric, Status

NOT_BUILT = "the commit could not be built"
_OUTPUT_TAIL = 4000


def from_worker(metrics: Iterable[Metric], outcome: dict[str, Any]) -> list[Measurement]:
    """One measurement for each metric, and one for each phase of a latency."""
    status = Status(outcome["status"])
    if status is not Status.OK:
        return [Measurement(metric, status=status, reason=outcome["reason"]) for metric in metrics]
    measurements = []
    for metric in metrics:
        reading = outcome["readings"][metric.name]
        measurements.append(Measurement(metric, samples=tuple(reading["samples"])))
        for phase, samples in reading["phases"].items():
            part = replace(metric, benchmark=f"{metric.benchmark}.{phase}", name=f"{metric.name}.{phase}")
            measurements.append(Measurement(replace(part, kind=Kind.PHASE), samples=tuple(samples)))
    return measurements


def from_asv(metric: Metric, result: Any) -> Measurement:
    """`result` is asv's for one combination of parameters."""
    value, samples, output = result.result[0], result.samples[0], result.stderr[-_OUTPUT_TAIL:]
    if result.errcode != 0:
        return failed(metric, f"{_failure(result.errcode, output)}\n{output}")
    if samples and all(map(_is_number, samples)):
        return Measurement(metric, samples=tuple(samples))
    if samples is not None or not _is_number(value):
        return failed(metric, f"returned {value if samples is None else samples!r}, not a number"[:200])
    if math.isnan(value):
        return Measurement(metric, status=Status.SKIPPED, reason=_last_line(output) or "skipped by the benchmark")
    return Measurement(metric, float(value))


def failed(metric: Metric, reason: str) -> Measurement:
    return Measurement(metric, status=Status.FAILED, reason=reason.strip())


def to_asv(measurement: Measurement) -> Any:
    if measurement.status is Status.FAILED:
        return runner.BenchmarkResult([None], [None], [None], 1, measurement.reason.partition("\n")[0], None)
    if measurement.status is Status.SKIPPED:
        return runner.BenchmarkResult([math.nan], [None], [None], 0, measurement.reason, None)
    return runner.BenchmarkResult([True], [list(measurement.samples)], [1], 0, "", None)


def _failure(exit_code: int, output: str) -> str:
    if exit_code == util.TIMEOUT_RETCODE:
        return "timed out"
    if -exit_code in list(signal.Signals):
        return f"killed by {signal.Signals(-exit_code).name}"
    return _last_line(output) or f"exited with status {exit_code}"


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
