"""Goodput, saturation and the search for the highest rate, against queues whose behaviour is known."""

import asyncio
import heapq
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from mock_endpoint import Mock
from virtual_load import measure, values

from longwatch.measure.load.answer import Outcome
from longwatch.measure.load.arrivals import poisson_arrivals, typical_arrivals, unserved_share
from longwatch.measure.load.figures import CellResult
from longwatch.measure.load.plan import LoadCell
from longwatch.measure.load.search import Search
from longwatch.measure.load.traffic import Exchange, Repeat
from longwatch.results.goals import Goals

SEARCH = LoadCell(64)


def waits(arrivals, slots, service_s):
    """First come, first served."""
    free, found = [0.0] * slots, []
    for arrival in arrivals:
        start = max(arrival, free[0])
        heapq.heapreplace(free, start + service_s)
        found.append(start - arrival)
    return np.array(found)


def capacity(slots, service_s, wait_s):
    """The rate at which 1% of a long Poisson stream wait longer."""
    times = np.random.default_rng(1).exponential(size=30_000).cumsum()
    low, high = 0, slots / service_s
    for _ in range(8):
        rate = (low + high) / 2
        low, high = (
            (rate, high) if np.mean(waits((times / rate).tolist(), slots, service_s) > wait_s) <= 0.01 else (low, rate)
        )
    return low


@pytest.mark.parametrize(
    ("goals", "good"), [("ttft:250", 2), ("ttft:250,e2el:200", 1), ("tpot:20", 4), ("tpot:19", 0), ("e2el:0.6s", 3)]
)
def test_goodput_counts_the_requests_that_meet_every_goal(goals, good):
    # Four arrive at once, and each takes 0.2 s of the only slot.
    mock = Mock(first_token_s=0.04, token_gap_s=0.02, slots=1)
    result = measure(mock, LoadCell(64, concurrency=4), num_requests=4, output_tokens=9, goals=Goals.parse(goals))
    assert (values(result)["goal_attainment"], values(result)["request_goodput"]) == pytest.approx(
        (25 * good, good / 0.8)
    )


def test_40_requests_a_second_offered_and_18_served_is_saturated():
    mock = Mock(first_token_s=1 / 6, token_gap_s=0, slots=3)
    result = measure(mock, LoadCell(64, request_rate=40), num_requests=60, num_repeats=1, output_tokens=3)
    assert values(result)["saturation"] == pytest.approx(100 * (1 - 18 / 40), abs=6)


@pytest.mark.parametrize("turns", [1, 3])
def test_long_answers_that_overlap_are_not_saturation(turns):
    mock = Mock(first_token_s=1, prompt_token_s=0.01)
    result = measure(mock, LoadCell(64, request_rate=10), num_requests=10, num_repeats=1, turns=turns)
    assert values(result)["request_throughput"] < 4 and values(result)["saturation"] == 0


@pytest.mark.parametrize("count", [8, 40, 400])
def test_a_queue_at_70_percent_is_seldom_called_saturated_and_one_at_300_percent_always(count):
    def share_marked(load):
        schedules = [poisson_arrivals(count, load, seed) for seed in range(100)]
        return np.mean([unserved_share(times, waits(times, 1, 1)) > 0 for times in schedules])

    assert share_marked(0.7) <= 0.02 and share_marked(3) >= 0.95


@pytest.mark.parametrize(
    ("slots", "service_s", "wait_s"),
    [(1, 0.05, 0.1), (2, 4, 4), (4, 0.2, 0.15), (8, 0.2, 0.2), (64, 10, 1), (4, 0.1, 600)],
)
def test_the_search_finds_the_capacity_of_a_simulated_queue(slots, service_s, wait_s):
    goals = Goals({"e2el": 1000 * (service_s + wait_s)})

    async def send(rate, count):
        times = typical_arrivals(count, rate or 0.001 / service_s, 0)
        ends = waits(times, slots, service_s) + service_s
        done = [
            Exchange(Outcome.OK, "", 200, True, at, 0, end, end, 1, 0, 1, 1, 1)
            for at, end in zip(times, ends, strict=True)
        ]
        cell = replace(SEARCH, request_rate=rate, concurrency=None if rate else 1)
        return CellResult(cell, {}, "", [Repeat(done, {256: Counter()}, times[-1], 0)], goals=goals)

    found = asyncio.run(Search(send, None, 12_800, lambda _: None).run())
    assert found == pytest.approx(capacity(slots, service_s, wait_s), rel=0.15)


def test_the_search_through_the_client_is_one_series_and_a_repeat_starts_at_its_result():
    mock, goals = Mock(first_token_s=0.2, token_gap_s=0, slots=4), Goals.parse("ttft:400")
    result = measure(mock, SEARCH, num_requests=24, output_tokens=3, goals=goals)
    (found,) = result.measurements
    assert (found.metric.benchmark, found.metric.params["goals"]) == ("endpoint.max_request_rate", "ttft:400")
    assert found.samples == (found.value, found.value)
    held, broke = (trial.rate for trial in result.trials[-2:])
    assert held == found.value and broke == pytest.approx(1.044 * held, rel=0.01)
    assert max(waits(typical_arrivals(24, held, 0), 4, 0.2)) <= 0.2 < max(waits(typical_arrivals(24, broke, 0), 4, 0.2))


def test_trials_that_the_server_takes_all_at_once_give_no_rate():
    # It serves 16 a second, and 8 requests never fill it.
    result = measure(Mock(first_token_s=1, token_gap_s=0, slots=16), SEARCH, num_requests=8, output_tokens=3)
    assert values(result) == {"max_request_rate": None} and "raise --requests" in result.failure


def test_a_rate_at_which_the_server_sheds_load_is_too_high_and_no_failure():
    result = measure(Mock(first_token_s=1, token_gap_s=0, capacity=4), SEARCH, num_requests=16, num_repeats=1)
    found = values(result)["max_request_rate"]
    assert (
        max(waits(typical_arrivals(16, found, 0), 4, 1)) == 0 < max(waits(typical_arrivals(16, 1.05 * found, 0), 4, 1))
    )
    assert "rejected" in result.curve[-1].objection


@pytest.mark.parametrize(
    ("mock", "cause"),
    [
        (Mock(first_token_s=0.5), "1 of 1 requests missed the goals"),
        (Mock(fault="500", fault_after=30), "out of memory"),
    ],
    ids=["too slow", "dies"],
)
def test_a_server_that_fails_the_goals_when_idle_has_no_rate(mock, cause):
    result = measure(mock, SEARCH, num_requests=16, goals=Goals.parse("ttft:400"))
    assert result.measurements[0].status == "failed"
    assert "no rate holds: even one at a time" in result.failure and cause in result.failure
