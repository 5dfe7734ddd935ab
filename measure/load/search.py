"""`--request-rate auto`: the highest rate at which requests meet the goals and no queue builds up."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median_low

from longwatch.measure.load.figures import CellResult, meets, shown_value
from longwatch.results.goals import HOLDING_PERCENT, MAX_RATE
from longwatch.results.records import Measurement

# Rates are 2^(step / 16), which is 4.4% apart. On a fixed grid, an unchanged server gives the very same rate.
_STEPS_TO_DOUBLE = 16
_HIGHEST_STEP = 16 * _STEPS_TO_DOUBLE
_LOWEST_LOAD = 0.01  # requests in flight, on average
_FIRST_REQUESTS, _SHORT_REQUESTS, _FULL_REQUESTS = 4, 16, 400
MAX_TRIAL_REQUESTS = 32 * _FULL_REQUESTS
# A queue shows only once the server is full, which takes as long as an answer does.
_SHORT_ANSWERS, _FULL_ANSWERS, _FULL_S = 3, 10, 10

# Sends so many requests at a rate or, without one, one after another.
Send = Callable[[float | None, int], Awaitable[CellResult]]


@dataclass(frozen=True)
class Trial:
    result: CellResult
    is_full: bool

    @property
    def rate(self) -> float | None:
        return self.result.cell.request_rate

    @cached_property
    def objection(self) -> str:
        """Empty if the rate holds. A 429 misses the goals, and any other fault is enough by itself."""
        result = self.result
        missed = sum(not meets(result.goals, one) for one in result.exchanges)
        if result.is_broken or missed > allowed_misses(len(result.exchanges)):
            return result.failure or f"{missed} of {len(result.exchanges)} requests missed the goals"
        return "a queue built up" if result.saturation else ""


@dataclass(frozen=True)
class SearchResult(CellResult):
    """A repeat is one search, and has found one of the `rates`."""

    rates: Sequence[float] = ()
    trials: Sequence[Trial] = ()

    @property
    def was_client_busy(self) -> bool:
        return any(trial.result.was_client_busy for trial in self.trials if trial.is_full)

    @property
    def curve(self) -> list[Trial]:
        """The newest full trial of each rate, and the short ones below those. The lowest rate comes first."""
        full = {trial.rate: trial for trial in self.trials if trial.rate and trial.is_full}
        lowest = min(full, default=math.inf)
        short = {trial.rate: trial for trial in self.trials if trial.rate and trial.rate < lowest}
        return [trial for _, trial in sorted((short | full).items())]

    @cached_property
    def measurements(self) -> list[Measurement]:
        """The trials are no series, since their rates differ from run to run. The Load page draws them from here."""
        trials = [
            {
                "request_rate": trial.rate,
                "failure": trial.result.failure,
                "figures": {name: shown_value(one) for name, one in trial.result.figures().items()},
            }
            for trial in self.curve
        ]
        metric = self._rate(MAX_RATE, "requests/s", by_goals=True)
        found = self._judged(metric, self.rates, median_low(self.rates) if self.rates else None)
        return [found._replace(details={"trials": trials})]


class NoRateFound(Exception):
    """Says why."""


def allowed_misses(num_requests: int) -> int:
    return num_requests * (100 - HOLDING_PERCENT) // 100


@dataclass
class Search:
    """`num_requests` is the user's size of a trial, and `most_requests` as many as can be held."""

    send: Send
    num_requests: int | None
    most_requests: int
    report: Callable[[Trial], None]
    trials: list[Trial] = field(default_factory=list)
    _answer_s: float = 0

    async def run(self, earlier_rate: float | None = None) -> float:
        """Short trials find the region, unless an earlier search has. Only full ones decide."""
        await self._try_alone(_FIRST_REQUESTS, must_meet_goals=False)
        one_at_a_time = _step_of(1 / self._answer_s)
        if earlier_rate:
            step, stride = _step_of(earlier_rate), 1
        else:
            stride = _STEPS_TO_DOUBLE // 2
            step = await self._first_overload(one_at_a_time) - stride
        held, broke, has_held_alone = None, None, False
        while held is None or broke is None or broke - held > 1:
            if held is None and broke is not None and step < one_at_a_time and not has_held_alone:
                # Lower rates take ever longer, so first see whether the server can meet the goals at all.
                await self._try_alone(self._size(_rate_at(step), is_full=True), must_meet_goals=True)
                has_held_alone = True
            if objection := await self._try(step, is_full=True):
                broke = step
            else:
                held = step
                self._require_enough_requests(_rate_at(step))
            if held is not None and broke is not None:
                step = (held + broke) // 2
            elif held is None and _rate_at(step) * self._answer_s < _LOWEST_LOAD:
                raise NoRateFound(f"no rate holds: even at {_rate_at(step):g} requests a second, {objection}")
            elif held is not None and held >= _HIGHEST_STEP:
                break
            else:
                step, stride = step + (-stride if held is None else stride), min(2 * stride, _STEPS_TO_DOUBLE // 2)
        assert held is not None
        return _rate_at(held)

    def _require_enough_requests(self, rate: float) -> None:
        """A server that can take a whole trial at once would hold any rate."""
        if self.num_requests and self.num_requests < rate * self._answer_s:
            raise NoRateFound(
                f"at {rate:g} requests a second, all {self.num_requests:,} arrive before the first is answered, "
                "so no queue can show; raise --requests, or leave it out"
            )

    async def _first_overload(self, step: int) -> int:
        step -= step % _STEPS_TO_DOUBLE
        while step < _HIGHEST_STEP and not await self._try(step, is_full=False):
            step += _STEPS_TO_DOUBLE
        return step

    async def _try(self, step: int, *, is_full: bool) -> str:
        rate = _rate_at(step)
        trial = await self._trial(rate, self._size(rate, is_full=is_full), is_full)
        if trial.result.is_broken:
            # A server that has died would pass for one that is overloaded.
            await self._try_alone(_FIRST_REQUESTS, must_meet_goals=False)
        return trial.objection

    async def _try_alone(self, count: int, *, must_meet_goals: bool) -> None:
        trial = await self._trial(None, count, must_meet_goals)
        if trial.result.failure or (must_meet_goals and trial.objection):
            raise NoRateFound(f"no rate holds: even one at a time, {trial.objection}")
        self._answer_s = self._answer_s or fmean(one.end_to_end_s for one in trial.result.exchanges)

    async def _trial(self, rate: float | None, count: int, is_full: bool) -> Trial:
        self.trials.append(trial := Trial(await self.send(rate, count), is_full))
        self.report(trial)
        return trial

    def _size(self, rate: float, *, is_full: bool) -> int:
        if not is_full:
            count = max(_SHORT_REQUESTS, math.ceil(_SHORT_ANSWERS * self._answer_s * rate))
            return min(count, self.num_requests or self.most_requests)
        # In doublings, so that neighbouring rates mostly get the same schedule.
        needed = max(_FULL_S, _FULL_ANSWERS * self._answer_s) * rate / _FULL_REQUESTS
        return self.num_requests or min(_FULL_REQUESTS << max(math.ceil(math.log2(needed)), 0), self.most_requests)


def _rate_at(step: int) -> float:
    return float(f"{2 ** (step / _STEPS_TO_DOUBLE):.3g}")


def _step_of(rate: float) -> int:
    return round(_STEPS_TO_DOUBLE * math.log2(rate))
