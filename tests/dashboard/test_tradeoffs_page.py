import csv
import io
import json

import plotly.graph_objects as go
import pytest
from dash import dcc
from dashboard_history import MARKUP, source, walk
from stored_results import LATENCY, sha
from sweep_pages import Shown
from tradeoff_history import readings, write_tradeoffs

from longwatch.benchmarks.profile import load_profile
from longwatch.benchmarks.suites import INFERENCE, QUALITY
from longwatch.dashboard.pages import tradeoffs
from longwatch.dashboard.view import View
from longwatch.results.sweeps.tradeoffs import find_workloads, read_tradeoffs


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    return source(write_tradeoffs(tmp_path_factory.mktemp("tradeoffs") / "results.db")).snapshot()


def words(snapshot, **query):
    return " ".join(one for one in walk(tradeoffs.draw(snapshot, View("tradeoffs", query))) if isinstance(one, str))


def traces(snapshot, **query):
    (graph,) = [one for one in walk(tradeoffs.draw(snapshot, View("tradeoffs", query))) if isinstance(one, dcc.Graph)]
    assert MARKUP not in json.dumps(graph.figure)
    return {trace.name: trace for trace in go.Figure(graph.figure).data}


def rows(snapshot, **query):
    text = tradeoffs.table(snapshot, View("tradeoffs", query)).to_csv()
    return {row["configuration"]: row for row in csv.DictReader(io.StringIO(text))}


@pytest.mark.parametrize(
    ("cost", "quality"), [("time_to_first_token", "kl_divergence"), ("peak_memory", "perplexity_ratio")]
)
def test_the_frontier_is_what_nothing_beats_on_both_counts(snapshot, cost, quality):
    table = [row for row in rows(snapshot, cost=cost, quality=quality).values() if row[quality]]
    points = {(float(row[cost]), float(row[quality])) for row in table}
    unbeaten = {
        one for one in points if not any(other != one and other[0] <= one[0] and other[1] <= one[1] for other in points)
    }

    assert {(float(row[cost]), float(row[quality])) for row in table if row["frontier"]} == unbeaten
    assert traces(snapshot, cost=cost, quality=quality)["Frontier"].x == tuple(sorted(x for x, _ in unbeaten))
    assert 1 < len(unbeaten) < len(points)


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ({}, "sparse · mass=0.98: 7 s, against 10 s for dense."),
        ({"within": "2"}, "sparse: 6 s, against 10 s"),
        ({"within": "5", "quality": "perplexity_ratio"}, "sparse · mass=0.8: 5 s"),
        ({"cost": "peak_memory"}, "The smallest within 1% of dense is number 4, dense · fp8: 2 GiB, against 4 GiB"),
    ],
)
def test_the_page_names_the_cheapest_within_the_tolerance(snapshot, query, answer):
    assert answer in words(snapshot, **query)


def test_a_failure_is_named_and_a_setting_that_changes_no_answer_shares_a_quality(snapshot):
    assert f"Failed, and not drawn: minference · {MARKUP}" in words(snapshot)
    assert rows(snapshot)["dense · blocks of 64"]["kl_divergence"] == "0.0"


def test_scores_of_the_needle_command_join_by_their_settings_and_only_with_the_same_questions(snapshot):
    (series,) = find_workloads(snapshot.store).values()
    found = read_tradeoffs(series, snapshot.commit(sha(1)), snapshot.points_at(sha(1)))
    few, many = sorted(found.qualities[2:], key=lambda key: len(found.placed("time_to_first_token", key)))

    sparse = traces(snapshot, quality=many)["sparse"]
    assert (sparse.x, sparse.y) == ((5, 6), (0.9, 1))
    assert sparse.error_y.arrayminus == pytest.approx([0.156, 0.114], abs=0.001)
    assert "sparse: 6 s, against 10 s for dense." in words(snapshot, quality=many)
    assert "leaves out 4 configurations" in words(snapshot, quality=many)
    assert "Dense has no such score here" in words(snapshot, quality=few)


def test_an_overlay_draws_the_other_commits_frontier_and_tables_the_change(snapshot):
    drawn = traces(snapshot, versus=sha(0))

    assert drawn[f"Frontier at {sha(0)[:8]}"].x == tuple(1.25 * x for x in drawn["Frontier"].x)
    assert rows(snapshot, versus=sha(0))["dense"]["base time_to_first_token"] == "12.5"
    assert rows(snapshot, versus=sha(0))["dense"]["ratio time_to_first_token"] == "0.8"


def test_the_page_opens_at_the_newest_commit_with_both_figures_and_names_what_it_leaves_out(stored):
    sparse, costs = {"attn_type": "sparse"}, readings(INFERENCE, {}, time_to_first_token=2)
    costs |= readings(INFERENCE, {"attn_type": "a_shape"}, time_to_first_token=1)
    stored.run(0, costs | readings(QUALITY, sparse, kl_divergence=0.1))
    stored.run(1, readings(QUALITY, sparse, kl_divergence=0.1))
    stored.run(2, costs)

    shown = Shown(stored, "tradeoffs?cost=kv_bytes&within=3")

    assert shown.select("Commit").value == sha(0)[:8]
    assert "leaves out 1 configuration without “KL from dense”: a_shape." in shown.text
    assert "This link asks for cost “kv_bytes” and within “3”" in shown.text


def test_without_both_kinds_of_figure_the_page_says_what_to_run(stored):
    stored.run(0, {LATENCY: 1})

    assert "longwatch run --profile tradeoffs" in words(source(stored.path).snapshot())


def test_the_shipped_profile_gives_every_configuration_a_place_and_a_name_of_its_own(stored):
    cells = load_profile("tradeoffs").cells
    for number, cell in enumerate(cells, 1):
        stored.run(0, readings(cell.suite, cell.params, time_to_first_token=number, kl_divergence=1 / number))

    table = rows(source(stored.path).snapshot())

    assert len(table) == sum(cell.suite.name == "inference" for cell in cells) >= 10
    assert all(row["kl_divergence"] for row in table.values())
