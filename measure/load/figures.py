"""The definitions: from a cell's requests to its figures. docs/load.md holds them against `vllm bench serve`."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from statistics import fmean, median, median_low
from typing import Any

from longwatch.measure.load.answer import Outcome
from longwatch.measure.load.arrivals import unserved_share
from longwatch.measure.load.plan import SUITE, LoadCell
from longwatch.measure.load.traffic import Exchange, Repeat
from longwatch.results.compare.explain import SATURATION, SERVER_FIGURES
from longwatch.results.goals import ATTAINMENT, BAND, GOALS, Goals
from longwatch.results.records import Kind, Measurement, Metric, Status

LATENCIES = ("time_to_first_token", "inter_token_time", "time_per_output_token", "end_to_end_time")

_BUSY_SHARE = 0.7
_MAX_PROBLEMS = 3
_ROUNDING_S = 1e-9
# The times between tokens are not a request's, but are pooled.
_OF_REQUEST: Mapping[str, Callable[[Exchange], float | None]] = {
    "time_to_first_token": lambda one: one.first_token_s,
    "time_per_output_token": lambda one: one.per_output_token_s,
    "end_to_end_time": lambda one: one.end_to_end_s,
}


def meets(goals: Goals, exchange: Exchange) -> bool:
    """An answer of one token meets any goal for the time per token."""
    limits = goals.limits_s.items()
    return exchange.ok and all((_OF_REQUEST[name](exchange) or 0) <= limit + _ROUNDING_S for name, limit in limits)


@dataclass(frozen=True)
class CellResult:
    """`version` is the workload's. `setup_error` says why the cell could not be run at all."""

    cell: LoadCell
    params: Mapping[str, Any]
    version: str
    repeats: Sequence[Repeat] = ()
    setup_error: str = ""
    watches_memory: bool = False
    goals: Goals = field(default_factory=Goals)

    @cached_property
    def exchanges(self) -> list[Exchange]:
        return [exchange for repeat in self.repeats for exchange in repeat.exchanges]

    @cached_property
    def outcomes(self) -> Counter[Outcome]:
        return Counter(exchange.outcome for exchange in self.exchanges)

    @property
    def is_broken(self) -> bool:
        """Then more repeats are of no use. A 429 is the server working as designed."""
        return bool(self.setup_error or self.outcomes.keys() - {Outcome.OK, Outcome.REJECTED})

    @cached_property
    def failure(self) -> str:
        """Empty if every request was answered in full. One that was not would leave the others looking faster."""
        if self.setup_error:
            return self.setup_error
        if self.outcomes.keys() <= {Outcome.OK}:
            has_ended = self.watches_memory and not all(repeat.peak_memory_bytes for repeat in self.repeats)
            return "the process of --pid ended during the run; name one that lasts" if has_ended else ""
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items() if outcome != Outcome.OK)
        problems = Counter(one.problem for one in self.exchanges if not one.ok).most_common(_MAX_PROBLEMS)
        lost, total = len(self.exchanges) - self.outcomes[Outcome.OK], len(self.exchanges)
        return f"{lost} of {total} requests failed ({counts}): {'; '.join(text for text, _ in problems)}"

    @property
    def saturation(self) -> float:
        """The percentage of the offered rate that the server did not serve. 0 unless most repeats show it."""
        return median_low(self._saturations or [0])

    @property
    def was_client_busy(self) -> bool:
        """Then answers may have waited in this process, and the times are too long."""
        duration_s = sum(repeat.duration_s for repeat in self.repeats)
        return sum(repeat.own_cpu_s for repeat in self.repeats) > _BUSY_SHARE * max(duration_s, 1)

    @cached_property
    def bands(self) -> list[int]:
        """Of context length, for recorded traffic that has more than one."""
        found = sorted({one.band for one in self.exchanges if one.ok})
        return found if len(found) > 1 and not self.cell.context_length else []

    @cached_property
    def measurements(self) -> list[Measurement]:
        """Each has a sample for each repeat.

        A failed one has no value. Its detail `of_completed` is what the completed requests gave, for people to read.
        """
        whole = [*self._latencies(), *self._throughputs(), *self._attainment(), *self._memory(), *self._losses()]
        by_band = [one for band in self.bands for one in (*self._latencies(band), *self._attainment(band))]
        return [*whole, *self._explanations(), *by_band]

    def figures(self, band: int | None = None) -> dict[str, Measurement]:
        """By name, for the whole cell or one band."""
        return {one.metric.name: one for one in self.measurements if one.metric.params.get(BAND) == band}

    @cached_property
    def _saturations(self) -> list[float]:
        def of(repeat: Repeat) -> float:
            scheduled = [one for one in repeat.completed if one.is_first_turn]
            arrivals = [one.arrival_s for one in scheduled]
            # A server that admits everything slows its answers down, and keeps its first tokens quick.
            latencies = [one.first_token_s or 0 for one in scheduled], [one.end_to_end_s for one in scheduled]
            return 100 * max(unserved_share(arrivals, some) for some in latencies)

        return [] if self.cell.concurrency else list(map(of, self.repeats))

    def _latencies(self, band: int | None = None) -> Iterator[Measurement]:
        for name in LATENCIES:
            pools = [pool for repeat in self.repeats if (pool := _pool(repeat, name, band))]
            everything = sum(pools, Counter[float]())
            for percent in (50, 99):
                metric = self._metric(f"{name}_p{percent}", "seconds", Kind.LATENCY, band=band)
                samples = [percentile(pool, percent) for pool in pools]
                # Not the median of the repeats, in which one stall would not show.
                figure = self._judged(metric, samples, percentile(everything, percent) if pools else None)
                reason = "the answers' tokens did not arrive one after another"
                yield figure if figure.value or self.failure else Measurement(metric, None, (), Status.SKIPPED, reason)

    def _throughputs(self) -> Iterator[Measurement]:
        amounts: list[tuple[Metric, Callable[[Exchange], int]]] = [
            (self._rate("request_throughput", "requests/s"), lambda one: 1),
            (self._rate("output_throughput", "tokens/s"), lambda one: one.answer_length),
            (self._rate("total_token_throughput", "tokens/s"), lambda one: one.context_length + one.answer_length),
        ]
        if self.goals:
            goodput = self._rate("request_goodput", "requests/s", by_goals=True)
            amounts.append((goodput, lambda one: meets(self.goals, one)))
        served = [repeat for repeat in self.repeats if repeat.completed]
        for metric, amount in amounts:
            yield self._judged(metric, [sum(map(amount, repeat.completed)) / repeat.duration_s for repeat in served])

    def _attainment(self, band: int | None = None) -> Iterator[Measurement]:
        if self.goals:
            pools = [[meets(self.goals, x) for x in one.exchanges if band in (None, x.band)] for one in self.repeats]
            everything = [is_met for pool in pools for is_met in pool]
            metric = self._metric(ATTAINMENT, "%", Kind.OTHER, band=band, by_goals=True)
            samples = [100 * fmean(pool) for pool in pools if pool]
            yield self._judged(metric, samples, 100 * fmean(everything) if everything else None)

    def _memory(self) -> Iterator[Measurement]:
        if self.watches_memory:
            samples = [repeat.peak_memory_bytes for repeat in self.repeats if repeat.peak_memory_bytes]
            yield self._judged(self._metric("peak_memory", "bytes", Kind.MEMORY), samples)
        if samples := [repeat.peak_gpu_memory_bytes for repeat in self.repeats if repeat.peak_gpu_memory_bytes]:
            yield self._judged(self._metric("peak_gpu_memory", "bytes", Kind.MEMORY), samples)

    def _losses(self) -> list[Measurement]:
        counts, pools = self.outcomes, [repeat.exchanges for repeat in self.repeats]
        # How many an overloaded server turns away is a matter of timing, so that share is judged as noisy.
        shares = [100 * fmean(one.outcome is Outcome.REJECTED for one in pool) for pool in pools]
        losses = [
            Measurement(self._metric("errors"), counts[Outcome.ERROR] + counts[Outcome.TIMED_OUT]),
            Measurement(self._metric("truncated"), counts[Outcome.TRUNCATED]),
            Measurement(self._metric("rejected", "%", Kind.OTHER), fmean(shares or [0]), tuple(shares)),
        ]
        return [self._judged(one.metric, ()) for one in losses] if self.setup_error else losses

    def _explanations(self) -> Iterator[Measurement]:
        """Like phases, these say why a figure moved, and never raise an alarm."""
        for name, figure in SERVER_FIGURES.items():
            samples = [one.server_figures[name] for one in self.repeats if name in one.server_figures]
            samples = self._saturations if name == SATURATION else samples
            if samples:
                value = self.saturation if name == SATURATION else fmean(samples)
                yield Measurement(self._metric(name, figure.unit, Kind.PHASE), value, tuple(samples))

    def _rate(self, name: str, unit: str, *, by_goals: bool = False) -> Metric:
        return self._metric(name, unit, Kind.THROUGHPUT, by_goals=by_goals)

    def _metric(
        self,
        name: str,
        unit: str = "count",
        kind: Kind = Kind.COUNTER,
        *,
        band: int | None = None,
        by_goals: bool = False,
    ) -> Metric:
        """Only the series that depend on the goals name them, so that the others outlive a change of goals."""
        own = {BAND: band, GOALS: by_goals and str(self.goals)}
        params = {**self.params, **{key: value for key, value in own.items() if value}}
        return Metric(
            f"{SUITE}.{name}", params, unit, kind, by_goals or kind is Kind.THROUGHPUT, self.version, SUITE, name
        )

    def _judged(self, metric: Metric, samples: Sequence[float], value: float | None = None) -> Measurement:
        if value is None and samples:
            value = median(samples)
        if self.failure:
            details = None if value is None else {"of_completed": value}
            return Measurement(metric, status=Status.FAILED, reason=self.failure, details=details)
        return Measurement(metric, value, tuple(samples))


def shown_value(measurement: Measurement) -> float | None:
    """For people to read: of a failed cell, what its whole answers gave."""
    return (measurement.details or {}).get("of_completed", measurement.value)


def _pool(repeat: Repeat, name: str, band: int | None) -> Counter[float]:
    if name not in _OF_REQUEST:
        return sum((gaps for top, gaps in repeat.gaps.items() if band in (None, top)), Counter[float]())
    values = (_OF_REQUEST[name](one) for one in repeat.completed if band is None or one.band == band)
    return Counter(value for value in values if value is not None)


def percentile(counts: Counter[float], percent: int) -> float:
    """Interpolated between neighbours, as NumPy does by default."""
    values = sorted(counts)
    ends = list(accumulate(map(counts.__getitem__, values)))
    rank, rest = divmod((ends[-1] - 1) * percent, 100)
    low, high = values[bisect_right(ends, rank)], values[bisect_right(ends, rank + (rest > 0))]
    return low + (high - low) * rest / 100
