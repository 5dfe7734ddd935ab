import itertools
import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.results.detect import analyse_history, detect_changes
from longwatch.results.detect import fit as detect_fit
from longwatch.results.detect.drift import MIN_RAMP, _fit_ramp

DATA = Path(__file__).parents[3] / "shared" / "data" / "detect"


def noisy(*stretches, sigma=0.01, seed=0):
    """A history from (level, number of points) pairs."""
    levels = np.concatenate([np.full(count, float(level)) for level, count in stretches])
    return levels * np.exp(np.random.default_rng(seed).normal(0, sigma, len(levels)))


def found(values, **options):
    return [(change.index, round(change.ratio, 1)) for change in detect_changes(values, **options)]


def test_a_step_has_its_index_levels_and_ratio():
    (change,) = detect_changes(noisy((10, 40), (12, 30)))
    assert (change.index, change.last_before, change.end, change.suspected) == (40, 39, None, False)
    assert (change.before, change.after, change.ratio) == pytest.approx((10, 12, 1.2), rel=0.01)
    assert change.confidence > 0.99


def test_a_regression_and_its_fix_are_two_changes():
    assert found(noisy((10, 30), (20, 4), (10, 30))) == [(30, 2.0), (34, 0.5)]


def test_two_steps_the_same_way_are_not_a_drift():
    changes = detect_changes(noisy((10, 30), (11, 15), (12, 30)))
    assert [(change.index, change.end) for change in changes] == [(30, None), (45, None)]


@pytest.mark.parametrize("sigma", [0, 0.004])
@pytest.mark.parametrize("ratios", [(1.3, 1.5), (4, 1.3), (0.7, 0.5)])
def test_steps_in_a_row_each_have_their_own_point_and_ratio(ratios, sigma):
    for start, gap, rest in itertools.product([2, 3, 30], [1, 2, 3], [1, 2, 3, 30]):
        values = noisy((10, start), (10 * ratios[0], gap), (10 * math.prod(ratios), rest), sigma=sigma)
        planted = [(start, ratios[0]), (start + gap, ratios[1])]
        assert found(values, suspects=True) == planted
        assert found(values) == [(index, ratio) for index, ratio in planted if len(values) - index >= 3]


def test_four_steps_in_a_row_are_no_drift_and_a_spike_beside_a_step_is_no_step():
    values = noisy((10, 20), (12, 1), (18, 2), (36, 1), (54, 20))
    assert found(values) == [(20, 1.2), (21, 1.5), (23, 2.0), (24, 1.5)]
    assert found(noisy((10, 20), (15, 1), (30, 1), (15, 20))) == [(20, 1.5)]
    assert found(noisy((10, 20), (13, 1), (20, 1), (10, 20))) == []


@pytest.mark.parametrize("after", [13, 7.5])
def test_a_slow_drift_is_one_change_that_spans_it(after):
    values = np.geomspace(10, after, 61)[np.clip(np.arange(120) - 30, 0, 60)] * noisy((1, 120))
    history = analyse_history(values)
    (change,) = history.changes
    assert change.ratio == pytest.approx(after / 10, rel=0.02)
    assert change.last_before == pytest.approx(30, abs=8)
    assert change.end == pytest.approx(90, abs=8)
    assert 30 < change.index < change.end
    assert [level.value != level.end_value for level in history.levels] == [False, True, False]


def test_a_step_after_a_drift_keeps_its_own_commit():
    values = np.concatenate([np.geomspace(10, 13, 60), np.full(15, 13), np.full(20, 20)]) * noisy((1, 95))
    drift, step = detect_changes(values)
    assert drift.end is not None
    assert (step.index, step.end) == (75, None)


@pytest.mark.parametrize("spike", [slice(0, 1), slice(30, 31), slice(30, 32), slice(58, 60), slice(59, 60)])
@pytest.mark.parametrize("factor", [0, 1.3, 1000])
def test_a_spike_of_one_or_two_points_is_ignored(spike, factor):
    values = noisy((10, 60))
    values[spike] *= factor
    assert detect_changes(values) == []


def test_noise_of_many_kinds_rarely_alarms():
    random = np.random.default_rng(1)
    kinds = [
        lambda: random.normal(0, 0.05, 80),
        lambda: 0.03 * random.standard_t(3, 80),
        lambda: random.exponential(0.05, 80),
        lambda: random.normal(0, 0.01, 80) + 0.3 * (random.random(80) < 0.3),
    ]
    histories = [np.exp(kind()) for kind in kinds for _ in range(25)]
    assert sum(len(detect_changes(history)) for history in histories) <= 2
    assert sum(len(detect_changes(history, suspects=True)) for history in histories) <= 4


def test_a_step_is_found_among_two_kinds_of_runner():
    values = noisy((10, 50), (11.5, 50)) * np.where(np.random.default_rng(2).random(100) < 0.3, 1.4, 1)
    (change,) = detect_changes(values)
    assert change.index == 50
    assert change.ratio == pytest.approx(1.15, rel=0.02)


def test_a_history_that_is_still_settling_needs_a_taller_step():
    wobble = np.resize([0.98, 1.0, 1.02, 0.99, 1.01], 80)
    assert found(wobble * np.repeat([100, 104], [8, 72])) == []
    assert found(wobble * np.repeat([100, 110], [8, 72])) == [(8, 1.1)]
    assert [change.index for change in detect_changes(wobble * np.repeat([100, 104], [30, 50]))] == pytest.approx(
        [30], abs=2
    )


def test_min_change_decides_what_is_too_small():
    values = noisy((100, 30), (101, 30), sigma=0.001)
    assert detect_changes(values) == []
    assert [change.index for change in detect_changes(values, min_change=0.005)] == [30]
    with pytest.raises(ValueError, match="min_change"):
        detect_changes(values, min_change=-1)


@pytest.mark.parametrize("values", [[], [None], [math.nan] * 9, [5], [5, 50], [0] * 30, [7] * 30, [-7] * 30])
def test_empty_short_and_constant_histories_have_no_changes(values):
    assert detect_changes(values) == []


@pytest.mark.parametrize(
    ("before", "after", "ratio"),
    [(10, 20, 2), (0, 8, math.inf), (8, 0, 0), (-4, -6, 1.5), (-4, 4, -1), (1e-300, 1e-299, 10)],
)
@pytest.mark.parametrize("count", [3, 20])
def test_a_step_between_constants_of_any_sign_is_exact(before, after, ratio, count):
    (change,) = detect_changes([before] * count + [after] * count)
    assert (change.index, change.before, change.after, change.ratio) == (count, before, after, pytest.approx(ratio))


def test_one_zero_does_not_hide_a_small_step():
    values = noisy((100, 30), (104, 30), sigma=0.005)
    values[10] = 0
    assert [change.index for change in detect_changes(values)] == [30]


def test_indices_count_the_gaps():
    history = analyse_history([None, *[10] * 8, math.nan, None, math.inf, *[20] * 8, None])
    assert [(change.index, change.last_before) for change in history.changes] == [(12, 8)]
    assert [(level.start, level.stop, level.value) for level in history.levels] == [(0, 12, 10), (12, 21, 20)]


@pytest.mark.parametrize(("count", "suspected"), [(1, True), (2, True), (3, False)])
def test_a_new_level_is_suspected_until_it_has_three_points(count, suspected):
    (change,) = detect_changes(noisy((10, 40), (15, count)), suspects=True)
    assert (change.index, round(change.ratio, 1), change.suspected) == (40, 1.5, suspected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([10, 20], [(1, 2.0)]),
        ([10, 10.5], []),
        ([10, 10, 20, 20], [(2, 2.0)]),
        ([10, 20, 20, 20, 20], [(1, 2.0)]),
        ([10, 10, 20, 20, 20, 20], [(2, 2.0)]),
        ([10, 10, 20, 10], []),
    ],
)
def test_a_young_history_suspects_a_change_of_a_tenth(values, expected):
    assert found(values, suspects=True) == expected


def test_an_exact_counter_changes_on_one_point():
    changes = detect_changes([1000, 1000, 1001, None, 1000], exact=True, min_change=0)
    assert [(one.index, one.last_before, one.after) for one in changes] == [(2, 1, 1001), (4, 2, 1000)]


def test_small_moves_of_a_counter_add_up():
    assert [change.index for change in detect_changes([1000, 1004, 1008, 1012], exact=True, min_change=0.01)] == [3]


def test_the_noise_band_holds_nineteen_points_in_twenty():
    levels = analyse_history([*noisy((10, 500), sigma=0.02), *noisy((40, 500), sigma=0.01)]).levels
    assert [level.noise for level in levels] == pytest.approx([10 * 0.02 * 1.96, 40 * 0.01 * 1.96], rel=0.1)


def test_a_long_history_with_many_changes_has_them_all():
    values = noisy(*[(10 + 5 * (number % 3), 20) for number in range(150)])
    assert [change.index for change in detect_changes(values)] == list(range(20, 3000, 20))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.none() | st.floats(-1e300, 1e300) | st.floats(1, 2), st.integers(1, 8)), max_size=14))
def test_levels_tile_any_history(stretches):
    values = [value for value, count in stretches for _ in range(count)]
    history = analyse_history(values, suspects=True)
    edges = [0, *(level.stop for level in history.levels)]
    assert [level.start for level in history.levels] == edges[:-1]
    assert edges[-1] == (len(values) if history.levels else 0)
    for change in history.changes:
        assert change.last_before < change.index
        assert None not in (values[change.index], values[change.last_before])
        assert change.before != change.after
        assert 0 <= change.confidence <= 1


@pytest.mark.parametrize("seed", range(5))
def test_the_partition_is_as_good_as_a_quadratic_search(seed):
    costs = np.random.default_rng(seed).exponential(size=(300, 4))
    totals, penalty = np.vstack([np.zeros(4), costs.cumsum(axis=0)]), 2.0 + 3 * seed
    best = np.full(301, np.inf)
    best[0] = 0
    for stop in range(3, 301):
        best[stop] = (best[: stop - 2] + (totals[stop] - totals[: stop - 2]).min(axis=1)).min() + penalty
    bounds = detect_fit._partition(totals, penalty)
    total = sum(costs[start:stop].sum(axis=0).min() + penalty for start, stop in itertools.pairwise(bounds))
    assert total == pytest.approx(best[-1])


def test_the_ramp_is_the_least_squares_one():
    points = np.random.default_rng(0).normal(size=17) + np.arange(17) / 4
    errors = [
        np.polyfit(np.interp(np.arange(17), [start, end], [0, 1]), points, 1, full=True)[1][0]
        for start in range(17)
        for end in range(start + MIN_RAMP, 17)
    ]
    assert _fit_ramp(points, 0, 17).squared_error == pytest.approx(min(errors))


@pytest.mark.skipif(not DATA.is_dir(), reason="the histories with real noise are not at ../shared/data/detect")
def test_planted_changes_in_real_noise_are_found():
    cases = [json.loads(line) for line in (DATA / "dev.jsonl").read_text().splitlines()]
    flags = {
        case["id"]: [{"index": change.index, "ratio": change.ratio} for change in detect_changes(case["values"])]
        for case in cases
    }
    score = runpy.run_path(str(DATA / "score.py"))["score"](cases, flags)
    assert score["f1"] >= 0.93
    assert score["false_alarms_per_100"] <= 2
    assert score["exact_index_share"] >= 0.9
    assert score["recall_late_step"] >= 0.65
