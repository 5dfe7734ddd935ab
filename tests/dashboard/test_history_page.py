"""The History page: the commits that a link asks for, overlays, and their downloads."""

from dataclasses import replace

import pytest
from stored_results import LATENCY, MEMORY, Results, commit, metric, sha
from sweep_pages import Shown, inference, readings

from longwatch.benchmarks.suites import QUALITY
from longwatch.results.records import Commit, Machine


def short(index):
    return sha(index)[:8]


@pytest.fixture(scope="module")
def gappy(tmp_path_factory):
    """Series 1 lacks commits 2 and 5. Commit 9 is on a side branch."""
    stored = Results(tmp_path_factory.mktemp("history") / "results.db")
    stored.run(0, {LATENCY: 1})
    stored.run(Commit(sha(9), parents=(sha(0),)), {LATENCY: 7})
    stored.history({LATENCY: [1, None, 1, 1, None], MEMORY: [8] * 5}, start=1)
    return stored


@pytest.mark.parametrize(
    ("query", "indices"),
    [
        ("from=HEAD~3", [3, 4]),
        (f"from={sha(1)}&to=HEAD~2", [1, 3]),
        (f"from={short(3)}&to={short(1)}", [1, 3]),
        ("to=HEAD~3", [0, 1]),
    ],
)
def test_a_range_is_honoured_in_any_spelling_by_the_chart_the_panel_and_the_download(gappy, query, indices):
    shown = Shown(gappy, f"history?series=1&{query}")

    assert list(shown.figure().layout.meta["commits"]) == list(map(short, indices))
    assert [row["commit"] for row in shown.rows] == list(map(sha, indices))
    assert f"2 of its 4 commits. Show all commits Change {indices[-1]}" in shown.text
    assert len(shown.follow("Show all commits").rows) == 4


@pytest.mark.parametrize(
    ("query", "words"),
    [
        (f"point={sha(2)}", f"not measured at {short(2)}. The panel shows {short(3)}, the first after it"),
        ("point=HEAD", f"not measured at {short(5)}. The panel shows {short(4)}, the newest"),
        (f"point={sha(9)}", f"{short(9)} is on another branch, so its result (7 s) is not on the chart"),
        (f"from={sha(9)}", f"{short(9)} is not on this branch"),
        ("from=HEAD", "no results among the commits that this link asks for"),
        ("overlay=batch_size", "This link asks for overlay “batch_size”"),
    ],
)
def test_what_a_link_asks_for_in_vain_is_said(gappy, query, words):
    assert words in Shown(gappy, f"history?series=1&{query}").text


def test_a_series_of_another_project_is_pointed_to(stored):
    stored.run(0, {LATENCY: 1})
    Results(stored.path, "other").run(0, {MEMORY: 8})

    assert "Peak memory" in Shown(stored, "history?series=2").follow("other").text


@pytest.mark.parametrize(("after", "label"), [(0.34, "66% better"), (1.5, "50% worse"), (4, "4.0× worse")])
def test_a_change_is_labelled_without_a_sign(stored, after, label):
    stored.history({LATENCY: [1] * 8 + [after] * 8})

    assert [one.text for one in Shown(stored, "history?series=1").figure().layout.annotations] == [f"<b>{label}</b>"]


def test_an_overlay_draws_ten_series_names_the_rest_and_keeps_its_colours_on_a_click(stored):
    stored.history({metric("ttft", n=n): [n, n] for n in range(1, 13)})

    shown = Shown(stored, "history?series=2&overlay=n")
    clicked = Shown(stored, shown.legend()["n=7"].customdata[0])
    last = Shown(stored, "history?series=12&overlay=n")

    assert len(set(shown.colours().values())) == 10 and clicked.colours() == shown.colours()
    assert "holds 10 of these 12 series, and leaves out n=11 and n=12" in shown.text
    assert "n=12" in last.legend() and "leaves out n=10 and n=11" in last.text
    assert "Against n=2 n=1 1 s 0.50× n=2 2 s 1.00× n=3 3 s 1.50×" in shown.text
    assert [(row["params"], float(row["ratio"])) for row in shown.rows[::2]] == [
        (f"n={n}", n / 2) for n in range(1, 13)
    ]


def test_machines_environments_and_workloads_are_told_apart_in_the_legend_and_the_download(stored):
    stored.run(0, {LATENCY: 1}, environment="py3.11")
    stored.run(0, {LATENCY: 2}, environment="py3.12")
    stored.run(0, {LATENCY: 3}, environment="py3.11", machine=Machine.from_hardware("box", {"cpu": "Another"}))
    for index in (1, 2):
        stored.run(commit(index), {replace(LATENCY, version=str(index)): 4}, environment="py3.11")

    overlaid, alone = Shown(stored, "history?series=1&overlay=@machine"), Shown(stored, "history?series=1")

    assert len(set(overlaid.colours().values())) == 3
    assert [(row["environment"], row["series"], row["value"]) for row in overlaid.rows] == [
        ("py3.11", "1", "1.0"),
        ("py3.12", "2", "2.0"),
        ("py3.11", "3", "3.0"),
    ]
    assert list(alone.legend()) == ["Measured", "Other workload"]
    assert [row["series"] for row in alone.rows] == ["1", "4", "5"]


def test_a_thing_has_one_colour_on_every_page_whatever_else_is_there(stored):
    sparse, fp8 = inference([1024, 2048], attn_type="sparse"), inference([1024, 2048], kv_cache_dtype="fp8")
    cell = {"model": "org/m", "context_length": 1024}
    qualities = readings(QUALITY, cell | {"attn_type": "sparse"}) | readings(QUALITY, cell | {"kv_cache_dtype": "fp8"})
    stored.run(0, sparse)
    stored.run(1, inference([1024, 2048]) | sparse | fp8 | qualities)
    dense = next(one.id for one in stored.store.series.values() if one.params == next(iter(inference([1024]))).params)

    everything = Shown(stored, "scaling").colours()

    assert len(set(everything.values())) == 3
    assert Shown(stored, f"scaling?commit={sha(0)}").colours() == {"sparse": everything["sparse"]}
    assert Shown(stored, "tradeoffs").colours() == everything
    assert Shown(stored, f"history?series={dense}&overlay=attn_type").colours().items() < everything.items()
    assert Shown(stored, f"history?series={dense}&overlay=kv_cache_dtype").colours()["fp8"] == everything["dense · fp8"]
