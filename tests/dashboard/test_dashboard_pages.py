"""What each page says, without a browser."""

import csv
import io
import json
import re
from dataclasses import replace
from datetime import timedelta

import plotly.graph_objects as go
import pytest
from dash import dcc
from dashboard_history import (
    HEAVY_AT,
    MACHINE,
    MARKUP,
    PROJECT,
    SLOW_AT,
    SUBJECTS,
    cell,
    commit,
    metric,
    series_id,
    source,
    walk,
    write_history,
)

from longwatch.cli import main
from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.report import render_report
from longwatch.dashboard.snapshot import SnapshotCache
from longwatch.dashboard.view import View
from longwatch.results.errors import ResultsError
from longwatch.results.records import Cell, Commit, Kind, Machine, Measurement, Metric, Run, RunStatus, Status
from longwatch.results.settings import Settings
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return write_history(tmp_path_factory.mktemp("pages") / "history.db")


@pytest.fixture(scope="module")
def snapshot(database):
    return source(database).snapshot()


def stored(tmp_path, *runs):
    Writer(Database(tmp_path / "small.db", create=True)).import_runs(runs)
    return source(tmp_path / "small.db").snapshot()


def draw(snapshot, path, **query):
    return PAGES[path].draw(snapshot, View(path, {name: str(value) for name, value in query.items()}))


def rows(snapshot, path, **query):
    return list(csv.DictReader(io.StringIO(PAGES[path].table(snapshot, View(path, query)).to_csv())))


def text(node):
    return " ".join(" ".join(part for part in walk(node) if isinstance(part, str)).split())


def figures(node):
    return [part.figure for part in walk(node) if isinstance(part, dcc.Graph)]


def names(figure):
    return [trace.get("name") for trace in figure["data"]]


def test_a_history_merged_into_postgresql_has_the_same_alerts_and_charts(snapshot, database, postgres):
    url = postgres.new_schema()
    assert main(["import", str(database), "--db", url]) == 0
    merged = source(url).snapshot()
    assert [one.commit for one in merged.regressions.alerts] == [one.commit for one in snapshot.regressions.alerts]
    for path in PAGES:
        assert text(draw(merged, path)) and len(figures(draw(merged, path))) == len(figures(draw(snapshot, path)))
    assert [row["benchmark"] for row in rows(merged, "")] == [row["benchmark"] for row in rows(snapshot, "")]


def test_home_lists_the_same_alerts_as_the_command_line(snapshot, database, capsys):
    main(["regressions", "--db", str(database), "--format", "json"])
    printed = [(row["commit"], row["benchmark"], row["state"]) for row in json.loads(capsys.readouterr().out)["rows"]]
    assert len(printed) > 30
    assert [(row["commit"], row["benchmark"], row["state"]) for row in rows(snapshot, "")] == printed


def test_compare_gives_the_same_verdicts_as_the_command_that_it_shows(snapshot, database, capsys):
    pair = {"base": commit(HEAVY_AT - 1).short, "head": commit(HEAVY_AT).short}
    shown = next(part for part in walk(draw(snapshot, "compare", **pair)) if str(part).startswith("longwatch compare"))
    assert main([*shown.split()[1:], "--format", "json"]) == 1
    printed = [(row["verdict"], row["ratio"]) for row in json.loads(capsys.readouterr().out)["rows"]]
    assert [(row["verdict"], float(row["ratio"])) for row in rows(snapshot, "compare", **pair)] == printed


@pytest.mark.parametrize(
    ("query", "subject"),
    [
        ({"kind": "memory"}, SUBJECTS[HEAVY_AT]),
        ({"q": "ATTENTION rewrite"}, SUBJECTS[SLOW_AT]),
        ({"q": "sigsegv"}, MARKUP),
    ],
)
def test_alerts_can_be_filtered_and_searched(snapshot, query, subject):
    assert {row["subject"] for row in rows(snapshot, "", **query)} == {subject}


@pytest.mark.parametrize(("age", "is_stale"), [(timedelta(days=3, hours=1), True), (timedelta(hours=20), False)])
def test_after_three_nights_without_a_run_the_page_and_the_report_say_so(tmp_path, age, is_stale):
    snapshot = source(write_history(tmp_path / "old.db", num_commits=2, age=age)).snapshot()
    assert ("Stale: no run for 3 days" in text(draw(snapshot, ""))) is is_stale
    assert ("Stale: no run for 3 days" in render_report(snapshot)) is is_stale


def test_after_the_very_first_run_home_shows_latency_and_memory(tmp_path):
    snapshot = source(write_history(tmp_path / "first.db", num_commits=1)).snapshot()
    page = draw(snapshot, "")
    latency, memory = figures(page)
    assert latency["data"][0]["x"] == [1024, 4096, 16384]
    assert latency["data"][0]["y"] == pytest.approx([0.03, 0.24, 2.88], rel=0.03)
    assert memory["layout"]["yaxis"]["ticktext"][-1].endswith("GiB")
    assert "needs two measured commits" in text(draw(snapshot, "compare"))


def test_scaling_names_the_crossover_and_what_fp8_saves(snapshot):
    page = draw(snapshot, "scaling")
    assert names(figures(page)[3])[0] == "dense  n<sup>1.00</sup>"
    assert figures(page)[0]["layout"]["shapes"][0]["x0"] == pytest.approx(6144, rel=0.05)
    assert "Crossover: faster from about 6," in text(page)
    assert "KV bytes −50%" in text(page).partition("fp8 against unquantised")[2]


def test_scaling_overlays_a_second_commit_and_turns_to_batch_size(snapshot):
    overlaid = figures(draw(snapshot, "scaling", versus=commit(0).short))[0]
    old = overlaid["data"][names(overlaid).index(next(name for name in names(overlaid) if " at " in name))]
    assert old["y"] == pytest.approx([0.03, 0.24, 2.88], rel=0.03)
    by_batch = figures(draw(snapshot, "scaling", axis="batch_size"))[0]
    assert [trace["x"] for trace in by_batch["data"]] == [[1, 4], [1, 4]]


def test_a_history_shows_its_levels_within_a_band_and_marks_the_step(snapshot):
    (figure,) = figures(draw(snapshot, "history", series=series_id(snapshot, "time_to_first_token", cell(1024))))
    band, level = figure["data"][:2]
    assert [y for y in level["y"] if y] == pytest.approx([0.03, 0.03, 0.038, 0.038], rel=0.01)
    assert band["y"][0] < level["y"][0] < band["y"][3]
    assert [shape["x0"] for shape in figure["layout"]["shapes"]] == [SLOW_AT]


def test_a_workload_change_is_marked_and_machines_can_be_overlaid(tmp_path):
    other = Machine.from_hardware("bench-2", {"cpu": "Another"})
    runs = [
        (Run(PROJECT, commit(index), machine), [Measurement(Metric("parse", version="ab"[index > 1]), 1 + (index > 1))])
        for index in range(4)
        for machine in (MACHINE, other)
    ]
    snapshot = stored(tmp_path, *runs)
    (figure,) = figures(draw(snapshot, "history", series=1))
    assert [(one["x"], one["text"]) for one in figure["layout"]["annotations"]] == [(2, "<b>Workload changed</b>")]
    assert names(figures(draw(snapshot, "history", series=1, overlay="@machine"))[0])[:2] == ["bench-1", "bench-2"]


def test_the_heatmap_leaves_a_gap_where_the_profile_has_no_cell(snapshot):
    heatmap, phases = figures(draw(snapshot, "compare", base=commit(SLOW_AT - 1).short, head=commit(SLOW_AT).short))
    assert [[label[:1] for label in line] for line in heatmap["data"][0]["text"]] == [["▲", "▲", "▲"], ["▲", "▲", ""]]
    assert phases["data"][0]["y"][-1] == "Attention"


def test_runs_tells_done_failed_skipped_and_missing_apart_by_job(tmp_path):
    cells = [cell(length) for length in (1024, 2048, 4096, 8192)]
    planned = tuple(Cell("inference", params) for params in cells)
    run = Run(PROJECT, commit(0), MACHINE, planned=planned, jobs="4-8", status=RunStatus.INCOMPLETE)
    found = [
        Measurement(metric("time", cells[0]), 1.0),
        Measurement(metric("time", cells[1]), status=Status.FAILED, reason="out of memory"),
        Measurement(metric("time", cells[2]), status=Status.SKIPPED, reason="too long for the model"),
    ]
    snapshot = stored(tmp_path, (run, found))
    expected = [("failed", "out of memory"), ("missing", ""), ("skipped", "too long for the model"), ("done", "")]
    assert [(row["status"], row["reason"]) for row in rows(snapshot, "runs")] == expected
    assert "Job 5 2K tokens 1 failed Job 6 4K tokens 1 skipped Job 7 8K tokens 1 missing" in text(
        draw(snapshot, "runs")
    )
    assert "longwatch run --resume" in text(draw(snapshot, ""))


def test_a_commit_address_that_is_a_script_is_not_linked(tmp_path):
    snapshot = stored(
        tmp_path, (Run(PROJECT, Commit("v1", url="javascript:alert(1)"), MACHINE), [Measurement(Metric("a"), 1)])
    )
    assert "javascript:" not in repr(draw(snapshot, "runs"))


def test_every_figure_is_valid_plotly_and_holds_no_markup_of_a_user(snapshot):
    hostile = next(one.id for one in snapshot.store.series.values() if one.benchmark == MARKUP)
    pages = [
        draw(snapshot, "history", series=hostile),
        draw(snapshot, "scaling", versus="HEAD~1"),
        draw(snapshot, "compare"),
    ]
    assert "&lt;img" in json.dumps(figures(pages))
    for figure in figures(pages):
        go.Figure(figure)
        assert "<img" not in json.dumps(figure)


AWKWARD = {
    "zeros": [Measurement(Metric("a", {"n": size}, "", Kind.OTHER), 0.0) for size in (0, 1)],
    "negative": [Measurement(Metric("a", {"n": size}, "score", Kind.OTHER), -5.0 * size) for size in (-1, 2.5)],
    "extreme": [Measurement(Metric("a", {"n": size}), 10.0**size) for size in (-200, 1, 200)],
    "all failed": [Measurement(metric("time", cell(size)), status=Status.FAILED) for size in (1, 2)],
    "all skipped": [Measurement(metric("time", cell(size)), status=Status.SKIPPED) for size in (1, 2)],
    "mixed parameters": [
        Measurement(metric("time", params), 1.0)
        for params in (cell(1), cell(2, batch_size="all"), cell("long"), {"context_length": 4, "x": [1, {}], "y": None})
    ],
    "only a probe": [Measurement(Metric("probe", kind=Kind.PROBE), 1.0)],
    "nothing": [],
}


@pytest.mark.parametrize("working_tree", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_results_draw_on_every_page(tmp_path, name, working_tree):
    run = Run(PROJECT, commit(0), MACHINE, working_tree=working_tree)
    snapshot = stored(tmp_path, *((replace(run, commit=commit(index)), AWKWARD[name]) for index in range(2)))
    drawn = [draw(snapshot, path) for path in PAGES] + [
        draw(snapshot, "history", series=one) for one in snapshot.store.series
    ]
    for page in drawn:
        assert text(page)
        json.dumps(figures(page), allow_nan=False)
    for path in PAGES:
        rows(snapshot, path)
    assert "</html>" in render_report(snapshot)


@pytest.mark.parametrize(
    ("path", "query", "message"),
    [
        ("history", {"series": "9" * 30}, "has no series"),
        ("compare", {"base": "nonsense"}, "unknown commit 'nonsense'"),
        ("scaling", {"versus": "nonsense"}, "unknown commit 'nonsense'"),
    ],
)
def test_a_link_to_what_is_gone_is_explained(snapshot, path, query, message):
    with pytest.raises(ResultsError, match=message):
        draw(snapshot, path, **query)


@pytest.mark.parametrize(
    ("path", "params"),
    [
        ("", {"state", "q", "kind", "order"}),
        ("scaling", {"suite", "model", "commit", "versus", "axis", "q"}),
        ("compare", {"between", "base", "head", "series", "q", "show"}),
        ("runs", {"commit", "page", "q", "show"}),
    ],
)
def test_each_page_offers_its_controls(snapshot, path, params):
    parts = list(walk(draw(snapshot, path)))
    ids = [getattr(part, "id", None) for part in parts]
    search = {"q" for part in parts if getattr(part, "name", "") == "Search"}
    assert {one["param"] for one in ids if isinstance(one, dict) and "param" in one} | search == params


def test_a_long_table_is_sorted_as_a_whole_and_sent_a_page_at_a_time(tmp_path):
    found = [Measurement(Metric(f"case-{value}"), float(value)) for value in range(1, 131)]
    page = draw(stored(tmp_path, (Run(PROJECT, commit(0), MACHINE), found)), "history", sort="-value", rows=2)
    assert re.findall(r"case-(\d+)", text(page)) == [str(value) for value in range(30, 0, -1)]
    assert "Rows 101 to 130 of 130" in text(page)


def test_budgets_are_drawn_wherever_their_series_are(database):
    budgets = {"time_to_first_token(context_length=16384, attn_type=dense)": {"max": 4, "min": 1e-6}, "memroy": {}}
    snapshot = SnapshotCache(str(database), None, Settings(metrics=budgets), timedelta(hours=36)).snapshot()

    def budgets_on(path, **query):
        figures = [part.figure for part in walk(draw(snapshot, path, **query)) if isinstance(part, dcc.Graph)]
        return {one.name: one for figure in figures for one in go.Figure(figure).data if "Budget" in (one.name or "")}

    lines = budgets_on("history", series=series_id(snapshot, "time_to_first_token", cell(16384)))
    assert {name: set(line.y) for name, line in lines.items()} == {
        "Budget: at most 4 s": {4},
        "Budget: at least 1 µs (off the chart)": {1e-6},
    }
    assert not budgets_on("history", series=series_id(snapshot, "time_to_first_token", cell(1024)))
    marks = budgets_on("scaling")["Budget"]
    assert set(zip(marks.x, marks.y, strict=True)) == {(16384, 4), (16384, 1e-6)}
    report = render_report(snapshot)
    assert "Budget: at most 4 s" in report
    assert "memroy" in report
