"""The plugin in a project that has ordinary asv benchmarks and nothing else of ours."""

import json
import re

import pytest
from toy_project import plain_project

COST = """
import library


def track_cost(size):
    return library.COST * size


track_cost.params, track_cost.param_names, track_cost.unit = [1], ["size"], "seconds"
"""

TROUBLE = """
import os


def time_nothing():
    pass


time_nothing.rounds, time_nothing.number, time_nothing.repeat, time_nothing.warmup_time = 2, 1, 4, 0


def track_segfault():
    print("last words", flush=True)
    os.kill(os.getpid(), 11)


def track_none():
    return None


def track_dict():
    return {"a": 1}


class Skipped:
    def setup(self):
        raise NotImplementedError("no GPU")

    def track_it(self):
        return 1


class BadCache:
    def setup_cache(self):
        raise OSError("no data")

    def track_it(self):
        return 1
"""


@pytest.fixture
def plain(tmp_path, monkeypatch):
    project = plain_project(tmp_path / "plain", COST)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(project.root)
    return project


def test_a_comment_in_a_benchmark_keeps_its_history_and_torch_is_never_imported(plain, longwatch):
    first = plain.commit({"library.py": "COST = 10"})
    done = plain.asv("run", PYTHONPROFILEIMPORTTIME="1")
    commented = COST.replace("    return", "    # a comment\n    return")
    second = plain.commit({"library.py": "COST = 20", "benchmarks/suite.py": commented})
    assert longwatch("run")[0] == 0

    code, out, _ = longwatch("compare", first, second, "--format", "json")

    (row,) = json.loads(out)["rows"]
    assert (code, row["params"], row["ratio"], row["verdict"]) == (1, {"size": 1}, 2, "regressed")
    assert re.search(r"\| +sqlalchemy$", done.stderr, re.MULTILINE)
    assert not re.search(r"\| +(torch|numba|numpy|unittest)$", done.stderr, re.MULTILINE)


def test_every_outcome_of_an_ordinary_benchmark_is_stored_with_its_reason(plain, longwatch):
    plain.commit({"benchmarks/suite.py": TROUBLE})

    assert longwatch("run")[0] == 1

    assert [len(row["samples"]) for row in plain.rows("suite.time_nothing")] == [4, 4]
    for name, status, reason in [
        ("track_segfault", "failed", "killed by SIGSEGV\nlast words"),
        ("track_none", "failed", "returned None"),
        ("track_dict", "failed", "not a number"),
        ("Skipped.track_it", "skipped", "no GPU"),
        ("BadCache.track_it", "failed", "OSError: no data"),
    ]:
        (row,) = plain.rows(f"suite.{name}")
        assert row["status"] == status
        assert reason in row["reason"]


def test_compare_run_repeats_ordinary_benchmarks_in_fresh_processes(plain, longwatch):
    plain.commit({"library.py": "COST = 10"})
    plain.commit({"library.py": "COST = 11"})

    code, out, _ = longwatch("compare", "HEAD~1", "--run", "--format", "json")

    assert (code, json.loads(out)["rows"][0]["ratio"]) == (1, pytest.approx(1.1))
    assert sorted(row["value"] for row in plain.rows("suite.track_cost")) == [10, 10, 10, 11, 11, 11]


def test_a_commit_that_cannot_be_built_is_stored_as_failed(plain, longwatch, monkeypatch):
    from asv.util import ProcessError

    from longwatch.measure.runner.checkouts.environment import CheckoutEnvironment

    broken = plain.commit({"library.py": "COST = 10"})
    plain.commit()
    install = CheckoutEnvironment.install_project

    def fail_on_one(self, conf, repo, commit_hash):
        if commit_hash == broken:
            raise ProcessError(["build"], 1, "", "")
        install(self, conf, repo, commit_hash)

    monkeypatch.setattr(CheckoutEnvironment, "install_project", fail_on_one)

    assert longwatch("run", broken)[0] == 1
    assert [row["reason"] for row in plain.rows("suite.track_cost")] == ["the commit could not be built"]
