"""A URL's project and filters are honoured as they stand, and what they leave can be told apart."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from dashboard_history import source
from stored_results import LATENCY, MACHINE, STEPS, Results, commit, metric, sha
from sweep_pages import Shown, inference, readings

from longwatch.benchmarks.suites import NEEDLE_JOB
from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.report import render_report
from longwatch.results.alerts.triage import decide
from longwatch.results.errors import ResultsError
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import Cell, Commit, Kind, Machine, Metric


def found(stored, url):
    shown = Shown(stored, url)
    return PAGES[shown.view.page].table(shown.snapshot, shown.view).filtered(shown.view).rows


def test_a_link_without_a_project_keeps_its_project_when_another_arrives(stored):
    stored.run(0, {LATENCY: 1.0})
    Results(stored.path, "another").run(0, {LATENCY: 1.0})

    assert source(stored.path).snapshot().store.project == stored.project
    with pytest.raises(ResultsError, match="no project 'gone' here, only another, demo"):
        source(stored.path).snapshot("gone")


@pytest.mark.parametrize("url", ["compare?show=improved", "runs?show=failed", "?kind=memory"])
def test_a_filter_that_nothing_passes_shows_and_downloads_nothing(stored, url):
    stored.history({STEPS: [1, 2]})

    shown = Shown(stored, url)

    assert shown.rows == [] and "Nothing matches" in shown.text
    assert url.partition("=")[2] in [getattr(part, "value", None) for part in shown.parts]
    assert len(shown.follow("Clear the filters").rows) == 1


def test_an_empty_tab_blames_no_filter_and_a_search_without_its_field_hides_nothing(stored):
    stored.history({STEPS: [1, 2, 1]})

    assert "No accepted alerts" in (said := Shown(stored, "?state=accepted").text) and "filter" not in said
    assert Shown(stored, "?state=open&q=typed+under+fixed").text == Shown(stored, "").text


@pytest.mark.parametrize("words", ["3 Feb 2020", f"last good {sha(0)[:8]}", "measured again", "1.25×"])
def test_an_alert_is_found_by_all_that_its_card_says(stored, words):
    stored.run(replace(commit(0), date=datetime(2020, 1, 1, tzinfo=UTC)), {LATENCY: 1.0, STEPS: 1})
    stored.run(replace(commit(1), date=datetime(2020, 2, 3, tzinfo=UTC)), {LATENCY: 1.2, STEPS: 1})
    stored.run(replace(commit(2), date=datetime(2021, 6, 7, tzinfo=UTC)), {LATENCY: 1.2, STEPS: 2})
    pair = {"series_id": 1, "base": sha(0), "head": sha(1), "verdict": ProofVerdict.CONFIRMED, "threshold": 0.05}
    sizes = {"base_value": 1, "head_value": 1.25, "ratio": 1.25, "interval": (1.2, 1.3)}
    stored.writer.add_proofs(stored.project, [Proof(**pair, **sizes, created_at=datetime.now(UTC))])

    assert words in Shown(stored, "").text and len(found(stored, "")) == 2
    assert [row["commit"].value for row in found(stored, f"?q={words}")] == [sha(1)]


def test_a_search_ignores_what_is_hidden_and_the_same_in_every_row(stored):
    stored.run(0, {metric("t", n=1): 5.0, metric("t", n=2): 5.0}, machine=Machine.from_hardware("bench-1", {}))

    assert [row["params"].value for row in found(stored, "history?q=1")] == ["n=1"]


def test_a_needle_is_found_by_its_depth_and_length(stored):
    for length in (1024, 2048):
        stored.run(0, readings(NEEDLE_JOB, {"model": "m", "context_length": length}))

    (row,) = found(stored, "needle?q=depth 50 2048 tokens")

    assert (row["depth_percent"].value, row["context_length"].value) == (50, 2048)


@pytest.mark.parametrize("page", ["scaling", "needle"])
def test_the_download_of_an_overlay_names_the_second_commit(stored, page):
    for at in (0, 1):
        stored.run(at, inference([1024, 2048]) | readings(NEEDLE_JOB, {"model": "m", "context_length": 512}))

    rows = Shown(stored, f"{page}?versus={sha(0)}").rows

    assert {(row["commit"], row["base commit"]) for row in rows} == {(sha(1), sha(0))}


def test_a_point_has_the_state_of_its_own_series(stored):
    stored.history({Metric("pool", unit="bytes", kind=Kind.COUNTER): [1.0, 2.0], LATENCY: [1.0, "SIGSEGV"]})
    decide(stored.store, stored.regressions().alerts[0], accepted=True, note="", kinds=["memory"])

    assert "State Accepted" in Shown(stored, "history?series=1").text
    assert "State Confirmed" in Shown(stored, "history?series=2").text


def test_the_runs_of_one_commit_are_told_apart_and_one_of_another_project_is_pointed_to(stored):
    stored.run(0, {LATENCY: 1.0})
    stored.run(0, {LATENCY: 1.0}, machine=Machine.from_hardware("other", {}))
    stored.run(0, {LATENCY: 1.0}, working_tree=True)
    Results(stored.path, "another").run(1, {LATENCY: 1.0})

    said = Shown(stored, "runs").text

    for words in (f"Run 1 · {MACHINE.name}", "Run 2 · other", "Run 3 · uncommitted edits"):
        assert words in said
    assert "Change 1" in Shown(stored, "runs?run=4").follow("another").text


def test_long_paths_show_their_ends_and_in_full_only_where_those_are_alike(stored):
    paths = [f"/home/runner/work/{one}/tests/resources/images/{name}" for one, name in ("ax", "bx", "ay")]
    stored.run(0, {metric("read", file=path): 1.0 for path in paths})

    for page in ("history", "runs"):
        first, second, third = (row["params"].shown for row in found(stored, page))
        assert paths[0] in first and paths[1] in second and third == "file=…/images/y"


def test_a_load_test_with_goals_counts_each_rate_once(stored):
    def figures(rate, reading):
        cell = {"context_length": 64, "request_rate": rate}
        params = {"time_to_first_token_p50": cell, "goal_attainment": cell | {"goals": "ttft:100"}}
        return {Metric(f"endpoint.{name}", own, suite="endpoint", name=name): reading for name, own in params.items()}

    planned = tuple(Cell("endpoint", {"context_length": 64, "request_rate": rate}) for rate in (1, 2))
    stored.run(0, figures(1, 1.0) | figures(2, 1.0), planned=planned)
    stored.run(1, figures(1, 1.0) | figures(2, "refused"), planned=planned)

    home, scaling = Shown(stored, "").text, Shown(stored, "scaling")

    assert "1 of 2 done 1 failed" in home and "1 cell failed" in home
    assert "Also affected" not in home + Shown(stored, "compare").text
    assert len(Shown(stored, "runs").rows) == len(scaling.rows) == 2 and "Load has the figures" in scaling.text
    assert all("goals=ttft:100" in row["params"] for row in Shown(stored, "load").rows)


def test_other_branches_are_pointed_to_with_a_command_that_exists(stored):
    stored.run(0, {LATENCY: 1.0})
    stored.run(Commit("side", parents=(sha(0),)), {LATENCY: 1.0})
    stored.history({LATENCY: [1.0, 1.0]}, start=1)

    for url in ("", "history?series=1"):
        assert "see longwatch regressions --branch" in Shown(stored, url).text


def test_the_report_links_to_no_page_and_keeps_the_caveat_of_the_lookup_model(stored):
    stored.run(0, readings(NEEDLE_JOB, {"model": "builtin:lookup", "context_length": 512}))

    body = render_report(source(stored.path).snapshot()).partition("<body>")[2].partition("<script>")[0]

    assert re.findall("<a .*?>", body) == [] and "tells nothing about a language model" in body
