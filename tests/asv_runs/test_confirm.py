"""`regressions --confirm` on a toy suite, and the commands that lead from an alert to its fix."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from toy_project import Project

from longwatch.measure.confirm.run import confirm_alerts
from longwatch.measure.runner.options import RunOptions
from longwatch.results.alerts.leads import Lead, find_leads
from longwatch.results.records import Machine, Measurement, Run
from longwatch.results.settings import Settings
from longwatch.results.store.writer import Writer

pytestmark = pytest.mark.usefixtures("brief_profiles")


def confirm(longwatch, *flags):
    code, out, err = longwatch("regressions", "--confirm", "--format", "json", *flags)
    assert out, err
    found = json.loads(out)
    return code, {alert["commit"]: alert for alert in found["alerts"]}, " ".join(found["notes"])


def states(alerts):
    return {commit: alert["state"] for commit, alert in alerts.items()}


def measure(longwatch, *commits):
    for commit in commits:
        longwatch("run", commit, "--jobs", "0-1")


def test_a_regression_in_a_gap_is_proven_at_its_commit_on_the_first_night_and_only_once(toy, longwatch):
    good, guilty, newest = (toy.commit_toy(latency, f"c{n}") for n, latency in enumerate(["10", "13", "13"]))
    measure(longwatch, good, newest)

    code, alerts, _ = confirm(longwatch)

    assert (code, states(alerts)) == (1, {guilty: "confirmed"})
    assert (alerts[guilty]["last_good"], alerts[guilty]["proof"]["ratio"]) == (good, pytest.approx(1.3))
    num_samples = len(toy.samples_taken())
    assert confirm(longwatch)[:2] == (code, alerts) and len(toy.samples_taken()) == num_samples


def test_every_report_of_a_proven_alert_names_the_function(toy, longwatch, tmp_path):
    code = (
        "import time\nNAME = 'toy'\ndef dawdle():\n    time.sleep({})\ndef latency(*_):\n    dawdle()\n    return {}\n"
    )
    commits = [toy.commit({"src/longwatch/toy.py": code.format(*one)}) for one in ((0, 10), (0.02, 20))]
    measure(longwatch, *commits)

    function = confirm(longwatch)[1][commits[1]]["proof"]["function"]

    assert (function["name"], function["file"], function["line"]) == ("dawdle", "src/longwatch/toy.py", 4)
    longwatch("report", "--output", str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    texts = (page, longwatch("regressions", "--format", "markdown")[1], longwatch("notify", "--dry-run")[1])
    assert all("grew most in dawdle (src/longwatch/toy.py:4)" in text for text in texts) and "Flame graph" in page


@pytest.mark.slow
def test_a_proven_alert_is_profiled_once_and_before_hints_can_spend_the_budget(toy, longwatch, monkeypatch):
    good, bad = toy.commit_toy("10"), toy.commit_toy("20")
    measure(longwatch, good, bad)
    hint = Lead(next(one for one in toy.store().series.values() if one.benchmark == "toy.latency"), bad, good)
    monkeypatch.setattr("longwatch.measure.confirm.run.find_leads", lambda *given: [*find_leads(*given), hint])

    messages = longwatch("regressions", "--confirm")[2]

    profiling = f"Profiling {bad[:8]} beside"
    assert messages.count(profiling) == 1
    assert messages.index(profiling) < messages.index(f"Measuring {good[:8]} beside")


def test_hints_that_ask_one_question_get_one_proof_and_none_where_they_are_not_wanted(toy, longwatch, monkeypatch):
    first, second = toy.commit_toy("10", "one"), toy.commit_toy("10", "two")
    measure(longwatch, first, second)
    hint = Lead(next(one for one in toy.store().series.values() if one.benchmark == "toy.latency"), first, second)
    monkeypatch.setattr("longwatch.measure.confirm.run.find_leads", lambda *_: [Lead(*hint), Lead(*hint)])

    confirm_alerts(toy.store(), RunOptions(), Settings(), wants_hints=lambda: False)
    assert toy.store().proofs == []
    confirm(longwatch)
    assert len(toy.store().proofs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("accident", ["20", "1 / 0"])
def test_what_only_the_night_caused_is_refuted_and_not_sent(toy, longwatch, monkeypatch, accident):
    commits = [toy.commit_toy(f"{accident} if 'BAD_NIGHT' in os.environ else 10", f"c{n}") for n in range(4)]
    measure(longwatch, commits[0])
    with monkeypatch.context() as night:
        night.setenv("BAD_NIGHT", "1")
        measure(longwatch, *commits[1:])
    assert longwatch("regressions")[0] == 1

    code, alerts, _ = confirm(longwatch)

    assert (code, alerts[commits[1]]["state"], set(states(alerts).values())) == (0, "refuted", {"refuted"})
    assert longwatch("notify", "--dry-run", "--suspected")[1] == ""


@pytest.mark.slow
def test_a_failure_and_a_growth_in_memory_are_each_traced_to_their_commit(toy, longwatch):
    workload = toy.root / "benchmarks/workloads/toy.py"
    workload.write_text(workload.read_text().replace("[1000]", "[1000 * len(toy.NAME)]"))
    plan = [("10", "a"), ("10", "b"), ("10", "cc"), ("10", "dd"), ("10", "ee"), ("1 / 0", "ff"), ("1 / 0", "gg")]
    commits = [toy.commit_toy(*one) for one in plan]
    measure(longwatch, *commits[::3])

    code, alerts, _ = confirm(longwatch)

    found = {commit: (alert["categories"], alert["proof"]["verdict"]) for commit, alert in alerts.items()}
    assert (code, found) == (1, {commits[2]: (["memory"], "confirmed"), commits[5]: (["failure"], "confirmed")})


def test_an_alert_that_cannot_be_measured_here_says_why_and_keeps_its_state(toy, longwatch, tmp_path, monkeypatch):
    toy.write({"other.toml": "[[toy]]\ncontext_length = 7\n"})
    good, bad = toy.commit_toy("10"), toy.commit_toy("20")
    measure(longwatch, good, bad)
    store = toy.store()
    latency = next(one for one in store.series.values() if one.benchmark == "toy.latency")
    for name, source in (("far", "asv"), ("filed", "csv")):
        runs = (Run(store.project, one, Machine.from_hardware(name, {}), source=source) for one in store.commits)
        Writer(store.database).import_runs((run, [Measurement(latency, 10.0 * n)]) for n, run in enumerate(runs, 1))

    code, alerts, notes = confirm(longwatch, "--profile", "other.toml")
    assert (code, states(alerts), alerts[bad]["proof"]) == (0, {bad: "suspected"}, None)
    assert all(words in notes for words in ("not in the profile 'other.toml'", "another machine, far", "imported"))
    assert "time budget was spent" in confirm(longwatch, "--time-budget", "0.001")[2]

    database = ("--db", str(toy.root / "longwatch.db"))
    Project(tmp_path).git("clone", "--depth=1", toy.root.as_uri(), "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    assert f"lacks the commit {good[:8]}" in confirm(longwatch, *database)[2]
    monkeypatch.chdir(tmp_path)
    assert "no asv.conf.json" in confirm(longwatch, *database)[2]
    assert longwatch("regressions", "--confirm", "--time-budget", "soon", *database)[0] == 2


def commands_in(output):
    return [shlex.split(line)[1:] for line in re.findall(r"(?m)^ +(longwatch .*)$", output)]


def test_each_verdict_gives_a_command_that_works_and_takes_the_regression_a_step_further(toy, longwatch, tmp_path):
    toy.write({"my cells.toml": "[[toy]]\ncontext_length = [1, 10]\n"})
    code = (
        "import time\nNAME = 'toy'\ndef latency(length, _):\n    time.sleep({})\n    return 10 + {} * (length == 1)\n"
    )
    plan = [(0, 0), (0.02, 30), (0.021, 30)]
    good, guilty, newest = (toy.commit({"src/longwatch/toy.py": code.format(*one)}, "Wait") for one in plan)
    database = ("--db", str(tmp_path / "it's here.db"))
    for commit in (good, newest):
        longwatch("run", commit, "--profile", "my cells.toml", *database)
    num_long_samples = sum(sample[0] == "10" for sample in toy.samples_taken())
    verdict = f"Latency is 4.0× slower at 1 token, since {guilty[:8]} (Wait)"

    bisect = commands_in(longwatch("compare", good, newest, *database)[1])[0]
    code, out, _ = longwatch(*bisect)
    assert (bisect[0], code, out.splitlines()[0]) == ("bisect", 1, f"Verdict: {verdict}")
    (explain,) = commands_in(out)
    code, out, _ = longwatch(*explain)
    assert code == 0 and "grew most in latency (src/longwatch/toy.py:4)" in out

    assert sum(sample[0] == "10" for sample in toy.samples_taken()) == num_long_samples
    assert not (toy.root / "longwatch.db").exists()


@pytest.mark.slow
def test_the_commands_of_an_alert_prove_it_and_check_its_fix_also_from_a_subfolder(toy, longwatch, monkeypatch):
    def paste(output):
        line = re.search(r"(?m)^ +(.*longwatch .*)$", output)[1]
        variables = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
        return subprocess.run(line, shell=True, env=variables, capture_output=True, text=True)

    good, bad = toy.commit_toy("10"), toy.commit_toy("20", before="time.sleep(0.02)")
    measure(longwatch, good, bad)
    monkeypatch.chdir(toy.root / "src")

    proven = paste(longwatch("regressions", "--db", "../longwatch.db")[1])
    assert "--confirm" in proven.args and proven.stdout.startswith("Confirmed: Latency is 100% slower"), proven.stderr
    toy.git("checkout", good, "--", "src")
    fixed = subprocess.run([sys.executable, "-m", "longwatch.cli", *commands_in(proven.stdout)[0]], cwd=toy.root)
    assert "WORKTREE" in fixed.args and fixed.returncode == 0
