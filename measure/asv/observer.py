"""Watches asv's runner, to learn of each result as it arrives and with the reasons that asv's files lack."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asv import runner
from asv.console import log
from asv.results import format_benchmark_result

from longwatch.measure.asv import outcomes
from longwatch.measure.runner.plan import Slot
from longwatch.results.records import Measurement, Metric, Status


@contextmanager
def replaced(owner: Any, name: str, substitute: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, substitute)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def observed(
    metrics: Mapping[Slot, Metric],
    measured: Mapping[Slot, Measurement],
    report: Callable[[Measurement], None],
    unprinted: Container[str] = (),
    before_each: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """While asv runs benchmarks, report each of `metrics`. Those in `measured` are handed to asv and not run."""
    run_one, fail_all, print_table = (
        runner._run_benchmark_single_param,
        runner.fail_benchmark,
        runner.log_benchmark_result,
    )

    def run_and_report(benchmark: dict[str, Any], spawner: Any, index: int, **options: Any) -> Any:
        slot = (benchmark["name"], index)
        if slot in measured:
            return outcomes.to_asv(measured[slot])
        before_each()
        result = run_one(benchmark, spawner, index, **options)
        measurement = outcomes.from_asv(metrics[slot], result)
        report(measurement)
        # asv would save a returned dict, which later crashes `asv publish`, and would exit 0 on a returned None.
        is_bad_value = measurement.status is Status.FAILED and result.errcode == 0
        return outcomes.to_asv(measurement) if is_bad_value else result

    def fail_and_report(benchmark: dict[str, Any], stderr: str = "", errcode: int = 1) -> Any:
        """asv comes here, and not above, when a build, an import or a `setup_cache` fails."""
        for slot, metric in metrics.items():
            if slot[0] == benchmark["name"] and slot not in measured:
                report(outcomes.failed(metric, stderr or outcomes.NOT_BUILT))
        return fail_all(benchmark, stderr, errcode)

    def print_result(results: Any, benchmark: dict[str, Any], **options: Any) -> None:
        if benchmark["name"] in unprinted:
            log.add_padded(format_benchmark_result(results, benchmark)[0])
        else:
            print_table(results, benchmark, **options)

    with (
        replaced(runner, "log_benchmark_result", print_result),
        replaced(runner, "_run_benchmark_single_param", run_and_report),
        replaced(runner, "fail_benchmark", fail_and_report),
    ):
        yield
