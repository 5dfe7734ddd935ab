"""What an alert costs today, and when it ends."""

import json
import math
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from stored_results import LATENCY, STEPS, commit, metric, noisy, sha

from longwatch.cli import main
from longwatch.results.alerts.costs import costs_today
from longwatch.results.alerts.findings import Step
from longwatch.results.records import Kind, Measurement, Status
from longwatch.results.settings import Settings

OTHER = metric("other", Kind.COUNTER, "count")
RATE = metric("rate", Kind.THROUGHPUT, "tokens/s", higher_is_better=True)


def plateaus(*levels):
    return noisy([level for level in levels for _ in range(10)], 0.003)


def test_a_partly_repaired_alert_is_shown_and_ranked_by_what_is_left(stored, capsys):
    stored.history({LATENCY: plateaus(1, 3, 1.6, 1.6), metric("live"): plateaus(1, 1, 1, 2)})

    assert main(["regressions", "--format", "json"]) == 1
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["commit"] for row in rows] == [sha(30), sha(10)]
    assert [rows[1][name] for name in ("after", "ratio", "first_ratio")] == pytest.approx([1.6, 1.6, 3], rel=0.01)
    for command in (["regressions"], ["regressions", "--format", "markdown"], ["notify", "--dry-run"]):
        main(command)
        assert "partly repaired, was 3.0" in capsys.readouterr().out


@pytest.mark.parametrize("series", [LATENCY, RATE])
@pytest.mark.parametrize(
    ("levels", "costs"),
    [
        ((1, 3, 1.6, 3.2), {10: 1.6, 30: 2}),
        ((1, 3, 2.2, 1.6), {10: 1.6}),
        ((1, 10, 2), {10: 2}),
        ((1, 3, 1.08), {}),
        ((1, 2, 6, 3.6), {10: 2, 20: 1.8}),
        ((1, 2, 6, 1.5), {10: 1.5}),
        ((1, 1.5, 4.5, 1.5), {10: 1.5}),
        ((1, 1.5, 4.5, 3), {20: 3}),
        ((1, 1.5, 4.5, 3, 1.6), {20: 1.6}),
    ],
)
def test_each_regression_bears_its_own_part_of_todays_level(stored, series, levels, costs):
    sign = -1 if series.higher_is_better else 1
    stored.history({series: plateaus(*(level**sign for level in levels))})

    found = {
        one.commit.hash: one.shifts[0].ratio ** sign for one in stored.regressions().alerts if one.state != "fixed"
    }

    assert found == pytest.approx({sha(index): cost for index, cost in costs.items()}, rel=0.02)


def test_the_costs_multiply_to_the_rise_since_the_best_level():
    rng, rule = random.Random(0), Settings().rule(STEPS)
    for _ in range(300):
        levels = [rng.uniform(1, 10) for _ in range(8)]
        steps = [Step(str(index), "", *levels[index : index + 2]) for index in range(7)]
        live = [one for one in costs_today(steps, rule, True) if not one.fixed_in]
        assert math.prod(one.after / one.step.before for one in live) == pytest.approx(levels[-1] / min(levels))


def test_a_counter_that_loses_what_an_older_commit_added_clears_that_commit(stored):
    stored.history({STEPS: [10, 11, 15, 14]})
    assert [(one.commit.hash, one.state) for one in stored.regressions().alerts] == [
        (sha(2), "confirmed"),
        (sha(1), "fixed"),
    ]


def test_one_good_night_repairs_nothing(stored):
    stored.history({LATENCY: [*plateaus(1, 3), 1.6]})
    assert stored.regressions().alerts[0].shifts[0].ratio == pytest.approx(3, rel=0.01)


def test_an_alert_ends_with_its_series_and_returns_with_it(stored, capsys):
    stored.history({LATENCY: [*plateaus(1, 2), *[None] * 100], OTHER: [1] * 120})

    assert main(["regressions", "--format", "json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(one["state"], one["last_measured"]) for one in found["alerts"] + found["rows"]] == [("ended", sha(19))] * 2
    assert main(["regressions"]) == main(["notify", "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert f"No longer measured since {sha(19)[:8]}" in out and '"text"' not in out

    stored.run(120, {LATENCY: 2.0})
    assert main(["regressions"]) == 1


@pytest.mark.parametrize(
    ("every", "num_missed", "hours_apart", "state"),
    [
        (1, 29, None, "confirmed"),
        (1, 30, None, "ended"),
        (1, 30, 24, "ended"),
        (20, 59, 24, "confirmed"),  # A rare series, which is late.
        (20, 60, 24, "ended"),
        (1, 99, 0.1, "confirmed"),  # An afternoon of other benchmarks.
        (1, 100, 0.1, "ended"),
        (1, 4, 2000, "confirmed"),  # Releases.
        (1, 5, 2000, "ended"),
    ],
)
def test_a_series_ends_only_after_far_longer_than_its_usual_pause(stored, every, num_missed, hours_apart, state):
    total, start = 2 * every + 1 + num_missed, datetime(2020, 1, 1, tzinfo=UTC)
    if hours_apart:
        dated = [replace(commit(index), date=start + timedelta(hours=index * hours_apart)) for index in range(total)]
        stored.writer.record_commits("demo", dated)
    steps = {0: 1, every: 2, 2 * every: 2}
    stored.history({STEPS: [steps.get(index) for index in range(total)], OTHER: [1] * total})

    assert [alert.state for alert in stored.regressions().alerts] == [state]


def test_unmeasured_commits_and_failures_end_nothing_and_skips_do(stored):
    skipped = metric("skipped", Kind.COUNTER, "count")
    stored.writer.record_commits("demo", map(commit, range(300)))
    stored.history({STEPS: [1, 2], skipped: [1, 2]})
    assert [shift.state for shift in stored.regressions().alerts[0].shifts] == ["confirmed"] * 2

    stored.history({STEPS: ["crash"] * 40, skipped: [Measurement(skipped, status=Status.SKIPPED)] * 40}, start=2)

    assert [[shift.state for shift in alert.shifts] for alert in stored.regressions().alerts] == [
        ["confirmed"],
        ["confirmed", "ended"],
    ]
