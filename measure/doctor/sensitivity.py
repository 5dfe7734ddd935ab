"""Plants slowdowns in recorded noise, and asks the real `compare` which of them it flags."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

from longwatch.measure.doctor.noise import SAMPLES_A_RUN, Round, record_rounds
from longwatch.measure.runner.side_by_side.rounds import MAX_ROUNDS, ROUND_FALSE_ALARM_RATE, needs_another_round
from longwatch.results.compare import FALSE_ALARM_RATE, compare
from longwatch.results.compare.pairs import paired_estimate
from longwatch.results.compare.stored import HISTORY_COMMITS
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit, Machine, Observation, Series, Status
from longwatch.results.settings import Settings

PERCENTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300)
NUM_TRIALS = 50
MAX_MISSES = NUM_TRIALS // 10
# A comparison's noisy series share its chance of a false alarm. Eight cells have this many.
NUM_SERIES = 24

_SERIES = {1: Series("fixed_work", id=1, machine=Machine("", ""))}
_COMMITS = (Commit("base"), Commit("head"))

# Whether one trial flags a head that is slower by the given factor.
Trial = Callable[[Sequence[Round], float, Settings, random.Random], bool]


@dataclass(frozen=True)
class Sensitivity:
    """`percent` is the smallest slowdown that 9 trials in 10 flag, or None if none up to 300% is."""

    method: str
    percent: int | None
    false_alarms: float  # the share of trials that flag identical work


@dataclass(frozen=True)
class Noise:
    """Spreads are half the distance between the quartiles, in percent of the median."""

    num_processes: int
    sample_s: float
    sample_spread_percent: float
    process_spread_percent: float
    visible: tuple[Sensitivity, ...]


def measure_noise(duration_s: float) -> Noise:
    try:
        settings = Settings.load()
    except ResultsError:  # which the checks report
        settings = Settings()
    return judge_noise(record_rounds(duration_s), settings)


def judge_noise(rounds: Sequence[Round], settings: Settings) -> Noise:
    processes = [samples for pair in rounds for samples in pair]
    trials: dict[str, Trial] = {
        "compare": _two_runs,
        "compare, with a history": _two_runs_and_history,
        "compare --run": _interleaved,
    }
    return Noise(
        len(processes),
        median(map(median, processes)),
        median(map(_spread_percent, processes)),
        _spread_percent([median(samples[:SAMPLES_A_RUN]) for samples in processes]),
        tuple(_sensitivity(method, trial, rounds, settings) for method, trial in trials.items()),
    )


def _sensitivity(method: str, trial: Trial, rounds: Sequence[Round], settings: Settings) -> Sensitivity:
    def is_visible(percent: int) -> bool:
        misses = 0
        for seed in range(NUM_TRIALS):
            misses += not trial(rounds, 1 + percent / 100, settings, random.Random(seed))
            if misses > MAX_MISSES:
                return False
        return True

    false_alarms = sum(trial(rounds, 1, settings, random.Random(seed)) for seed in range(NUM_TRIALS))
    return Sensitivity(method, next(filter(is_visible, PERCENTS), None), false_alarms / NUM_TRIALS)


def _two_runs(
    rounds: Sequence[Round], factor: float, settings: Settings, rng: random.Random, num_commits: int = 0
) -> bool:
    """Stored runs are apart in time, so the head has a round to itself."""
    last, *earlier = rng.sample(rounds, len(rounds))
    runs = [_observed(pair[side][:SAMPLES_A_RUN]) for side in (0, 1) for pair in earlier]
    head = _observed(rng.choice(last)[:SAMPLES_A_RUN], factor)
    history = {1: [run.value or 0 for run in reversed(runs[:num_commits])]}
    rate = FALSE_ALARM_RATE / NUM_SERIES
    found = compare(*_COMMITS, _SERIES, runs[:1], [head], settings=settings, history=history, false_alarm_rate=rate)
    return found.exit_code == 1


def _two_runs_and_history(rounds: Sequence[Round], factor: float, settings: Settings, rng: random.Random) -> bool:
    return _two_runs(rounds, factor, settings, rng, HISTORY_COMMITS)


def _interleaved(rounds: Sequence[Round], factor: float, settings: Settings, rng: random.Random) -> bool:
    before, after = [], []
    for num_rounds, pair in enumerate(rng.sample(rounds, MAX_ROUNDS), 1):
        base, head = rng.sample(pair, 2)
        before.append(_observed(base))
        after.append(_observed(head, factor))
        estimate = paired_estimate(list(zip(before, after, strict=True)), samples_are_paired=True, is_memory=False)
        assert estimate
        rate, known = ROUND_FALSE_ALARM_RATE / NUM_SERIES, {1: estimate}
        found = compare(*_COMMITS, _SERIES, before, after, settings=settings, estimates=known, false_alarm_rate=rate)
        if not any(needs_another_round(row, num_rounds) for row in found.rows):
            break
    return found.exit_code == 1


def _observed(samples: Sequence[float], factor: float = 1) -> Observation:
    scaled = tuple(factor * sample for sample in samples)
    return Observation(1, 0, Status.OK, median(scaled), scaled)


def _spread_percent(values: Sequence[float]) -> float:
    low, middle, high = quantiles(values)
    return 50 * (high - low) / middle
