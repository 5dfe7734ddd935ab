"""Estimates a change from executions that were made in pairs, one of each commit."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from longwatch.results.compare.caveats import describe_wait
from longwatch.results.compare.estimate import MEMORY_DEGREES, MEMORY_SIGMA, Basis, Estimate, level, relative_change
from longwatch.results.records import Observation, cpu_wait_of

_TRIM = 0.2
# Pairs within one process share its luck, so each process is worth only so many degrees of freedom.
_DEGREES_A_ROUND = 6
_MIN_QUIET_ROUNDS = 3
# A machine that is still not quiet after so many rounds never is, as under a CPU quota.
ROUNDS_TO_OUTWAIT = 6

Round = tuple[Observation, Observation]


def paired_estimate(rounds: Sequence[Round], *, samples_are_paired: bool, is_memory: bool) -> Estimate | None:
    """None where the rounds say nothing about noise yet. Each round is a fresh process on each side.

    Disturbed rounds are left out. Only where they never end do they count: the commits took turns under the same load.
    """
    quiet = [pair for pair in rounds if not any(one.is_disturbed for one in pair)]
    if len(quiet) >= _MIN_QUIET_ROUNDS:
        rounds = quiet
    if len(quiet) == len(rounds) or len(rounds) >= ROUNDS_TO_OUTWAIT:
        return _estimate(rounds, samples_are_paired, is_memory)
    estimate = _estimate(quiet or rounds, samples_are_paired, is_memory)
    note = describe_wait(max(cpu_wait_of(one.details) for pair in rounds for one in pair))
    # One quiet round can show that nothing changed, and it takes several to blame a commit.
    return estimate and estimate._replace(caveat=note, disturbance="" if quiet else note)


def _estimate(rounds: Sequence[Round], samples_are_paired: bool, is_memory: bool) -> Estimate | None:
    lowest = min(value for pair in rounds for one in pair for value in one.samples or [one.value or 0])
    size = max(abs(level(side)) for side in zip(*rounds, strict=True)) or 1

    def change(before: float, after: float) -> float:
        """Around zero a ratio means nothing, so all pairs take differences, on one scale."""
        return relative_change(before, after) if lowest > 0 else (after - before) / size

    if samples_are_paired and all(len(base.samples) == len(head.samples) > 2 for base, head in rounds):
        return _from_samples([list(map(change, base.samples, head.samples)) for base, head in rounds])
    changes = [change(base.value or 0, head.value or 0) for base, head in rounds]
    if is_memory:
        error = max(_mean_error(changes), MEMORY_SIGMA / math.sqrt(len(changes)))
        return Estimate(fmean(changes), error, len(changes) - 1 + MEMORY_DEGREES, Basis.PAIRS)
    return Estimate(*_trimmed(changes), Basis.PAIRS, num_rounds=len(rounds)) if len(changes) > 1 else None


def _from_samples(rounds: list[list[float]]) -> Estimate:
    """The error is the larger of what the pairs show and what the processes show."""
    change, error, degrees = _trimmed([change for changes in rounds for change in changes])
    between = _mean_error([_trimmed(changes)[0] for changes in rounds])
    degrees = min(degrees, _DEGREES_A_ROUND * len(rounds))
    return Estimate(change, max(error, between), degrees, Basis.PAIRS, num_rounds=len(rounds))


def _trimmed(values: Sequence[float]) -> tuple[float, float, int]:
    """A trimmed mean, which a stalled sample cannot move, with its error (Tukey and McLaughlin) and degrees."""
    ordered = sorted(values)
    cut = int(_TRIM * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    return fmean(kept), _mean_error(winsorised) * len(ordered) / len(kept), len(kept) - 1


def _mean_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
