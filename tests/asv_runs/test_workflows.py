"""The GitHub workflows: their syntax, their privileges, and one night of the nightly one on a toy project."""

import json
import os
import shutil
import subprocess

import pytest
import yaml
from toy_project import ROOT, Project
from workflow_player import Night

from longwatch.results.store import Store

WORKFLOWS = sorted((ROOT / ".github/workflows").glob("*.yml"))


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed; conda-forge has it")
def test_the_workflows_pass_actionlint():
    done = subprocess.run(["actionlint", *WORKFLOWS], cwd=ROOT, capture_output=True, text=True)

    assert (len(WORKFLOWS), done.returncode, done.stdout) == (4, 0, "")


def test_only_jobs_that_run_no_pull_requests_code_may_write_and_no_expression_reaches_a_shell():
    writers, readers_of_secrets = [], []
    for path in WORKFLOWS:
        workflow = yaml.safe_load(path.read_text())
        for name, job in workflow["jobs"].items():
            writers += [name] * ("write" in job.get("permissions", workflow["permissions"]).values())
            readers_of_secrets += [name] * ("secrets." in str(job))
            assert not [step for step in job["steps"] if "${{" in step.get("run", "")]

    assert (writers, readers_of_secrets) == (["comment", "publish"], ["publish"])
    assert [step.get("uses", "").partition("@")[0] for step in steps_of("comment")] == ["actions/download-artifact", ""]


def steps_of(workflow):
    (job,) = yaml.safe_load((ROOT / f".github/workflows/{workflow}.yml").read_text())["jobs"].values()
    return job["steps"]


# Answers from the files `pulls` and `comments`, and notes what it is asked to write.
_GH = """
gh() {
    case "$*" in
        *--jq*) [[ $* == */pulls* ]] && file=pulls || file=comments; jq --raw-output "${@: -1}" "$file" ;;
        *) echo "${@: -4:2}" ;;
    esac
}
"""
_OURS = {"id": 5, "user": {"login": "github-actions[bot]"}, "body": "<!-- longwatch -->\nold"}


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
@pytest.mark.parametrize(
    ("head", "comments", "written"),
    [
        ("abc", [_OURS | {"user": {"login": "someone"}}, _OURS | {"body": "Hi"}], "POST repos/o/r/issues/7/comments"),
        ("abc", [_OURS], "PATCH repos/o/r/issues/comments/5"),
        ("newer", [_OURS], ""),
    ],
)
def test_a_pull_request_keeps_one_comment_about_its_newest_commit(tmp_path, head, comments, written):
    step, report = steps_of("comment")[-1], "### Longwatch: $(touch ran) `touch ran`"
    pulls = [{"number": 7, "head": {"sha": head}}]
    Project(tmp_path).write({"pulls": json.dumps(pulls), "comments": json.dumps(comments), "report/report.md": report})
    variables = os.environ | step["env"] | {"HEAD_SHA": "abc", "GITHUB_REPOSITORY": "o/r"}

    done = subprocess.run(
        ["bash", "-ec", _GH + step["run"]], cwd=tmp_path, env=variables, capture_output=True, text=True
    )

    assert (done.returncode, done.stdout.strip()) == (0, written), done.stderr
    text = (tmp_path / "comment.md").read_text()
    assert text.startswith("<!-- longwatch -->") and text.endswith(report) and not (tmp_path / "ran").exists()


def test_the_gate_and_the_working_tree_need_only_the_two_commits_that_the_workflow_fetches(
    toy, longwatch, tmp_path, monkeypatch
):
    toy.commit_toy("5")
    base, feature = toy.commit_toy("10"), toy.commit_toy("20")
    merge = toy.git("commit-tree", "-p", base, "-p", feature, "-m", "Merge", "HEAD^{tree}")
    toy.git("update-ref", "refs/pull/7/merge", merge)
    runner = Project(tmp_path / "runner")
    toy.git("init", runner.root)
    runner.git("fetch", f"--depth={steps_of('pull-request')[0]['with']['fetch-depth']}", toy.root, "refs/pull/7/merge")
    runner.git("checkout", "FETCH_HEAD")
    monkeypatch.chdir(runner.root)
    runner.write({"src/longwatch/toy.py": "NAME = 'edited'\nlatency = lambda length, number: 10.1\n"})

    code, out, _ = longwatch("compare", "HEAD^1", "WORKTREE", "--run", "--jobs", "0-1")

    assert code == 0 and "10 s" in out and "10.1 s" in out


def test_a_night_that_loses_a_shard_keeps_the_other_and_names_the_missing_cell(toy, longwatch, tmp_path):
    commit = toy.commit({"four.toml": "[[toy]]\ncontext_length = [1, 2, 3, 4]\n"}) and toy.commit_toy()
    toy.git("clone", "--bare", ".", tmp_path / "remote.git")

    (shard,), publisher = Night(
        tmp_path / "night", tmp_path / "remote.git", {"vars.LONGWATCH_PROFILE": "four.toml"}, lost=(1,)
    ).play()

    assert shard.failed_steps == publisher.failed_steps == [], shard.log + publisher.log
    assert f"Missing: 1 of 4 cells at {commit[:8]}" in publisher.summary
    assert "toy(context_length=4)" in publisher.summary and "No alerts" in publisher.summary
    assert (tmp_path / "night/artefacts/report-1/report.html").is_file()
    assert longwatch("pull", "--remote", str(tmp_path / "remote.git"))[0] == 0
    assert [(run.commit.hash, run.host) for run in Store.open().runs()] == [(commit, "night-measure-0")]
    assert len(toy.rows("toy.latency")) == 3
