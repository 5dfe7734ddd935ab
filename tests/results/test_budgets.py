import json

import pytest
from stored_results import LATENCY, MACHINE, MEMORY, STEPS, metric, noisy, sha

from longwatch.cli import main
from longwatch.results.records import Kind, Machine, Metric
from longwatch.results.settings import Settings, matches

RATE = metric("rate", Kind.THROUGHPUT, "tokens/s", True)
CELL = metric("ttft", context_length=8000, attn_type="sparse", shape=[2, 3])


@pytest.fixture
def longwatch(stored, tmp_path, capsys):
    """Runs a command under the given lines of settings."""

    def run(settings, *arguments):
        (tmp_path / "pyproject.toml").write_text(f"[tool.longwatch.metrics]\n{settings}\n")
        return main(arguments), *capsys.readouterr()

    return run


def rows(longwatch, settings, *arguments):
    code, out, _ = longwatch(settings, *arguments, "--format", "json")
    return code, json.loads(out)["rows"]


@pytest.mark.parametrize(
    ("one", "values", "settings", "words"),
    [
        (LATENCY, [0.199, 0.201], "ttft = { max = 0.2 }", "201 ms is over the budget of at most 200 ms"),
        (LATENCY, [0.3, 0.3], "latency = { max = 0.2 }", "over the budget of at most 200 ms, as the base was"),
        (LATENCY, [0.9, 0.3], "ttft = { max = 0.2 }", "300 ms is over"),
        (LATENCY, [None, 0.3], "ttft = { max = 0.2, threshold = 90, floor = 5 }", "300 ms is over"),
        (LATENCY, ["crash", 0.3], "ttft = { max = 0.2 }", "300 ms is over"),
        (RATE, [101, 99], "rate = { min = 100 }", "99 tokens/s is under the budget of at least 100 tokens/s"),
        (MEMORY, [1e9, 1e9 + 1], "memory = { max = 1e9 }", "1,000,000,001 bytes is over the budget of at most 1,0"),
        (MEMORY, [0, 8], "memory = { max = 0 }", "8 B is over the budget of at most 0 B"),
    ],
)
def test_a_value_past_its_budget_fails_both_commands(stored, longwatch, one, values, settings, words):
    stored.history({one: values, STEPS: [1, 1]})
    code, [row, _] = rows(longwatch, settings, "compare", "HEAD~1")
    assert (code, row["verdict"], words in row["note"]) == (1, "regressed", True)
    for arguments in (["regressions"], ["regressions", "--format", "markdown"], ["notify", "--dry-run"]):
        code, out, err = longwatch(settings, *arguments)
        assert (code, err) == (int(arguments[0] == "regressions"), "")
        assert words.removesuffix(", as the base was") in out


@pytest.mark.parametrize("settings", ["max = 0.2", "min = 0.2", "max = 0.1, ignore = true"])
def test_the_limit_itself_and_an_ignored_series_pass(stored, longwatch, settings):
    stored.history({LATENCY: [0.2, 0.2], STEPS: [1, 1]})
    assert longwatch(f"ttft = {{ {settings} }}", "compare", "HEAD~1")[0] == 0
    assert rows(longwatch, f"ttft = {{ {settings} }}", "regressions") == (0, [])


def test_creep_that_no_threshold_sees_meets_the_wall_at_the_commit_that_crossed(stored, longwatch):
    values = [1 + index / 1000 for index in range(30)]
    stored.history({LATENCY: values})
    crossed = next(index for index, value in enumerate(values) if value > 1.0205)
    assert rows(longwatch, "", "regressions") == (0, [])
    code, [row] = rows(longwatch, "ttft = { max = 1.0205 }", "regressions")
    assert (code, row["state"], row["commit"], row["last_good"]) == (1, "confirmed", sha(crossed), sha(crossed - 1))
    assert (row["after"], row["budget"]) == (values[-1], 1.0205)


@pytest.mark.parametrize(
    ("values", "crossed"),
    [
        ([99, 101, 99.5, 101, 99.9, 99.8, 102], 1),
        ([99, 101, 99, 99, 99, 101], 5),
        ([99, 101, 90, 101], 3),
        ([101, 101], 0),
        ([99, 101, 101, 99], None),
    ],
)
def test_hovering_at_the_wall_is_one_breach_and_only_todays_value_fails(stored, longwatch, values, crossed):
    stored.history({LATENCY: values})
    _, found = rows(longwatch, "ttft = { max = 100, threshold = 5 }", "regressions")
    assert [row["commit"] for row in found if row["budget"]] == ([] if crossed is None else [sha(crossed)])


def test_a_step_over_the_wall_is_told_once_and_can_be_accepted(stored, longwatch):
    stored.history({LATENCY: noisy([1.0] * 10 + [2.0] * 5)})
    code, [row] = rows(longwatch, "ttft = { max = 1.5 }", "regressions")
    assert (code, row["commit"], row["budget"]) == (1, sha(10), 1.5)
    assert longwatch("ttft = { max = 1.5 }", "accept", sha(10))[0] == 0
    code, [row] = rows(longwatch, "ttft = { max = 1.5 }", "regressions")
    assert (code, row["state"]) == (0, "accepted")


def test_a_budget_holds_on_hardware_that_the_base_never_ran_on(stored, longwatch):
    stored.run(0, {LATENCY: 1.0}, machine=MACHINE)
    stored.run(1, {LATENCY: 3.0}, machine=Machine.from_hardware("other", {"cpu": "Zen 2"}))
    code, [row] = rows(longwatch, "ttft = { max = 2 }", "compare", "HEAD~1")
    assert (code, "different hardware" in row["note"]) == (1, True)


@pytest.mark.parametrize(
    ("pattern", "is_match"),
    [
        ("suite.ttft(context_length=8000, attn_type=sparse, shape=[2, 3])", True),
        ("ttft(attn_type=sparse,context_length=8000)", True),
        ("latency(shape=[2, 3])", True),
        ("*(attn_type=sp*)", True),
        ("suite.*(*context_length=8000,*)", True),
        ("ttft(context_length=800)", False),
        ("ttft(length=8000)", False),
        ("ttft(context_length=8000, attn_type=dense)", False),
        ("memory(context_length=8000)", False),
        ("*sparse*", False),
    ],
)
def test_a_pattern_selects_cells_by_any_of_their_parameters(pattern, is_match):
    assert matches(pattern, CELL) == is_match


def test_a_later_pattern_gives_some_cells_their_own_budget():
    settings = Settings(metrics={"ttft": {"min": 0.1, "max": 1}, "ttft(context_length=8000)": {"max": 5}})
    assert [settings.rule(one).budget for one in (LATENCY, CELL)] == [(0.1, 1), (0.1, 5)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("a = { min = 2, max = 1 }", "min = 2 above max = 1"),
        ("ttft = { min = 2 }\nlatency = { max = 1 }", "for suite.ttft, has min = 2 above max = 1"),
        *((f"a = {{ max = {bad} }}", "max must be a number") for bad in ('"2 s"', "nan", "inf", "true", "[1]")),
    ],
)
def test_a_bad_budget_is_refused(stored, longwatch, settings, message):
    stored.history({LATENCY: [1.0, 1.0]})
    for arguments in (["regressions"], ["compare", "HEAD~1"]):
        code, _, err = longwatch(settings, *arguments)
        assert (code, message in err) == (2, True)


@pytest.mark.parametrize(
    ("pattern", "nearest"),
    [
        ("peak_memroy", "peak_memory"),
        ("suite.tfft", "suite.ttft"),
        ("latancy", "latency"),
        ("tfft(contxt_length=8000, attn_type=sp*)", "ttft(context_length=8000, attn_type=sp*)"),
        ("ttft(context_length=8192)", "ttft(context_length=8000)"),
        ("peak_memory(context_length=8000)", "peak_memory"),
    ],
)
def test_a_pattern_that_matches_nothing_gets_a_warning_with_the_nearest_name(stored, longwatch, pattern, nearest):
    stored.history({CELL: [1.0, 1.0], MEMORY: [1, 1]})
    code, _, err = longwatch(f'"{pattern}" = {{ threshold = 5 }}\nmemory = {{ threshold = 5 }}', "regressions")
    assert (code, err.count("Warning"), repr(pattern) in err, f"nearest is {nearest!r}" in err) == (0, 1, True, True)


@pytest.mark.parametrize("command", ["compare HEAD~1", f"accept {sha(1)}", "notify --dry-run", "report -o report.html"])
def test_every_command_that_reads_the_settings_warns(stored, longwatch, command):
    stored.history({STEPS: [1, 2]})
    assert "The nearest is 'steps'" in longwatch("stpes = { threshold = 5 }", *command.split())[2]


def test_a_budget_on_a_phase_is_said_to_do_nothing(stored, longwatch):
    stored.history({LATENCY: [1.0, 1.0], Metric("suite.ttft.index", kind=Kind.PHASE): [1.0, 1.0]})
    code, _, err = longwatch('"*.index" = { max = 0.5 }', "regressions")
    assert (code, "its budget does nothing" in err) == (0, True)
