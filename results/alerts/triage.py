"""People's decisions on alerts. One covers the commit, kinds and size that the person saw, and nothing else."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from longwatch.results.alerts.coverage import Coverage, as_seen, has_grown
from longwatch.results.alerts.shifts import Alert, Shift, State
from longwatch.results.errors import ResultsError
from longwatch.results.records import Triage
from longwatch.results.store import Store

MAX_NOTE_LENGTH = 2000


def decide(store: Store, alert: Alert, *, accepted: bool, note: str = "", kinds: Collection[str] = ()) -> Triage:
    """Accepts or reopens those kinds of an alert, or all. Decisions are only ever added, and the newest holds."""
    from longwatch.results.store.writer import Writer

    if len(note) > MAX_NOTE_LENGTH:
        raise ResultsError(f"the note has {len(note)} characters; shorten it to {MAX_NOTE_LENGTH}")
    known = alert.by_kind
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ResultsError(
            f"the alert at {alert.commit.short} has no kind {unknown[0]!r}; its kinds are {', '.join(known)}"
        )
    sizes = as_seen([shift for kind, shifts in known.items() if not kinds or kind in kinds for shift in shifts])
    ids, last_good = frozenset(seen.series_id for seen in sizes), (alert.last_good or alert.commit).hash
    decision = Triage(alert.commit.hash, last_good, ids, accepted, note.strip(), datetime.now(UTC), sizes)
    Writer(store.database).add_triage(store.project, decision)
    return decision


def is_as_listed(alert: Alert, listed: Mapping[str, Sequence[float]]) -> bool:
    """Whether each kind still has at most the number of series, and the largest size, that a page showed."""
    kinds = alert.by_kind
    return all(
        kind in kinds
        and len(kinds[kind]) <= count
        and not any(shift.after is not None and has_grown(shift, size) for shift in kinds[kind])
        for kind, (count, size) in listed.items()
    )


def apply_triage(store: Store, shifts: Iterable[Shift]) -> list[Shift]:
    found = list(shifts)
    coverage, decided = Coverage(store, found), list(found)
    for decision in store.triage():
        for index, (seen, is_larger) in coverage.matches(decision).items():
            shift, undecided = decided[index], found[index].state
            if decision.accepted and is_larger and shift.cause and seen.series_id != shift.series.id:
                # It joined from a later commit, and is too large to have the same cause.
                found[index] = decided[index] = replace(found[index], cause=None)
                continue
            shift = replace(shift, note=decision.note, decisions=(*shift.decisions, decision))
            if not decision.accepted or undecided.is_gone:
                shift = replace(shift, state=undecided, outgrown=None)
            elif not is_larger:
                shift = replace(shift, state=State.ACCEPTED, outgrown=None)
            elif shift.state is not State.ACCEPTED:
                shift = replace(shift, outgrown=seen)
            decided[index] = shift
    return decided
