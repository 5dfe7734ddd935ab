"""The Load page: latency against request rate or concurrency."""

import csv
import io
import json

import plotly.graph_objects as go
import pytest
from dash import dcc
from dashboard_history import MACHINE, MARKUP, source, walk
from stored_results import LATENCY, Results, sha
from sweep_pages import Shown

from longwatch.cli import main
from longwatch.dashboard.pages import load
from longwatch.dashboard.view import View
from longwatch.results.records import Commit, Kind, Measurement, Metric, Run, Status
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer


def cell(length, rate, seconds, failure=""):
    for name, value in (("time_to_first_token_p50", seconds), ("time_to_first_token_p99", 2 * seconds)):
        params = {"model": MARKUP, "context_length": length, "request_rate": rate}
        metric = Metric(f"endpoint.{name}", params, suite="endpoint", name=name)
        if failure:
            yield Measurement(metric, None, (), Status.FAILED, failure, {"of_completed": value})
        else:
            yield Measurement(metric, value)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    path = tmp_path_factory.mktemp("load") / "load.db"
    old = [*cell(512, 1, 0.1), *cell(512, 2, 0.2), *cell(2048, 1, 0.7)]
    new = [*cell(512, 2, 0.4), *cell(512, 0.5, 0.3), *cell(512, 4, 0.05, f"9 rejected {MARKUP}")]
    runs = [(Run("server", Commit(label), MACHINE), found) for label, found in (("1.0", old), ("1.1", new))]
    Writer(Database(path, create=True)).import_runs(runs)
    return source(path).snapshot()


def parts(snapshot, **query):
    return list(walk(load.draw(snapshot, View("load", query))))


def traces(snapshot, **query):
    figure = next(part.figure for part in parts(snapshot, **query) if isinstance(part, dcc.Graph))
    go.Figure(figure)
    assert MARKUP not in json.dumps(figure)
    return [(trace["name"], trace["mode"], trace["x"], trace["y"]) for trace in figure["data"]]


def test_a_rate_at_which_requests_failed_is_a_cross_off_the_curve(snapshot):
    assert traces(snapshot) == [
        ("p50", "lines+markers", [0.5, 2, 4], [0.3, 0.4, None]),
        ("p99", "lines+markers", [0.5, 2, 4], [0.6, 0.8, None]),
        ("p50", "markers", [4], [0.05]),
        ("p99", "markers", [4], [0.1]),
    ]
    rows = list(csv.DictReader(io.StringIO(load.table(snapshot, View("load")).to_csv())))
    assert [row["time_to_first_token_p50 (seconds)"] for row in rows] == ["0.3", "0.4", ""]
    assert rows[2]["failure"].startswith("9 rejected")


def test_a_second_commit_is_overlaid(snapshot):
    assert ("p50 at 1.0", "lines+markers", [1, 2], [0.1, 0.2]) in traces(snapshot, versus="1.0")


def test_another_workload_opens_at_the_last_commit_that_measured_it(snapshot):
    select = next(part for part in parts(snapshot) if getattr(part, "label", "") == "Workload")
    key = next(option["value"] for option in select.data if "2K tokens" in option["label"])
    assert traces(snapshot, workload=key)[0] == ("p50", "lines+markers", [1], [0.7])


def test_imported_results_of_vllm_bench_serve_are_drawn_too(tmp_path):
    common = {"model_id": "m", "num_prompts": 10, "request_throughput": 1.0, "date": "20260101-000000"}
    records = [
        common | {"request_rate": 1, "completed": 10, "median_ttft_ms": 100},
        common | {"request_rate": 8, "completed": 6, "median_ttft_ms": 50},
    ]
    (tmp_path / "serve.jsonl").write_text("\n".join(map(json.dumps, records)))
    db = tmp_path / "vllm.db"
    assert main(["import", str(tmp_path / "serve.jsonl"), "--commit", "v1", "--project", "v", "--db", str(db)]) == 0
    expected = [("p50", "lines+markers", [1, 8], [0.1, None]), ("p50", "markers", [8], [0.05])]
    assert traces(source(db).snapshot()) == expected


@pytest.fixture(scope="module")
def with_goals(tmp_path_factory):
    def figure(name, value, details=None, **params):
        metric = Metric(f"endpoint.{name}", {"model": "m", **params}, kind=Kind.OTHER, suite="endpoint", name=name)
        return Measurement(metric, value, details=details)

    def knee(rate):
        trials = [{"request_rate": x, "failure": "", "figures": {"time_to_first_token_p50": x / 20}} for x in (1, rate)]
        return figure("max_request_rate", rate, {"trials": trials}, request_rate="auto", goals="ttft:200")

    swept = [figure("time_to_first_token_p50", 0.06, request_rate=1), figure("saturation", 55, request_rate=8)]
    strict = [figure("goal_attainment", 40, request_rate=1, goals="ttft:50,itl:9")]
    runs = [("1.0", [knee(4)]), ("1.1", strict), ("1.1", [*swept, knee(3)])]
    path = tmp_path_factory.mktemp("goals") / "load.db"
    Writer(Database(path, create=True)).import_runs([(Run("server", Commit(at), MACHINE), some) for at, some in runs])
    return source(path).snapshot()


def texts(snapshot, **query):
    return [text for part in parts(snapshot, **query) if isinstance(text := getattr(part, "children", None), str)]


def test_the_knee_its_trials_the_goals_and_saturated_rates_are_shown(with_goals):
    curve, goal = traces(with_goals)
    assert curve == ("p50", "lines+markers", [1, 3], [0.06, 0.15])
    assert (goal[0], goal[3]) == ("Goal: 200 ms", [0.2, 0.2])
    shapes = next(part.figure for part in parts(with_goals) if isinstance(part, dcc.Graph))["layout"]["shapes"]
    assert [(one["x0"], one.get("label", {}).get("text")) for one in shapes] == [(8, None), (3, "knee ")]
    assert {"3 requests/s", "200 ms", "−25% from 4 at 1.0"} <= set(texts(with_goals, versus="1.0"))
    assert any(text.startswith("Saturated at 8 requests a second") for text in texts(with_goals))


def test_other_goals_of_one_workload_can_be_chosen(with_goals):
    shown = texts(with_goals, goals="ttft:50,itl:9")
    assert {"50 ms", "Meeting the goals"} <= set(shown) and "3 requests/s" not in shown


def latency(seconds, **traffic):
    name = "time_to_first_token_p50"
    return {Metric(f"endpoint.{name}", {"model": "m", **traffic}, suite="endpoint", name=name): seconds}


def test_cells_by_concurrency_are_a_workload_of_their_own(stored):
    stored.run(0, latency(0.1, concurrency=1) | latency(0.5, concurrency=8) | latency(0.2, request_rate=2))

    workloads = Shown(stored, "load").options("Workload")
    shown = Shown(stored, f"load?workload={workloads['m · by concurrency']}")

    assert list(workloads) == ["m · by rate", "m · by concurrency"]
    assert (shown.legend()["p50"].x, shown.legend()["p50"].y) == ((1, 8), (0.1, 0.5))
    assert [row["concurrency"] for row in shown.rows] == ["1", "8"]


def test_an_unlimited_rate_stands_apart_after_the_others(stored):
    stored.run(0, latency(0.1, request_rate=1) | latency(0.2, request_rate=2) | latency(3, request_rate="inf"))

    shown = Shown(stored, "load")

    line, axis = shown.legend()["p50"], shown.figure().layout.xaxis
    assert line.y == (0.1, 0.2, None, 3) and line.x[-1] == axis.tickvals[-1] > 2 and axis.ticktext[-1] == "∞"
    assert [row["request_rate"] for row in shown.rows] == ["1", "2", "inf"] and "Unlimited 3 s" in shown.text


@pytest.mark.parametrize(
    ("limits", "axis", "places"), [([None], "request_rate", ["inf"]), ([4, 16], "concurrency", ["4", "16"])]
)
def test_vllms_default_rate_is_drawn_by_its_limit_on_concurrency_if_it_has_one(stored, tmp_path, limits, axis, places):
    common = {"model_id": "m", "request_throughput": 1.0, "completed": 10, "request_rate": "inf", "median_ttft_ms": 100}
    (tmp_path / "serve.jsonl").write_text("\n".join(json.dumps(common | {"max_concurrency": one}) for one in limits))
    flags = ["--commit", "v1", "--project", stored.project, "--db", str(stored.path)]
    assert main(["import", str(tmp_path / "serve.jsonl"), *flags]) == 0

    shown = Shown(stored, "load")

    assert [row[axis] for row in shown.rows] == places and len(shown.options("Workload")) == 1
    assert [y for y in shown.legend()["p50"].y if y] == [0.1] * len(places)


def test_every_failed_rate_is_named_and_drawn_and_an_overlay_has_ratios(stored):
    stored.run(0, latency(0.1, request_rate=1) | latency(0.2, request_rate=2) | latency(0.4, request_rate=8))
    stored.run(1, latency(0.15, request_rate=1) | latency("refused", request_rate=2) | latency("hung", request_rate=4))

    shown = Shown(stored, f"load?versus={sha(0)}")

    assert "Failed: 2 requests a second (refused). Failed: 4 requests a second (hung)." in shown.text
    (crosses,) = (trace for trace in shown.figure().data if trace.marker.symbol == "x")
    assert crosses.x == (2, 4) and min(crosses.y) > 0.4
    ratios = [row["ratio time_to_first_token_p50 (seconds)"] for row in shown.rows]
    assert float(ratios[0]) == pytest.approx(1.5) and ratios[1:] == [""] * 3
    assert "100 ms · now +50%" in shown.text and "8 Not measured 400 ms" in shown.text


def test_results_in_another_project_or_on_no_axis_are_pointed_to(stored):
    stored.run(0, {LATENCY: 1} | latency(0.3, request_rate="trace"))
    Results(stored.path, "my-server").run(0, latency(0.1, concurrency=1))

    shown = Shown(stored, "load")

    assert shown.follow("my-server").legend()["p50"].y == (0.1,)
    assert "300 ms" in shown.follow("See their history").text


def test_goals_that_the_commit_lacks_are_said(with_goals):
    assert any("asks for goals “ttft:1”" in text for text in texts(with_goals, goals="ttft:1"))
