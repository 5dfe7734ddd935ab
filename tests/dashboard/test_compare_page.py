"""Which two commits Compare takes, and what it says of them."""

import pytest
from stored_results import LATENCY, STEPS, commit, metric, sha
from sweep_pages import Shown

from longwatch.results.records import Commit, Kind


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

    assert (row["base_side"], row["head_side"]) == tuple(f"kv={one} · {commit(0).short}" for one in ("auto", "fp8"))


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
