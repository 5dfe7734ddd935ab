"""What each verdict says first, and that the commands which it gives work as they are printed."""

import json
import re
import shlex
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from stored_results import LATENCY, MEMORY, PROBE, STEPS, Results, ToyRepository, commit, metric, noisy, sha

from longwatch.cli import main
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import Commit, Kind, Measurement, Metric, Status
from longwatch.results.store.commands import Commands

SINCE = f"since {sha(1)[:8]} (Change 1)"


@pytest.fixture
def longwatch(capsys):
    def run(*arguments):
        capsys.readouterr()
        return main(arguments), capsys.readouterr().out

    return run


def commands_in(output):
    return [shlex.split(line)[1:] for line in re.findall(r"(?m)^ +(longwatch .*)$", output)]


def first_token(length, **params):
    return metric("time_to_first_token", model="org/model", context_length=length, **params)


def test_every_form_of_a_verdict_begins_with_the_same_sentence(stored, longwatch, tmp_path):
    levels = {first_token(8000): [1.0] + [1.31] * 3, first_token(512): [0.1] * 4, STEPS: [1, 2, 2, 2]}
    stored.history(levels)
    sentence = f"Time to first token is 31% slower at 8,000 tokens, {SINCE}"

    for command, label in ((["regressions"], "Confirmed"), (["compare", sha(0), sha(1)], "Verdict")):
        assert longwatch(*command)[1].splitlines()[0] == f"{label}: {sentence}"
        assert longwatch(*command, "--format", "markdown")[1].splitlines()[0] == f"### Longwatch: {sentence}"
        assert json.loads(longwatch(*command, "--format", "json")[1])["headline"] == sentence
    assert json.loads(longwatch("notify", "--dry-run")[1])["text"].splitlines()[0] == f"demo: {sentence}"
    longwatch("report", "--output", "report.html")
    assert f"<h3>{sentence}</h3>" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("series", "values", "words"),
    [
        (LATENCY, [1.0, 18.0], "TTFT is 18.0× slower"),
        (MEMORY, [1000, 1200], "Peak memory is up 20%"),
        (MEMORY, [91 * 1024, 1.45 * 2**20], "Peak memory is up from 91 KiB to 1.45 MiB"),
        (MEMORY, [0, 8], "Peak memory is up from 0 B to 8 B"),
        (metric("speed", Kind.THROUGHPUT, "tokens/s", True), [100, 80], "Speed is down 20%"),
        (metric("accuracy", Kind.ACCURACY, "fraction", True), [1, 0.8], "Accuracy is down from 100% to 80%"),
        (metric("hit_rate", Kind.OTHER, "%", True), [80, 40], "Hit rate is down from 80% to 40%"),
        (STEPS, [1_000_000, 1_000_001], "The number of steps is up from 1,000,000 to 1,000,001"),
        (Metric("io.Suite.time_read"), [1.0, 1.5], "io.Suite.time_read is 50% slower"),
        (first_token(4096), [1.0, "SIGSEGV"], "The suite benchmark is failing at 4K tokens"),
    ],
)
def test_each_kind_of_change_has_words_of_its_own(stored, longwatch, series, values, words):
    stored.history({series: values})
    assert longwatch("compare", sha(0), sha(1))[1].splitlines()[0] == f"Verdict: {words}, {SINCE}"


def test_a_verdict_claims_no_more_than_is_known_of_the_commit(stored, longwatch):
    stored.writer.record_commits("demo", map(commit, range(4)))
    stored.run(0, {LATENCY: 1.0}), stored.run(3, {LATENCY: 2.0})
    head = f"{sha(3)[:8]} (Change 3)"

    assert longwatch("compare", sha(0), sha(3))[1].startswith(f"Verdict: TTFT is 100% slower, in {head} against b6589")
    suspected = f"Suspected: TTFT may be 100% slower, since {head} or one of the 2 commits before it\n"
    assert longwatch("regressions")[1].startswith(suspected)


def test_two_configurations_are_named_in_plain_words(stored, longwatch):
    stored.run(0, {first_token(8000, kv_cache_dtype="auto"): 1.0, first_token(8000, kv_cache_dtype="fp8"): 1.5})
    out = longwatch("compare", sha(0), "--between", "kv_cache_dtype=auto,fp8")[1]
    assert out.startswith("Verdict: Time to first token is 50% slower at 8,000 tokens, with fp8 against unquantised")


def test_two_configurations_that_read_alike_are_spelled_out(stored, longwatch):
    stored.run(0, {metric("ttft", model="a/small"): 1.0, metric("ttft", model="b/small"): 1.5})
    out = longwatch("compare", sha(0), "--between", "model=a/small,b/small")[1]
    assert "with model=b/small against model=a/small" in out.splitlines()[0]


@pytest.mark.parametrize(("variable", "flags"), [("", []), ("nightly", ["--profile", "default"])])
def test_two_configurations_that_are_in_doubt_get_the_command_that_measures_both(
    stored, longwatch, tmp_path, monkeypatch, variable, flags
):
    monkeypatch.setenv("LONGWATCH_PROFILE", variable)
    head = ToyRepository(tmp_path).commit("Change")
    (tmp_path / "asv.conf.json").write_text('{"project": "demo"}')
    times = {metric("ttft", kv="auto"): (0.1, 1.0, 9.0), metric("ttft", kv="fp8"): (2.0, 18.0, 160.0)}
    stored.run(head, times, source="asv", profile="default")

    (command,) = commands_in(longwatch("compare", "HEAD", "--between", "kv=auto,fp8")[1])

    assert command == ["run", head.short, "--bench", r"^(suite\.ttft)\b", *flags]


def test_series_of_no_known_kind_are_counted_last(stored, longwatch):
    stored.history({LATENCY: [1.0, 9.0], metric("cost", Kind.OTHER, ""): [1.0, 3.0], MEMORY: [1000, 1500]})
    assert "Also affected: 1 memory series, 1 other series" in longwatch("compare", sha(0), sha(1))[1]


def test_a_broken_budget_is_not_held_against_a_base_that_broke_it_too(stored, longwatch, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.longwatch.metrics]\nlatency = { max = 1 }")
    stored.history({LATENCY: [2.0, 2.0]})
    verdict = f"Verdict: TTFT of 2 s is over the budget of at most 1 s, in {sha(1)[:8]} (Change 1)\n"
    assert longwatch("compare", sha(0), sha(1))[1].startswith(verdict)


@pytest.mark.parametrize(("root", "shown"), [("/", "…/data"), ("", "data/.{,40}….{,40}")])
def test_a_long_path_keeps_the_end_that_tells_it_from_the_others(stored, longwatch, root, shown):
    slower, same = (metric("read", path=root + "data/" * 30 + f"{name}.tiff") for name in ("large", "small"))
    stored.history({slower: [1.0, 2.0], same: [1.0, 1.0]})
    verdict = longwatch("compare", sha(0), sha(1))[1].splitlines()[0]
    assert re.search(rf" \(path={shown}/large\.tiff\), since ", verdict)


def test_a_long_log_ends_with_its_verdict_and_a_short_one_says_it_once(stored, longwatch):
    stored.history({metric("steps", Kind.COUNTER, "count", n=n): [10, 11 + n, 11 + n, 50] for n in range(30)})
    out = longwatch("regressions")[1].splitlines()
    assert out[-3].removeprefix("Verdict") == out[0].removeprefix("Confirmed") and out[-1].startswith("    longwatch ")
    assert longwatch("compare", sha(0), sha(1), "--bench", "n=1[)]")[1].count("Verdict:") == 1


def test_a_large_change_that_is_not_proven_is_not_passed_over(stored, longwatch):
    stored.history({LATENCY: [(0.1, 1.0, 9.0), (2.0, 18.0, 160.0)]})
    code, out = longwatch("compare", sha(0), sha(1))
    assert code == 0 and out.startswith(f"Verdict: TTFT may be 18.0× slower, {SINCE}, but these runs do not")
    assert "measure again" in out and "chance" not in out


def test_a_comparison_of_stored_runs_says_what_measuring_side_by_side_has_proven(stored, longwatch):
    stored.history({LATENCY: [(0.1, 1.0, 9.0), (2.0, 18.0, 160.0)]})
    pair = {"series_id": 1, "base": sha(0), "head": sha(1), "verdict": ProofVerdict.CONFIRMED, "threshold": 0.05}
    stored.writer.add_proofs("demo", [Proof(**pair, base_value=1, head_value=4, ratio=4, created_at=datetime.now(UTC))])
    assert "side by side, which counts for more: it confirmed TTFT (4.00×)" in longwatch("compare", sha(0), sha(1))[1]


def test_no_regression_comes_with_what_still_fails_and_what_was_not_measured(stored, longwatch):
    stored.history({LATENCY: [1.0, 1.0], MEMORY: [1.0, None], Metric("broken"): ["crash", "crash"]})
    code, out = longwatch("compare", sha(0), sha(1))
    assert code == 0 and out.splitlines()[0].endswith(
        "but 1 benchmark still fails, and 1 series was not measured again"
    )
    assert "removed" not in out and '"verdict": "removed"' in longwatch("compare", "HEAD~1", "--format", "json")[1]


@pytest.mark.parametrize(
    ("columns", "verdict"),
    [
        ({LATENCY: [1.0]}, "Nothing can be judged yet"),
        ({LATENCY: [1.0, 1.0]}, "No open alerts in 1 series over 2 commits"),
        ({LATENCY: [1.0, 1.0], Metric("a"): ["oom", "oom"]}, "No alert is open, but 1 benchmark fails at 356a192b"),
        ({LATENCY: [1.0, None], MEMORY: [None, 1.0]}, "No alert is open, but nothing could be judged at 356a192b"),
        (
            {LATENCY: [1.0, Measurement(LATENCY, status=Status.SKIPPED)]},
            "No alert is open, but nothing could be judged at 356a192b",
        ),
    ],
)
def test_having_no_alert_is_good_news_only_where_something_was_judged(stored, longwatch, columns, verdict):
    stored.history(columns)
    code, out = longwatch("regressions")
    assert (code, out.splitlines()[0]) == (0, f"Verdict: {verdict}") and "1 commits" not in out


def test_a_slower_machine_does_not_deny_the_alert_beside_it(stored, longwatch):
    slower = [1.0] * 8 + [1.3] * 6
    stored.history({PROBE: noisy(slower, 0.002), LATENCY: noisy(slower, 0.002), STEPS: [1] * 8 + [2] * 6})
    code, out = longwatch("regressions")
    assert code == 1 and "box was 30% slower at a fixed test" in out and "That explains 1 slower series" in out
    assert "No commit is blamed" not in out and "probe" not in out


@pytest.mark.parametrize("from_variable", [False, True])
@pytest.mark.parametrize("labels", [("v1", "v2"), ("-a b", "it's $HOME")])
def test_an_imported_project_gets_commands_that_find_their_database_and_project(
    location, longwatch, monkeypatch, labels, from_variable
):
    path = str(location.with_name("my results.db"))
    Results(path, "another").run(0, {LATENCY: 1.0})
    stored, odd = Results(path, "their project"), Metric("a+b [c]", unit="count", kind=Kind.COUNTER)
    stored.run(Commit(labels[0]), {odd: 1, replace(odd, benchmark="a+b [c] too"): 1})
    stored.run(Commit(labels[1], parents=labels[:1]), {odd: 2, replace(odd, benchmark="a+b [c] too"): 1})
    with monkeypatch.context() as once:
        if from_variable:
            once.setenv("LONGWATCH_DB", path)
        out = longwatch("regressions", "--project", "their project", *["--db", path] * (not from_variable))[1]

    compare, accept = commands_in(out)

    code, out = longwatch(*compare)
    assert code == 1 and "Series: 1 regressed." in out
    assert longwatch(*commands_in(out)[0])[1].startswith("Confirmed: a+b [c] is up 100%")
    assert longwatch(*accept)[0] == 0 and stored.regressions().exit_code == 0


@pytest.mark.parametrize(
    ("fields", "verb"),
    [
        ({"source": "asv", "batch": "ours"}, "explain"),
        ({"source": "asv"}, "compare"),
        ({"source": "load", "batch": "ours"}, "compare"),
    ],
)
def test_only_what_the_runner_measured_is_offered_to_be_measured_again(stored, longwatch, tmp_path, fields, verb):
    repository = ToyRepository(tmp_path)
    (tmp_path / "asv.conf.json").write_text('{"project": "demo"}')
    for index, value in enumerate([1.0, 2.0, 2.0, 2.0]):
        stored.run(repository.commit(f"Change {index}"), {LATENCY: value}, **fields)
    first, _ = commands_in(longwatch("regressions")[1])
    assert first[0] == verb and "--run" not in first


def test_an_alert_that_flags_chose_is_not_offered_for_accepting_whole(stored, longwatch):
    stored.history({STEPS: [1, 2], LATENCY: [1.0, "SIGSEGV"]})
    assert [words[0] for words in commands_in(longwatch("regressions", "--bench", "steps")[1])] == ["compare"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:s3cret@db:5432/perf", "postgresql://me@db:5432/perf"),
        ("postgresql://me:s3c/r?t@db/perf", "postgresql://me@db/perf"),
        ("postgresql://db:5432/perf?password=s3cret&sslmode=require", "postgresql://db:5432/perf?sslmode=require"),
    ],
)
def test_a_command_holds_no_password_and_no_url_that_the_environment_gives(location, monkeypatch, url, shown):
    purpose, command = Commands(url).step("To list them", "regressions")
    assert shlex.split(command) == ["longwatch", "regressions", "--db", shown] and "PGPASSWORD" in purpose
    monkeypatch.setenv("LONGWATCH_DB", url)
    assert Commands(None).step("To list them", "regressions") == ("To list them", "longwatch regressions")


def test_a_command_reaches_postgresql_with_the_password_in_its_variable(postgres, location, longwatch, monkeypatch):
    url = postgres.new_schema()
    Results(url).history({STEPS: [1, 2]})
    password = re.search(r"://[^:]*:([^@]*)@", url)[1]
    outputs = [longwatch(*command, "--db", url)[1] for command in (["regressions"], ["notify", "--dry-run"])]
    assert password not in "".join(outputs)
    monkeypatch.setenv("PGPASSWORD", password)
    assert [longwatch(*words)[0] for words in commands_in(outputs[0])] == [1, 0]
