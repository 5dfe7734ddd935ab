"""What to profile, for `longwatch explain` and for the report of `compare --run`."""

import time
from collections.abc import Sequence
from dataclasses import replace

from longwatch.measure.console import say
from longwatch.measure.explain.profiling import check_out, find_hotspots
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.session import open_session
from longwatch.measure.runner.side_by_side.sides import Sides, find_pair
from longwatch.results.compare import Comparison, with_notes
from longwatch.results.compare.estimate import relative_change
from longwatch.results.compare.verdict import Verdict
from longwatch.results.errors import ResultsError
from longwatch.results.hotspots import Hotspots, refusal
from longwatch.results.records import Commit, Kind, Measurement, Metric, Status
from longwatch.results.wording import metric_title

_CHOOSING_S = 45
_LEAST_BYTES = 16 << 20  # memory that should stay near zero has no meaningful ratio


def explain_commits(options: RunOptions, base: str, head: str | None) -> Hotspots:
    with open_session(options, "explain") as session:
        commits = find_pair(session, base, head)
        sides = Sides(session, commits)
        return find_hotspots(sides, commits, _chosen_metric(sides, commits))


def name_culprits(sides: Sides, commits: Sequence[Commit], comparison: Comparison) -> Comparison:
    """Adds the function behind the worst regression of time, and one for memory."""
    regressed = [row.series for row in comparison.rows if row.verdict is Verdict.REGRESSED and not refusal(row.series)]
    for series in {series.kind: series for series in reversed(regressed)}.values():
        try:
            text = f"{metric_title(series)}: {find_hotspots(sides, commits, series)}"
            comparison = replace(comparison, profiles=(*comparison.profiles, text))
        except ResultsError as error:  # the verdict stands without it
            comparison = with_notes(comparison, str(error))
    return comparison


def _chosen_metric(sides: Sides, commits: Sequence[Commit]) -> Metric:
    """Of those that --bench matches, the one that grew most. The quickest cells are measured first."""
    matches = [metric for task in sides.tasks for metric in task.metrics.values()]
    candidates = [metric for metric in matches if not refusal(metric)]
    if not candidates:
        raise ResultsError(f"{refusal(matches[0])}, so no profile can explain it: choose another with --bench.")
    # Memory is measured first even so: that compiles the kernels, which would take minutes with allocations traced.
    if len(candidates) == 1 and candidates[0].kind is Kind.LATENCY:
        return candidates[0]
    check_out(sides, commits)
    tasks = [task for task in sides.tasks if any(metric in candidates for metric in task.metrics.values())]
    growths: list[tuple[float, Metric]] = []
    until_s = time.monotonic() + _CHOOSING_S
    for number, task in enumerate(sorted(tasks, key=lambda task: task.estimated_s)):
        if time.monotonic() > until_s:
            say(f"Warning: {len(tasks) - number} slower cells were not tried. Name one with --bench to profile it.")
            break
        say(f"  Measuring cell {number + 1} of {len(tasks)}, to see what grew most: {sides.cell_names[task.cell]}")
        for before, after in zip(*sides.measure(task, head_first=False, min_sampling_s=0), strict=False):
            if before.metric in candidates and before.status is after.status is Status.OK:
                growths.append((_growth(before, after), before.metric))
    # Where nothing could be measured, profiling says why.
    return max(growths, key=lambda pair: pair[0])[1] if growths else candidates[0]


def _growth(before: Measurement, after: Measurement) -> float:
    """What three quarters of the pairs of samples show at least."""
    least = _LEAST_BYTES if before.metric.kind is Kind.MEMORY else 0
    pairs = zip(*(one.samples or [one.value or 0] for one in (before, after)), strict=False)
    changes = sorted(relative_change(old + least, new + least) for old, new in pairs)
    return changes[len(changes) // 4]
