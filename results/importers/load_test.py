"""Another tool's load test, under the names, parameters and rules of `longwatch load`."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from hashlib import sha256
from typing import Any

from longwatch.results.goals import Goals
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_stored_object, as_type, get_number, wrong
from longwatch.results.importers.meaning import meaning_of
from longwatch.results.records import Kind, Measurement, Metric, Params, Status, canonical_json
from longwatch.results.spelling import to_base_unit

SUITE = "endpoint"
TTFT, ITL, TPOT, E2E = "time_to_first_token", "inter_token_time", "time_per_output_token", "end_to_end_time"
REQUESTS, OUTPUT, TOTAL = "request_throughput", "output_throughput", "total_token_throughput"
STATISTICS = ("mean", "p50", "p90", "p95", "p99")


@dataclass(frozen=True, kw_only=True)
class LoadTest:
    """One cell. A figure or a parameter that the file lacks is None."""

    tool: str
    params: Params
    latencies: Mapping[str, Mapping[str, float | None]]  # in seconds, by name and statistic
    throughputs: Mapping[str, float | None]
    num_completed: float
    num_lost: float | None = None
    problem: str = ""  # the first error
    interruption: str = ""  # why the figures do not count, though no request failed
    goals_ms: Mapping[str, Any] = field(default_factory=dict)  # by vLLM's names
    goodput: float | None = None
    attainment: float | None = None  # the share of all requests that met the goals
    version: str = ""

    def piece(
        self,
        context: Context,
        identity: Any,
        date: datetime | None = None,
        commit: str = "",
        hardware: Params | None = None,
        packages: Mapping[str, str] | None = None,
    ) -> Piece:
        """`identity` tells this run from others of its commit."""
        run = context.run(
            self.tool,
            context.commit(context.options.commit or commit, date),
            context.machine("", hardware),
            identity,
            started_at=date,
            packages={name: version for name, version in (packages or {}).items() if version},
        )
        return run, list(self._measurements(context))

    def stored_params(self, context: Context) -> Params:
        """Tools differ a little in what they time, so each has series of its own."""
        params = {name: _whole(value) for name, value in self.params.items() if value not in (None, "")}
        return context.params({"tool": self.tool, **params})

    @property
    def _failure(self) -> str:
        """Requests that were lost would leave the others looking faster."""
        if self.num_lost:
            count = f"{self.num_lost:,.0f} of {self.num_lost + self.num_completed:,.0f} requests failed"
            return ": ".join(filter(None, [count, self.problem.strip().rpartition("\n")[2][:500]]))
        return self.interruption or ("" if self.num_completed else "no request was completed")

    def _measurements(self, context: Context) -> Iterator[Measurement]:
        params = self.stored_params(context)
        for name, by_statistic in self.latencies.items():
            for statistic, value in by_statistic.items():
                # Without streaming or a second token, the tools write a zero.
                if value:
                    yield self._judged(metric(f"{name}_{statistic}", params, "seconds"), value)
        for name, value in self.throughputs.items():
            if value is not None or self._failure:
                yield self._judged(metric(name, params, "requests/s" if name == REQUESTS else "tokens/s"), value)
        params_with_goals = {**params, "goals": goals} if (goals := _goals_text(self.goals_ms)) else params
        if self.goodput is not None:
            yield self._judged(metric("request_goodput", params_with_goals, "requests/s"), self.goodput)
        if self.attainment is not None:
            attainment = replace(metric("goal_attainment", params_with_goals, "%"), higher_is_better=True)
            yield Measurement(attainment, 100 * self.attainment)
        if self.num_lost is not None:
            yield Measurement(replace(metric("errors", params, "count"), kind=Kind.COUNTER), self.num_lost)

    def _judged(self, one: Metric, value: float | None) -> Measurement:
        one = replace(one, version=self.version)
        if not self._failure:
            return Measurement(one, value)
        details = {"of_completed": value} if value and math.isfinite(value) else None
        return Measurement(one, None, (), Status.FAILED, self._failure, details)


def metric(name: str, params: Params, unit: str) -> Metric:
    return Metric(f"{SUITE}.{name}", params, unit, *meaning_of(unit), suite=SUITE, name=name)


def summary(fields: Fields, unit: str, **keys: str) -> dict[str, float | None]:
    """A latency's statistics in seconds. `keys` has the tool's name for each one that it does not call as we do."""
    base, multiplier, divisor = to_base_unit(unit)
    if base != "seconds":
        raise wrong("unit", "a unit of time", unit)
    values = {name: get_number(fields, keys.get(name, name)) for name in STATISTICS}
    return {name: value and value * multiplier / divisor for name, value in values.items()}


def traffic(rate: float | None, concurrency: float | None) -> Params:
    """Arrivals at a rate, clients that each wait for an answer, or everything at once."""
    if rate is not None and math.isfinite(rate):
        # A sweep works its rates out, to all their digits.
        return {"request_rate": float(f"{rate:.6g}"), "max_concurrency": concurrency}
    return {"concurrency": concurrency} if concurrency else {"request_rate": "inf"}


def api(route: object) -> object:
    """Our word for it, from a path or from a tool's own word."""
    return "chat" if "chat" in str(route) else "completions" if "completion" in str(route) else route


def settings(fields: Fields, without: Collection[str] = (), prefix: str = "") -> dict[str, Any]:
    """Those that are in use, as parameters. A nested one becomes a digest, since it may be long or private."""
    found = {}
    for name, given in as_stored_object(fields, "settings").items():
        if name not in without and (value := _in_use(given)):
            is_nested = isinstance(value, dict | list)
            found[f"{prefix}{name}"] = sha256(canonical_json(value).encode()).hexdigest()[:8] if is_nested else value
    return found


def measured_size(name: str, value: float | None, context: Context) -> Params:
    """For a setting that a file shows only by its effect: the nearest power of two, which noise seldom changes."""
    if name in context.options.params or not (value and 0 < value < 2**62):
        return {}
    return {f"{name}_near": 2 ** max(round(math.log2(value)), 0)}


def _in_use(value: Any) -> Any:
    """Without what is empty, so that a version which adds an option keeps its series."""
    if isinstance(value, dict):
        return {name: kept for name, one in value.items() if (kept := _in_use(one))}
    return list(map(_in_use, value)) if isinstance(value, list) else _whole(value)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _goals_text(goals_ms: Mapping[str, Any]) -> str:
    return str(Goals({name: as_type(limit, name, float) for name, limit in goals_ms.items() if limit}))
