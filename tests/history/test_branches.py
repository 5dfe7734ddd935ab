"""Histories in real git repositories, through the command line."""

import json
import sqlite3
from contextlib import closing
from itertools import permutations

import pytest
from stored_results import LATENCY, STEPS, Results, ToyRepository, noisy

from longwatch.cli import main
from longwatch.results.alerts.triage import decide
from longwatch.results.compare.stored import recent_values
from longwatch.results.exchange.merge import merge
from longwatch.results.history.git import Repository
from longwatch.results.project import folder_project
from longwatch.results.records import Commit
from longwatch.results.settings import Settings


class Team(ToyRepository):
    """A repository whose commits are measured as they are made."""

    def __init__(self, root, stored, series=STEPS):
        super().__init__(root)
        self.stored, self.series, self._noise = stored, series, iter(noisy([1] * 200, 0.004))

    def work(self, *values):
        """A commit for each value. None leaves it unmeasured."""
        return [self.measure(self.commit(f"Change {next(self._noise)}"), value) for value in values]

    def merge(self, branch, value=None):
        self.git("checkout", "main")
        self.git("merge", "--no-ff", branch, "-m", f"Merge {branch}")
        return self.measure(self.repository.commit("HEAD"), value)

    def measure(self, commit, value):
        if value is not None:
            self.stored.run(commit, {self.series: value * next(self._noise) if self.series is LATENCY else value})
        return commit

    def clone(self, name, *options):
        self.git("clone", *options, self.root.as_uri(), self.root.parent / name)
        return Repository(self.root.parent / name)

    def alerts(self, **options):
        self.stored.writer.record_ancestry("demo", self.repository)
        return named(self.stored, **options)


def named(stored, **options):
    return [(alert.commit.hash, alert.state) for alert in stored.regressions(**options).alerts]


@pytest.fixture
def team(tmp_path, monkeypatch):
    for name in ("GITHUB_BASE_REF", "CI_MERGE_REQUEST_IID"):
        monkeypatch.delenv(name, raising=False)
    team = Team(tmp_path / "demo", Results(tmp_path / "results.db"))
    monkeypatch.chdir(team.root)
    monkeypatch.setenv("LONGWATCH_DB", str(team.stored.path))
    return team


def regressions(capsys, *flags):
    capsys.readouterr()
    code = main(["regressions", "--format", "json", *flags])
    report = json.loads(capsys.readouterr().out)
    return code, [row["commit"] for row in report["rows"]], " ".join(report["notes"])


def test_a_branch_that_forked_before_a_regression_neither_fixes_it_nor_blames_its_merge(team):
    team.series = LATENCY
    team.work(*[1] * 8)
    team.git("branch", "feature")
    slow, *_ = team.work(*[2] * 5)
    team.git("checkout", "feature")
    team.work(1, 1, 1, 1)
    team.merge("feature")
    assert team.alerts() == [(slow.hash, "confirmed")]
    head, *_ = team.work(2, 2, 2, 2)
    assert team.alerts() == [(slow.hash, "confirmed")]
    [history] = recent_values(team.stored.store, slow, head).values()
    assert history == pytest.approx([1] * 8 + [2] * 5, rel=0.02)


def test_three_slow_commits_of_a_merged_branch_confirm_it_before_and_after_the_line_is_measured(team):
    team.series = LATENCY
    team.work(*[1] * 12)
    team.git("checkout", "-b", "feature")
    _, slow, *_ = team.work(1, 2, 2, 2)
    merged = team.merge("feature")
    assert team.alerts() == [(slow.hash, "confirmed")]
    team.measure(merged, 2)
    assert team.alerts() == [(slow.hash, "confirmed")]


@pytest.mark.parametrize("bad", [15, "SIGSEGV"])
def test_a_step_at_a_merge_moves_to_the_branch_with_its_acceptance_and_not_to_what_the_branch_mended(team, bad):
    team.work(10)
    team.git("checkout", "-b", "feature")
    branch = team.work(None, None, None, None)
    team.git("checkout", "main")
    team.work(10)
    merged = team.merge("feature", bad)
    assert team.alerts() == [(merged.hash, "confirmed")]
    [alert] = team.stored.regressions().alerts
    assert alert.unmeasured == tuple(branch)
    decide(team.stored.store, alert, accepted=True)
    for commit, value in zip(branch, [bad, 10, bad, bad], strict=True):
        team.measure(commit, value)
    [alert] = team.stored.regressions().alerts
    assert (alert.commit, alert.last_good, alert.unmeasured, alert.state) == (branch[2], branch[1], (), "accepted")


def test_a_budget_that_a_merged_commit_breaks_is_one_alert_at_that_commit(team):
    team.work(10)
    team.git("checkout", "-b", "feature")
    slow, _ = team.work(20, 20)
    team.merge("feature", 20)
    assert team.alerts(settings=Settings(metrics={"steps": {"max": 15}})) == [(slow.hash, "confirmed")]


@pytest.mark.parametrize("checked_out", [["main"], ["feature"], ["--detach", "feature"]])
@pytest.mark.parametrize("trunk", ["main", "trunk"])
def test_a_pull_request_raises_no_alert_on_the_main_branch(team, capsys, checked_out, trunk):
    team.work(1, 1)
    team.git("branch", "-M", trunk)
    assert team.alerts() == []
    team.git("checkout", "-b", "feature")
    slow, *_ = team.work(2, 2, 2)
    team.git("checkout", *(trunk if word == "main" else word for word in checked_out))
    assert team.alerts() == []
    code, commits, notes = regressions(capsys)
    is_on_it = "feature" in checked_out
    assert (code, commits, f"not of the stored {trunk}" in notes) == (is_on_it, [slow.hash] * is_on_it, is_on_it)
    assert main(["notify", "--dry-run"]) == 0 and capsys.readouterr().out == ""
    code, commits, notes = regressions(capsys, "--branch", trunk)
    assert (code, commits) == (0, []) and "other branches: 3" in notes
    team.git("checkout", "feature")
    team.work(None)
    assert regressions(capsys, "--branch", "feature")[:2] == (1, [slow.hash])


@pytest.mark.parametrize("how", ["--ff-only", "--no-ff"])
def test_a_measured_branch_alerts_on_the_main_branch_as_soon_as_it_is_merged(team, capsys, how):
    team.work(1, 1)
    team.git("checkout", "-b", "feature")
    slow, _ = team.work(2, 2)
    team.git("checkout", "main")
    assert team.alerts() == []
    team.git("merge", how, "feature", "-m", "Merge feature")
    assert regressions(capsys)[:2] == (1, [slow.hash])


@pytest.mark.parametrize("replacement", [[], [1]])
def test_a_main_branch_that_still_has_abandoned_commits_is_not_followed(team, capsys, replacement):
    _, good, slow = team.work(1, 1, 2)
    assert team.alerts() == [(slow.hash, "confirmed")]
    team.git("reset", "--hard", good.hash)
    team.work(*replacement)
    assert team.alerts() == []
    team.git("reset", "--hard", slow.hash)
    assert regressions(capsys)[:2] == (0, [])


def test_an_older_database_whose_last_run_was_on_a_side_branch_shows_the_checked_out_one(team, capsys):
    team.work(1, 1)
    team.git("branch", "feature")
    [slow] = team.work(2)
    team.git("checkout", "feature")
    [slower] = team.work(3)
    team.alerts()
    with closing(sqlite3.connect(team.stored.path)) as connection, connection:
        connection.execute("UPDATE projects SET tip = ?, tip_at = NULL, branch = NULL, past_tips = NULL", [slower.hash])
    assert regressions(capsys)[:2] == (1, [slower.hash])
    team.git("checkout", "main")
    assert regressions(capsys)[:2] == (1, [slow.hash])


def test_a_drift_does_not_call_measured_commits_unmeasured(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [f"v{index},parse,{(100 + index) * noise},ms" for index, noise in enumerate(noisy([1] * 30, 0.004))]
    (tmp_path / "creep.csv").write_text("\n".join(["commit,benchmark,value,unit", *rows]))
    assert main(["import", "creep.csv"]) == 0 and main(["regressions", "--format", "markdown"]) == 1
    report = capsys.readouterr().out
    assert "slow drift" in report and "gradually from v10 to v29" in report and "May also be the cause" in report
    assert "unmeasured" not in report


@pytest.mark.parametrize(
    ("name", "text"),
    [("pyproject.toml", '[tool.longwatch]\nbranch = "develop"'), ("asv.conf.json", '{"branches": ["develop"]}')],
)
def test_the_settings_or_asv_name_the_main_branch(team, capsys, name, text):
    team.work(1)
    team.git("checkout", "-b", "develop")
    [slow] = team.work(2)
    assert team.alerts() == []
    (team.root / name).write_text(text)
    team.alerts()
    assert regressions(capsys)[:2] == (1, [slow.hash])


def test_a_squash_or_a_rebase_is_named_by_its_new_commit_and_a_reset_drops_the_alert(team):
    team.work(1, 1)
    team.git("checkout", "-b", "feature")
    team.work(2, 2)
    team.git("checkout", "main")
    [squashed] = team.work(2)
    assert team.alerts() == [(squashed.hash, "confirmed")]
    team.git("reset", "--hard", "HEAD~1")
    assert team.alerts() == []


def test_a_history_that_was_measured_on_merged_branches_runs_through_them(team, capsys):
    team.series = LATENCY
    team.work(1)
    team.git("checkout", "-b", "develop")
    commits = team.work(*[1] * 8, *[2] * 8)
    team.merge("develop")
    assert team.alerts() == [(commits[8].hash, "confirmed")]
    assert "runs through those" in regressions(capsys)[2]


def test_shallow_clones_keep_one_history_without_their_pull_requests(team):
    def measure_in_clone(name, value, *options):
        clone = team.clone(name, "--depth", "1", *options)
        team.stored.run(clone.commit("HEAD"), {STEPS: value})
        team.stored.writer.record_ancestry("demo", clone)
        return clone.commit("HEAD").hash

    team.commit("First", 2020)
    measure_in_clone("first", 1)
    team.git("checkout", "-b", "feature")
    team.commit("Feature", 2021)
    team.git("checkout", "main")
    measure_in_clone("pull request", 9, "--branch", "feature")
    assert named(team.stored) == []
    team.commit("Unmeasured", 2022), team.commit("Slow", 2023)
    slow = measure_in_clone("second", 2)
    assert named(team.stored) == [(slow, "confirmed")]
    assert [point.value for point in team.stored.store.history(1)] == [1, 2]


def test_a_bare_commit_moves_the_tip_unless_it_is_a_pull_requests(team):
    [first] = team.work(1)
    team.git("checkout", "--detach")
    team.git("branch", "-D", "main")
    team.alerts()
    team.work(9)
    team.git("update-ref", "refs/remotes/pull/7/merge", "HEAD")
    assert team.alerts() == []
    team.git("checkout", first.hash)
    slow = team.measure(team.commit("Slow", 2021), 2)
    assert team.alerts() == [(slow.hash, "confirmed")]


def test_a_worktree_belongs_to_its_repositorys_project(team, capsys, monkeypatch, tmp_path):
    commits = team.work(None, None)
    team.git("worktree", "add", "--detach", tmp_path / "other")
    for folder, commit, value in zip([team.root, tmp_path / "other"], commits, [1, 2], strict=True):
        monkeypatch.chdir(folder)
        row = {"commit": commit.hash, "benchmark": "steps", "value": value, "unit": "count", "kind": "counter"}
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        assert main(["import", str(tmp_path / "rows.jsonl")]) == 0
    assert regressions(capsys)[:2] == (1, [commits[1].hash])
    assert folder_project() == "demo"


@pytest.mark.parametrize("how", ["database", "jsonl", "csv"])
def test_databases_agree_on_a_replaced_tip_in_any_order_and_a_stale_clone_does_not_bring_it_back(
    team, tmp_path, capsys, how
):
    team.work(1, None, 1, 5)
    team.alerts()
    stale, old = team.clone("stale"), Results(tmp_path / "old.db")
    merge(team.stored.database, old.database)
    team.git("reset", "--hard", "HEAD~1")
    _, slow, tip = team.work(None, 2, None)
    team.alerts()
    for number, sources in enumerate(permutations([old, team.stored])):
        reader = Results(tmp_path / f"reader{number}.db")
        for source in sources:
            path = source.path
            if how != "database":
                capsys.readouterr()
                assert main(["export", "--db", str(path), "--format", how]) == 0
                (path := tmp_path / f"export.{how}").write_text(capsys.readouterr().out)
            assert main(["import", str(path), "--db", str(reader.path), "--repo", str(stale.root)]) == 0
        assert (reader.store.tip, reader.store.line) == (tip.hash, team.stored.store.line)
        assert named(reader) == [(slow.hash, "confirmed")]


def test_a_tip_that_moved_is_pushed_and_pulled_without_a_new_measurement(team, tmp_path):
    first, _ = team.work(1, 5)
    team.git("init", "--bare", tmp_path / "remote")
    remote, reader = ["--remote", str(tmp_path / "remote")], Results(tmp_path / "reader.db")
    for expected in (1, 0):
        team.alerts()
        assert main(["push", *remote]) == main(["pull", *remote, "--db", str(reader.path)]) == 0
        assert len(named(reader)) == expected
        team.git("reset", "--hard", first.hash)


def test_labels_stay_in_the_history_beside_git_commits(team):
    team.work(1)
    team.stored.run(Commit("1.0"), {STEPS: 2})
    assert team.alerts() == [("1.0", "confirmed")]
