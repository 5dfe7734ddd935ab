"""What the analysis finds in one series' history."""

from collections.abc import Sequence
from typing import NamedTuple

from longwatch.results.proof import Proof
from longwatch.results.settings import Rule

POINTS_TO_CONFIRM = 3
MAX_REASON = 2000


class Step(NamedTuple):
    """A change of level, in either direction. A drift also has the commit at which it ends."""

    commit: str
    last_before: str
    before: float
    after: float
    confidence: float | None = None
    suspected: bool = False
    drift_end: str | None = None
    noise: float = 0.0  # How far the series strays by itself around the step, as a standard deviation of logarithms.
    caveat: str = ""  # Why it stays suspected, however many points show it.
    suspects: Sequence[str] = ()  # Where merged commits have narrowed it, those that can be the cause.
    proof: Proof | None = None

    @property
    def last(self) -> str:
        """The commit that has all of it."""
        return self.drift_end or self.commit

    def share(self, value: float) -> float:
        """Where a value lies: 0 at the old level, and 1 at the new."""
        return (value - self.before) / (self.after - self.before)

    def is_worse(self, rule: Rule) -> bool:
        return self.after != self.before and (self.after < self.before) == rule.higher_is_better


class Outage(NamedTuple):
    commit: str
    last_good: str | None
    reason: str
    fixed_in: str | None = None
    suspects: Sequence[str] = ()
    proof: Proof | None = None


class Findings(NamedTuple):
    steps: list[Step]
    outages: list[Outage]
