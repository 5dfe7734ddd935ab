"""Finds the steps and failures in each series' history, and keeps them until that series changes."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from longwatch.results.alerts.evidence import weigh_steps, weigh_together
from longwatch.results.alerts.findings import MAX_REASON, POINTS_TO_CONFIRM, Findings, Outage, Step
from longwatch.results.alerts.merges import narrow_findings
from longwatch.results.compare import compare
from longwatch.results.compare.verdict import Verdict
from longwatch.results.encoding import to_json
from longwatch.results.errors import DatabaseError
from longwatch.results.records import Point, Series, Status
from longwatch.results.settings import EXACT_KINDS, NOISY_KINDS, UNJUDGED_KINDS, Rule, Settings
from longwatch.results.store import Store

if TYPE_CHECKING:
    from longwatch.results.detect import History

Progress = Callable[[Sequence[int]], Iterable[int]]

# The detector needs a few points on each side of a step. Until then, neighbouring commits are compared.
POINTS_TO_DETECT = 6
_POINTS_TO_FORGET_THE_START = 12


def fit_history(series: Series, points: Sequence[Point], rule: Rule) -> "History":
    """The levels and changes of one series, as alerts see them. Indices refer to `points`."""
    from longwatch.results.detect import MIN_CHANGE, analyse_history

    exact = series.kind in EXACT_KINDS
    min_change = rule.smallest if exact or rule.is_custom else min(rule.smallest, MIN_CHANGE)
    offset = 0 if exact else rule.offset(min(_values(points), default=0))
    values = [None if point.quiet_value is None else point.quiet_value + offset for point in points]
    # The floor, which comes later, is then the threshold. A search at half of it places a step of that size better.
    history = analyse_history(values, min_change=min_change / 2 if offset else min_change, exact=exact, suspects=True)
    return history.lowered(offset)


def analyse(store: Store, settings: Settings, progress: Progress = iter) -> dict[int, Findings]:
    """Findings for every series that can alert. `progress` wraps the ids of those that need analysing again."""
    rules = {one.id: settings.rule(one) for one in store.series.values() if one.kind not in UNJUDGED_KINDS}
    stamps = {
        one: f"{store.revisions.get(one)} {store.series[one].kind} {tuple(rule)}"
        for one, rule in rules.items()
        if not rule.ignore
    }
    line = store.graph.outline
    findings = _load(store, stamps, line)
    stale = [one for one in stamps if one not in findings]
    young = {}
    for one in progress(stale):
        series, points = store.series[one], store.history(one)
        measured = [point for point in points if point.quiet_value is not None]
        steps = []
        if series.kind in EXACT_KINDS or (series.kind in NOISY_KINDS and len(measured) >= POINTS_TO_DETECT):
            steps = _detected_steps(series, points, rules[one])
        findings[one] = Findings(steps, _outages(points))
        if series.kind in NOISY_KINDS and len(measured) < _POINTS_TO_FORGET_THE_START:
            young[one] = measured
            continue
        if series.kind in NOISY_KINDS:
            findings[one] = findings[one]._replace(steps=weigh_steps(store, one, measured, steps, rules[one]))
        findings[one] = narrow_findings(store, series, points, findings[one], rules[one].smallest)
    compared = _compared_steps(store, settings, young)
    for one, measured in young.items():
        # At the start of a history the samples know more than the detector, which may also place a step late.
        early = compared.get(one, [])
        start = {point.commit.hash for point in measured[: POINTS_TO_CONFIRM + 1]}
        named = {step.commit for step in early}
        agrees = named <= {step.commit for step in findings[one].steps}
        later = [
            step
            for step in findings[one].steps
            if step.commit not in start or (agrees and step.commit not in named and not step.suspected)
        ]
        position = {point.commit.hash: index for index, point in enumerate(measured)}
        steps = sorted(early + later, key=lambda step: position[step.commit])
        found = findings[one]._replace(steps=weigh_steps(store, one, measured, steps, rules[one]))
        findings[one] = narrow_findings(store, store.series[one], store.history(one), found, rules[one].blind)
    if stale:
        _save(store, stamps, line, findings)
    return weigh_together(findings, rules)


def _detected_steps(series: Series, points: Sequence[Point], rule: Rule) -> list[Step]:
    return [
        Step(
            points[change.index].commit.hash,
            points[change.last_before].commit.hash,
            float(change.before),
            float(change.after),
            float(change.confidence),
            bool(change.suspected),
            None if change.end is None else points[change.end].commit.hash,
        )
        for change in fit_history(series, points, rule).changes
    ]


def _compared_steps(store: Store, settings: Settings, young: Mapping[int, list[Point]]) -> dict[int, list[Step]]:
    pairs = defaultdict(list)
    for one, points in young.items():
        early = points if len(points) < POINTS_TO_DETECT else points[:POINTS_TO_CONFIRM]
        for first, second in pairwise(early):
            pairs[first.commit, second.commit].append(one)
    moved = defaultdict(set)
    for (base, head), ids in pairs.items():
        before, after = store.observations_at(base.hash, ids), store.observations_at(head.hash, ids)
        history = {one: _values(young[one]) for one in ids}
        for row in compare(
            base, head, store.series, before, after, settings=settings, history=history, has_hindsight=True
        ).rows:
            if row.verdict in (Verdict.REGRESSED, Verdict.IMPROVED):
                moved[row.series.id].add(head.hash)
    return {one: steps for one, hashes in moved.items() if (steps := _lasting_steps(young[one], hashes))}


def _lasting_steps(points: list[Point], hashes: set[str]) -> list[Step]:
    """Steps at those commits, and back again where a later point is nearer to the old level than to the new."""
    values = _values(points)

    def step_at(index: int, suspected: bool) -> Step:
        return Step(
            points[index].commit.hash, points[index - 1].commit.hash, values[index - 1], values[index], None, suspected
        )

    steps: dict[int, Step] = {}
    for start in (index for index, point in enumerate(points) if point.commit.hash in hashes):
        before, after = values[start - 1], values[start]
        back = next((i for i in range(start, len(values)) if abs(values[i] - before) < abs(values[i] - after)), None)
        # Coming back from a single odd point, such as a lucky run, proves little.
        is_return = start >= 2 and abs(after - values[start - 2]) < abs(after - before) / 2
        is_suspected = is_return or (back or len(values)) - start < POINTS_TO_CONFIRM
        if len(values) < POINTS_TO_DETECT:
            steps[start] = step_at(start, is_suspected)
            if back:
                steps[back] = Step(
                    points[back].commit.hash, points[back - 1].commit.hash, after, values[back], suspected=True
                )
        elif not is_suspected:
            steps[start] = step_at(start, False)
    return [steps[index] for index in sorted(steps)]


def _values(points: Iterable[Point]) -> list[float]:
    return [point.value for point in points if point.value is not None]


def _outages(points: Sequence[Point]) -> list[Outage]:
    outages: list[Outage] = []
    last_good, is_failing = None, False
    for commit, status, _, _, reason, _ in points:
        if status is Status.OK:
            if is_failing:
                outages[-1] = outages[-1]._replace(fixed_in=commit.hash)
            last_good, is_failing = commit.hash, False
        elif status is Status.FAILED and not is_failing:
            outages.append(Outage(commit.hash, last_good, reason[:MAX_REASON]))
            is_failing = True
    return outages


def _method() -> str:
    """Changes whenever the code that makes findings does."""
    results = Path(__file__).parents[1]
    patterns = ("alerts/*.py", "compare/*.py", "detect/*.py", "history/ancestry.py", "store/reader.py")
    sources = sorted(path for pattern in patterns for path in results.glob(pattern))
    return sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _load(store: Store, stamps: Mapping[int, str], line: list[list[str]]) -> dict[int, Findings]:
    saved = json.loads(store.cached("analysis") or "{}")
    if saved.get("method") != _method():
        return {}
    # A new commit concerns only the series measured at it. Old commits in a new order concern all.
    seen = set(saved["commits"])
    if [entry for entry in line if entry[0] in seen] != saved["line"]:
        return {}
    return {
        one: Findings([Step(*step) for step in steps], [Outage(*outage) for outage in outages])
        for one, stamp, steps, outages in saved["series"]
        if stamps.get(one) == stamp
    }


def _save(store: Store, stamps: Mapping[int, str], line: list[list[str]], findings: Mapping[int, Findings]) -> None:
    from longwatch.results.store.writer import Writer

    series = [[one, stamps[one], *found] for one, found in findings.items()]
    content = to_json({"method": _method(), "commits": list(store.run_ids), "line": line, "series": series})
    # A read-only or busy database only makes the next call slower.
    with suppress(DatabaseError):
        Writer(store.database).cache(store.project, "analysis", content)
