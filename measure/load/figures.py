"""The definitions: from a cell's requests to its figures. docs/load.md holds them against `vllm bench serve`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median, quantiles
from typing import Any, Literal, NamedTuple

from longwatch.measure.load.answer import Answer, Outcome
from longwatch.measure.load.plan import LoadCell
from longwatch.measure.load.traffic import Exchange, Traffic

_BUSY_SHARE = 0.7
_MAX_PROBLEMS = 3


class Figure(NamedTuple):
    """One metric of a cell, with a sample for each repeat.

    A failed one has no `value`. `of_completed` is what its completed requests alone gave, for people to read.
    """

    name: str
    unit: str
    kind: Literal["latency", "throughput", "memory", "counter", "other"]
    status: Literal["ok", "failed", "skipped"]
    value: float | None = None
    samples: tuple[float, ...] = ()
    reason: str = ""
    of_completed: float | None = None


@dataclass(frozen=True)
class Repeat:
    traffic: Traffic
    peak_memory_bytes: int | None = None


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
    """`obstacle` says why the cell could not be run at all."""

    cell: LoadCell
    params: Mapping[str, Any]
    repeats: Sequence[Repeat] = ()
    obstacle: str = ""
    watches_memory: bool = False

    @cached_property
    def answers(self) -> list[Answer]:
        return [exchange.answer for repeat in self.repeats for exchange in repeat.traffic.exchanges]

    @cached_property
    def outcomes(self) -> Counter[Outcome]:
        return Counter(answer.outcome for answer in self.answers)

    @cached_property
    def failure(self) -> str:
        """Empty if every request was answered in full. One that was not would leave the others looking faster."""
        if self.obstacle:
            return self.obstacle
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
        traffic = [repeat.traffic for repeat in self.repeats]
        return sum(one.own_cpu_s for one in traffic) > _BUSY_SHARE * max(sum(one.duration_s for one in traffic), 1)

    @cached_property
    def figures(self) -> list[Figure]:
        return [*self._latencies(), *self._throughputs(), *self._memory(), *self._losses()]

    def _latencies(self) -> list[Figure]:
        figures = []
        for name, measure in LATENCIES.items():
            pools = [[value for one in _completed(repeat) for value in measure(one)] for repeat in self.repeats]
            everything = [value for pool in pools for value in pool]
            for percent in (50, 99):
                figure = Figure(f"{name}_p{percent}", "seconds", "latency", "ok")
                samples = [percentile(pool, percent) for pool in pools if pool]
                # Not the median of the repeats, in which one stall would not show.
                figures.append(self._figure(figure, samples, percentile(everything, percent) if samples else None))
        return figures

    def _throughputs(self) -> list[Figure]:
        def all_tokens(answer: Answer) -> int:
            return (answer.prompt_tokens or self.cell.context_length) + _num_output_tokens(answer)

        amounts: list[tuple[str, str, Callable[[Answer], int]]] = [
            ("request_throughput", "requests/s", lambda answer: 1),
            ("output_throughput", "tokens/s", _num_output_tokens),
            ("total_token_throughput", "tokens/s", all_tokens),
        ]
        served = [(_completed(repeat), repeat.traffic.duration_s) for repeat in self.repeats]
        return [
            self._figure(
                Figure(name, unit, "throughput", "ok"),
                [sum(amount(one.answer) for one in done) / duration_s for done, duration_s in served if done],
            )
            for name, unit, amount in amounts
        ]

    def _memory(self) -> list[Figure]:
        if not self.watches_memory:
            return []
        samples = [repeat.peak_memory_bytes for repeat in self.repeats if repeat.peak_memory_bytes]
        return [self._figure(Figure("peak_memory", "bytes", "memory", "ok"), samples)]

    def _losses(self) -> list[Figure]:
        counts, pools = self.outcomes, [repeat.traffic.exchanges for repeat in self.repeats]
        # How many an overloaded server turns away is a matter of timing, so that share is judged as noisy.
        shares = [100 * fmean(one.answer.outcome is Outcome.REJECTED for one in pool) for pool in pools]
        figures = [
            Figure("errors", "count", "counter", "ok", counts[Outcome.ERROR] + counts[Outcome.TIMED_OUT]),
            Figure("truncated", "count", "counter", "ok", counts[Outcome.TRUNCATED]),
            Figure("rejected", "%", "other", "ok", fmean(shares or [0]), tuple(shares)),
        ]
        return [Figure(*one[:3], "failed", reason=self.obstacle) for one in figures] if self.obstacle else figures

    def _figure(self, figure: Figure, samples: Sequence[float], value: float | None = None) -> Figure:
        if value is None and samples:
            value = median(samples)
        if self.failure:
            return figure._replace(status="failed", reason=self.failure, of_completed=value)
        if not value:
            return figure._replace(status="skipped", reason="the answers' tokens did not arrive one after another")
        return figure._replace(value=value, samples=tuple(samples))


def percentile(values: Sequence[float], percent: int) -> float:
    """Interpolated between neighbours, as NumPy does by default."""
    return quantiles(values, n=100, method="inclusive")[percent - 1] if len(values) > 1 else values[0]


def _completed(repeat: Repeat) -> list[Exchange]:
    return [exchange for exchange in repeat.traffic.exchanges if exchange.answer.ok]
