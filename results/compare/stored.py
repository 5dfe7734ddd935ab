"""Compares the stored results of two commits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from longwatch.results.compare.comparison import Comparison, compare, with_budgets, with_notes
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit, Run, RunStatus, Series
from longwatch.results.settings import EXACT_KINDS, UNJUDGED_KINDS, Settings
from longwatch.results.store import Store
from longwatch.results.store.commands import RUNNER_SOURCES, Commands
from longwatch.results.store.revisions import WORKING_TREE
from longwatch.results.units import format_metric, format_ratio
from longwatch.results.wording import metric_title

HISTORY_COMMITS = 16


def compare_commits(
    store: Store, base: Commit, head: Commit, settings: Settings | None = None, bench: str | None = None
) -> Comparison:
    base_runs, head_runs = runs_of(store, base), runs_of(store, head)
    before = store.observations(run_ids=[run.id for run in base_runs])
    after = store.observations(run_ids=[run.id for run in head_runs])
    chosen = select_series(store.series, bench)
    # Counters that --bench leaves out get no row, but still explain the rows that it keeps.
    series = {one.id: one for one in store.series.values() if one.id in chosen or one.kind in EXACT_KINDS}
    history = recent_values(store, base, head)
    comparison = compare(base, head, series, before, after, settings=settings, history=history)
    comparison = replace(comparison, rows=tuple(row for row in comparison.rows if row.series.id in chosen))
    if bench and not comparison.rows:
        raise ResultsError(f"no benchmark at {base.short} or {head.short} matches --bench {bench!r}")
    notes = ["Both sides are the same measurements."] * (base_runs == head_runs) + run_notes(base_runs, head_runs)
    return with_notes(with_budgets(comparison, settings or Settings()), *_proven(store, comparison), *notes)


def _proven(store: Store, comparison: Comparison) -> list[str]:
    """Stored runs may say less than `regressions --confirm` has found since, and must not seem to deny it."""
    ends, rows = (comparison.base.hash, comparison.head.hash), {row.series.id: row for row in comparison.rows}
    newest = {one.series_id: one for one in store.proofs if (one.base, one.head) == ends and one.series_id in rows}
    found = [
        f"{one.verdict} {metric_title(rows[series_id].series)}" + f" ({format_ratio(one.ratio)})" * bool(one.ratio)
        for series_id, one in newest.items()
        if (one.refutes if rows[series_id].is_alarm else one.confirms)
    ]
    start = "Longwatch has also measured these commits side by side, which counts for more"
    return [f"{start}: it {', and '.join(found)}."] if found else []


def select_series(series: Mapping[int, Series], bench: str | None) -> Mapping[int, Series]:
    """The series that match, with the phases and probes that help to judge them."""
    if not bench:
        return series
    try:
        pattern = re.compile(bench)
    except re.error as error:
        raise ResultsError(f"--bench {bench!r} is not a regular expression: {error}") from error
    chosen = {one.id for one in series.values() if pattern.search(one.benchmark) or pattern.search(format_metric(one))}
    if not chosen:
        raise ResultsError(f"no benchmark matches --bench {bench!r}; `longwatch export` lists them all")
    return {one.id: one for one in series.values() if one.id in chosen or one.kind in UNJUDGED_KINDS}


def recent_values(store: Store, base: Commit, head: Commit) -> dict[int, list[float]]:
    """Each series' values at the commits that lead up to the head, one execution a commit."""
    ancestry = store.ancestry
    ends = [commit.hash for commit in (base, head) if commit.hash in ancestry.position]
    # Other branches' commits would differ by their own changes, which is not noise.
    line = store.graph_of(ends[-1]).line if ends else []
    last = max((ancestry.position[one] for one in ends), default=-1)
    commits_of: dict[int, set[str]] = defaultdict(set)
    rank = {}
    for commit in reversed(line):
        if commit.hash != head.hash and ancestry.position[commit.hash] <= last:
            for run_id in store.run_ids.get(commit.hash, ()):
                taken = commits_of[store.run_machines[run_id]]
                if len(taken) < HISTORY_COMMITS or commit.hash in taken:
                    taken.add(commit.hash)
                    rank[run_id] = ancestry.position[commit.hash]
    by_series: dict[int, dict[int, float]] = defaultdict(dict)
    for series_id, run_id, value in store.values(run_ids=rank):
        by_series[series_id][rank[run_id]] = value
    return {one: list(map(values.__getitem__, sorted(values))) for one, values in by_series.items()}


def package_changes(before: Iterable[Mapping[str, str]], after: Iterable[Mapping[str, str]]) -> list[str]:
    """Such as "torch 2.11 → 2.12", from the package versions of the runs on each side."""
    old, new = _versions(before), _versions(after)
    return [
        f"{name} {', '.join(sorted(old[name]))} → {', '.join(sorted(new[name]))}"
        for name in sorted(old.keys() & new.keys())
        if old[name] != new[name]
    ]


def _versions(runs: Iterable[Mapping[str, str]]) -> dict[str, set[str]]:
    versions = defaultdict(set)
    for packages in runs:
        for name, version in packages.items():
            versions[name].add(str(version))
    return versions


def runs_of(store: Store, commit: Commit) -> list[Run]:
    if commit.hash == WORKING_TREE:
        if runs := store.runs(store.working_tree_run_ids, limit=1):
            return runs
        raise ResultsError("no working-tree run is stored; make one with `asv run --python=same`")
    if commit.hash not in store.run_ids:
        raise ResultsError(f"no results for {commit.short}; {_how_to_measure(store, commit)}")
    return store.runs(store.run_ids[commit.hash])


def _how_to_measure(store: Store, commit: Commit) -> str:
    """In the way that the project's other commits were."""
    runs, commands = store.runs(), Commands.of(store)
    sources = {run.source for run in runs}
    if not sources or sources & RUNNER_SOURCES:
        if not commands.can_measure([commit]):
            return (
                "measure it with `longwatch run` in the project's clone, or store its results with `longwatch import`"
            )
        profile = next((run.profile for run in runs if run.profile), "")
        return f"measure it with `{commands.line('run', commit.short, profile=profile)}`, or pass --run"
    if verb := min(sources & {"load", "needle", "peers"}, default=None):
        return f"measure it with `longwatch {verb}` and --commit {commit.short}"
    return "store its results with `longwatch import`"


def run_notes(base_runs: Sequence[Run], head_runs: Sequence[Run]) -> list[str]:
    notes = []
    if changes := package_changes((run.packages for run in base_runs), (run.packages for run in head_runs)):
        notes.append(f"Package versions differ: {'; '.join(changes)}.")
    for side, runs in (("base", base_runs), ("head", head_runs)):
        if runs[0].status is not RunStatus.COMPLETE:
            notes.append(f"The newest run of the {side} is {runs[0].status}, so cells may be missing.")
        if any(run.dirty and not run.working_tree for run in runs):
            notes.append(f"The {side} was measured from a checkout with uncommitted edits.")
    return notes
