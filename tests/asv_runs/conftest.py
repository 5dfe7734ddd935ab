import os

import pytest
from toy_project import cell_project

from longwatch.cli import main


@pytest.fixture(autouse=True)
def settings_of_its_own(tmp_path, monkeypatch):
    for name in ("DB", "PROFILE", "MODEL", "JOBS", "SHARD", "MACHINE", "TIME_BUDGET", "PINS"):
        monkeypatch.delenv(f"LONGWATCH_{name}", raising=False)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("TOY_LOG", os.fspath(tmp_path / "samples.log"))


@pytest.fixture
def toy(tmp_path, monkeypatch):
    project = cell_project(tmp_path / "toy")
    monkeypatch.setenv("HOME", os.fspath(tmp_path))
    monkeypatch.chdir(project.root)
    return project


@pytest.fixture
def longwatch(capfd):
    """Runs a command in this process, and returns its exit code, output and messages."""

    def run(*arguments):
        capfd.readouterr()
        return main(arguments), *capfd.readouterr()

    return run


@pytest.fixture
def brief_profiles(monkeypatch):
    monkeypatch.setattr("longwatch.measure.explain.profiling._SAMPLING_S", 0.1)
    monkeypatch.setattr("longwatch.measure.explain.profiling._MAX_ROUNDS", 1)
