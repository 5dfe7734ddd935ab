"""Ranks functions and lines by how much their own cost grew between two commits' profiles."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import median, median_high, median_low
from typing import TypeVar

from longwatch.measure.explain.sources import Function, Site
from longwatch.results.hotspots import MAX_FLAME_NODES, MAX_HOTSPOTS, FlameNode, Hotspot, Hotspots
from longwatch.results.records import Metric

Key = TypeVar("Key", bound=Hashable)
Sample = Sequence[tuple[Site, float]]

_DRIFT_SHARE = 0.005  # a smaller function is sampled too seldom to say anything about the host
_DRIFT_FUNCTIONS = 4
_NOTABLE_DRIFT = 0.05
_CLEAR_SHARE, _CLEAR_RATIO, _CLEAR_PAIRS = 0.02, 1.05, 0.75
_CLEAR_BYTES = 4096


def rank(metric: Metric, commits: Sequence[str], unit: str, base: Sequence[Sample], head: Sequence[Sample]) -> Hotspots:
    """`base` and `head` have samples that were taken in turns. A library's cost is that of the line that called it."""
    base = _renamed(base, head)
    before, after = _typical(base), _typical(head)
    drift = _drift(_totals(before, _function), _totals(after, _function)) if unit == "seconds" else 1
    after = [(site, cost / drift) for site, cost in after]
    growths, line_growths = _growths(before, after, _function), _growths(before, after, lambda site: site.line)
    libraries: dict[Hashable, str] = {}
    for (line, library), _, _ in _growths(before, after, lambda site: (site.line, site.library)):
        libraries.setdefault(line, library.name if library else "")
    lines = [
        Hotspot(line.function.name, line.function.file, line.number, old, new, unit, libraries[line])
        for line, old, new in line_growths
    ]
    worst_lines = {(line.file, line.name): line for line in reversed(lines)}
    functions = [replace(worst_lines[one.file, one.name], base=old, head=new) for one, old, new in growths]
    base_total, head_total = (sum(cost for _, cost in side) for side in (before, after))
    is_clear = False
    for function, old, new in growths[:1]:
        owns = [[_totals(sample, _function).get(function, 0) for sample in side] for side in (base, head)]
        grew = [later / drift > earlier * _CLEAR_RATIO for earlier, later in zip(*owns, strict=False)]
        least = max(_CLEAR_SHARE * base_total, _CLEAR_BYTES if unit == "bytes" else 0)
        is_clear = new - old > least and sum(grew) >= _CLEAR_PAIRS * len(grew)
    note = f"Most functions took {drift:.2f}× as long at the head, as if its host were another. That is divided out."
    return Hotspots(
        metric.benchmark,
        dict(metric.params),
        commits[0],
        commits[1],
        unit,
        base_total,
        head_total,
        tuple(functions[:MAX_HOTSPOTS]),
        tuple(lines[:MAX_HOTSPOTS]),
        _flame(before, after),
        is_clear,
        (note,) if abs(drift - 1) > _NOTABLE_DRIFT else (),
    )


def _function(site: Site) -> Function:
    return site.line.function


def _path(site: Site) -> tuple[Function, ...]:
    return (*site.callers, site.line.function, *filter(None, [site.library]))


def _totals(sample: Iterable[tuple[Site, float]], key: Callable[[Site], Key]) -> dict[Key, float]:
    totals: dict[Key, float] = defaultdict(float)
    for site, cost in sample:
        totals[key(site)] += cost
    return totals


def _growths(before: Sample, after: Sample, key: Callable[[Site], Key]) -> list[tuple[Key, float, float]]:
    """The largest first. A key that both sides have is the head's, with its line numbers."""
    old, new = _totals(before, key), _totals(after, key)
    return sorted(((one, old.get(one, 0), new.get(one, 0)) for one in new | old), key=lambda row: row[1] - row[2])


def _typical(samples: Sequence[Sample]) -> Sample:
    """The mean of the cheaper half, since a disturbance only ever adds time."""
    kept = sorted(samples, key=lambda sample: sum(cost for _, cost in sample))[: (len(samples) + 1) // 2]
    return list(_totals(((site, cost / len(kept)) for one in kept for site, cost in one), lambda site: site).items())


def _drift(old: Mapping[Function, float], new: Mapping[Function, float]) -> float:
    """How much slower the head's host was: only as much as both most functions and most of the time show."""
    least = _DRIFT_SHARE * sum(old.values())
    ratios = sorted((new[one] / cost, cost) for one, cost in old.items() if cost > least and new.get(one))
    if len(ratios) < _DRIFT_FUNCTIONS:
        return 1
    plain, weights = [ratio for ratio, _ in ratios], list(accumulate(cost for _, cost in ratios))
    weighted = next(ratio for ratio, weight in zip(plain, weights, strict=True) if weight >= weights[-1] / 2)
    estimates = median_low(plain), median_high(plain), weighted
    return median([min(estimates), 1, max(estimates)])


def _renamed(base: Sequence[Sample], head: Sequence[Sample]) -> list[Sample]:
    """The base, in which a function that has since been moved or renamed goes by its new name."""
    old, new = (
        {one for sample in side for site, _ in sample for one in _path(site) if one.line} for side in (base, head)
    )
    names: dict[Function, Function] = {}
    for gone in old - new:
        twins = [one for one in new - old if one.body == gone.body != ""]
        twins = twins or [one for one in new - old if one.name == gone.name and one.body]
        if len(twins) == 1:
            names[gone] = twins[0]

    def rename(site: Site) -> Site:
        line = replace(site.line, function=names.get(site.line.function, site.line.function))
        return Site(tuple(names.get(one, one) for one in site.callers), line, site.library)

    return [[(rename(site), cost) for site, cost in sample] for sample in base] if names else list(base)


def _flame(before: Sample, after: Sample) -> tuple[FlameNode, ...]:
    totals: dict[tuple[Function, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, sample in ((1, after), (0, before)):
        for site, cost in sample:
            path = _path(site)
            for depth in range(len(path)):
                totals[path[: depth + 1]][side] += cost
    # No node is larger than its parent, so the largest have their parents among them, and before them.
    kept = sorted(totals, key=lambda path: (-max(totals[path]), len(path)))[:MAX_FLAME_NODES]
    indices = {path: index for index, path in enumerate(kept)}
    return tuple(
        FlameNode(indices.get(path[:-1], -1), path[-1].name, path[-1].place, totals[path][0], totals[path][1])
        for path in kept
    )
