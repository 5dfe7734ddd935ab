"""People's decisions on alerts, and how they follow an alert when new data moves it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime

from longwatch.results.alerts.shifts import ALIKE, Alert, Shift, State
from longwatch.results.errors import ResultsError
from longwatch.results.records import Triage
from longwatch.results.settings import EXACT_KINDS, category
from longwatch.results.store import Store

MAX_NOTE_LENGTH = 2000


def decide(store: Store, alert: Alert, *, accepted: bool, note: str = "") -> None:
    """Accepts an alert, or reopens it. Decisions are only ever added, and the newest holds."""
    from longwatch.results.store.writer import Writer

    if len(note) > MAX_NOTE_LENGTH:
        raise ResultsError(f"the note has {len(note)} characters; shorten it to {MAX_NOTE_LENGTH}")
    series_ids = frozenset(shift.series.id for shift in alert.shifts)
    last_good = (alert.last_good or alert.commit).hash
    decision = Triage(alert.commit.hash, last_good, series_ids, accepted, note.strip(), datetime.now(UTC))
    Writer(store.database).add_triage(store.project, decision)


def apply_triage(store: Store, shifts: Iterable[Shift]) -> list[Shift]:
    shifts = list(shifts)
    order = store.commit_position
    of_series, at_commit = defaultdict(list), defaultdict(list)
    for index, shift in enumerate(shifts):
        of_series[shift.series.id].append(index)
        at_commit[shift.blamed.hash].append(index)
    decisions: dict[int, Triage] = {}
    for decision in store.triage():
        if decision.commit not in order or decision.last_good not in order:
            continue
        bad, good = order[decision.commit], order[decision.last_good]
        for series_id in decision.series_ids:
            # Measuring the commits in a gap, or more points after it, can move a step. Only the nearest is the same.
            places = {index: order[shifts[index].commit.hash] for index in of_series[series_id]}
            near = [
                (abs(place - bad), index)
                for index, place in places.items()
                if is_within(place, good, bad, position_tolerance(shifts[index])) or place == bad
            ]
            if near:
                decisions[min(near)[1]] = decision
        if decision.accepted:
            for index in _not_covered(decision, {index: shifts[index] for index in at_commit[decision.commit]}):
                shifts[index] = replace(shifts[index], cause=None)
                at_commit[decision.commit].remove(index)
                at_commit[shifts[index].commit.hash].append(index)
        # More series of a sort that was already seen are the same regression. Another sort is news.
        seen = {category(store.series[one]) for one in decision.series_ids if one in store.series}
        decisions |= {index: decision for index in at_commit[decision.commit] if shifts[index].category in seen}
    for index, decision in decisions.items():
        is_accepted = decision.accepted and shifts[index].state is not State.FIXED
        shifts[index] = replace(
            shifts[index], state=State.ACCEPTED if is_accepted else shifts[index].state, note=decision.note
        )
    return shifts


def _not_covered(decision: Triage, shifts: Mapping[int, Shift]) -> list[int]:
    """Those that joined the alert from a later commit, and are much larger than anything that was accepted."""
    largest = max((one.size for one in shifts.values() if one.series.id in decision.series_ids), default=math.inf)
    return [index for index, one in shifts.items() if one.cause and one.size > ALIKE * largest]


def is_within(place: int, good: int, bad: int, tolerance: int = 0) -> bool:
    return good - tolerance < place <= bad + tolerance


def position_tolerance(shift: Shift) -> int:
    """Measured commits by which the detector may move a step as it learns more. Exact findings stay put."""
    if shift.after is None or shift.series.kind in EXACT_KINDS:
        return 0
    return 10 if shift.drift_end else 2
