"""Narrows a change on a branch's line down to the commits of merged branches that can have caused it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, pairwise
from operator import and_
from statistics import median

from longwatch.results.alerts.findings import MAX_REASON, POINTS_TO_CONFIRM, Findings, Outage, Step
from longwatch.results.history.ancestry import BranchGraph
from longwatch.results.records import Point, Series, Status
from longwatch.results.settings import EXACT_KINDS, NOISY_KINDS
from longwatch.results.store import Store

_WINDOW = 3  # Points on each side of a fork that stand for the level there.
_POINTS_FOR_NOISE = 60
_SIGMAS_TO_CHOOSE = 3
_SIGMAS_TO_CHANGE = 5
_MAX_UNDECIDED = 4
_ROUNDING = 1e-9


def narrow_findings(
    store: Store, series: Series, points: Sequence[Point], found: Findings, smallest: float
) -> Findings:
    """Moves and splits what was found in a series' `points`, and adds what was merged after the last of them.

    A change must exceed the fraction `smallest`.
    """
    graph = store.graph
    last = next((point for point in reversed(points) if point.quiet_value is not None), None)
    if last is None or not graph.merged:
        return found
    after = -1 if found.steps or found.outages else graph.places[last.commit.hash]
    hashes = graph.merged[bisect_right(graph.merged, after, key=graph.places.__getitem__) :]
    if not (merged := store.merged_points(series.id, hashes) if hashes else []):
        return found
    steps = found.steps
    if after >= 0:  # With nothing to narrow, only the points around the forks matter.
        shared = reduce(and_, (graph.ancestors[one.commit.hash] for one in merged))
        fork = bisect_left(points, True, key=lambda one: not shared & graph.bit(one.commit.hash))
        points = points[max(min(fork, len(points) - points[::-1].index(last)) - _POINTS_FOR_NOISE, 0) :]
    if series.kind in EXACT_KINDS or series.kind in NOISY_KINDS:
        line, others = (
            {one.commit.hash: one.quiet_value for one in some if one.quiet_value is not None}
            for some in (points, merged)
        )
        sudden = [one for one in steps if not one.drift_end]
        parts = _narrow(graph, line, others, sudden, smallest, series.kind in EXACT_KINDS)
        steps = [part for one in steps for part in ([one] if one.drift_end else parts.pop(0))] + parts[-1]
    return Findings(steps, _narrow_outages(graph, points, merged, found.outages))


def _narrow_outages(
    graph: BranchGraph, points: Sequence[Point], merged: Sequence[Point], outages: list[Outage]
) -> list[Outage]:
    """A failure is a step from 0 to 1."""
    reasons = {one.commit.hash: one.reason[:MAX_REASON] for one in (*points, *merged) if one.status is Status.FAILED}
    if not reasons:
        return outages
    line, others = (
        {one.commit.hash: float(one.value is None) for one in some if one.status is not Status.SKIPPED}
        for some in (points, merged)
    )
    steps = [Step(new, old, line[old], line[new]) for old, new in pairwise(line) if line[old] != line[new]]
    *parts, unseen = _narrow(graph, line, others, steps, 0, True)
    fixes = {one.commit: one.fixed_in for one in outages}
    return [one for one in outages if one.last_good is None] + [
        Outage(part.commit, part.last_before, reasons[part.commit], fixes.get(commit), part.suspects)
        for commit, some in [*zip((one.commit for one in steps), parts, strict=True), ("", unseen)]
        for part in some
        if part.after > part.before and part.commit in reasons
    ]


def _narrow(
    graph: BranchGraph,
    line: Mapping[str, float],
    merged: Mapping[str, float],
    steps: Sequence[Step],
    smallest: float,
    is_exact: bool,
) -> list[list[Step]]:
    """For each step, the steps that it is made of. A last list has those that the line has yet to show."""
    # Two slowdowns may multiply or add up. The values decide.
    lowest = min(*line.values(), *merged.values(), *(min(one.before, one.after) for one in steps), 1)
    searches = []
    for scale, unscale in [(math.log, math.exp)] * (lowest > 0) + [(float, float)]:
        searches.append(_Search(graph, line, merged, steps, smallest, is_exact, scale, unscale))
        if not searches[-1].num_surprises:
            break
    return min(searches, key=lambda one: one.num_surprises).steps()


@dataclass
class _Cause:
    """Somewhere in `suspects`, a set of the graph's commits. `origin` is the index of the line's step that holds it."""

    origin: int
    suspects: int
    effect: float
    shown_by: list[str] = field(default_factory=list)


class _Search:
    """A merged commit differs from its newest measured ancestor on the line by the causes that it holds."""

    def __init__(
        self,
        graph: BranchGraph,
        line: Mapping[str, float],
        merged: Mapping[str, float],
        steps: Sequence[Step],
        smallest: float,
        is_exact: bool,
        scale: Callable[[float], float],
        unscale: Callable[[float], float],
    ) -> None:
        self._graph, self._steps, self._scale, self._unscale, self._smallest = graph, steps, scale, unscale, smallest
        self._is_exact = is_exact
        self._causes = [
            _Cause(index, graph.between(one.last_before, one.commit), scale(one.after) - scale(one.before))
            for index, one in enumerate(steps)
        ]
        # The detector passes over odd points between a step's two ends.
        odd = sum(graph.between(one.last_before, one.commit) & ~graph.bit(one.commit) for one in steps)
        self._line = [one for one in line if not odd & graph.bit(one)]
        self._values = {one: scale(value) for one, value in (*line.items(), *merged.items())}
        starts = {one.commit for one in steps}
        self._bounds = [0, *(index for index, one in enumerate(self._line) if one in starts), len(self._line)]
        moves = [abs(self._values[new] - self._values[old]) for old, new in pairwise(self._line) if new not in starts]
        self._sigma = 1.05 * median(moves) if moves and not is_exact else 0.0
        self._explained = graph.ancestors[self._line[-1]]
        self.num_surprises = 0
        # Newest first: what a branch broke and mended again is then cleared before it can be blamed.
        waiting = list(merged)[::-1]
        for is_last in (False, True):
            while len(left := [one for one in waiting if not self._judge(one, is_last)]) < len(waiting):
                waiting = left
        self.num_surprises += len(waiting)

    def steps(self) -> list[list[Step]]:
        graph, last = self._graph, self._line[-1]
        level = self._unscale(self._level(len(self._line) - 1))
        found: list[list[Step]] = []
        for origin, whole in enumerate([*self._steps, Step(last, last, level, level, suspected=True)]):
            causes = sorted((one for one in self._causes if one.origin == origin), key=lambda one: one.suspects)
            parts, before, is_on_line = [], whole.before, origin < len(self._steps)
            for cause in causes:
                commit = self._first_bad(cause, causes, whole)
                after = self._unscale(self._scale(before) + cause.effect)
                # Merged commits count towards confirming a step that too few points of the line show.
                is_new = not is_on_line or whole.commit in self._line[1 - POINTS_TO_CONFIRM :]
                is_proven = self._is_exact or (is_new and len(cause.shown_by) + is_on_line >= POINTS_TO_CONFIRM)
                part = whole._replace(
                    commit=commit,
                    last_before=whole.last_before if commit == whole.commit else self._last_good(commit, cause),
                    before=before,
                    after=whole.after if is_on_line and cause is causes[-1] else after,
                    suspected=whole.suspected and not is_proven,
                    suspects=[one.hash for one in graph.members(cause.suspects)],
                )
                parts.append(part)
                before = part.after
            found.append(parts)
        return found

    def _last_good(self, commit: str, cause: _Cause) -> str:
        ancestors = self._graph.ancestors
        earlier = (one for one in self._values if not ancestors[one] & (~ancestors[commit] | cause.suspects))
        return max(earlier, key=lambda one: ancestors[one].bit_count())

    def _first_bad(self, cause: _Cause, together: Sequence[_Cause], whole: Step) -> str:
        """The first measured commit that shows it, and if possible nothing else."""
        graph, is_on_line = self._graph, cause.origin < len(self._steps)
        within = [one for one in cause.shown_by if not is_on_line or graph.ancestors[whole.commit] & graph.bit(one)]
        return min(
            within or [whole.commit],
            key=lambda one: (sum(one in other.shown_by for other in together), graph.bit(one)),
        )

    def _level(self, index: int) -> float:
        stretch = bisect_right(self._bounds, index)
        reach = _WINDOW if self._sigma else 0
        first, stop = max(self._bounds[stretch - 1], index - reach), min(self._bounds[stretch], index + reach + 1)
        return median(self._values[one] for one in self._line[first:stop])

    def _judge(self, commit: str, is_last: bool) -> bool:
        """Learns what it can from one commit. False if that is nothing yet."""
        graph = self._graph
        held = graph.ancestors[commit]
        fork = bisect_left(self._line, True, key=lambda one: not held & graph.bit(one)) - 1
        if fork < 0:
            return True
        new, level = graph.between(self._line[fork], commit), self._level(fork)
        near = [one for one in self._causes if one.suspects & new]
        certain, undecided = ([one for one in near if bool(one.suspects & ~held) is flag] for flag in (False, True))
        if len(undecided) > _MAX_UNDECIDED:
            return False
        excess = self._values[commit] - level - sum(one.effect for one in certain)
        least = self._scale(self._unscale(level) * (1 + self._smallest)) - level
        tolerance = max(_SIGMAS_TO_CHANGE * self._sigma, abs(least), _ROUNDING * max(abs(level), 1e-3))
        errors = [(abs(excess - sum(one.effect for one in some)), some) for some in _subsets(undecided)]
        error = min(error for error, _ in errors)
        if error > tolerance:
            # Beyond all that the undecided causes can explain, the rest is new, whichever of them it holds.
            rests = [excess - sum(one.effect for one in some) for _, some in errors]
            if is_last and min(rests) * max(rests) > 0:
                excess, undecided = min(rests, key=abs), []
            if not self._add_cause(commit, excess, undecided, tolerance):
                return False
            self.num_surprises += 1
        else:
            likely = [
                some for other, some in errors if other <= error + max(_SIGMAS_TO_CHOOSE * self._sigma, tolerance / 1e3)
            ]
            for cause in undecided:
                if len(answers := {cause in some for some in likely}) == 1:
                    cause.suspects &= held if answers.pop() else ~held
            if len(likely) > 1:
                return False
        for cause in self._causes:
            if not cause.suspects & ~held and cause.suspects & new:
                cause.shown_by.append(commit)
        self._explained |= held
        return True

    def _add_cause(self, commit: str, excess: float, undecided: Sequence[_Cause], tolerance: float) -> bool:
        """For a commit that the known causes do not explain. False if it may be a change that did not last."""
        held = self._graph.ancestors[commit]
        if not undecided and not self._explained & self._graph.bit(commit):
            self._causes.append(_Cause(len(self._steps), held & ~self._explained, excess))
            return True
        if len(undecided) != 1 or not (cause := undecided[0]).suspects & self._graph.bit(commit):
            return False
        if excess / cause.effect < 0:
            cause.suspects &= ~held
            return True
        if abs(cause.effect) - abs(excess) > tolerance:
            self._causes.append(_Cause(cause.origin, cause.suspects & ~held, cause.effect - excess, [*cause.shown_by]))
            cause.effect = excess
        cause.suspects &= held
        return True


def _subsets(causes: Sequence[_Cause]) -> Iterable[tuple[_Cause, ...]]:
    return (some for size in range(len(causes) + 1) for some in combinations(causes, size))
