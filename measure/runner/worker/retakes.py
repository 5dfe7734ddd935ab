"""Takes a sample again when its threads waited for a core, and keeps the samples that were left in peace."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from longwatch.measure.runner.worker.messages import Outcome
from longwatch.results.records import DISTURBING_CPU_WAIT, Kind, Measurement
from longwatch.results.settings import TIMED_KINDS

MIN_RETAKING_S = 2  # a slower cell may take as long again as its samples took
_MIN_SAMPLES = 3


class Retakes:
    """For one execution of a cell. A turn is one sample on each checkout, and is kept or dropped on all alike."""

    def __init__(self, num_samples: int, limit_s: float, was_ever_quiet: bool) -> None:
        """`was_ever_quiet` tells of the execution before: a machine that is never quiet is not worth waiting for."""
        self._num_samples, self._limit_s, self._is_hopeful = num_samples, limit_s, was_ever_quiet
        self._turns: list[Sequence[float]] = []
        self._started_s = self._deadline_s = time.monotonic()

    @property
    def quiet_turns(self) -> list[int]:
        return [index for index, waits in enumerate(self._turns) if max(waits) <= DISTURBING_CPU_WAIT]

    def note(self, cpu_waits: Sequence[float]) -> None:
        self._turns.append(cpu_waits)
        if len(self._turns) == self._num_samples:
            now_s = time.monotonic()
            allowed_s = max(now_s - self._started_s, MIN_RETAKING_S)
            self._deadline_s = min(now_s + allowed_s, self._started_s + self._limit_s)

    def wants_sample(self) -> bool:
        num_quiet = len(self.quiet_turns)
        is_worth_it = self._is_hopeful or num_quiet > 0
        return is_worth_it and num_quiet < self._num_samples and time.monotonic() < self._deadline_s

    def sift(self, outcome: Outcome, side: int) -> Outcome:
        """With the quiet turns alone or, where they are too few, the least disturbed. Times say what wait remains."""
        kept = self.quiet_turns
        if len(kept) < _MIN_SAMPLES:
            by_wait = sorted(range(len(self._turns)), key=lambda index: max(self._turns[index]))
            kept = sorted(by_wait[: max(self._num_samples, len(by_wait) // 2)])
        if not kept:
            return outcome
        waits = [round(self._turns[index][side], 3) for index in kept]
        details: dict[str, object] = {"cpu_wait": round(median(waits), 3)}
        if max(waits) > DISTURBING_CPU_WAIT:
            details["cpu_waits"] = waits
        if len(kept) < len(self._turns):
            details["dropped_samples"] = len(self._turns) - len(kept)

        def sifted(one: Measurement) -> Measurement:
            if one.metric.kind not in (*TIMED_KINDS, Kind.PHASE) or not one.samples:
                return one
            if len(one.samples) == len(self._turns):
                one = one._replace(samples=tuple(one.samples[index] for index in kept))
            return one if one.metric.kind is Kind.PHASE else one._replace(details=details)

        return replace(outcome, measurements=list(map(sifted, outcome.measurements)))
