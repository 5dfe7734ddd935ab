"""A time whose threads waited for a core neither blames nor clears a commit."""

import pytest
from stored_results import LATENCY

from longwatch.results.compare.pairs import ROUNDS_TO_OUTWAIT, paired_estimate
from longwatch.results.records import Measurement, Observation, Status
from longwatch.results.settings import Settings


def waited(value, cpu_wait=0.6):
    return Measurement(LATENCY, value, details={"cpu_wait": cpu_wait})


@pytest.mark.parametrize(("base", "head"), [(1.0, waited(1.8)), (waited(1.8), 1.8), (waited(1.8), 1.0)])
def test_a_disturbed_run_makes_a_comparison_inconclusive_and_breaks_no_budget(stored, base, head):
    stored.history({LATENCY: [base, head]})
    (row,) = stored.compare(settings=Settings(metrics={"ttft": {"max": 1.5}})).rows
    assert row.verdict == "inconclusive" and "threads waited 0.60 s" in row.note


def test_a_quiet_rerun_replaces_disturbed_ones(stored):
    for head in (waited(2.0), waited(2.1), 1.0):
        stored.run(1, {LATENCY: head})
    stored.run(0, {LATENCY: 1.0})
    (row,) = stored.compare().rows
    assert (row.verdict, row.head) == ("unchanged", 1.0)


def test_disturbed_rounds_count_only_on_a_machine_that_is_never_quiet():
    def estimate(num_quiet, num_busy):
        def execution(value, wait):
            return Observation(1, 1, Status.OK, value, (value,) * 3, details={"cpu_wait": wait})

        rounds = [(execution(1, 0), execution(1, 0))] * num_quiet + [(execution(1, 0), execution(2, 0.6))] * num_busy
        found = paired_estimate(rounds, samples_are_paired=True, is_memory=False)
        return round(found.change, 2), bool(found.disturbance)

    assert estimate(1, 2) == estimate(3, ROUNDS_TO_OUTWAIT) == (0, False)
    assert estimate(0, ROUNDS_TO_OUTWAIT - 1) == (0.69, True)
    assert estimate(0, ROUNDS_TO_OUTWAIT) == (0.69, False)
