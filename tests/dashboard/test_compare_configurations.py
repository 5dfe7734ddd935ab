"""The Compare page, between two values of a parameter."""

import csv
import io

import pytest
from dashboard_history import commit, source, walk, write_history
from stored_results import metric

from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.view import View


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
