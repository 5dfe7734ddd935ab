"""Looks for another cause than the code behind a change between stored runs.

`estimate` takes noise to be bell-shaped. A shared machine's is not: a run is lucky, a neighbour takes a core, or the
whole host slows down for a few seconds, and all the samples of a cell then agree on a wrong value.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from longwatch.results.compare.estimate import Basis, Estimate, Evidence, level, relative_change, spread
from longwatch.results.records import DISTURBING_CPU_WAIT, Machine, Observation, cpu_wait_of
from longwatch.results.settings import TIMED_KINDS

_RECENT_COMMITS = 6
_ENOUGH_RUNS = 3  # Their median resists a bad one.
_MIN_CELLS = 3
_SAMPLE_SIGMAS = 6
# How far an unsteady host slows most cells of a run, and a single cell, unseen by the probe.
_SLOW_RUN, _SLOW_CELL = math.log(1.5), math.log(2.5)
# Runs beside other work mostly had a larger lag than this, and were slowed by up to so many times their lag.
_BUSY_LAG, _LAG_LEVERAGE = math.log(1.35), 15


@dataclass(frozen=True)
class _Times:
    """A machine's sampled times. `changes` are those that the fastest samples bear out, by benchmark."""

    changes: Mapping[str, Sequence[float]]
    sample_sigma: float
    lags: Sequence[float]  # On each side, how far the median sample is behind the fastest, on average.
    is_steady: bool  # Earlier runs never spiked, and agree far better than a run's samples do.


def with_caveats(
    evidence: Mapping[int, Evidence], estimates: Mapping[int, Estimate], probed: Set[Machine], *, has_hindsight: bool
) -> dict[int, Estimate]:
    """On `probed` machines our runner took the samples, and each repeats the same work.

    Another tool's may be a server's requests, which differ widely on the quietest machine.
    """
    sampled: dict[Machine, list[Evidence]] = defaultdict(list)
    for one in evidence.values():
        if one.series.machine in probed and _is_sampled_time(one):
            sampled[one.series.machine].append(one)
    times = {machine: _times(group, estimates) for machine, group in sampled.items()}
    checked = dict(estimates)
    for series_id, one in evidence.items():
        estimate = estimates[series_id]
        # A change within its error passes no test, and needs no caveat.
        if estimate.basis is not Basis.THRESHOLD and abs(estimate.change) > estimate.error:
            if one.series.machine in times and _is_sampled_time(one):
                estimate = _beside_other_times(one, estimate, times[one.series.machine])
            estimate = estimate._replace(caveat=("" if has_hindsight else _seen_before(one)) or estimate.caveat)
        checked[series_id] = _with_disturbance(one, estimate)
    return checked


def _with_disturbance(evidence: Evidence, estimate: Estimate) -> Estimate:
    """Waiting only adds time, so a change stands where the slower run did not wait long enough to explain it."""
    waits = [median(cpu_wait_of(one.details) for one in side) for side in (evidence.base, evidence.head)]
    if max(waits) <= DISTURBING_CPU_WAIT:
        return estimate
    wait, note = waits[_slower_side(evidence, estimate.change)], describe_wait(max(waits))
    # One thread is slowed by 1 / (1 - wait). Threads that spin for each other lose far more, hence the square.
    is_explained = wait >= 1 or abs(estimate.change) < -2 * math.log(1 - wait) + estimate.error
    return estimate._replace(disturbance=note, caveat=note if is_explained else estimate.caveat)


def describe_wait(cpu_wait: float) -> str:
    return f"the machine was busy: threads waited {cpu_wait:.2f} s of each second for a free core"


def _seen_before(evidence: Evidence) -> str:
    """Most false alarms in public histories are a lucky base, and a head that is back at the usual level."""
    history, own = evidence.history, {one.value for one in evidence.base}
    places = [index for index, value in enumerate(history) if value in own]
    # Where the base is not in the history, nothing says which of its values came earlier.
    if not places or len(evidence.base) >= 2 * _ENOUGH_RUNS:
        return ""
    before, after = level(evidence.base), level(evidence.head)
    earlier = history[: places[-1]][-_RECENT_COMMITS:]
    is_seen = any(abs(value - after) < abs(after - before) / 2 for value in earlier)
    return "the base may have been a lucky run: a commit just before it had this value too" if is_seen else ""


def _beside_other_times(evidence: Evidence, estimate: Estimate, times: _Times) -> Estimate:
    change, cells = _least_change(evidence), times.changes[evidence.series.benchmark]
    lag = times.lags[_slower_side(evidence, estimate.change)]
    # Other work hits cells unevenly, so it does not explain a benchmark whose cells all agree.
    is_even = len(cells) >= 2 * _MIN_CELLS and max(cells) - min(cells) < min(abs(median(cells)), math.log(2))
    if lag > _BUSY_LAG and abs(estimate.change) < _LAG_LEVERAGE * lag and not is_even:
        return estimate._replace(caveat="the machine looks busy: the slower run's samples are far apart")
    if min(len(evidence.base), len(evidence.head)) >= _ENOUGH_RUNS:
        return estimate
    shared = median(cells if len(cells) >= _MIN_CELLS else [one for found in times.changes.values() for one in found])
    reach = _SAMPLE_SIGMAS * times.sample_sigma
    if shared * change > 0 and min(abs(shared), abs(change)) > min(reach, _SLOW_RUN):
        return estimate._replace(is_shared=len(cells) >= _MIN_CELLS and abs(shared) > _SLOW_RUN)
    if abs(change) > min(reach, _SLOW_CELL) or (estimate.basis is Basis.RUNS and times.is_steady):
        return estimate
    return estimate._replace(caveat="the machine was too unsteady to tell")


def _times(group: Sequence[Evidence], estimates: Mapping[int, Estimate]) -> _Times:
    changes = defaultdict(list)
    for one in group:
        changes[one.series.benchmark].append(_least_change(one))
    sigmas, lags = [], []
    for side in (0, 1):
        runs = [(one, run) for one in group for run in (one.base, one.head)[side]]
        sigmas.append(median(spread(list(map(math.log, run.samples)))[0] for _, run in runs))
        lag = fmean(abs(relative_change(_fastest(one, [run]), level([run]))) for one, run in runs)
        lags.append(lag if len(group) >= 2 * _MIN_CELLS else 0)
    known = [one for one in group if estimates[one.series.id].basis is Basis.RUNS]
    has_spiked = any(estimates[one.series.id].outlier_limit for one in known)
    steps = [abs(relative_change(*pair)) for one in known for pair in pairwise(one.history)]
    is_steady = bool(steps) and not has_spiked and median(steps) < max(sigmas) / 2
    return _Times(changes, max(sigmas), lags, is_steady)


def _least_change(evidence: Evidence) -> float:
    """Other work only ever adds time, so a change in the code shows in the fastest samples too."""
    medians = relative_change(level(evidence.base), level(evidence.head))
    return median([0, medians, relative_change(_fastest(evidence, evidence.base), _fastest(evidence, evidence.head))])


def _fastest(evidence: Evidence, runs: Sequence[Observation]) -> float:
    return (max if evidence.series.higher_is_better else min)(sample for one in runs for sample in one.samples)


def _slower_side(evidence: Evidence, change: float) -> int:
    """0 for the base, and 1 for the head."""
    return int((change > 0) != evidence.series.higher_is_better)


def _is_sampled_time(evidence: Evidence) -> bool:
    runs = (*evidence.base, *evidence.head)
    return evidence.series.kind in TIMED_KINDS and all(len(one.samples) > 1 and min(one.samples) > 0 for one in runs)
