"""The Needle page, and how `compare` judges the quality metrics."""

import csv
import io
import json

import plotly.graph_objects as go
import pytest
from dash import dcc, html
from dashboard_history import MARKUP, source, walk
from stored_results import LATENCY, Results, sha
from sweep_pages import Shown

from longwatch.benchmarks.suites import NEEDLE_JOB, QUALITY
from longwatch.dashboard.pages import needle
from longwatch.dashboard.report import render_report
from longwatch.dashboard.view import View
from longwatch.results.records import Kind, Metric
from longwatch.results.sweeps.needle import find_tests


def square(length, depth, accuracy, seconds, name="time_to_first_token", **settings):
    params = {"model": MARKUP, "context_length": length, "depth_percent": depth, "rounds": 2, **settings}
    metrics = [("accuracy", "fraction", Kind.ACCURACY), (name, "seconds", Kind.LATENCY)]
    return {
        Metric(f"needle.{name}", params, unit, kind, kind is Kind.ACCURACY, "1", "needle", name): value
        for (name, unit, kind), value in zip(metrics, (accuracy, seconds), strict=True)
    }


def cell(suite, length=4096, **values):
    """As the asv plugin names a suite's metrics."""
    params = {"model": "builtin:lookup", "context_length": length}
    declared = {one.name: (one.unit, Kind(one.kind), one.higher_is_better) for one in suite.metrics}
    return {
        Metric(f"{suite.name}.{name}", params, *declared[name], "1", suite.name, name): value
        for name, value in values.items()
    }


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    stored, cold = Results(tmp_path_factory.mktemp("needle") / "needle.db"), "cold_time_to_first_token"
    by_depth = {"accuracy_at_depth_10": 0, "accuracy_at_depth_90": 1}
    stored.run(0, cell(NEEDLE_JOB, accuracy=0.5, **by_depth, cold_time_to_first_token=3, peak_memory=2**30))
    stored.run(0, square(1000, 100, 1, 2, cold) | square(1000, 0, 1, 1) | square(8000, 0, 1, 4))
    newer = square(1000, 100, 1, 3, cold) | square(1000, 0, 1, 1) | square(8000, 0, 0.5, 2)
    stored.run(1, newer | square(8000, 100, f"killed {MARKUP}", None))
    stored.run(2, {LATENCY: 1})
    return source(stored.path).snapshot()


def parts(snapshot, **query):
    return list(walk(needle.draw(snapshot, View("needle", query))))


def heatmaps(snapshot, **query):
    figures = [part.figure for part in parts(snapshot, **query) if isinstance(part, dcc.Graph)]
    assert MARKUP not in json.dumps(figures)
    return [[list(row) for row in go.Figure(figure).data[0].text] for figure in figures]


def test_the_newest_needles_show_with_depth_zero_on_top_and_a_failed_job_says_so(snapshot):
    assert heatmaps(snapshot) == [[["100%", "50%"], ["100%", "Failed"]], [["1 s", "2 s"], ["3 s", ""]]]
    figures = [part.children for part in parts(snapshot) if isinstance(part, html.Strong)]
    assert figures == ["83.3%", "1,000", "3 s"]
    rows = list(csv.reader(io.StringIO(needle.table(snapshot, View("needle")).to_csv())))
    params = f"model={MARKUP}, rounds=2, context_length=8000, depth_percent=0"
    assert rows[3] == ["8000", "0", "0.5", "2.0", "", params, sha(1), "box", ""]


def test_two_commits_differ_in_points_of_accuracy_and_in_ratios_of_time(snapshot):
    assert heatmaps(snapshot, versus=sha(0)) == [
        [["same", "−50 pts"], ["same", "Failed"]],
        [["0%", "−50%"], ["+50%", ""]],
    ]


def test_any_other_test_can_be_the_base_at_this_commit_or_else_at_its_newest(stored):
    cold = "cold_time_to_first_token"
    stored.run(0, square(1000, 0, 1, 4, attn_type="minference") | square(2000, 0, 1, 9, cold, attn_type="minference"))
    stored.run(0, square(3000, 0, 1, 4, attn_type="sparse"))
    stored.run(1, square(1000, 0, 0.5, 2, attn_type="a_shape") | square(2000, 0, 1, 3, attn_type="a_shape"))
    snapshot = source(stored.path).snapshot()
    keys = {test.settings["attn_type"]: key for key, test in find_tests(snapshot.store).items()}

    def words(**query):
        return " ".join(part for part in parts(snapshot, **query) if isinstance(part, str))

    # A time with nothing cached is no base for one with a cached prefix.
    assert heatmaps(snapshot, base=keys["minference"]) == [[["−50 pts", "same"]], [["−50%", "–"]]]
    assert f"minference · 2 rounds, at {sha(0)[:8]}" in words(base=keys["minference"])
    assert "has none of these lengths and depths" in words(base=keys["sparse"])
    assert f"The base test was not run at {sha(1)[:8]}" in words(base=keys["minference"], versus=sha(1))
    assert "is not here" in words(base="gone")
    assert "30% to 95% (95% interval), over 4 questions" in words()


def test_the_asv_suite_shows_accuracy_by_depth_and_costs_by_length(snapshot):
    key = list(find_tests(snapshot.store))[1]

    assert heatmaps(snapshot, test=key) == [[["0%"], ["100%"], ["50%"]], [["3 s"]], [["1 GiB"]]]


def test_a_commit_or_a_project_without_needles_says_what_to_do(snapshot, stored):
    stored.run(0, {LATENCY: 1})

    assert "No needles at this commit" in str(needle.draw(snapshot, View("needle", {"commit": sha(2)})))
    assert "longwatch needle --model_name" in str(needle.draw(source(stored.path).snapshot(), View("needle")))


def test_failures_on_either_side_are_said_and_the_table_has_ratios(stored):
    stored.run(0, square(1000, 0, 1, 2) | square(2000, 0, "out of memory", None) | square(4000, 0, 1, 8))
    stored.run(1, square(1000, 0, 0, 3) | square(2000, 0, 1, 4) | square(4000, 0, "hung", None))

    shown = Shown(stored, f"needle?versus={sha(0)}")

    assert list(shown.figure().data[0].text[0]) == ["−100 pts", "Base failed", "Failed"]
    assert "Failed: 4,000 tokens (hung)." in shown.text and "2 s · now +50%" in shown.text
    assert [(row["ratio latency (seconds)"], row["failure"]) for row in shown.rows] == [
        ("1.5", ""),
        ("", ""),
        ("", "hung"),
    ]


def test_tests_that_differ_only_in_environment_are_told_apart_and_lengths_elsewhere_are_linked(stored):
    stored.run(0, square(1000, 0, 1, 2), environment="old")
    stored.run(0, square(1000, 0, 1, 2) | square(2000, 0, 1, 4), environment="new")
    stored.run(1, square(1000, 0, 1, 2), environment="new")

    shown = Shown(stored, "needle")

    assert len(shown.options("Test")) == 2
    assert "did not measure 1 of the 2 cells" in shown.text and len(shown.follow("Change 0").rows) == 2


def test_the_report_holds_the_newest_needles(snapshot):
    report = render_report(snapshot)

    assert "Accuracy by context length and depth" in report and MARKUP not in report


@pytest.mark.parametrize(
    ("suite", "name", "base", "head", "verdict"),
    [
        (NEEDLE_JOB, "accuracy", 1, 0, "regressed"),
        (NEEDLE_JOB, "accuracy", 0, 1 / 3, "improved"),
        (NEEDLE_JOB, "accuracy", 0, 0, "unchanged"),
        (QUALITY, "kl_divergence", 0, 0.02, "regressed"),
        (QUALITY, "kl_divergence", 0.01, 0.013, "regressed"),
        (QUALITY, "kl_divergence", 0.01, 0, "improved"),
        (QUALITY, "kl_divergence", 0, 0.0002, "unchanged"),
        (QUALITY, "kl_divergence", 0.04, 0.042, "unchanged"),
        (QUALITY, "perplexity_ratio", 1, 1.02, "regressed"),
        (QUALITY, "perplexity_ratio", 1, 1.003, "unchanged"),
        (QUALITY, "density", 0.3, 0.32, "regressed"),
    ],
)
def test_quality_is_judged_in_its_own_direction_and_zero_is_a_value(stored, suite, name, base, head, verdict):
    stored.run(0, cell(suite, **{name: (base,)}))
    stored.run(1, cell(suite, **{name: (head,)}))

    (row,) = stored.compare().rows

    assert row.verdict == verdict


def test_a_history_alerts_when_accuracy_falls_to_zero_and_when_kl_leaves_it(stored):
    metrics = [*cell(NEEDLE_JOB, accuracy=None), *cell(QUALITY, kl_divergence=None)]
    stored.history(dict(zip(metrics, ([1] * 10 + [0] * 3, [0] * 10 + [0.02] * 3), strict=True)))

    (alert,) = stored.regressions().alerts

    assert alert.commit.hash == sha(10)
    assert {shift.series.name for shift in alert.shifts} == {"accuracy", "kl_divergence"}
