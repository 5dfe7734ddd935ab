"""The Compare page, between two values of a parameter or two commits."""

import csv
import io

import pytest
from dashboard_history import commit, source, walk, write_history
from stored_results import LATENCY, STEPS, metric, sha
from sweep_pages import Shown

from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.view import View
from longwatch.results.records import Commit, Kind


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    return source(write_history(tmp_path_factory.mktemp("between") / "history.db", num_commits=12)).snapshot()


def drawn(snapshot, **query):
    """The page's text, and each select's options by its parameter."""
    nodes = list(walk(PAGES["compare"].draw(snapshot, View("compare", query))))
    selects = [node for node in nodes if isinstance(getattr(node, "id", None), dict) and hasattr(node, "data")]
    options = {node.id["param"]: [option["value"] for option in node.data] for node in selects}
    return " ".join(node for node in nodes if isinstance(node, str)), options


def rows(snapshot, **query):
    return list(csv.DictReader(io.StringIO(PAGES["compare"].table(snapshot, View("compare", query)).to_csv())))


def test_what_was_varied_is_on_offer_and_the_usual_value_is_the_base(snapshot):
    varied = ["context_length", "batch_size", "attn_type", "kv_cache_dtype", "chunk_size"]
    assert drawn(snapshot)[1]["between"] == varied
    text, options = drawn(snapshot, between="kv_cache_dtype")
    assert options["a"] == options["b"] == ["auto", "fp8"]
    assert f"longwatch compare {commit(11).short} --between kv_cache_dtype=auto,fp8 --db " in text


def test_the_table_has_the_ratios_of_the_chosen_values_at_the_chosen_commit(snapshot):
    query = {"between": "attn_type", "a": "sparse", "b": "dense", "head": commit(3).short}
    found = [row for row in rows(snapshot, **query) if row["benchmark"] == "inference.time_to_first_token"]
    assert [row["verdict"] for row in found] == ["regressed", "improved", "improved"]
    assert [float(row["ratio"]) for row in found] == pytest.approx([0.18 / 0.08, 0.03 / 0.08, 0.06 / 0.08], rel=0.04)
    assert "Where the time went" in drawn(snapshot, **query)[0]


@pytest.mark.parametrize("query", [{"between": "gone"}, {"between": "attn_type", "a": "dense", "b": "dense"}])
def test_a_choice_with_nothing_to_compare_says_so_and_can_be_changed(snapshot, query):
    text, options = drawn(snapshot, **query)
    assert "Nothing to compare" in text and "attn_type" in options["between"] and rows(snapshot, **query) == []


def test_one_commit_is_enough_and_a_side_may_lack_the_parameter(stored):
    stored.run(0, {metric("ttft"): 1.0, metric("ttft", quantization="int4"): 0.5})
    snapshot = source(stored.path).snapshot()
    assert drawn(snapshot)[1] == {"between": ["quantization"]}
    unset, _ = drawn(snapshot, between="quantization")[1]["a"]
    assert [row["ratio"] for row in rows(snapshot, between="quantization")] == ["0.5"]
    assert [row["ratio"] for row in rows(snapshot, between="quantization", b=unset)] == ["2.0"]


@pytest.mark.parametrize(
    ("query", "why"),
    [
        (f"head={sha(0)}", f"No commit before {sha(0)[:8]} was measured"),
        (f"base={sha(1)}&head={sha(1)}", f"Both sides are {sha(1)[:8]}"),
    ],
)
def test_a_commit_is_never_cleared_against_itself(stored, query, why):
    stored.history({STEPS: [1, 2]})

    shown = Shown(stored, f"compare?{query}")

    assert why in shown.text and "No regression" not in shown.text and shown.rows == []
    assert len(shown.options("Base")) == len(shown.options("Head")) == 2


def test_a_head_on_another_branch_is_held_against_its_own_ancestor(stored):
    stored.run(0, {STEPS: 1})
    stored.run(Commit("side", parents=(sha(0),)), {STEPS: 2})
    stored.history({STEPS: [5, 5]}, start=1)

    (row,) = Shown(stored, "compare?head=side").rows

    assert (row["base_side"], row["head_side"], row["verdict"]) == (sha(0)[:8], "side", "regressed")


@pytest.mark.parametrize(("base", "head"), [(0, 1), (1, 0)])
def test_a_head_that_is_older_than_its_base_is_said(stored, base, head):
    stored.history({STEPS: [1, 2]})

    assert ("The head is older" in Shown(stored, f"compare?base={sha(base)}&head={sha(head)}").text) is (head < base)


def test_the_download_of_two_configurations_names_both_and_their_commit(stored):
    stored.run(0, {metric("t", kv="auto"): 1.0, metric("t", kv="fp8"): 2.0})

    (row,) = Shown(stored, "compare?between=kv&a=auto&b=fp8").rows

    assert (row["base_side"], row["head_side"]) == tuple(f"kv={one} · {sha(0)[:8]}" for one in ("auto", "fp8"))


def test_a_counter_that_moved_too_little_is_not_called_unchanged(stored):
    stored.history({metric("pairs", Kind.DATA_COUNTER, "count"): [10_000, 10_001], STEPS: [2, 2]})

    assert "Of 2 exact counters, 1 changed, but by too little" in Shown(stored, "compare").text


def test_a_square_that_one_side_lacks_is_not_called_removed(stored):
    cells = [metric("t", context_length=length, batch_size=1) for length in (512, 1024)]
    stored.history({cells[0]: [1.0, 1.0], cells[1]: [1.0, None]})

    assert Shown(stored, "compare").figure().data[0].text[0] == ["0%", "not measured"]


def test_the_metrics_on_offer_are_those_of_one_environment(stored):
    times = {metric(name, context_length=length, batch_size=1): 1.0 for name in "ab" for length in (512, 1024)}
    for at in (0, 1):
        for environment in ("py3.11", "py3.12"):
            stored.run(at, times | {LATENCY: 1.0}, environment=environment)

    menus = [part for part in Shown(stored, "compare").parts if getattr(part, "aria-label", "") == "Metric"]

    assert [option["label"] for option in menus[0].data] == ["A", "B"]
