"""`load URL_A URL_B`: two servers take turns, and each pair of repeats counts towards the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import fields

from longwatch.measure.console import say
from longwatch.measure.load.figures import CellResult
from longwatch.measure.load.generator import LoadGenerator
from longwatch.measure.load.plan import LoadCell, Plan
from longwatch.results.compare import FALSE_ALARM_RATE, Comparison, Row, compare, with_budgets, with_notes
from longwatch.results.compare.estimate import level, raised
from longwatch.results.compare.pairs import paired_estimate
from longwatch.results.compare.verdict import Verdict
from longwatch.results.goals import BAND
from longwatch.results.records import Commit, Kind, Machine, Measurement, Metric, Observation, Params, Series
from longwatch.results.settings import NOISY_KINDS, Settings
from longwatch.results.units import format_params

SIDES = "AB"
_MAX_ROUNDS = 3
_MIN_PAIRS = 3  # By their own spread, two pairs could not prove even a tenfold change.
_NO_MACHINE = Machine("", "")

Pair = Sequence[CellResult]


async def measure_pair(generators: Sequence[LoadGenerator], cell: LoadCell, settings: Settings) -> Pair:
    """In the order A B, B A, A B and so on, so that neither a drift nor going first favours a side."""
    plan, results, num_pairs = generators[0].plan, [generator.start(cell) for generator in generators], 0
    for _ in range(_max_rounds(plan)):
        if num_pairs:
            if cell.is_search or not any(map(_is_worth_more, judge([results], plan, settings).rows)):
                break
            say(f"  {num_pairs} pairs leave a verdict open, so more follow.")
        for _ in range(plan.repeats_of(cell, is_paired=True)):
            for side in (1, 0) if num_pairs % 2 else (0, 1):
                results[side] = await generators[side].repeat(results[side])
            num_pairs += 1
            if any(result.is_broken for result in results):
                return results
    return results


def judge(pairs: Sequence[Pair], plan: Plan, settings: Settings) -> Comparison:
    """A is the base, and B the head."""
    series: dict[int, Series] = {}
    sides: tuple[list[Observation], ...] = ([], [])
    estimates = {}
    for pair in pairs:
        for metric, measured in _matched(pair):
            series[len(series)] = one = _series(len(series), metric, _differences(pair)[0] | _differences(pair)[1])
            base, head = (_observations(one, measurement) for measurement in measured)
            sides[0].extend(base)
            sides[1].extend(head)
            if one.kind in NOISY_KINDS and all(found and len(found.samples) >= _MIN_PAIRS for found in measured):
                offset = settings.rule(one).offset(min(level(base), level(head)))
                rounds = list(zip(raised(base, offset), raised(head, offset), strict=False))
                if estimate := paired_estimate(rounds, samples_are_paired=False, is_memory=one.kind is Kind.MEMORY):
                    estimates[one.id] = estimate
    first, second = (
        Commit(f"{side} ({format_params(own)})" if own else side)
        for side, own in zip(SIDES, _differences(pairs[0]), strict=True)
    )
    # Each look at the verdicts is another chance of a false alarm.
    rate = FALSE_ALARM_RATE / _max_rounds(plan) * len(pairs) / len(plan.cells)
    comparison = compare(first, second, series, *sides, settings=settings, estimates=estimates, false_alarm_rate=rate)
    if comparison.counts[Verdict.INCONCLUSIVE]:
        comparison = with_notes(comparison, "More --repeats or --requests may settle the inconclusive rows.")
    return with_budgets(comparison, settings)


def _max_rounds(plan: Plan) -> int:
    return 1 if plan.num_repeats else _MAX_ROUNDS


def _is_worth_more(row: Row) -> bool:
    """Tails and single bands rest on a few requests, and may never settle."""
    return (
        row.verdict is Verdict.INCONCLUSIVE and not row.series.name.endswith("_p99") and BAND not in row.series.params
    )


def _differences(pair: Pair) -> list[dict[str, object]]:
    """Each side's parameters that the other does not share."""
    return [
        {name: value for name, value in own.params.items() if other.params.get(name) != value}
        for own, other in (pair, pair[::-1])
    ]


def _matched(pair: Pair) -> Iterator[tuple[Metric, list[Measurement | None]]]:
    sides = [{(one.metric.name, one.metric.params.get(BAND)): one for one in result.measurements} for result in pair]
    for key, one in (sides[0] | sides[1]).items():
        yield one.metric, [side.get(key) for side in sides]


def _series(number: int, metric: Metric, differing: Params) -> Series:
    described = {one.name: getattr(metric, one.name) for one in fields(metric)}
    described["params"] = {name: value for name, value in metric.params.items() if name not in differing}
    return Series(**described, id=number, machine=_NO_MACHINE)


def _observations(series: Series, measurement: Measurement | None) -> list[Observation]:
    """One for each repeat."""
    if measurement is None:
        return []
    values = measurement.samples or [measurement.value]
    return [
        Observation(series.id, run, measurement.status, value, (), measurement.reason)
        for run, value in enumerate(values)
    ]
