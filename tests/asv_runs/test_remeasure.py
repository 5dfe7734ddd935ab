"""`compare --run` and `bisect` on a toy suite of cells."""

import json
import random
from collections import Counter

import pytest

from longwatch.measure.runner.side_by_side.bisection import narrow
from longwatch.measure.runner.side_by_side.rounds import CONFIRMING_ROUNDS, MAX_ROUNDS
from longwatch.results.compare.pairs import paired_estimate
from longwatch.results.records import Observation, Status


def processes_by_length(project):
    return Counter(length for length, _ in {(length, pid) for length, _, pid, _ in project.samples_taken()})


def verdicts(out):
    rows = json.loads(out)["rows"]
    return {row["params"]["context_length"]: row["verdict"] for row in rows if row["benchmark"] == "toy.latency"}


def test_compare_run_interleaves_samples_and_repeats_only_changed_and_noisy_cells(toy, longwatch):
    toy.write({"benchmarks/profiles/default.toml": "[[toy]]\ncontext_length = [1, 2, 3]"})
    toy.commit_toy("10", "base")
    toy.commit_toy("{1: 10, 2: 11, 3: 10 * 4 ** (number % 3 - 1)}[length]", "head")

    code, out, _ = longwatch("compare", "HEAD~1", "HEAD", "--run", "--format", "json")

    assert (code, verdicts(out)) == (1, {1: "unchanged", 2: "regressed", 3: "inconclusive"})
    assert processes_by_length(toy) == {"1": 2, "2": 2 * CONFIRMING_ROUNDS, "3": 2 * MAX_ROUNDS}
    names = [name for length, name, _, _ in toy.samples_taken() if length == "1"]
    assert names in (["base", "head"] * (len(names) // 2), ["head", "base"] * (len(names) // 2))
    assert len(toy.store().commits) == 2


def test_compare_run_takes_the_merge_base_and_installs_nothing_that_is_not_imported(toy, longwatch):
    toy.write({"constraints.txt": "torch==2.11\nnumpy==2.0\ndropped==1.0\n"})
    toy.commit_toy("10")
    toy.git("checkout", "-b", "feature")
    toy.commit({"constraints.txt": "torch==2.12\nadded==1.0\nnumpy==2.0\n"})
    toy.git("checkout", "-")
    toy.commit_toy("5")

    code, out, _ = longwatch("compare", "HEAD...feature", "--run", "--jobs", "0-1")

    assert code == 0
    assert "torch differ, but the benchmarks do not import them" in out
    assert not (toy.root / ".asv/env/pins").exists()


def test_the_working_tree_is_measured_beside_head_with_its_new_files_and_stays_out_of_the_history(toy, longwatch):
    head = toy.commit_toy("10")
    toy.write({"src/longwatch/new.py": "NAME = 'edited'\nlatency = lambda length, number: 13\n"})
    toy.write({"src/longwatch/toy.py": "from longwatch.new import *\n"})
    toy.git("add", "src/longwatch/toy.py")
    before = [toy.git(*command.split()) for command in ("status --porcelain", "for-each-ref", "diff --cached")]

    code, out, err = longwatch("compare", "HEAD", "WORKTREE", "--run", "--jobs", "0-1", "--format", "json")

    assert (code, verdicts(out), json.loads(out)["head"]) == (1, {1: "regressed"}, "WORKTREE")
    assert "uncommitted" not in err
    assert [toy.git(*command.split()) for command in ("status --porcelain", "for-each-ref", "diff --cached")] == before
    store = toy.store()
    (series,) = (one for one in store.series.values() if one.benchmark == "toy.latency")
    assert [(point.commit.hash, point.value) for point in store.history(series.id)] == [(head, 10)]
    assert longwatch("compare", "HEAD", "WORKTREE")[0] == 1


def test_a_slowdown_that_measures_a_little_under_5_percent_counts_unless_a_threshold_is_given(toy, longwatch):
    toy.commit_toy("10")
    toy.commit_toy("10.45 * (1 + (number % 5 - 2) / 100)")
    command = ("compare", "HEAD~1", "--run", "--jobs", "0-1")

    assert (longwatch(*command)[0], longwatch(*command, "--threshold", "10")[0]) == (1, 0)


@pytest.mark.slow
def test_bisect_follows_a_value_near_zero_by_differences(toy, longwatch):
    toy.write({"pyproject.toml": "[tool.longwatch.metrics]\nlatency = { floor = 1000 }"})
    # Each process has a level of its own. By ratios, the innocent 400 would be most of the way from 1 to 1,500.
    commits = [toy.commit_toy(f"{level} + os.getpid() % 10") for level in (1, 400, 1500)]

    code, out, _ = longwatch("bisect", commits[0], "HEAD", "--bench", "latency", "--jobs", "0-1", "--format", "json")

    assert (code, json.loads(out)["commit"]) == (1, commits[2])


def test_bisect_finds_the_planted_commit_among_16_past_a_broken_one(toy, longwatch):
    good = toy.commit_toy("10")
    noise = " * (1 + (hash((os.getpid(), number)) % 9 - 4) / 100)"
    commits = [
        toy.commit_toy("syntax error" if number == 8 else ("13" if number >= 11 else "10") + noise, f"c{number}")
        for number in range(1, 17)
    ]

    code, out, _ = longwatch("bisect", good, "HEAD", "--bench", r"latency.*=1\b", "--format", "json")

    found = json.loads(out)
    assert (code, found["commit"], found["last_good"], found["unmeasured"]) == (1, commits[10], commits[9], [])
    assert found["ratio"] == pytest.approx(1.3, rel=0.05)
    assert [row["status"] for row in toy.rows("toy.latency") if row["commit"] == commits[7]] == ["failed"]


@pytest.mark.slow
def test_bisect_names_a_broken_commit_that_may_be_the_cause(toy, longwatch):
    good, broken, bad = toy.commit_toy("10"), toy.commit_toy("1 / 0"), toy.commit_toy("20")

    _, out, _ = longwatch("bisect", good, bad, "--bench", "latency", "--jobs", "0-1")

    assert f"First bad commit: {bad}" in out
    assert f"may be the cause: {broken}" in out


@pytest.mark.slow
def test_bisect_follows_a_new_failure(toy, longwatch):
    good, broken, bad = toy.commit_toy("10"), toy.commit_toy("1 / 0"), toy.commit_toy("2 / 0")

    _, out, _ = longwatch("bisect", good, bad, "--bench", "latency", "--jobs", "0-1", "--format", "json")

    assert json.loads(out)["commit"] == broken


def test_bisect_blames_nobody_without_a_regression_and_refuses_swapped_ends(toy, longwatch):
    good, _, bad = toy.commit_toy("10"), toy.commit_toy("30"), toy.commit_toy("10.1")

    code, out, _ = longwatch("bisect", good, bad, "--bench", "latency", "--jobs", "0-1", "--format", "json")

    assert (code, json.loads(out)["commit"]) == (0, None)
    assert longwatch("bisect", bad, good, "--bench", "latency")[0] == 2
    assert longwatch("compare", "nonsense", "--run")[0] == 2


@pytest.mark.parametrize("first_bad", range(1, 17))
def test_narrowing_brackets_the_first_bad_commit_whichever_others_are_broken(first_bad):
    broken = set(random.Random(first_bad).sample(range(1, 16), 4))
    runnable = set(range(17)) - broken

    found = narrow(17, lambda index: None if index in broken else index >= first_bad)

    assert found == (max(i for i in runnable if i < first_bad), min(i for i in runnable if i >= first_bad))


def observation(samples):
    return Observation(1, 1, Status.OK, sorted(samples)[len(samples) // 2], tuple(samples))


def test_pairing_cancels_a_machine_that_drifts_and_ignores_a_stall():
    base = [1, 1.5, 2, 3, 2.5, 1.2, 1, 4, 2, 1]
    head = [1.1 * seconds for seconds in base[:-1]] + [50]

    estimate = paired_estimate([(observation(base), observation(head))], samples_are_paired=True, is_memory=False)

    assert (estimate.change, estimate.error) == pytest.approx((0.0953, 0), abs=1e-4)


def test_pairs_around_zero_are_differences_on_one_scale():
    rounds = [(observation([before]), observation([before + 100])) for before in (-20, 0.01, 20)]

    estimate = paired_estimate(rounds, samples_are_paired=True, is_memory=False)

    assert (estimate.change, estimate.error) == pytest.approx((1, 0), abs=1e-3)


def test_processes_that_disagree_widen_the_error_however_steady_their_samples():
    rounds = [(observation([1] * 20), observation([ratio] * 20)) for ratio in (1.0, 1.1, 1.21)]

    estimate = paired_estimate(rounds, samples_are_paired=True, is_memory=False)

    assert estimate.error == pytest.approx(0.0953 / 3**0.5, rel=1e-3)


def test_compare_run_fails_an_unchanged_cell_that_stays_past_its_budget_for_several_rounds(toy, longwatch):
    settings = '[tool.longwatch.metrics]\n"toy.latency(context_length=2)" = { max = 9 }\nlatancy = { max = 1 }'
    toy.write({"benchmarks/profiles/default.toml": "[[toy]]\ncontext_length = [1, 2]", "pyproject.toml": settings})
    toy.commit_toy("10", "base")
    toy.commit_toy("10", "head")

    code, out, err = longwatch("compare", "HEAD~1", "HEAD", "--run", "--format", "json")

    assert (code, verdicts(out)) == (1, {1: "unchanged", 2: "regressed"})
    assert processes_by_length(toy) == {"1": 2, "2": 2 * CONFIRMING_ROUNDS}
    assert "The nearest is 'latency'" in err
