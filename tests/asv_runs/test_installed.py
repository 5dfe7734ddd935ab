"""Longwatch installed outside its checkout."""

import json
import re
from functools import partial

import pytest
from asv.repo import get_repo
from mock_endpoint import Mock
from plain_install import Environment, build_wheel, snapshot
from toy_project import ROOT, Project

from longwatch.measure.installed import installed_commit
from longwatch.measure.runner.checkouts.config import installed_config
from longwatch.results.errors import ResultsError
from longwatch.results.records import Kind, Metric
from longwatch.results.settings import Settings

ONE_CELL = ("--jobs", "0-1", "--bench", "batch_size=1")
TOY_CONFIG = {
    "version": 1,
    "project": "toy",
    "repo": ".",
    "branches": ["HEAD"],
    "environment_type": "virtualenv",
    "env_dir": ".asv/env",
    "results_dir": ".asv/results",
    "plugins": [".longwatch.results.asv_plugin"],
}
TOY_BENCHMARK = """
import importlib.util

import toy

assert importlib.util.find_spec("longwatch") is None, "this is not the project's own environment"


def time_nap():
    toy.nap()


time_nap.rounds, time_nap.number, time_nap.repeat = 1, 1, 5
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return snapshot(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    """From git, with the libraries of a plain install and no others."""
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install(f"git+{source.root.as_uri()}")
    return environment


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return build_wheel(source, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("from-wheel"))
    environment.install(wheel)
    return environment


@pytest.fixture(scope="module")
def without_torch(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("light"), without=("numba", "torch", "transformers", "triton"))
    environment.install(wheel)
    return environment


def test_a_plain_install_measures_itself_in_an_empty_folder_and_shows_the_run(source, installed, tmp_path):
    installed.run(tmp_path, "longwatch", "run", "--profile", "smoke", *ONE_CELL)

    rows, commit = installed.export(tmp_path), source.git("rev-parse", "HEAD")
    assert {(row["commit"], row["status"]) for row in rows} == {(commit, "ok")}
    assert "inference.time_to_first_token" in {row["benchmark"] for row in rows}
    with installed.dashboard(tmp_path) as fetch:
        assert "theme.css" in fetch("") and "--" in fetch("assets/theme.css")
        assert "context_length=128" in fetch(f"runs.csv?commit={commit}")


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["git", "wheel"])
def test_the_demo_finds_its_faults_with_no_download_and_leaves_the_users_repository_alone(origin, request, tmp_path):
    environment = request.getfixturevalue("installed" if origin == "git" else "from_wheel")
    own, folder = Project(tmp_path / "own"), tmp_path / "the demo"
    own.write({"pyproject.toml": '[project]\nname = "own"\n[tool.longwatch]\nthreshold = 10000\n'})
    own.git("init")
    own.commit()
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "LONGWATCH_DB": str(own.root / "own.db")}

    done = environment.run(own.root, "longwatch", "demo", "--folder", str(folder), **variables)

    assert own.git("status", "--porcelain", "--ignored") == "" and not (tmp_path / "hub").exists()
    assert "planted" in done.stderr and "longwatch dashboard" in done.stderr.splitlines()[-1]
    found = environment.run(folder, "longwatch", "regressions", "--format=json", codes=[1]).stdout
    confirmed = {one["commit"] for one in json.loads(found)["alerts"] if one["state"] == "confirmed"}
    assert confirmed == set(Project(folder).git("rev-parse", "planted-slowdown", "planted-leak").split())
    assert re.search(r"engine/core/scheduler.py:\d+: .*\bother\b", done.stdout)
    assert re.search(r"engine/llm.py:\d+: _prompts.append", done.stdout)
    with environment.dashboard(folder) as fetch:
        assert "Planted leak" in fetch("regressions.csv")


@pytest.mark.slow
def test_in_someone_elses_repository_a_wheel_says_whose_code_it_measures(from_wheel, tmp_path):
    own = Project(tmp_path)
    own.git("init")
    head = own.commit({"pyproject.toml": '[project]\nname = "own"\n'})

    done = from_wheel.run(tmp_path, "longwatch", "run", "--profile", "smoke", *ONE_CELL)

    assert "the installed Longwatch's own engine" in done.stderr and "What this run found:" in done.stdout
    assert {(row["project"], row["commit"] == head) for row in from_wheel.export(tmp_path)} == {("longwatch", False)}


@pytest.mark.slow
def test_an_upgrade_from_a_wheel_continues_the_same_series(from_wheel, installed, tmp_path):
    for environment in (from_wheel, installed):
        environment.run(tmp_path, "longwatch", "run", "--profile", "smoke", *ONE_CELL)

    done = installed.run(tmp_path, "longwatch", "compare", "HEAD~1", "--format", "json", codes=(0, 1))

    verdicts = {row["verdict"] for row in json.loads(done.stdout)["rows"]}
    assert verdicts and not verdicts & {"added", "removed", "incomparable", "failed"}


@pytest.mark.slow
def test_import_load_and_doctor_work_without_torch_and_a_missing_extra_is_named(without_torch, tmp_path):
    run = partial(without_torch.run, tmp_path, "longwatch")
    (tmp_path / "old.csv").write_text("commit,benchmark,value,unit\nv1,parse,1.5,seconds\n")
    run("import", "old.csv")
    with Mock().in_thread() as url:
        run("load", url, "--repeats=1", "--project=mock", "--commit=v1")

    assert len({row["project"] for row in without_torch.export(tmp_path)}) == 2
    assert "torch is not installed" in run("doctor", "--seconds", "0").stdout
    assert "[serve]" in run("serve", "builtin:tiny", codes=[2]).stderr
    assert "[ray]" in run("run", "--profile", "smoke", "--ray", codes=[2]).stderr
    assert "[postgres]" in run("export", "--db", f"postgresql:///results?host={tmp_path}", codes=[2]).stderr


@pytest.mark.slow
def test_another_project_is_measured_in_a_virtualenv_of_its_own(without_torch, tmp_path):
    """To build it, asv fetches a few small packages."""
    toy = Project(tmp_path)
    toy.git("init")
    toy.write({"asv.conf.json": json.dumps(TOY_CONFIG), ".gitignore": ".asv/\nlongwatch.db*\n__pycache__/\n"})
    toy.write({"benchmarks/__init__.py": "", "benchmarks/naps.py": TOY_BENCHMARK})
    toy.write({"pyproject.toml": '[project]\nname = "toy"\nversion = "1"\n'})
    commits = [toy.commit({"src/toy.py": f"import time\ndef nap(): time.sleep({nap_s})\n"}) for nap_s in (0.05, 0.5)]

    without_torch.run(tmp_path, "python", "-m", "asv", "run", "ALL")

    done = without_torch.run(tmp_path, "longwatch", "compare", "HEAD~1", "--format", "json", codes=[1])
    (row,) = json.loads(done.stdout)["rows"]
    assert row["verdict"] == "regressed" and row["environment"].startswith("virtualenv-"), row
    with without_torch.dashboard(tmp_path) as fetch:
        assert commits[1] in fetch("regressions.csv")


def test_an_edited_install_no_longer_passes_for_its_git_commit(source, installed):
    package = installed.site_packages / "longwatch"
    original, labels = (package / "engine/llm.py").read_text(), []
    for edit in ("# one", "# two", ""):
        (package / "engine/llm.py").write_text(original + edit)
        labels.append(installed_commit(package).hash)
    assert all(re.fullmatch(r"[\d.]+\+[0-9a-f]{10}", label) for label in labels[:2])
    assert labels[0] != labels[1] and labels[2] == source.git("rev-parse", "HEAD")


def test_an_install_measures_as_the_checkout_does():
    conf, ours = installed_config(), json.loads((ROOT / "asv.conf.json").read_text())
    differing = {name for name, value in ours.items() if getattr(conf, name, None) != value}
    assert differing == {"version", "repo", "benchmark_dir", "html_dir"}


def test_other_commits_need_a_checkout(location, longwatch):
    with pytest.raises(ResultsError, match="only the installed Longwatch"):
        get_repo(installed_config()).get_hashes_from_range("HEAD~3..HEAD")
    code, _, err = longwatch("compare", "HEAD~1", "--run")
    assert code == 2 and "asv.conf.json" in err


@pytest.mark.parametrize("commits", ["HEAD~3..HEAD", "TAGS"])
def test_a_refused_range_leaves_no_database(location, longwatch, monkeypatch, commits):
    monkeypatch.setattr("longwatch.measure.runner.session.check_selection", lambda folder: None)  # needs the model
    code, _, err = longwatch("run", commits)
    assert code == 2 and "only the installed Longwatch" in err and not location.exists()


def test_our_own_metrics_keep_their_floors_outside_the_checkout(stored):
    growth = Metric("soak.memory_growth_per_1000_requests", unit="bytes", kind=Kind.MEMORY)
    stored.history({growth: [1e5, 5e5, 5e6]})
    assert [stored.compare(0, head, settings=Settings.load()).exit_code for head in (1, 2)] == [0, 1]


def test_a_run_from_inside_a_project_is_sent_to_its_top(toy, longwatch, monkeypatch):
    monkeypatch.chdir("benchmarks")
    code, _, err = longwatch("run")
    assert code == 2 and f"such as {toy.root}:" in err
