"""Finds, among today's shifts, those that a person saw: in a decision, or in a message to the webhook."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from longwatch.results.alerts.shifts import ALIKE, Shift, size_of
from longwatch.results.records import Seen, Triage
from longwatch.results.settings import EXACT_KINDS
from longwatch.results.store import Store
from longwatch.results.store.database import id_list

_JOINING_FACTOR = 1.25  # Other cells and machines show one regression in somewhat different sizes.


class Match(NamedTuple):
    """`seen` is the shift as it was or, for one that joined the alert later, the largest of its kind."""

    seen: Seen
    has_grown: bool


def as_seen(shifts: Sequence[Shift]) -> tuple[Seen, ...]:
    live = [shift for shift in shifts if not shift.state.is_gone] or shifts
    return tuple(Seen(one.series.id, one.category, one.before, one.after, one.budget) for one in live)


def has_grown(shift: Shift, size: float) -> bool:
    """By more than a new estimate of the same regression would."""
    return shift.size > size + math.log1p(shift.tolerance) * max(1, min(size, shift.size)) + 1e-12


def position_tolerance(shift: Shift) -> int:
    """Measured commits by which the detector may move a step as it learns more. Exact findings stay put."""
    if shift.after is None or shift.series.kind in EXACT_KINDS:
        return 0
    return 10 if shift.drift_end else 2


class Coverage:
    def __init__(self, store: Store, shifts: Sequence[Shift]) -> None:
        """The caller may replace one of `shifts` by the same without its `cause`."""
        self._store, self._shifts = store, shifts
        self._of_series: dict[int, list[int]] = defaultdict(list)
        self._at_commit: dict[str, list[int]] = defaultdict(list)
        for index, shift in enumerate(shifts):
            self._of_series[shift.series.id].append(index)
            for commit in {shift.commit.hash, shift.blamed.hash}:
                self._at_commit[commit].append(index)

    def matches(self, record: Triage) -> dict[int, Match]:
        """By index in the shifts."""
        shifts = self._shifts
        same = self._recalled(record) if record.sizes is None else self._followed(record, record.sizes)
        matches = {index: Match(seen, has_grown(shifts[index], _size(seen))) for index, seen in same.items()}
        sizes = sorted(record.sizes or same.values(), key=_size)
        largest = {_sort(seen): seen for seen in sizes}
        # More series of a kind that was seen are the same regression, at the commit to which it has moved.
        inside = [index for index in matches if self._distance(record, shifts[index]) == 0]
        known = {(seen.series_id, _sort(seen)) for seen in sizes}
        factor = ALIKE if record.sizes is None else _JOINING_FACTOR
        for commit in {record.commit, *(shifts[index].blamed.hash for index in inside or matches)}:
            for index in self._at_commit[commit]:
                shift, sort = shifts[index], _sort(shifts[index])
                if shift.blamed.hash == commit and sort in largest and (shift.series.id, sort) not in known:
                    matches[index] = Match(largest[sort], has_grown(shift, factor * _size(largest[sort])))
        return matches

    def _followed(self, record: Triage, sizes: Iterable[Seen]) -> dict[int, Seen]:
        """Each series that was seen stands for one shift: the nearest, and of those the most alike in size."""
        same = {}
        for seen in sizes:
            near = [
                (distance, 0 if seen.after is None else abs(self._shifts[index].size - _size(seen)), index)
                for index, distance in self._near(record, seen.series_id)
                if _sort(self._shifts[index]) == _sort(seen)
            ]
            if near:
                same[min(near)[-1]] = seen
        return same

    def _near(self, record: Triage, series_id: int) -> Iterable[tuple[int, float]]:
        """Measuring the commits in a gap moves a step into it, and more points after it can move it a little."""
        for index in self._of_series[series_id]:
            if (distance := self._distance(record, self._shifts[index])) <= position_tolerance(self._shifts[index]):
                yield index, distance

    def _distance(self, record: Triage, shift: Shift) -> float:
        """In measured commits, from the gap that the record names. A commit beside it in the graph is never near."""
        graph, bad, good, here = self._store.graph, record.commit, record.last_good, shift.commit.hash
        if bad in (here, shift.blamed.hash):
            return 0
        if bad not in graph.ancestors or good not in graph.ancestors:
            return math.inf
        if graph.between(good, bad) & graph.bit(here):
            return 0
        if not graph.between(good, here):
            return (graph.between(here, good) & self._measured).bit_count() + 1
        if graph.between(here, bad):
            return math.inf
        if shift.last_good and graph.between(shift.last_good.hash, bad):
            return 0  # Its own gap, such as a merge's, holds that commit.
        return (graph.between(bad, here) & self._measured).bit_count()

    def _recalled(self, record: Triage) -> dict[int, Seen]:
        """Format 0001 kept no sizes, so they come from the runs that were stored at the time."""
        store, shifts, order = self._store, self._shifts, self._store.commit_position
        near = {
            one: [index for index, _ in sorted(self._near(record, one), key=lambda pair: (pair[1], -pair[0]))]
            for one in record.series_ids
            if one in self._of_series
        }
        commits = {record.commit, *(shifts[index].commit.hash for indices in near.values() for index in indices)}
        runs = {run: one for one in commits for run in store.run_ids.get(one, ())}
        earlier = {run: one for run, one in runs.items() if self._stored_at[run] <= record.created_at.timestamp()}
        # A merge stores imported runs anew, and then only their commits tell which were there.
        if is_merged := record.commit not in earlier.values():
            earlier = {run: one for run, one in runs.items() if order[one] <= order.get(record.commit, -1)}
        values = defaultdict(list)
        for one, run, value in store.values(run_ids=earlier, series_ids=[one for one in near if near[one]]):
            values[one, earlier[run]].append(value)
        same = {}
        for one, indices in near.items():
            for index in indices:
                shift, first = shifts[index], shifts[indices[0]]
                # The detector of the time told two steps in a row as one, at the larger.
                is_part = shift.confidence is not None and position_tolerance(shift) == 2
                is_part &= abs(order[shift.commit.hash] - order[first.commit.hash]) <= 2
                was_there = values[one, shift.commit.hash] or (is_merged and shift.size <= first.size)
                if shift.budget is None and (shift is first or (is_part and was_there)):
                    then = values[one, shift.commit.hash] or values[one, record.commit]
                    same[index] = _as_it_was(shift, then if shift is first else ())
        return same

    @cached_property
    def _measured(self) -> int:
        return sum(map(self._store.graph.bit, self._store.run_ids))

    @cached_property
    def _stored_at(self) -> dict[int, float]:
        sql = f"SELECT id, COALESCE(started_at, updated_at) FROM runs WHERE id IN {id_list(self._store.run_machines)}"
        return dict(self._store.database.query(sql))


def _as_it_was(shift: Shift, values: Sequence[float]) -> Seen:
    """As it is today, unless the values of the time show far less."""
    if values and shift.after is not None and not shift.drift_end:
        level = max(values, key=lambda value: size_of(shift.before, value))
        if has_grown(shift, ALIKE * size_of(shift.before, level)):
            shift = replace(shift, after=level)
    return as_seen([shift])[0]


def _size(seen: Seen) -> float:
    return size_of(seen.before, seen.after)


def _sort(one: Seen | Shift) -> tuple[str, bool]:
    """A broken budget is news to someone who saw only a step."""
    return one.category, one.budget is not None
