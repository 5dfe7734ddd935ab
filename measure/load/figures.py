"""The definitions: from a cell's requests to its figures. docs/load.md holds them against `vllm bench serve`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median, quantiles
from typing import Any

from longwatch.measure.load.answer import Answer, Outcome
from longwatch.measure.load.plan import SUITE, LoadCell
from longwatch.measure.load.traffic import Exchange, Repeat
from longwatch.results.records import Kind, Measurement, Metric, Status

_BUSY_SHARE = 0.7
_MAX_PROBLEMS = 3


def _num_output_tokens(answer: Answer) -> int:
    return answer.output_tokens or len(answer.token_times)


def _time_per_output_token(exchange: Exchange) -> list[float]:
    answer, count = exchange.answer, _num_output_tokens(exchange.answer)
    return [(answer.ended_at - answer.token_times[0]) / (count - 1)] if count > 1 else []


# What a completed request adds to each distribution.
LATENCIES: Mapping[str, Callable[[Exchange], list[float]]] = {
    "time_to_first_token": lambda one: [one.answer.token_times[0] - one.arrived_at],
    "inter_token_time": lambda one: [after - before for before, after in pairwise(one.answer.token_times)],
    "time_per_output_token": _time_per_output_token,
    "end_to_end_time": lambda one: [one.answer.ended_at - one.arrived_at],
}


@dataclass(frozen=True)
class CellResult:
    """`version` is the workload's. `setup_error` says why the cell could not be run at all."""

    cell: LoadCell
    params: Mapping[str, Any]
    version: str
    repeats: Sequence[Repeat] = ()
    setup_error: str = ""
    watches_memory: bool = False

    @cached_property
    def answers(self) -> list[Answer]:
        return [exchange.answer for repeat in self.repeats for exchange in repeat.exchanges]

    @cached_property
    def outcomes(self) -> Counter[Outcome]:
        return Counter(answer.outcome for answer in self.answers)

    @cached_property
    def failure(self) -> str:
        """Empty if every request was answered in full. One that was not would leave the others looking faster."""
        if self.setup_error:
            return self.setup_error
        if self.outcomes.keys() == {Outcome.OK}:
            has_ended = self.watches_memory and not all(repeat.peak_memory_bytes for repeat in self.repeats)
            return "the process of --pid ended during the run; name one that lasts" if has_ended else ""
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items() if outcome != Outcome.OK)
        problems = Counter(answer.problem for answer in self.answers if not answer.ok).most_common(_MAX_PROBLEMS)
        lost = len(self.answers) - self.outcomes[Outcome.OK]
        return f"{lost} of {len(self.answers)} requests failed ({counts}): {'; '.join(text for text, _ in problems)}"

    @property
    def was_client_busy(self) -> bool:
        """Then answers may have waited in this process, and the times are too long."""
        duration_s = sum(repeat.duration_s for repeat in self.repeats)
        return sum(repeat.own_cpu_s for repeat in self.repeats) > _BUSY_SHARE * max(duration_s, 1)

    @cached_property
    def measurements(self) -> list[Measurement]:
        """Each has a sample for each repeat.

        A failed one has no value. Its detail `of_completed` is what the completed requests gave, for people to read.
        """
        return [*self._latencies(), *self._throughputs(), *self._memory(), *self._losses()]

    def _latencies(self) -> Iterator[Measurement]:
        for name, measure in LATENCIES.items():
            pools = [[value for one in repeat.completed for value in measure(one)] for repeat in self.repeats]
            everything = [value for pool in pools for value in pool]
            for percent in (50, 99):
                metric = self._metric(f"{name}_p{percent}", "seconds", Kind.LATENCY)
                samples = [percentile(pool, percent) for pool in pools if pool]
                # Not the median of the repeats, in which one stall would not show.
                yield self._judged(metric, samples, percentile(everything, percent) if samples else None)

    def _throughputs(self) -> Iterator[Measurement]:
        def all_tokens(answer: Answer) -> int:
            return (answer.prompt_tokens or self.cell.context_length) + _num_output_tokens(answer)

        amounts: list[tuple[str, str, Callable[[Answer], int]]] = [
            ("request_throughput", "requests/s", lambda answer: 1),
            ("output_throughput", "tokens/s", _num_output_tokens),
            ("total_token_throughput", "tokens/s", all_tokens),
        ]
        served = [repeat for repeat in self.repeats if repeat.completed]
        for name, unit, amount in amounts:
            rates = [sum(amount(one.answer) for one in repeat.completed) / repeat.duration_s for repeat in served]
            yield self._judged(self._metric(name, unit, Kind.THROUGHPUT), rates)

    def _memory(self) -> Iterator[Measurement]:
        if self.watches_memory:
            samples = [repeat.peak_memory_bytes for repeat in self.repeats if repeat.peak_memory_bytes]
            yield self._judged(self._metric("peak_memory", "bytes", Kind.MEMORY), samples)

    def _losses(self) -> list[Measurement]:
        counts, pools = self.outcomes, [repeat.exchanges for repeat in self.repeats]
        # How many an overloaded server turns away is a matter of timing, so that share is judged as noisy.
        shares = [100 * fmean(one.answer.outcome is Outcome.REJECTED for one in pool) for pool in pools]
        losses = [
            Measurement(self._metric("errors"), counts[Outcome.ERROR] + counts[Outcome.TIMED_OUT]),
            Measurement(self._metric("truncated"), counts[Outcome.TRUNCATED]),
            Measurement(self._metric("rejected", "%", Kind.OTHER), fmean(shares or [0]), tuple(shares)),
        ]
        return [self._judged(one.metric, ()) for one in losses] if self.setup_error else losses

    def _metric(self, name: str, unit: str = "count", kind: Kind = Kind.COUNTER) -> Metric:
        return Metric(f"{SUITE}.{name}", self.params, unit, kind, kind is Kind.THROUGHPUT, self.version, SUITE, name)

    def _judged(self, metric: Metric, samples: Sequence[float], value: float | None = None) -> Measurement:
        if value is None and samples:
            value = median(samples)
        if self.failure:
            details = None if value is None else {"of_completed": value}
            return Measurement(metric, status=Status.FAILED, reason=self.failure, details=details)
        if not value:
            reason = "the answers' tokens did not arrive one after another"
            return Measurement(metric, status=Status.SKIPPED, reason=reason)
        return Measurement(metric, value, tuple(samples))


def percentile(values: Sequence[float], percent: int) -> float:
    """Interpolated between neighbours, as NumPy does by default."""
    return quantiles(values, n=100, method="inclusive")[percent - 1] if len(values) > 1 else values[0]
