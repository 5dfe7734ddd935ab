"""The GitHub workflows: their syntax, their privileges, and one night of the nightly one on a toy project."""

import shutil
import subprocess

import pytest
import yaml
from toy_project import ROOT
from workflow_player import Night

from longwatch.results.store import Store

WORKFLOWS = sorted((ROOT / ".github/workflows").glob("*.yml"))


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed; conda-forge has it")
def test_the_workflows_pass_actionlint():
    done = subprocess.run(["actionlint", *WORKFLOWS], cwd=ROOT, capture_output=True, text=True)

    assert (len(WORKFLOWS), done.returncode, done.stdout) == (3, 0, "")


def test_only_publishing_may_write_or_read_a_secret_and_no_expression_reaches_a_shell():
    writers, readers_of_secrets = [], []
    for path in WORKFLOWS:
        workflow = yaml.safe_load(path.read_text())
        for name, job in workflow["jobs"].items():
            writers += [name] * ("write" in job.get("permissions", workflow["permissions"]).values())
            readers_of_secrets += [name] * ("secrets." in str(job))
            assert not [step for step in job["steps"] if "${{" in step.get("run", "")]

    assert writers == readers_of_secrets == ["publish"]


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
