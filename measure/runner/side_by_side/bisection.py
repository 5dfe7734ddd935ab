"""Finds the first commit at which a benchmark got worse."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from longwatch.measure.console import say
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.ranges import commits_in
from longwatch.measure.runner.session import Session, open_session
from longwatch.measure.runner.side_by_side.rounds import (
    CONFIRMING_ROUNDS,
    NeedsRound,
    measure_in_rounds,
    needs_another_round,
)
from longwatch.measure.runner.side_by_side.sides import Sides, find_commit, git_repository
from longwatch.results.compare import Row
from longwatch.results.compare.estimate import Basis, relative_change
from longwatch.results.compare.next_step import Remeasuring
from longwatch.results.compare.verdict import Verdict
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit
from longwatch.results.reports.headline import Headlines, Summary, since
from longwatch.results.reports.summaries import summarise_row
from longwatch.results.settings import TIMED_KINDS, Settings
from longwatch.results.store import Store
from longwatch.results.store.commands import Commands
from longwatch.results.text import counted


@dataclass(frozen=True)
class Culprit:
    """`commit` is None when no commit is to blame, and `note` then says why.

    `unmeasured` lie between `last_good` and `commit` and could not run, so any of them may be the cause.
    `row` compares `last_good` with `commit`.
    """

    commit: Commit | None
    last_good: Commit | None = None
    unmeasured: tuple[Commit, ...] = ()
    row: Row | None = None
    note: str = ""
    summary: Summary = field(default_factory=lambda: Summary(""))


def find_culprit(options: RunOptions, good_name: str, bad_name: str, settings: Settings) -> Culprit:
    with open_session(options, "bisect") as session:
        culprit, store = _bisect(session, good_name, bad_name, settings), session.store()
        assert store
        return replace(culprit, summary=_summary(culprit, store, settings))


def _summary(culprit: Culprit, store: Store, settings: Settings) -> Summary:
    row, good, bad = culprit.row, culprit.last_good, culprit.commit
    if row is None:
        return Summary(culprit.note)
    headlines = Headlines(store.series.values())
    if good is None or bad is None:
        found = summarise_row(row, headlines, "but no single commit is to blame")
        return replace(found, facts=[("Note", culprit.note), *found.facts])
    again = Remeasuring(store, Commands.of(store, threshold=settings.forced_threshold), [row.series], good, bad)
    steps = [again.towards_a_fix(has_gap=False, can_profile=not row.is_new_failure)] if again else []
    return replace(summarise_row(row, headlines, since(bad, len(culprit.unmeasured))), steps=steps)


def _bisect(session: Session, good_name: str, bad_name: str, settings: Settings) -> Culprit:
    repository = git_repository(session.project)
    good, bad = find_commit(repository, good_name), find_commit(repository, bad_name)
    if good.hash == bad.hash or repository.merge_base(good.hash, bad.hash) != good.hash:
        raise ResultsError(f"{good_name} is not an ancestor of {bad_name}: give the older commit first.")

    sides = Sides(session, [good, bad])
    if sides.unjudgeable:
        raise ResultsError(sides.unjudgeable)
    say(f"Comparing the ends, {good.short} and {bad.short}.")
    ends = measure_in_rounds(sides, [good, bad], sides.tasks, settings)
    if ends.exit_code == 2:
        raise ResultsError(f"Nothing to judge: no benchmark that matches runs at {good.short}. Choose another GOOD.")
    if ends.exit_code == 0:
        caveat = " Some benchmarks were too noisy to tell." if ends.doubtful_cells else ""
        return Culprit(None, note=f"No regression between {good.short} and {bad.short}.{caveat}")
    # The largest regression is the surest to follow; a new failure is followed only when there is none.
    target = min((row for row in ends.rows if row.is_alarm), key=lambda row: row.is_new_failure)
    return follow(sides, good, bad, target, settings)


def follow(sides: Sides, good: Commit, bad: Commit, target: Row, settings: Settings) -> Culprit:
    """`target` is a row that compares the two ends on these sides, and shows the regression."""
    repository = git_repository(sides.session.project)
    hashes = [good.hash, *reversed(commits_in(repository, f"{good.hash}..{bad.hash}"))]
    tasks = [task for task in sides.tasks if target.series.key in {metric.key for metric in task.metrics.values()}]
    num_steps, steps = math.ceil(math.log2(len(hashes) - 1)) + 1, itertools.count(1)
    say(f"Searching {counted(len(hashes) - 1, 'commit')} for the change in: {sides.name_of(target.series)}")

    def measure(base: int, head: int, needs_round: NeedsRound) -> Row | None:
        commits = [repository.commit(hashes[base]), repository.commit(hashes[head])]
        number = next(steps)
        say(f"Step {number} of about {max(number, num_steps)}: comparing {commits[1].short} with {commits[0].short}.")
        sides.check_out(commits)
        if sides.unjudgeable:
            say(sides.unjudgeable)
            return None
        comparison = measure_in_rounds(
            sides,
            commits,
            tasks,
            settings,
            lambda row, rounds: row.series == target.series and needs_round(row, rounds),
        )
        return next((row for row in comparison.rows if row.series == target.series), None)

    def is_bad(index: int) -> bool | None:
        return _is_bad(measure(0, index, lambda row, rounds: _straddles_halfway(row, rounds, target)), target)

    low, high = narrow(len(hashes), is_bad)
    # Fresh measurements of the two neighbours alone, since one wrong turn on the way would blame an innocent commit.
    row = target if (low, high) == (0, len(hashes) - 1) else measure(low, high, needs_another_round)
    last_good, *unmeasured, commit = (repository.commit(one) for one in hashes[low : high + 1])
    if row is None and sides.unjudgeable:
        raise ResultsError(f"The regression lies in {last_good.short}..{commit.short}. {sides.unjudgeable}")
    if row is None or not row.is_alarm:
        note = f"Half of the change is there by {commit.short}, but that commit alone shows none, so it may be gradual."
        return Culprit(None, row=target, note=note)
    return Culprit(commit, last_good, tuple(unmeasured), row)


def narrow(count: int, is_bad: Callable[[int], bool | None]) -> tuple[int, int]:
    """The last good index and the first bad one, given that 0 is good and the last is bad. None means cannot run."""
    low, high = 0, count - 1
    untried = list(range(1, high))
    while untried := [index for index in untried if low < index < high]:
        middle = min(untried, key=lambda index: abs(2 * index - low - high))
        untried.remove(middle)
        verdict = is_bad(middle)
        if verdict is not None:
            low, high = (low, middle) if verdict else (middle, high)
    return low, high


def _is_bad(row: Row | None, target: Row) -> bool | None:
    if row is None:
        return None
    if target.is_new_failure:
        return True if row.verdict is Verdict.FAILED else False if row.head is not None else None
    if row.base is None or row.head is None:
        return None
    return _share(row, row.ratio, target) > 0.5


def _straddles_halfway(row: Row, num_rounds: int, target: Row) -> bool:
    """Whether the commit could still be on either level."""
    if target.is_new_failure or row.basis is Basis.EXACT or row.base is None or row.head is None:
        return False
    if row.basis is None:  # The change is below the series' floor.
        return num_rounds < CONFIRMING_ROUNDS and _share(row, None, target) > 0.25
    if row.basis is not Basis.PAIRS or row.interval is None:
        return num_rounds < CONFIRMING_ROUNDS
    shares = [_share(row, end, target) for end in row.interval]
    # The margin allows for a process that was unlucky as a whole.
    margin = 0.2 if num_rounds == 1 else 0
    return min(shares) - margin < 0.5 < max(shares) + margin


def _share(row: Row, ratio: float | None, target: Row) -> float:
    """How much of the target's change the row shows, at this ratio.

    Only times go by ratios, which cancel the machine's drift. Other values may be near zero, where ratios are noise.
    """
    assert row.base is not None and row.head is not None and target.base is not None and target.head is not None
    if not (row.interval and ratio and target.interval and target.ratio):
        return (row.head - row.base) / (target.head - target.base)
    if row.series.kind in TIMED_KINDS:
        return relative_change(1, ratio) / relative_change(1, target.ratio)
    return row.base * (ratio - 1) / (target.base * (target.ratio - 1))
