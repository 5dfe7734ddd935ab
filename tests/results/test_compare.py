import json
import math
import random
import shlex
from dataclasses import replace
from statistics import median

import pytest
from stored_results import LATENCY, MACHINE, MEMORY, PROBE, STEPS, ToyRepository, commit, metric, noisy

from longwatch.cli import main
from longwatch.results.compare import compare
from longwatch.results.compare.estimate import Basis, Estimate
from longwatch.results.compare.student import t_quantile
from longwatch.results.errors import ResultsError
from longwatch.results.records import Kind, Measurement, Observation, Series, Status
from longwatch.results.reports.comparison import render_comparison
from longwatch.results.settings import Settings


def verdicts(comparison):
    return {row.series.name: row.verdict for row in comparison.rows}


def around(value, spread=0.01):
    return (value * (1 - spread), value, value * (1 + spread))


def simulate(rng, num_series, factor=1.0, *, between, within, executions=1, history=0, kind=Kind.LATENCY):
    """Each process has its own offset, which its samples do not show. Only the first 4 series change."""
    series = {one: Series(f"b{one}", kind=kind, id=one, machine=MACHINE) for one in range(num_series)}

    def execute(one, level):
        offset = level * rng.lognormvariate(0, between)
        samples = tuple(offset * rng.lognormvariate(0, within) for _ in range(3))
        return Observation(one, 0, Status.OK, median(samples), samples)

    base = [execute(one, 1) for one in series for _ in range(executions)]
    head = [execute(one, factor if one < 4 else 1) for one in series for _ in range(executions)]
    earlier = {one: [execute(one, 1).value for _ in range(history)] for one in series}
    return compare(commit(0), commit(1), series, base, head, history=earlier)


@pytest.mark.parametrize(
    ("tail", "degrees", "published"),
    [
        (0.025, 1, 12.706),
        (0.025, 2, 4.303),
        (0.05, 5, 2.015),
        (0.001, 4, 7.173),
        (0.0005, 9, 4.781),
        (0.005, 60, 2.660),
    ],
)
def test_quantiles_of_t_equal_the_published_table(tail, degrees, published):
    assert t_quantile(tail, degrees) == pytest.approx(published, abs=6e-4)


@pytest.mark.parametrize(
    "setup",
    [
        {"num_series": 20, "between": 0.05, "within": 0.01},
        {"num_series": 20, "between": 0.05, "within": 0.02, "history": 16},
        {"num_series": 20, "between": 0.05, "within": 0.02, "executions": 3},
    ],
)
def test_identical_code_rarely_raises_an_alarm(setup):
    rng = random.Random(1)
    assert sum(simulate(rng, **setup).exit_code == 1 for _ in range(100)) <= 5


def test_many_series_raise_no_more_false_alarms_than_few():
    rng = random.Random(2)
    assert sum(simulate(rng, 400, between=0.04, within=0.01, history=16).exit_code for _ in range(10)) <= 1


@pytest.mark.parametrize(
    ("factor", "setup"),
    [
        (1.5, {"between": 0.05, "within": 0.04}),
        (1.2, {"between": 0.02, "within": 0.01, "history": 16}),
        (1.1, {"between": 0.025, "within": 0.01, "executions": 6}),
        (1.05, {"between": 0.005, "within": 0.0, "executions": 3, "kind": Kind.MEMORY}),
    ],
)
def test_a_planted_regression_is_caught_nine_times_in_ten(factor, setup):
    rng = random.Random(3)
    comparisons = [simulate(rng, 20, factor, **setup) for _ in range(30)]
    assert sum(any(row.is_alarm and row.series.id < 4 for row in one.rows) for one in comparisons) >= 27


def test_the_interval_holds_the_true_ratio_about_95_times_in_100():
    rows = simulate(random.Random(4), 1000, between=0.03, within=0.01, executions=5).rows
    assert 930 <= sum(row.interval[0] <= 1 <= row.interval[1] for row in rows) <= 990


@pytest.mark.parametrize(
    ("head", "threshold", "verdict"),
    [
        (109, None, "unchanged"),
        (110, None, "unchanged"),
        (111, None, "regressed"),
        (89, None, "improved"),
        (104, 3, "regressed"),
        (140, 50, "unchanged"),
    ],
)
def test_with_no_estimate_of_noise_the_threshold_decides_and_the_row_says_so(stored, head, threshold, verdict):
    stored.history({LATENCY: [100.0, head]})
    [row] = stored.compare(settings=Settings.load(threshold=threshold)).rows
    assert (row.verdict, row.interval) == (verdict, None)
    assert f"the {threshold or 10}% threshold decided" in row.note


def test_samples_too_noisy_to_tell_are_inconclusive_and_never_unchanged(stored):
    stored.history({metric("wild"): [around(1, 0.4)] * 2, metric("calm"): [around(1)] * 2})
    comparison = stored.compare()
    assert verdicts(comparison) == {"wild": "inconclusive", "calm": "unchanged"}
    assert (comparison.exit_code, comparison.doubtful_cells) == (0, [LATENCY.cell])


def test_tight_samples_of_one_process_do_not_prove_a_small_change(stored):
    stored.history({metric("small"): [around(1, 1e-4), around(1.08, 1e-4)], metric("large"): [around(1), around(1.2)]})
    assert verdicts(stored.compare()) == {"small": "inconclusive", "large": "regressed"}


def test_a_series_is_judged_by_its_own_noise_between_runs(stored):
    calm, wild = noisy([1.0] * 15, 0.004), noisy([1.0] * 15, 0.15)
    stored.history({metric("calm"): [*calm, 1.0, 1.07], metric("wild"): [*wild, 1.0, 1.25]})
    assert verdicts(stored.compare(15, 16)) == {"calm": "regressed", "wild": "inconclusive"}


@pytest.mark.parametrize(
    ("num_slowed", "num_runs", "verdict"), [(1, 1, "inconclusive"), (1, 3, "regressed"), (8, 1, "regressed")]
)
def test_on_a_machine_that_spikes_one_slow_run_of_one_cell_proves_nothing(stored, num_slowed, num_runs, verdict):
    cells = [metric("ttft", n=n) for n in range(8)]
    stored.history({one: noisy([1.0] * 4 + [1.8 if n > 4 else 1.0] + [1.0] * 5, seed=n) for n, one in enumerate(cells)})
    for _ in range(num_runs):
        stored.history({one: [1.0, 1.5 if n < num_slowed else 1.0] for n, one in enumerate(cells)}, start=10)
    assert {row.series.id: row.verdict for row in stored.compare(10, 11).rows}[1] == verdict


@pytest.mark.parametrize(("head", "verdict"), [(1.0, "inconclusive"), (1.6, "regressed")])
def test_a_lucky_base_makes_no_regression_of_the_usual_level(stored, head, verdict):
    stored.history({LATENCY: noisy([1.0] * 12 + [0.75, head])})
    assert verdicts(stored.compare(12, 13)) == {"ttft": verdict}


def test_commits_between_the_two_that_share_the_heads_level_do_not_excuse_it(stored):
    stored.history({LATENCY: noisy([1.0] * 8 + [1.3] * 8)})
    assert verdicts(stored.compare(5, 15)) == {"ttft": "regressed"}


def short_cells(factors, samples=(1.4, 1.05, 1.0, 1.0, 0.95), **details):
    """Two times for each of six cells, whose first sample is slow, as a short cell's is."""
    times = [metric(name, n=n) for name in ("ttft", "tpot") for n in range(6)]
    scaled = (tuple(factor * sample for sample in samples) for factor in factors)
    found = {one: Measurement(one, samples=some, details=details) for one, some in zip(times, scaled, strict=True)}
    return found | {PROBE: Measurement(PROBE, samples=(1.0,))}


@pytest.mark.parametrize("num_earlier", [0, 12])
@pytest.mark.parametrize(
    ("head", "num_regressed"),
    [
        (short_cells([2] * 12), 12),
        (short_cells([2] * 6 + [1] * 6), 6),
        (short_cells([4] + [1] * 11), 1),
        (short_cells([1.9, 1.9, 1.2, 1.2, 1.3, 1] * 2), 0),  # The host is slow for a few seconds.
        (short_cells([1, 3, 0.5] * 4, samples=(30, 1.1, 20, 25, 8)), 0),  # A neighbour, in a run that stored no wait.
        (short_cells([2] * 12, cpu_wait=0.5), 0),
        (short_cells([40] * 12, cpu_wait=1.0), 0),
        (short_cells([10] * 12, cpu_wait=0.5), 12),
    ],
)
def test_an_unsteady_machine_is_told_from_slower_code(stored, num_earlier, head, num_regressed):
    for index in range(num_earlier):
        stored.run(index, short_cells(noisy([1] * 12, 0.12, seed=index)))
    stored.run(num_earlier, short_cells([1] * 12))
    stored.run(num_earlier + 1, head)
    counts = stored.compare(num_earlier, num_earlier + 1).counts
    assert counts["regressed"] == num_regressed
    assert counts["regressed"] + counts["inconclusive"] >= sum(median(one.samples) > 1.1 for one in head.values())


@pytest.mark.parametrize(("spike", "verdict"), [(1, "regressed"), (1.6, "inconclusive")])
def test_a_history_without_spikes_outweighs_uneven_samples(stored, spike, verdict):
    for index, factor in enumerate([1] * 12 + [1.35]):
        factors = noisy([factor] * 11 + [spike if index == 3 else factor], seed=index)
        stored.run(index, short_cells(factors, samples=(1.2, 1.05, 1.0, 1.0, 0.95)))
    assert stored.compare(11, 12).counts == {verdict: 12}


def test_a_servers_requests_may_differ_widely_without_making_its_machine_look_busy(stored):
    requests = tuple(noisy([1.0] * 200, sigma=0.5))
    queued = tuple(sample if sample == min(requests) else 2 * sample for sample in requests)
    stored.history({metric("median_ttft", rate=rate): [requests, queued] for rate in range(6)})
    assert stored.compare().counts == {"regressed": 6}


def test_cells_whose_fastest_samples_all_doubled_count_though_their_samples_are_far_apart(stored):
    for index in (0, 1):
        stored.run(index, short_cells([1 + index] * 12, samples=(1.1, 1.05, 1.0, 1.0, 0.7)))
    assert stored.compare().counts == {"regressed": 12}


def test_a_busy_base_does_not_excuse_a_head_that_is_slower_still(stored):
    stored.run(0, short_cells([1] * 12, cpu_wait=1.0))
    stored.run(1, short_cells([2] * 12, cpu_wait=0.0))
    assert stored.compare().counts == {"regressed": 12}


@pytest.mark.parametrize(("model", "verdict"), [("builtin:tiny", "regressed"), ("some/checkpoint", "unchanged")])
def test_one_run_shows_five_percent_more_memory_only_where_the_peak_is_known_to_repeat(stored, model, verdict):
    stored.history({replace(MEMORY, params={"model": model}): [(100e6,), (105e6,)]})
    assert verdicts(stored.compare()) == {"peak_memory": verdict}


@pytest.mark.parametrize(("source", "has_suite"), [("asv", True), ("asv", False), ("load", True)])
def test_what_stored_runs_cannot_tell_comes_with_the_way_to_settle_it(stored, tmp_path, capsys, source, has_suite):
    repository = ToyRepository(tmp_path)
    base, head = repository.commit("base"), repository.commit("head")
    if has_suite:
        (tmp_path / "asv.conf.json").write_text('{"project": "demo"}')
    for one in (base, head):
        stored.run(one, {LATENCY: around(1, 0.4), STEPS: 1}, source=source, profile="my profile.toml")
    assert main(["compare", "HEAD~1", "--threshold", "7", "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    if source == "asv" and has_suite:
        flags = ["--bench", r"^(suite\.ttft)\b", "--profile", "my profile.toml", "--threshold", "7.0"]
        assert shlex.split(report["command"]) == ["longwatch", "compare", base.short, head.short, "--run", *flags]
        for output_format in ("table", "markdown"):
            main(["compare", "HEAD~1", "--threshold", "7", "--format", output_format])
            assert report["command"] in capsys.readouterr().out
    else:
        assert (report["command"], "Measure both commits again" in report["notes"][-1]) == (None, True)


def test_an_earlier_real_change_does_not_pass_for_noise(stored):
    stored.history({LATENCY: noisy([3.0] * 5 + [1.0] * 5 + [1.15])})
    assert verdicts(stored.compare(9, 10)) == {"ttft": "regressed"}


def test_a_second_run_of_one_side_does_not_hide_a_large_regression(stored):
    stored.history({LATENCY: [around(1), around(1.5)]})
    stored.run(0, {LATENCY: around(1.04)})
    assert verdicts(stored.compare()) == {"ttft": "regressed"}


def test_an_exact_counter_decides_on_one_run_and_a_data_dependent_one_beyond_one_percent(stored):
    near, far = (metric(name, Kind.DATA_COUNTER, "count") for name in ("near", "far"))
    stored.history({STEPS: [10**9, 10**9 + 1], near: [1000, 1009], far: [1000, 1011]})
    comparison = stored.compare(settings=Settings.load(threshold=50))
    assert verdicts(comparison) == {"steps": "regressed", "near": "unchanged", "far": "regressed"}


def test_phases_and_passing_checks_never_raise_an_alarm(stored):
    stored.history(
        {LATENCY: [1.0, 1.0], metric("ttft.index", Kind.PHASE): [0.01, 0.1], metric("error", Kind.CHECK): [1e-7, 1e-5]}
    )
    assert verdicts(stored.compare()) == {"ttft": "unchanged", "error": "unchanged"}
    assert stored.regressions().alerts == ()


def test_a_change_from_zero_has_a_verdict_and_no_ratio(stored):
    stored.history({MEMORY: [0.0, 4096.0], STEPS: [0, 0]})
    assert [(row.verdict, row.ratio) for row in stored.compare().rows] == [("regressed", None), ("unchanged", 1.0)]


def test_only_a_new_failure_exits_one(stored):
    skipped = metric("skipped")
    stored.history(
        {
            LATENCY: [1.0, 1.0],
            metric("old"): ["crash", "crash"],
            metric("mended"): ["crash", 1.0],
            metric("new"): [None, 1.0],
            metric("gone"): [1.0, None],
            skipped: [1.0, Measurement(skipped, status=Status.SKIPPED)],
        }
    )
    expected = {
        "ttft": "unchanged",
        "old": "failed",
        "mended": "fixed",
        "new": "added",
        "gone": "removed",
        "skipped": "removed",
    }
    assert (verdicts(stored.compare()), stored.compare().exit_code) == (expected, 0)
    assert stored.compare(1, 0).exit_code == 1


def test_a_callers_paired_estimate_replaces_ours(stored):
    stored.history({LATENCY: [around(1, 0.3), around(1, 0.3)]})
    store, paired = stored.store, Estimate(math.log(1.08), 0.005, 9, Basis.PAIRS)
    sides = (store.observations_at(commit(index).hash) for index in (0, 1))
    [row] = compare(commit(0), commit(1), store.series, *sides, estimates={1: paired}).rows
    assert (row.verdict, row.ratio) == ("regressed", pytest.approx(1.08))
    assert row.interval == pytest.approx((1.08 / math.exp(2.262 * 0.005), 1.08 * math.exp(2.262 * 0.005)), rel=1e-5)


@pytest.mark.parametrize(("paired_ratio", "is_noted"), [(1.5, False), (1.2, True)])
def test_a_paired_ratio_that_is_not_head_over_base_is_explained(stored, paired_ratio, is_noted):
    stored.history({LATENCY: [1.0, 1.5]})
    store, paired = stored.store, Estimate(math.log(paired_ratio), 0.005, 9, Basis.PAIRS)
    sides = (store.observations_at(commit(index).hash) for index in (0, 1))
    report = render_comparison(compare(commit(0), commit(1), store.series, *sides, estimates={1: paired}))
    assert ("differs from head ÷ base" in report) == is_noted


def test_changed_package_versions_are_named(stored):
    stored.run(0, {LATENCY: 1.0}, packages={"torch": "2.11", "numpy": "2"})
    stored.run(1, {LATENCY: 2.0}, packages={"torch": "2.12", "numpy": "2"})
    assert stored.compare().notes == ("Package versions differ: torch 2.11 → 2.12.",)
    assert stored.regressions().alerts[0].package_changes == ("torch 2.11 → 2.12",)


def test_pyproject_sets_threshold_direction_and_floor_per_metric(stored, tmp_path):
    (tmp_path / "pyproject.toml").write_text("""
        [tool.longwatch]
        threshold = 30
        [tool.longwatch.metrics]
        memory = { threshold = 1 }
        "suite.sc*" = { better = "higher" }
        leak = { floor = 1000 }
        flaky = { ignore = true }
    """)
    leak = metric("leak", Kind.MEMORY, "bytes")
    stored.history(
        {LATENCY: [1, 1.2], MEMORY: [100, 102], metric("score"): [2, 1], leak: [10, 900], metric("flaky"): [1, 9]}
    )
    expected = {"ttft": "unchanged", "peak_memory": "regressed", "score": "regressed", "leak": "unchanged"}
    assert verdicts(stored.compare(settings=Settings.load())) == expected
    [alert] = stored.regressions(settings=Settings.load()).alerts
    assert [shift.series.name for shift in alert.shifts] == ["score", "peak_memory"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("treshold = 5", "unknown key 'treshold'"),
        ('threshold = "5%"', "must be a number"),
        ("threshold = nan", "must be a number"),
        ("metrics.a = 5", "must be a table"),
        ("metrics.a.b = { threshold = 1 }", "needs quotes"),
        ('metrics.a = { better = "up" }', '"higher" or "lower"'),
        ("threshold = ", "line 2"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.longwatch]\n{text}\n")
    with pytest.raises(ResultsError, match=message):
        Settings.load(tmp_path)
