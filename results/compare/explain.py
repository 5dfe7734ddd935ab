"""Says where a regression comes from: the phase that grew, what else moved, and how the cost scales."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from longwatch.results.goals import BAND, GOALS
from longwatch.results.records import Kind, Series
from longwatch.results.settings import EXACT_KINDS
from longwatch.results.units import format_change, format_value

# Our own name for each axis comes first, then those of the tools whose results can be imported.
AXES = {
    "context length": ("context_length", "input_tokens", "n_prompt", "n_depth", "input_len", "seq_len", BAND),
    "batch size": ("batch_size", "max_concurrency", "batch"),
}
_EXPLAINING_KINDS = (Kind.PHASE, *EXACT_KINDS)
_PHASE_WORDS = {"kv_write": "KV write", "linear": "linear layers"}


class ServerFigure(NamedTuple):
    """`least` is the smallest change for the worse that is worth a mention. It is negative where more is better."""

    words: str
    unit: str
    least: float


SATURATION = "saturation"
# What a server under load says of itself. Like phases, these explain its other figures and get no verdict.
SERVER_FIGURES = {
    SATURATION: ServerFigure("unserved load", "%", 1),
    "server.cache_hit_rate": ServerFigure("cache hit rate", "%", -5),
    "server.kv_cache_usage": ServerFigure("peak KV use", "%", 10),
    "server.preemptions": ServerFigure("preemptions", "count", 1),
    "server.queue_length": ServerFigure("waiting requests", "count", 0.5),
    "server.queue_time": ServerFigure("time in the queue", "seconds", 0.005),
}
_SERVER_NOISE = 0.2  # of a count or a time


class Move(NamedTuple):
    """A series before and after. `error` is the standard error of the difference, in the series' unit."""

    series: Series
    before: float
    after: float
    regressed: bool = False
    error: float = 0.0

    @property
    def growth(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class Explanation:
    """`phases` has the one that grew most first. `scaling` maps an axis to "grows" or "constant", where that shows.

    `counters` also has the figures of a server that got worse.
    """

    phases: tuple[Move, ...]
    counters: tuple[Move, ...]
    scaling: dict[str, str]
    growth: float = 0.0  # of the series itself, between the two values that are shown beside this

    @property
    def phase(self) -> str | None:
        return phase_name(self.phases[0].series) if self.phases and self.phases[0].growth > 0 else None

    def __str__(self) -> str:
        parts = []
        if self.phase:
            first = self.phases[0]
            amount = format_value(first.growth, first.series.unit)
            parts.append(f"{_PHASE_WORDS.get(self.phase, self.phase)} grew by {amount}{self._share(first)}")
        parts += [
            f"{_title(move.series)} {format_change(move.before, move.after, move.series.unit)}"
            for move in self.counters
        ]
        for trend, words in (("grows", "the extra cost grows with"), ("constant", "the extra cost does not depend on")):
            if axes := [axis for axis, found in self.scaling.items() if found == trend]:
                parts.append(f"{words} {' and '.join(axes)}")
        return "; ".join(parts)

    def _share(self, phase: Move) -> str:
        if self.growth <= 0:
            return ""
        share = phase.growth / self.growth
        # Phases have medians of their own, so one can pass the whole by a little while no other shrinks.
        if share > 1.05:
            return f" (more than the whole growth of {format_value(self.growth, phase.series.unit)})"
        return f" ({min(share, 1):.0%} of the growth)"


def phase_name(series: Series) -> str:
    return series.name.rpartition(".")[2]


def explain(moves: Iterable[Move]) -> dict[int, Explanation]:
    """An explanation for each regressed series of which there is something to say."""
    moves = list(moves)
    regressed = [move for move in moves if move.regressed and move.series.kind not in EXACT_KINDS]
    benchmarks = {move.series.benchmark for move in regressed}
    cells: dict[Hashable, list[Move]] = defaultdict(list)
    curves: dict[Hashable, list[tuple[float, Move]]] = defaultdict(list)
    for move in moves if regressed else ():
        if move.series.kind is Kind.PHASE or (move.series.kind in EXACT_KINDS and _counter_moved(move)):
            cells[_cell_key(move.series)].append(move)
        elif move.series.benchmark in benchmarks:
            for _, key, size in _curves(move.series):
                curves[key].append((size, move))
    explanations = {}
    for move in regressed:
        mates = cells.get(_cell_key(move.series), [])
        phases = [one for one in mates if one.series.kind is Kind.PHASE and _explains(one.series, move.series)]
        counters = tuple(one for one in mates if one.series.kind is not Kind.PHASE or _server_got_worse(one))
        trends = {} if move.series.kind is Kind.THROUGHPUT else _trends(move.series, curves)
        if phases or counters or trends:
            ranked = tuple(sorted(phases, key=lambda one: -one.growth))
            explanations[move.series.id] = Explanation(ranked, counters, trends, move.growth)
    return explanations


def related_series(regressed: Collection[Series], candidates: Iterable[Series]) -> list[Series]:
    """The other series that `explain` would look at: the same cells' phases and counters, and curve neighbours."""
    cells, benchmarks = {_cell_key(one) for one in regressed}, {one.benchmark for one in regressed}
    curves = {key for one in regressed for _, key, _ in _curves(one)}
    found = {
        one
        for one in candidates
        if (one.kind in _EXPLAINING_KINDS and _cell_key(one) in cells)
        or (curves and one.benchmark in benchmarks and any(key in curves for _, key, _ in _curves(one)))
    }
    return sorted(found.difference(regressed), key=lambda one: one.id)


def phases_of(latencies: Iterable[Series], candidates: Iterable[Series]) -> dict[Series, list[Series]]:
    """Of each latency that has any."""
    cells: dict[Hashable, list[Series]] = defaultdict(list)
    for one in candidates:
        if one.kind is Kind.PHASE:
            cells[_cell_key(one)].append(one)
    return {
        latency: phases
        for latency in latencies
        if (phases := [one for one in cells[_cell_key(latency)] if _explains(one, latency)])
    }


def is_server_figure(series: Series) -> bool:
    return series.kind is Kind.PHASE and series.name in SERVER_FIGURES


def _server_got_worse(move: Move) -> bool:
    if not is_server_figure(move.series):
        return False
    figure = SERVER_FIGURES[move.series.name]
    return move.growth / figure.least >= 1 and (figure.unit == "%" or move.growth > _SERVER_NOISE * move.before)


def _title(series: Series) -> str:
    return (
        SERVER_FIGURES[series.name].words
        if is_server_figure(series)
        else series.name.replace("_", " ") or series.benchmark
    )


def _explains(phase: Series, latency: Series) -> bool:
    return phase.name.rpartition(".")[0] == latency.name


def _counter_moved(move: Move) -> bool:
    return abs(move.growth) > (0.01 * abs(move.before) if move.series.kind is Kind.DATA_COUNTER else 0)


def _cell_key(series: Series) -> Hashable:
    params = series.param_set
    if GOALS in series.params or BAND in series.params:
        params = frozenset(pair for pair in params if pair[0] not in (GOALS, BAND))
    return series.suite or series.benchmark, params, series.machine.fingerprint, series.environment


def _curves(series: Series) -> Iterable[tuple[str, Hashable, float]]:
    """For each axis that the series has: its name, what its neighbours along it share, and its place on it."""
    for axis, names in AXES.items():
        for name in names:
            size = series.params.get(name)
            if isinstance(size, int | float) and size > 0:
                others = series.param_set - {(name, repr(size))}
                yield axis, (series.benchmark, series.machine.fingerprint, series.environment, others), size
                break


def _trends(series: Series, curves: dict[Hashable, list[tuple[float, Move]]]) -> dict[str, str]:
    trends = {}
    for axis, key, _ in _curves(series):
        least, small = min(curves[key], key=lambda point: point[0])
        most, large = max(curves[key], key=lambda point: point[0])
        if most == least:
            continue
        # The square root of the span lies halfway between a constant cost and a proportional one.
        halfway, margin = math.sqrt(most / least), 2 * large.error
        if large.regressed and large.growth - large.error > max(small.growth, 0) * min(halfway, 2):
            trends[axis] = "grows"
        elif small.regressed and small.growth / 2 <= large.growth + margin <= small.growth * halfway:
            trends[axis] = "constant"
    return trends
