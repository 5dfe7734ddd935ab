"""The records of an alert, and how one series' findings become its shifts."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from longwatch.results.alerts.costs import costs_today
from longwatch.results.alerts.findings import Findings
from longwatch.results.compare.estimate import relative_change
from longwatch.results.goals import executed_cell
from longwatch.results.hotspots import Hotspots
from longwatch.results.proof import Proof
from longwatch.results.records import Commit, Machine, Seen, Series, Triage, ratio_of
from longwatch.results.scores import is_within_error_bars
from longwatch.results.settings import EXACT_KINDS, Rule, category, describe_breach
from longwatch.results.store import Store
from longwatch.results.units import format_ratio
from longwatch.results.wording import probe_change

ALIKE = 2  # Two series show the same change if its sizes in them are within this factor.


class State(StrEnum):
    """The most urgent first."""

    CONFIRMED = "confirmed"
    SUSPECTED = "suspected"
    ACCEPTED = "accepted"
    ENDED = "ended"
    REFUTED = "refuted"
    FIXED = "fixed"

    @property
    def is_open(self) -> bool:
        return self in (State.CONFIRMED, State.SUSPECTED)

    @property
    def is_gone(self) -> bool:
        """There is nothing to decide or to send."""
        return self in (State.REFUTED, State.FIXED)

    @property
    def rank(self) -> int:
        return list(State).index(self)


def ratio_or_none(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else ratio_of(before, after)


def size_of(before: float | None, after: float | None) -> float:
    return math.inf if before is None or after is None else abs(relative_change(before, after))


@dataclass(frozen=True)
class Shift:
    """One series got worse at one commit. A failure has a `reason`, and no values.

    `after` is today's level, leaving out what later regressions added.
    `confidence` is None where the history is too short to give one. A slow drift has a `drift_end`. `cause` is
    an earlier commit, which this series lacks, where other hardware or another cell showed the same change.
    """

    series: Series
    commit: Commit
    last_good: Commit | None
    state: State
    before: float | None = None
    after: float | None = None
    confidence: float | None = None
    drift_end: Commit | None = None
    fixed_in: Commit | None = None
    reason: str = ""
    note: str = ""
    cause: Commit | None = None
    budget: float | None = None  # The limit that the series crossed at `commit`, and that `after` is past today.
    caveat: str = ""  # Why its history cannot confirm it, however many points show it.
    first_after: float | None = None  # The level right after `commit`, if it has been partly repaired since.
    last_measured: Commit | None = None  # Of one that has ended.
    decisions: tuple[Triage, ...] = ()
    outgrown: Seen | None = None  # What was accepted, if it has grown past that.
    tolerance: float = 0.1  # Less growth is no news.
    proof: Proof | None = None

    @property
    def is_proven(self) -> bool:
        return self.proof is not None and self.proof.confirms

    @property
    def blamed(self) -> Commit:
        return self.cause or self.commit

    @property
    def breach(self) -> str:
        if self.budget is None or self.after is None:
            return ""
        return describe_breach(self.after, self.budget, self.series.unit)

    @property
    def category(self) -> str:
        return "failure" if self.after is None else category(self.series)

    @property
    def ratio(self) -> float | None:
        return ratio_or_none(self.before, self.after)

    @property
    def size(self) -> float:
        """For ranking: a halved rate equals a doubled time, and a failure outranks both."""
        return size_of(self.before, self.after)

    @property
    def step_after(self) -> float | None:
        return self.after if self.first_after is None else self.first_after

    @property
    def step_size(self) -> float:
        """At its commit, whatever happened later."""
        return size_of(self.before, self.step_after)

    @property
    def past(self) -> list[str]:
        """What has become of it, in a few words each."""
        words = []
        if self.first_after is not None:
            words.append(f"partly repaired, was {format_ratio(ratio_or_none(self.before, self.first_after))}")
        if seen := self.outgrown:
            words.append(f"larger than the accepted {format_ratio(ratio_or_none(seen.before, seen.after))}")
        return words + ([f"last measured at {self.last_measured.short}"] if self.last_measured else [])


@dataclass(frozen=True)
class Alert:
    """The series that got worse at one commit, worst first. The cause is that commit or one of `unmeasured`."""

    commit: Commit
    last_good: Commit | None
    unmeasured: tuple[Commit, ...]
    shifts: tuple[Shift, ...]
    package_changes: tuple[str, ...] = ()

    @property
    def state(self) -> State:
        return self.shifts[0].state

    @property
    def measured_again(self) -> Shift | None:
        """The shift whose proof speaks for the alert. One cell's refutation does not, while others are open."""
        shifts = [one for one in self.shifts if one.proof and one.state is self.state]
        return max(shifts, key=lambda one: (one.is_proven, bool(one.proof and one.proof.hotspots)), default=None)

    @property
    def hotspots(self) -> Hotspots | None:
        return shift.proof.hotspots if (shift := self.measured_again) and shift.proof else None

    @property
    def note(self) -> str:
        return next((shift.note for shift in self.shifts if shift.note), "")

    @property
    def decisions(self) -> list[Triage]:
        """Oldest first."""
        distinct = {id(one): one for shift in self.shifts for one in shift.decisions}
        return sorted(distinct.values(), key=lambda one: one.created_at)

    @property
    def last_measured(self) -> Commit | None:
        return self.shifts[0].last_measured

    @property
    def by_kind(self) -> dict[str, list[Shift]]:
        """What a decision can be about: the shifts that are not gone, if there are any."""
        kinds: dict[str, list[Shift]] = {}
        for shift in [one for one in self.shifts if not one.state.is_gone] or self.shifts:
            kinds.setdefault(shift.category, []).append(shift)
        return kinds

    @property
    def never_good(self) -> str:
        """Why there is no `last_good`."""
        return "It has never been within its budget." if self.shifts[0].breach else "It has never succeeded."

    @property
    def distinct_shifts(self) -> list[Shift]:
        """With one failure a cell: a crash fails all its metrics for one reason."""
        kept: dict[Hashable, Shift] = {}
        for shift in self.shifts:
            series = shift.series
            failure = (executed_cell(series), series.machine, series.environment, shift.reason, shift.state)
            kept.setdefault(failure if shift.after is None else series.id, shift)
        return list(kept.values())

    @property
    def categories(self) -> list[str]:
        """Of what is still open, if anything is."""
        shifts = [shift for shift in self.shifts if shift.state.is_open] or self.shifts
        return list(dict.fromkeys(shift.category for shift in shifts))


@dataclass(frozen=True)
class MachineChange:
    """Times that moved together with the probe, for which no commit is blamed. `ratio` is the probe's."""

    machine: Machine
    commit: Commit
    ratio: float
    shifts: tuple[Shift, ...]

    def __str__(self) -> str:
        count = len(self.shifts)
        return (
            f"The machine changed: from the run of {self.commit.short} on, "
            f"{probe_change(self.machine.name, self.ratio)}. That explains {count:,} slower series, which "
            f"raise{'s' * (count == 1)} no alert. Any alert at that commit is about what the machine does not explain."
        )


def shifts_of(store: Store, series: Series, findings: Findings, rule: Rule) -> Iterator[Shift]:
    commits = store.ancestry.commits
    for cost in costs_today(findings.steps, rule, series.kind in EXACT_KINDS):
        step = cost.step
        is_chance = is_within_error_bars(series, step.before, step.after)
        if abs(step.after - step.before) >= rule.floor and not is_chance:
            state = _state(cost.fixed_in, step.proof, is_suspected=step.suspected or bool(step.caveat))
            yield Shift(
                *(series, commits[step.commit], commits[step.last_before], state, step.before, cost.after),
                confidence=None if step.proof else step.confidence,
                drift_end=commits.get(step.drift_end or ""),
                fixed_in=commits.get(cost.fixed_in or ""),
                caveat=step.caveat,
                first_after=None if cost.after == step.after else step.after,
                tolerance=rule.tolerance,
                proof=step.proof,
            )
    for outage in findings.outages:
        # A benchmark that has failed since the history began, or did not work at first, broke at no known commit.
        if outage.last_good or not (outage.fixed_in or outage.commit == store.commits[0].hash):
            state = _state(outage.fixed_in, outage.proof, is_suspected=False)
            last_good, fixed_in = commits.get(outage.last_good or ""), commits.get(outage.fixed_in or "")
            yield Shift(
                series,
                commits[outage.commit],
                last_good,
                state,
                fixed_in=fixed_in,
                reason=outage.reason,
                proof=outage.proof,
            )


def _state(fixed_in: str | None, proof: Proof | None, *, is_suspected: bool) -> State:
    if fixed_in:
        return State.FIXED
    return State.REFUTED if proof and proof.refutes else State.SUSPECTED if is_suspected else State.CONFIRMED
