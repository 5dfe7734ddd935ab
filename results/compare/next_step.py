"""Chooses the command that takes a regression further, or settles what stored runs could not."""

import re
from collections.abc import Sequence
from dataclasses import replace

from longwatch.results.compare.between import ENVIRONMENT, MACHINE
from longwatch.results.compare.comparison import Comparison, with_notes
from longwatch.results.hotspots import refusal
from longwatch.results.project import has_local_repository
from longwatch.results.records import Commit, Run, Series
from longwatch.results.store import Store
from longwatch.results.store.commands import Commands, Step, bench_pattern, own_runs
from longwatch.results.store.revisions import WORKING_TREE

_MAX_NAMED_BENCHMARKS = 20
_NOT_IN_ONE_RUN = (MACHINE, ENVIRONMENT, "model")


class Remeasuring:
    """The commands that measure some series at two commits. It is false where they could not be measured here."""

    def __init__(self, store: Store, commands: Commands, series: Sequence[Series], good: Commit, bad: Commit) -> None:
        self._commands, self._series, self._good, self._bad = commands, series, good, bad
        self._store = store
        stored = [one for one in (good, bad) if one.hash != WORKING_TREE]
        self.runs: list[Run] = own_runs(store, bad, series) if commands.can_measure(stored) else []

    def __bool__(self) -> bool:
        return bool(self.runs)

    def step(self, purpose: str, verb: str, *arguments: str, **flags: object) -> Step:
        profile, models = self.runs[0].profile, {one.params.get("model") for one in self._series}
        flags |= {
            "bench": flags.get("bench", self._bench()),
            "profile": profile,
            "model": models.pop() if profile and len(models) == 1 else None,
        }
        where = ", in a clone with the whole history" * self._commands.is_shallow
        return self._commands.step(purpose + where, verb, *arguments, **flags)

    def side_by_side(self, aim: str, **flags: object) -> Step:
        purpose = f"{aim} by measuring both commits side by side"
        return self.step(purpose, "compare", self._good.short, self._bad.short, run=True, **flags)

    def towards_a_fix(self, *, has_gap: bool, can_profile: bool) -> Step:
        """First the commit, then the function, then the fix."""
        ends = self._good.short, self._bad.short
        if has_gap:
            return self.step("To find the commit", "bisect", *ends)
        if can_profile and not refusal(self._series[0]):
            return self.step("To see which function grew", "explain", *ends)
        if has_local_repository():
            return self.step("To check a fix in your working tree", "compare", ends[0], WORKING_TREE, run=True)
        return self.step("To check a fix, once it is pushed", "compare", ends[0], "HEAD", run=True)

    def _bench(self) -> str:
        return bench_pattern(self._series[0], [*self._store.series.values()], names_params=bool(self.runs[0].profile))


def with_next_step(
    comparison: Comparison, store: Store, commands: Commands, *, is_measured: bool = False, is_profiled: bool = False
) -> Comparison:
    """`is_measured` if the commits have just been measured side by side, and `is_profiled` if profiled too."""
    base, head, steps = comparison.base, comparison.head, []
    row = None if comparison.between or base.hash == WORKING_TREE else comparison.worst
    if row and row.is_alarm and (again := Remeasuring(store, commands, [row.series], base, head)):
        has_changed = row.budget is None and row.base is not None
        can_profile = has_changed and not row.is_new_failure and not is_profiled
        steps.append(
            again.towards_a_fix(has_gap=has_changed and _has_gap(commands, base, head), can_profile=can_profile)
        )
    elif row and row.is_alarm and head.hash in store.line_position and not is_measured:
        pattern = bench_pattern(row.series, [*store.series.values()], names_params=False)
        steps.append(commands.step("To see when it began, and whether it has lasted", "regressions", bench=pattern))
    if is_measured or not (doubtful := [row.series for row in comparison.rows if row.needs_another_run]):
        return replace(comparison, steps=tuple(steps))
    note = f"The stored runs cannot tell whether {len(doubtful):,} series changed."
    again, names = Remeasuring(store, commands, doubtful, base, head), sorted({one.benchmark for one in doubtful})
    bench = f"^({'|'.join(map(re.escape, names))})\\b" if len(names) <= _MAX_NAMED_BENCHMARKS else None
    if again and not comparison.between:
        jobs = {run.jobs for run in again.runs}
        only_jobs = jobs.pop() if len(jobs) == 1 else None
        steps.append(again.side_by_side("To settle what is inconclusive", bench=bench, jobs=only_jobs))
    else:
        sides = "sides" if comparison.between else "commits"
        note += f" Measure both {sides} again, three times each, and compare once more."
        if again and head.hash != WORKING_TREE and not any(one.name in _NOT_IN_ONE_RUN for one in comparison.between):
            steps.append(again.step("To measure both sides again", "run", head.short, bench=bench))
    return replace(with_notes(comparison, note), steps=tuple(steps))


def another_commit(commands: Commands) -> Step:
    """For a project with too few measured commits."""
    if (repository := commands.repository) is None:
        return commands.step("To import the file or folder PATH", "import", "PATH")
    if count := next((count for count in (3, 2) if repository.resolve(f"HEAD~{count}")), 0):
        return commands.step("To measure the last few commits", "run", f"HEAD~{count}..HEAD")
    return commands.step("After your next commit", "run")


def _has_gap(commands: Commands, base: Commit, head: Commit) -> bool:
    """Whether `bisect` has commits to choose from."""
    repository = commands.repository
    if repository is None or head.hash == WORKING_TREE or base.hash in head.parents[:1]:
        return False
    return base.hash != head.hash and repository.merge_base(base.hash, head.hash) == base.hash
