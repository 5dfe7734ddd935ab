"""Longwatch installed outside its checkout. scripts/install_trials.py goes through more of it."""

import json
import re
import runpy
from types import SimpleNamespace

import pytest
from asv.repo import get_repo
from toy_project import ROOT

from longwatch.measure.installed import installed_commit, installed_config
from longwatch.results.errors import ResultsError
from longwatch.results.records import Kind, Metric
from longwatch.results.settings import Settings


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From git, with the libraries of a plain install and no others."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    trials = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/install_trials.py")))
    folder = tmp_path_factory.mktemp("installed")
    source, environment = trials.snapshot(folder / "source"), trials.Environment(folder / "venv")
    environment.install(f"git+{source.root.as_uri()}")
    return SimpleNamespace(trials=trials, environment=environment, commit=source.git("rev-parse", "HEAD"))


def test_a_plain_install_measures_itself_in_an_empty_folder_and_shows_the_run(installed, tmp_path):
    one_cell = ["--jobs", "0-1", "--bench", "batch_size=1"]
    assert installed.trials.smoke(installed.environment, tmp_path, *one_cell) == installed.commit


def test_an_edited_install_no_longer_passes_for_its_git_commit(installed):
    package = installed.environment.site_packages / "longwatch"
    original, labels = (package / "engine/llm.py").read_text(), []
    for edit in ("# one", "# two", ""):
        (package / "engine/llm.py").write_text(original + edit)
        labels.append(installed_commit(package).hash)
    assert all(re.fullmatch(r"[\d.]+\+[0-9a-f]{10}", label) for label in labels[:2])
    assert labels[0] != labels[1] and labels[2] == installed.commit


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
    monkeypatch.setattr("longwatch.measure.runner.session.check_settings", lambda command: {})  # needs the model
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
