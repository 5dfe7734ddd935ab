"""The records of an alert, and how one series' findings become its shifts."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from longwatch.results.alerts.findings import Findings, Step
from longwatch.results.compare.estimate import relative_change
from longwatch.results.records import Commit, Machine, Series, ratio_of
from longwatch.results.settings import EXACT_KINDS, Rule, category, describe_breach
from longwatch.results.store import Store

ALIKE = 2  # Two series show the same change if its sizes in them are within this factor.


class State(StrEnum):
    """The most urgent first."""

    CONFIRMED = "confirmed"
    SUSPECTED = "suspected"
    ACCEPTED = "accepted"
    FIXED = "fixed"

    @property
    def is_open(self) -> bool:
        return self in (State.CONFIRMED, State.SUSPECTED)

    @property
    def rank(self) -> int:
        return list(State).index(self)


@dataclass(frozen=True)
class Shift:
    """One series got worse at one commit. A failure has a `reason`, and no values.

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
        return None if self.before is None or self.after is None else ratio_of(self.before, self.after)

    @property
    def size(self) -> float:
        """For ranking: a halved rate equals a doubled time, and a failure outranks both."""
        return math.inf if self.before is None or self.after is None else abs(relative_change(self.before, self.after))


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
    def note(self) -> str:
        return next((shift.note for shift in self.shifts if shift.note), "")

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
            failure = (series.cell, series.machine, series.environment, shift.reason, shift.state)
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
        return (
            f"The machine changed: from the run of {self.commit.short} on, the probe took {self.ratio:.2f}× as long on "
            f"{self.machine.name}, and {len(self.shifts)} series moved with it. No commit is blamed."
        )


def shifts_of(store: Store, series: Series, findings: Findings, rule: Rule) -> Iterator[Shift]:
    commits = store.ancestry.commits
    for index, step in enumerate(findings.steps):
        if step.is_worse(rule) and abs(step.after - step.before) >= rule.floor:
            fix = _fix(step, findings.steps[index + 1 :], series.kind in EXACT_KINDS)
            state = State.FIXED if fix else State.SUSPECTED if step.suspected or step.caveat else State.CONFIRMED
            ends = commits.get(step.drift_end or ""), commits.get(fix or "")
            where = commits[step.commit], commits[step.last_before]
            yield Shift(series, *where, state, step.before, step.after, step.confidence, *ends, caveat=step.caveat)
    for outage in findings.outages:
        # A benchmark that has failed since the history began, or did not work at first, broke at no known commit.
        if outage.last_good or not (outage.fixed_in or outage.commit == store.commits[0].hash):
            state = State.FIXED if outage.fixed_in else State.CONFIRMED
            last_good, fixed_in = commits.get(outage.last_good or ""), commits.get(outage.fixed_in or "")
            yield Shift(series, commits[outage.commit], last_good, state, fixed_in=fixed_in, reason=outage.reason)


def _fix(step: Step, later: Sequence[Step], is_exact: bool) -> str | None:
    """The first commit that took back the regression: all of a counter's, or three quarters of a noisy one."""
    growth = step.after - step.before
    for one in later:
        is_back = (one.after - step.before) / growth <= (0 if is_exact else 0.25)
        # One good night after a long regression proves no more than one bad night does.
        if is_back and not one.suspected:
            return one.drift_end or one.commit
        if is_back and (step.suspected or step.confidence is None):
            return one.commit
    return None
