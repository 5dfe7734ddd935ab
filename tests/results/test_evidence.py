import json
import random
import tarfile
from pathlib import Path

import pytest
from stored_results import LATENCY, MEMORY, STEPS, commit, metric, noisy

from longwatch.cli import main
from longwatch.results.records import Kind
from longwatch.results.reports.regressions import render_regressions

FLOWKIT = Path(__file__).parents[3] / "shared/data/asv-real/flowkit/results.tar.xz"


def unfixed(stored):
    """Each alert's state by its commit's number."""
    alerts = stored.regressions().alerts
    return {int(alert.commit.subject.split()[1]): alert.state for alert in alerts if alert.state != "fixed"}


def caveat(stored):
    return stored.regressions().alerts[0].shifts[0].caveat


def rerun(stored, at, values, one=LATENCY):
    for value in values:
        stored.run(at, {one: value})


@pytest.mark.parametrize("one", [LATENCY, metric("rate", Kind.THROUGHPUT, "tokens/s", higher_is_better=True)])
def test_a_short_gain_that_is_lost_is_suspected_and_every_report_says_so(stored, one):
    stored.history({one: noisy([100] * 50 + [115 if one.higher_is_better else 87] * 8 + [100] * 40)})
    assert unfixed(stored) == {58: "suspected"}
    for output_format in ("table", "markdown", "json"):
        report = render_regressions(stored.regressions(), lambda alert: {}, output_format)
        assert "a short gain was lost" in report
        assert "after 8 better commits" in report


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([100] * 50 + [87] * 30 + [100] * 9, {80: "confirmed"}),  # A long gain.
        ([100] * 50 + [50] * 8 + [115] * 9, {58: "confirmed"}),  # Worse than usual.
        ([100] * 4 + [87] * 9 + [100] * 9, {13: "confirmed"}),  # The better level is the usual one.
        ([100] * 10 + [150] * 10 + [100] * 5 + [150] * 9, {25: "confirmed"}),  # Reverted, and landed again.
        ([100] * 10 + [150] * 60 + [100] * 5 + [150] * 9, {10: "confirmed", 75: "suspected"}),
    ],
)
def test_a_gain_hides_no_real_regression(stored, levels, expected):
    stored.history({LATENCY: noisy(levels)})
    assert unfixed(stored) == expected


def test_a_lost_gain_is_confirmed_only_by_measuring_both_commits_in_turns(stored):
    stored.history({LATENCY: noisy([100] * 30 + [87] * 5 + [100])})
    rerun(stored, 35, noisy([100] * 4))
    assert unfixed(stored) == {35: "suspected"}
    rerun(stored, 34, noisy([87] * 3))
    assert unfixed(stored) == {35: "confirmed"}


@pytest.mark.parametrize("num_earlier", [1, 2, 5, 8, 30])
@pytest.mark.parametrize("ratio", [1.3, 6])
def test_repeated_runs_confirm_a_commit_that_nothing_follows(stored, num_earlier, ratio):
    stored.history({MEMORY: noisy([1e9] * num_earlier)})
    seen = []
    for value in noisy([ratio * 1e9] * 4, seed=1):
        stored.run(num_earlier, {MEMORY: value})
        seen.append((unfixed(stored)[num_earlier], stored.regressions().exit_code))
    assert seen == [("suspected", 0)] * 2 + [("confirmed", 1)] * 2


@pytest.mark.parametrize("num_earlier", [1, 30])
@pytest.mark.parametrize("runs", [(1.5, 1.0, 2.1), (1.5, 1.5, 1.0, 1.0, 1.5)])
def test_repeated_runs_that_disagree_confirm_nothing(stored, num_earlier, runs):
    stored.history({LATENCY: noisy([1.0] * num_earlier)})
    rerun(stored, num_earlier, runs)
    assert stored.regressions().exit_code == 0


def test_a_flip_between_two_levels_is_suspected_until_it_outlasts_the_earlier_ones(stored):
    stored.history({LATENCY: noisy(([1.0] * 12 + [1.4] * 6) * 3)})
    assert unfixed(stored) == {48: "suspected"}
    assert "flips" in caveat(stored)
    stored.history({LATENCY: noisy([1.4] * 14)}, start=54)
    assert unfixed(stored) == {48: "confirmed"}


def test_series_that_flip_together_prove_no_more_than_one(stored):
    levels = [1.0] * 30 + [1.4, 1.4, 1.0] * 10 + [1.4] * 2
    stored.history({metric(f"m{number}"): noisy(levels, seed=number) for number in range(30)})
    assert unfixed(stored) == {30: "suspected"}


@pytest.mark.parametrize(("last", "state"), [(1.35, "suspected"), (2.5, "confirmed")])
def test_a_step_must_exceed_the_series_own_swings(stored, last, state):
    levels = [1.0, 0.8, 1.1, 0.9, 0.7, 1.0, 1.2, last]
    stored.history({LATENCY: noisy([level for level in levels for _ in range(10)])})
    assert unfixed(stored)[70] == state


@pytest.mark.parametrize(
    ("ratio", "sigma", "num_moved", "num_series", "state"),
    [
        (1.1, 0.04, 1, 1, "suspected"),
        (1.06, 0.01, 1, 1, "confirmed"),
        (1.06, 0.01, 1, 200, "suspected"),
        (1.06, 0.01, 10, 200, "confirmed"),
        (1.15, 0.01, 1, 200, "confirmed"),
    ],
)
def test_a_small_step_needs_quiet_or_company(stored, ratio, sigma, num_moved, num_series, state):
    moved = {metric(f"m{number}"): noisy([1.0] * 30 + [ratio] * 30, sigma, seed=number) for number in range(num_moved)}
    stored.history(moved | {metric(f"m{number}"): [1.0] + [None] * 59 for number in range(num_moved, num_series)})
    assert list(unfixed(stored).values()) == [state]
    assert ("small beside its noise" in caveat(stored)) == (state == "suspected")


def test_a_clean_step_is_confirmed_in_spite_of_earlier_spikes(stored):
    rng = random.Random(0)
    stored.history({LATENCY: noisy([1.3 if rng.random() < 0.06 else 1.0 for _ in range(77)] + [1.0] * 3 + [1.3] * 8)})
    assert unfixed(stored) == {80: "confirmed"}


def test_a_counter_needs_no_more_evidence(stored):
    stored.history({STEPS: [100] * 20 + [99, 100] * 5})
    assert stored.regressions().alerts[0].commit == commit(29)
    assert unfixed(stored) == {29: "confirmed"}


@pytest.mark.skipif(not FLOWKIT.is_file(), reason="FlowKit's history is not at ../shared/data/asv-real/flowkit")
def test_a_real_history_has_few_confirmed_alerts_and_its_large_steps_among_them(tmp_path, capsys):
    with tarfile.open(FLOWKIT) as archive:
        archive.extractall(tmp_path, filter="data")
    database = ["--db", str(tmp_path / "flowkit.db")]
    assert main(["import", str(tmp_path / "results"), *database]) == 0
    capsys.readouterr()
    main(["regressions", "--format", "json", *database])
    states = {alert["commit"][:8]: alert["state"] for alert in json.loads(capsys.readouterr().out)["alerts"]}
    assert list(states.values()).count("confirmed") <= 10
    assert {states["bc32e37c"], states["b61b1e69"]} <= {"confirmed", "ended"}
    assert "confirmed" not in (states.get("26a6f284"), states.get("273db783"))
