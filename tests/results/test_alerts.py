import pytest
from stored_results import LATENCY, MEMORY, STEPS, commit, metric, noisy, sha

from longwatch.results.alerts import find_regressions
from longwatch.results.alerts.triage import decide
from longwatch.results.records import Commit, Kind
from longwatch.results.settings import Settings


def summary(stored):
    """Each alert as its commit's number, state and categories."""
    return [
        (int(alert.commit.subject.split()[1]), alert.state, *alert.categories) for alert in stored.regressions().alerts
    ]


def accept(stored, note="worth it"):
    decide(stored.store, stored.regressions().alerts[0], accepted=True, note=note)


def test_series_that_move_at_one_commit_are_one_alert_and_the_largest_comes_first(stored):
    stored.history(
        {
            LATENCY: noisy([1.0] * 8 + [1.2] * 16),
            MEMORY: noisy([1.0] * 8 + [1.4] * 16),
            metric("tpot"): noisy([1.0] * 16 + [2.0] * 8),
            metric("faster"): noisy([1.0] * 12 + [0.5] * 12),
            metric("spike"): noisy([1.0] * 12 + [3.0] + [1.0] * 11),
        }
    )
    assert summary(stored) == [(16, "confirmed", "latency"), (8, "confirmed", "memory", "latency")]
    assert [shift.ratio for shift in stored.regressions().alerts[1].shifts] == pytest.approx([1.4, 1.2], rel=0.02)


def test_an_alert_names_the_last_good_commit_and_the_unmeasured_ones(stored):
    stored.writer.record_commits("demo", map(commit, range(16)))
    stored.history({LATENCY: noisy([1.0] * 8)})
    stored.history({LATENCY: noisy([1.5] * 5)}, start=11)
    [alert] = stored.regressions().alerts
    assert (alert.last_good, alert.unmeasured, alert.commit) == (commit(7), tuple(map(commit, (8, 9, 10))), commit(11))


def test_an_alert_is_suspected_then_confirmed_then_fixed(stored):
    stored.history({LATENCY: noisy([1.0] * 12)})
    seen = []
    for index, value in enumerate(noisy([1.5] * 5 + [1.0] * 3), 12):
        stored.run(index, {LATENCY: value})
        found = stored.regressions()
        seen += [(alert.state, found.exit_code) for alert in found.alerts]
    assert seen == [("suspected", 0)] * 2 + [("confirmed", 1)] * 5 + [("fixed", 0)]
    assert found.alerts[0].shifts[0].fixed_in == commit(17)


@pytest.mark.parametrize("gap", [1, 2])
@pytest.mark.parametrize("start", [1, 2, 3, 4, 15])
def test_two_culprits_in_a_row_are_two_alerts(stored, start, gap):
    stored.history({LATENCY: noisy([1.0] * start + [1.3] * gap + [1.95] * 4, sigma=0.004)})
    assert summary(stored) == [(start + gap, "confirmed", "latency"), (start, "confirmed", "latency")]
    assert [alert.shifts[0].ratio for alert in stored.regressions().alerts] == pytest.approx([1.5, 1.3], rel=0.02)


def test_a_partial_recovery_is_no_fix(stored):
    stored.history({LATENCY: noisy([1.0] * 8 + [2.0] * 8 + [1.6] * 8)})
    assert summary(stored) == [(8, "confirmed", "latency")]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([10], []),
        ([10, 15], [(1, "suspected", "latency")]),
        ([10, 10, 15], [(2, "suspected", "latency")]),
        ([10, 10, 15, 15], [(2, "suspected", "latency")]),
        ([10, 15, 15, 15], [(1, "confirmed", "latency")]),
        ([10, 15, 15, 15, 15, 15, 15], [(1, "confirmed", "latency")]),
        ([10, 10, 15, 15, 15, 15], [(2, "confirmed", "latency")]),
        ([10, 15, 10], [(1, "fixed", "latency")]),
        ([10, 15, 10, 10, 10, 10, 10], []),
        ([10, 7, 10, 10, 10], [(2, "suspected", "latency")]),
        ([10, 7, 10, 10, 10, 10], []),
        ([10, 10.8, 10.2, 10.9], []),
    ],
)
def test_a_young_history_shows_large_regressions_and_no_noise(stored, levels, expected):
    stored.history({LATENCY: [(0.98 * level, level, 1.02 * level) for level in levels]})
    assert summary(stored) == expected


def test_a_young_history_of_wild_samples_raises_no_alert(stored):
    stored.history({LATENCY: [(7.0, 10.0, 14.0), (8.0, 12.0, 17.0)]})
    assert summary(stored) == []


def test_a_slow_drift_is_one_alert(stored):
    stored.history({LATENCY: noisy([1.0] * 20 + [1 + 0.01 * step for step in range(40)] + [1.4] * 20)})
    [alert] = stored.regressions().alerts
    assert alert.shifts[0].ratio == pytest.approx(1.4, abs=0.05)
    assert alert.shifts[0].drift_end is not None


def test_an_exact_counter_is_confirmed_by_one_run(stored):
    stored.history({STEPS: [1000, 1001], metric("pairs", Kind.DATA_COUNTER, "count"): [1000, 1005]})
    assert summary(stored) == [(1, "confirmed", "counter")]
    assert len(stored.regressions().alerts[0].shifts) == 1


def test_lost_accuracy_and_a_failed_output_check_are_alerts(stored):
    accuracy = metric("needles", Kind.ACCURACY, "fraction", higher_is_better=True)
    stored.history({accuracy: [1.0, 0.95, 0.95], metric("error", Kind.CHECK): [1e-6, 1e-6, "wrong output"]})
    assert summary(stored) == [(2, "confirmed", "failure"), (1, "suspected", "accuracy")]


def test_a_failure_is_an_alert_until_it_works_again_unless_it_never_did(stored):
    stored.history({LATENCY: [1.0, "SIGSEGV", "SIGSEGV"], metric("never"): ["no GPU"] * 3})
    [alert] = stored.regressions().alerts
    assert [(shift.reason, shift.last_good, shift.state) for shift in alert.shifts] == [
        ("SIGSEGV", commit(0), "confirmed")
    ]
    stored.run(3, {LATENCY: 1.0})
    assert summary(stored) == [(1, "fixed", "failure")]


def test_an_accepted_alert_survives_new_data_and_can_be_reopened(stored):
    stored.history({LATENCY: noisy([1.0] * 10 + [1.5] * 4)})
    accept(stored)
    stored.history({LATENCY: noisy([1.5] * 4 + [2.0] * 4)}, start=14)
    assert summary(stored) == [(18, "confirmed", "latency"), (10, "accepted", "latency")]
    accepted = stored.regressions().alerts[1]
    assert accepted.note == "worth it"
    decide(stored.store, accepted, accepted=False)
    assert summary(stored) == [(10, "confirmed", "latency"), (18, "confirmed", "latency")]


def test_acceptance_follows_an_alert_to_the_commit_that_a_bisection_finds(stored):
    stored.writer.record_commits("demo", map(commit, range(20)))
    stored.history({LATENCY: noisy([1.0] * 8)})
    stored.history({LATENCY: noisy([1.5] * 4)}, start=16)
    accept(stored)
    stored.history({LATENCY: noisy([1.0] * 2 + [1.5] * 6)}, start=8)
    assert summary(stored) == [(10, "accepted", "latency")]


def test_acceptance_covers_neither_the_next_commit_nor_another_sort_of_regression(stored):
    stored.history({STEPS: [10, 11], MEMORY: [1.0, None]})
    accept(stored)
    stored.run(2, {STEPS: 12})
    stored.run(1, {MEMORY: "out of memory"})
    assert summary(stored) == [(1, "confirmed", "failure"), (2, "confirmed", "counter")]


def analysed_again(stored, settings=None):
    names = []
    store = stored.store
    find_regressions(store, settings, progress=lambda ids: [names.append(store.series[one].name) or one for one in ids])
    return names


def test_only_changed_series_are_analysed_again(stored):
    stored.history({LATENCY: noisy([1.0] * 8 + [2.0] * 8), MEMORY: noisy([1.0] * 16)})
    fresh = stored.regressions()
    assert analysed_again(stored) == []
    assert stored.regressions() == fresh
    stored.run(16, {MEMORY: 1.0})
    assert analysed_again(stored) == ["peak_memory"]
    assert analysed_again(stored, Settings(metrics={"ttft": {"threshold": 20}})) == ["ttft"]


def test_a_new_order_of_commits_is_analysed_again(stored):
    stored.run(Commit(sha(1)), {STEPS: 2})
    stored.run(Commit(sha(0)), {STEPS: 1})
    assert summary(stored) == []
    stored.writer.record_commits("demo", [commit(0), commit(1)])
    assert summary(stored) == [(1, "confirmed", "counter")]
