"""Wrong verdicts that users of other benchmark trackers have reported."""

from dataclasses import replace

import pytest
from stored_results import LATENCY, MACHINE, PROBE, metric, noisy, sha

from longwatch.results.records import Kind, Machine
from longwatch.results.reports.comparison import render_comparison


def test_a_changing_host_name_gives_one_series_and_one_regression(stored):
    stored.run(0, {LATENCY: 10.0}, machine=Machine.from_hardware("runner-17", MACHINE.hardware))
    stored.run(1, {LATENCY: 20.0}, machine=Machine.from_hardware("runner-42", MACHINE.hardware))
    assert len(stored.store.series) == 1
    assert [(row.verdict, row.ratio) for row in stored.compare().rows] == [("regressed", 2.0)]
    assert [shift.ratio for alert in stored.regressions().alerts for shift in alert.shifts] == [2.0]


def test_falling_tokens_per_second_are_a_regression(stored):
    stored.history({metric("rate", Kind.THROUGHPUT, "tokens/s", higher_is_better=True): [100.0, 50.0]})
    assert [(row.verdict, row.ratio) for row in stored.compare().rows] == [("regressed", 0.5)]
    assert [row.verdict for row in stored.compare(1, 0).rows] == ["improved"]
    assert [alert.categories for alert in stored.regressions().alerts] == [["throughput"]]


def test_a_failed_benchmark_does_not_flatter_the_survivors(stored):
    stored.history({metric("a"): [1.0, 1.0], metric("b"): [100.0, "out of memory"]})
    comparison = stored.compare()
    rows = [(row.series.name, row.verdict, row.ratio, row.is_new_failure) for row in comparison.rows]
    assert rows == [("b", "failed", None, True), ("a", "unchanged", 1.0, False)]
    assert comparison.exit_code == 1


def test_results_from_different_cpus_are_incomparable(stored):
    stored.run(0, {LATENCY: 10.0})
    stored.run(1, {LATENCY: 20.0}, machine=Machine.from_hardware(MACHINE.name, {"cpu": "Skylake", "cores": 2}))
    comparison = stored.compare()
    assert [(row.verdict, row.ratio) for row in comparison.rows] == [("incomparable", None)]
    assert "different hardware" in comparison.rows[0].note
    assert comparison.exit_code == 2
    assert stored.regressions().alerts == ()


def test_a_latency_of_zero_has_failed_and_not_improved(stored):
    stored.history({LATENCY: [10.0, 0.0]})
    assert [(row.verdict, row.is_new_failure) for row in stored.compare().rows] == [("failed", True)]
    assert [alert.categories for alert in stored.regressions().alerts] == [["failure"]]


@pytest.mark.parametrize(("num_before", "num_after"), [(1, 1), (12, 1), (12, 6)])
def test_many_series_that_move_with_the_probe_give_one_note_about_the_machine(stored, num_before, num_after):
    levels = [1.0] * num_before + [1.3] * num_after
    stored.history(
        {one: noisy(levels, seed=seed) for seed, one in enumerate([PROBE, *(metric(f"m{n}") for n in range(43))])}
    )
    found = stored.regressions()
    [change] = found.machine_changes
    assert (change.commit.hash, len(change.shifts)) == (sha(num_before), 43)
    assert (found.alerts, found.exit_code) == ((), 0)
    comparison = stored.compare(num_before - 1, num_before)
    assert comparison.counts == {"inconclusive": 43}
    assert render_comparison(comparison).count("The machine changed") == 1


def test_the_same_move_with_a_steady_probe_is_one_alert_on_the_commit(stored):
    columns = {metric(f"m{n}"): noisy([1.0] * 12 + [1.3] * 6, seed=n) for n in range(43)}
    stored.history(columns | {PROBE: noisy([1.0] * 18)})
    found = stored.regressions()
    assert [(alert.commit.hash, len(alert.shifts)) for alert in found.alerts] == [(sha(12), 43)]
    assert found.machine_changes == ()


def test_trouble_that_one_probe_of_four_sees_is_still_the_machines(stored):
    steady = {replace(PROBE, benchmark=f"probe.{name}"): [1.0, 1.0] for name in "abc"}
    stored.history(steady | {PROBE: [1.0, 4.0], LATENCY: [1.0, 2.5]})
    assert (stored.compare().exit_code, stored.regressions().alerts) == (0, ())


def test_a_slower_machine_does_not_excuse_a_far_larger_regression(stored):
    stored.history({PROBE: [1.0, 1.2], LATENCY: [1.0, 3.0], metric("other"): [1.0, 1.2]})
    assert {row.series.name: row.verdict for row in stored.compare().rows} == {
        "ttft": "regressed",
        "other": "inconclusive",
    }
    assert [shift.series.name for alert in stored.regressions().alerts for shift in alert.shifts] == ["ttft"]


def test_a_changed_workload_is_incomparable_and_raises_no_alert(stored):
    stored.history({LATENCY: [1.0, None], replace(LATENCY, version="2"): [None, 5.0]})
    assert [(row.verdict, row.note) for row in stored.compare().rows] == [("incomparable", "the workload changed")]
    assert stored.regressions().alerts == ()
