"""A metric near zero, such as the soak's growth, is judged by differences."""

import random

import pytest
from stored_results import MEMORY, sha

from longwatch.results.records import Kind, Metric
from longwatch.results.settings import Settings

GROWTH = Metric("soak.memory_growth_per_1000_requests", unit="bytes", kind=Kind.MEMORY)
LEAK = 1.4e6


def growths(seed, leaks):
    """What the allocator does by itself spans three orders of magnitude."""
    rng = random.Random(seed)
    return [leak + 10 ** rng.uniform(2.3, 5.3) for leak in leaks]


@pytest.mark.parametrize("num_runs", [1, 2, 3])
def test_compare_finds_a_leak_over_a_base_that_varies_a_thousandfold(stored, num_runs):
    for at, leak in enumerate((0, 0, LEAK)):
        for value in growths(at, [leak] * num_runs):
            stored.run(at, {GROWTH: value})

    (same,), (leaky,) = stored.compare(0, 1).rows, stored.compare(1, 2).rows

    assert (same.verdict, leaky.verdict) == ("unchanged", "regressed")
    assert leaky.ratio == leaky.head / leaky.base and "judged by the difference, +1." in leaky.note


@pytest.mark.parametrize(("seed", "num_before"), [(0, 2), (1, 4), (2, 8), (3, 15), (4, 40), (5, 40)])
def test_the_history_confirms_a_leak_at_its_commit_and_nothing_else(stored, seed, num_before):
    stored.history({GROWTH: growths(seed, [0] * num_before + [LEAK] * 4)})

    (alert,) = stored.regressions().alerts

    assert (alert.commit.hash, alert.state) == (sha(num_before), "confirmed")
    assert alert.shifts[0].after - alert.shifts[0].before == pytest.approx(LEAK, abs=2e5)


def test_a_small_floor_leaves_a_large_value_to_its_ratio(stored):
    stored.history({MEMORY: [4e8, 4.6e8]})

    (row,) = stored.compare(settings=Settings(metrics={"peak_memory": {"floor": 1e6}})).rows

    assert (row.verdict, row.ratio) == ("regressed", pytest.approx(1.15)) and "difference" not in row.note
