import csv
import io
import json
import subprocess
import sys

import pytest
from stored_results import LATENCY, MEMORY, STEPS, Results, ToyRepository, commit, metric, noisy, sha

from longwatch.cli import COMMANDS, main
from longwatch.results.exchange.export import unguard_formula
from longwatch.results.records import Commit, Kind, Metric

HOSTILE = "=<img src=x onerror=a>|[red]`*x*`\x1b[2J\n@team"


@pytest.fixture
def longwatch(capsys):
    def run(*arguments):
        return main(arguments), *capsys.readouterr()

    return run


@pytest.mark.parametrize("verb", COMMANDS)
def test_every_command_has_help(longwatch, verb):
    code, out, _ = longwatch(verb, "--help")
    assert code == 0
    assert out.split("\n\n")[1].strip().split()[0] not in ("Options:", "Arguments:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["frobnicate"], "No such command"),
        (["compare"], "BASE"),
        (["compare", "nope"], "unknown commit 'nope'"),
        (["compare", "HEAD~1..HEAD", "HEAD"], "already names both sides"),
        (["compare", "HEAD~1", "WORKTREE"], "no working-tree run"),
        (["compare", "HEAD~1", "--format", "xml"], "xml"),
        (["compare", "HEAD~1", "--threshold", "-1"], "at least 0"),
        (["compare", "HEAD~1", "--bench", "("], "not a regular expression"),
        (["regressions", "--bench", "nothing"], "no benchmark matches"),
        (["regressions", "--project", "nope"], "one of: demo"),
        (["regressions", "--db", "absent.db"], "no results in"),
        (["export", "--project", "nope", "--format", "csv"], "one of: demo"),
        (["accept", "HEAD"], "no alert at"),
    ],
)
def test_bad_input_is_one_line_and_exit_two(stored, longwatch, arguments, message):
    stored.history({LATENCY: [1.0, 1.0]})
    code, out, err = longwatch(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("output_format", ["table", "markdown", "json"])
def test_compare_names_latency_for_a_slowdown_and_memory_for_growth(stored, longwatch, output_format):
    slow = (1.44, 1.5, 1.57)
    stored.history({LATENCY: [(0.97, 1.0, 1.05), slow, slow, (1.5, 1.59, 1.6)], MEMORY: [1.5e9, 1.5e9, 1.8e9, 1.81e9]})
    seen = []
    for index in range(3):
        code, out, _ = longwatch("compare", sha(index), sha(index + 1), "--format", output_format)
        seen.append((code, "1 latency regression" in out, "1 memory regression" in out))
    assert seen == [(1, True, False), (1, False, True), (0, False, False)]


def test_compare_json_has_the_documented_fields(stored, longwatch):
    stored.history({metric("ttft", context_length=512): [2.0, 3.0], MEMORY: [0.0, 1.0]})
    rows = json.loads(longwatch("compare", "HEAD~1", "--format", "json")[1], parse_constant=pytest.fail)["rows"]
    expected = {"benchmark": "suite.ttft", "params": {"context_length": 512}, "unit": "seconds", "base": 2, "head": 3}
    assert rows[1].items() >= (expected | {"ratio": 1.5, "verdict": "regressed"}).items()
    assert rows[0]["ratio"] is None


def test_bench_selects_by_name_or_parameters(stored, longwatch):
    stored.history({metric("ttft", n=1): [1.0, 1.0], metric("ttft", n=2): [1.0, 2.0], MEMORY: [1.0, 1.0]})
    codes = [longwatch("compare", "HEAD~1", "--bench", pattern)[0] for pattern in ("ttft$", "n=1", "memory")]
    assert codes == [1, 0, 0]


def test_compare_takes_git_revisions_and_the_merge_base(stored, longwatch, tmp_path):
    toy = ToyRepository(tmp_path)
    stored.run(toy.commit("Fork"), {LATENCY: 2.0})
    toy.git("branch", "feature")
    stored.run(toy.commit("Faster on main"), {LATENCY: 1.0})
    toy.git("checkout", "feature")
    stored.run(toy.commit("Harmless"), {LATENCY: 2.0})
    assert [longwatch("compare", revision)[0] for revision in ("main", "main..feature", "main...HEAD", "HEAD^")] == [
        1,
        1,
        0,
        0,
    ]
    unmeasured = toy.commit("Not measured")
    code, _, err = longwatch("compare", "main")
    assert code == 2
    assert f"no results for {unmeasured.short}" in err


def test_a_working_tree_run_can_be_compared(stored, longwatch):
    stored.run(0, {LATENCY: 1.0})
    stored.run(0, {LATENCY: 2.0}, working_tree=True)
    assert longwatch("compare", "HEAD", "WORKTREE")[0] == 1


def test_a_crashed_cell_is_one_line_with_its_reason(stored, longwatch):
    reason = "killed by SIGSEGV\nTraceback:\n  frame\nFatal Python error"
    stored.history({one: [1.0, reason] for one in (LATENCY, MEMORY, STEPS)})
    for arguments in (["compare", "HEAD~1"], ["regressions"]):
        code, out, _ = longwatch(*arguments)
        assert (code, out.count("killed by SIGSEGV … Fatal Python error")) == (1, 1)


def test_regressions_exits_one_until_the_alert_is_accepted(stored, longwatch):
    stored.history({LATENCY: noisy([1.0] * 8 + [1.5] * 4)})
    code, out, _ = longwatch("regressions", "--format", "json")
    [row] = json.loads(out)["rows"]
    assert (code, row["commit"], row["last_good"], row["state"]) == (1, sha(8), sha(7), "confirmed")
    assert row["ratio"] == pytest.approx(1.5, rel=0.02)
    assert longwatch("accept", sha(8)[:7], "--note", "Safer, and slower")[0] == 0
    code, out, _ = longwatch("regressions")
    assert (code, "Accepted: TTFT is 5" in out, "Safer, and slower" in out) == (0, True, True)
    assert [longwatch("reopen", sha(8))[0], longwatch("regressions")[0]] == [0, 1]


@pytest.mark.parametrize("command", [["compare", "HEAD~1"], ["regressions"]])
def test_users_text_stays_text_in_a_terminal_and_in_markdown(stored, longwatch, command):
    named = Metric(HOSTILE, {HOSTILE: HOSTILE})
    stored.run(0, {named: 1.0, LATENCY: 1.0})
    stored.run(Commit(sha(1), subject=HOSTILE), {named: 2.0, LATENCY: HOSTILE})
    table, markdown = longwatch(*command)[1], longwatch(*command, "--format", "markdown")[1]
    assert "[red]`*x*` [2J @team" in table
    assert not any(text in markdown for text in ("<img", "\x1b", "@team", "`*", "[red]"))
    assert len({line.replace("\\|", "").count("|") for line in markdown.splitlines() if line.startswith("|")}) == 1


def test_the_markdown_of_thousands_of_regressions_fits_a_comment(stored, longwatch):
    stored.history({metric("長" * 200, n=n): [1.0, 2.0] for n in range(1200)})
    out = longwatch("compare", "HEAD~1", "--format", "markdown")[1]
    assert len(out.encode()) < 65_536
    assert out.startswith("### Longwatch: 長長") and "1,200 latency regressions" in out


def test_export_prints_every_project_with_samples_and_failures(stored, longwatch):
    stored.run(0, {metric("ttft", n=1): (1.0, 3.0), MEMORY: "crash"})
    Results(stored.path, "other").run(0, {LATENCY: 5.0})
    rows = [json.loads(line) for line in longwatch("export")[1].splitlines()]
    fields = ("project", "commit", "machine", "benchmark", "params", "value", "unit", "status", "samples")
    assert [[row[name] for name in fields] for row in rows] == [
        ["demo", sha(0), "box", "suite.ttft", {"n": 1}, 2.0, "seconds", "ok", [1.0, 3.0]],
        ["demo", sha(0), "box", "suite.peak_memory", {}, None, "bytes", "failed", []],
        ["other", sha(0), "box", "suite.ttft", {}, 5.0, "seconds", "ok", []],
    ]


def test_exported_text_cannot_become_a_formula_and_can_be_restored(stored, longwatch):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", "  =a", "'=a", "'", 'a,"b"\r\nc', "plain"]
    stored.run(0, {Metric(name, kind=Kind.OTHER): -1.5 for name in names})
    rows = list(csv.DictReader(io.StringIO(longwatch("export", "--format", "csv")[1], newline="")))
    assert not any(row["benchmark"].lstrip().startswith(tuple("=+-@")) for row in rows)
    assert [(unguard_formula(row["benchmark"]), row["value"]) for row in rows] == [(name, "-1.5") for name in names]


def test_reading_commands_import_nothing_slow(stored):
    stored.history({LATENCY: [1.0, 2.0]})
    stored.regressions()
    script = (
        "import sys; from longwatch.cli import main; print(main(['compare', 'HEAD~1']), main(['regressions']), "
        "sorted({'torch', 'numpy', 'sqlalchemy', 'alembic', 'asv', 'dash'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "1 0 []"


def test_a_reader_that_leaves_early_causes_no_error_and_no_claim_of_a_regression(stored):
    stored.run(0, {metric("t", n=n): 1.0 for n in range(500)})
    command = [sys.executable, "-m", "longwatch.cli", "export"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize(("source", "verb"), [("asv", "run"), ("load", "load"), ("csv", "import")])
def test_a_commit_without_results_is_to_be_measured_as_the_others_were(stored, longwatch, source, verb):
    stored.run(0, {LATENCY: 1}, source=source)
    stored.writer.record_commits("demo", [commit(1)])
    code, _, err = longwatch("compare", sha(0), sha(1))
    assert code == 2 and f"`longwatch {verb}" in err
