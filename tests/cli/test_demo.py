"""`longwatch demo`. tests/asv_runs/test_installed.py runs the whole of it."""

import json
import os
import re
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from longwatch.benchmarks.profile import load_profile
from longwatch.cli import main
from longwatch.measure.demo import repository
from longwatch.measure.demo.plants import NOTHING, commit, git
from longwatch.measure.demo.repository import FAULTS, inside_demo
from longwatch.measure.demo.run import Catch
from longwatch.results.hotspots import Hotspot
from longwatch.results.store.database import Database

ROOT = Path(__file__).parents[2]


@pytest.fixture
def longwatch(capsys):
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def unmeasured(monkeypatch):
    """Everything but the measuring. It keeps the calls of the dashboard."""
    served = []
    monkeypatch.setattr("longwatch.measure.demo.run.run_demo", lambda root: ("the report", True))
    monkeypatch.setattr("longwatch.cli.demo.dashboard", lambda port: served.append((Path.cwd(), port)))
    monkeypatch.setattr("longwatch.cli.demo._open_browser", lambda address: None)
    return served


def test_the_history_says_what_was_planted_and_its_first_commit_is_our_engine(tmp_path):
    with inside_demo(tmp_path / "demo") as root:
        subjects = git(root, "log", "--format=%s").splitlines()

        assert len(subjects) == 8 and sum(subject.startswith("Planted ") for subject in subjects) == 2
        assert "planted" in json.loads(Path("asv.conf.json").read_text())["project"]
        for fault in FAULTS:
            assert f"+def {fault.function}(" in git(root, "show", fault.tag)
        assert git(root, "show", "HEAD~7:engine/llm.py") == (ROOT / "engine/llm.py").read_text().strip()
        assert git(root, "status", "--porcelain") == ""
        cells = load_profile("benchmarks/profiles/default.toml").cells
        assert {cell.params["model"] for cell in cells} == {"builtin:tiny"}


def test_the_users_settings_reach_neither_git_nor_the_database_and_come_back(tmp_path, monkeypatch):
    own, home = tmp_path / "own", tmp_path / "home"
    files = {
        "hooks/pre-commit": f"#!/bin/sh\ntouch {tmp_path}/hooked\nexit 1\n",
        ".gitconfig": f"[core]\nhooksPath = {home}/hooks\n[commit]\ngpgsign = true\n[user]\nuseConfigOnly = true\n",
        "git/ignore": "*.py\n",
        "git/attributes": "* working-tree-encoding=UTF-16\n",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (home / "hooks/pre-commit").chmod(0o755)
    git(tmp_path, "init", "own")
    variables = {"HOME": home, "XDG_CONFIG_HOME": home, "GIT_DIR": own / ".git"}
    variables |= {"LONGWATCH_DB": own / "own.db", "LONGWATCH_PROFILE": "nightly", "LONGWATCH_CACHE": "kept"}
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        before = dict(os.environ), Path.cwd()

        with inside_demo(tmp_path / "demo") as root:
            assert str(Database(None, create=True)) == str(root / "longwatch.db")
            assert [name for name in os.environ if name.startswith("LONGWATCH_")] == ["LONGWATCH_CACHE"]
            assert "engine/llm.py" in git(root, "ls-files")

        assert (dict(os.environ), Path.cwd()) == before
    assert git(own, "rev-list", "--all") == "" and not (tmp_path / "hooked").exists()


def test_with_no_terminal_it_keeps_its_folder_and_prints_the_command(tmp_path, longwatch, unmeasured, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    code, out, err = longwatch("demo")

    (root,) = tmp_path.glob("longwatch-demo-*")
    assert (code, out, unmeasured) == (0, "the report\n", [])
    assert err.endswith(f"cd {root} && longwatch dashboard --db longwatch.db\n")
    head = commit(root, NOTHING, "The user's own experiment")
    assert longwatch("demo", "--folder", str(root))[0] == 0 and git(root, "rev-parse", "HEAD") == head


def test_a_busy_port_is_refused_at_once_unless_it_is_only_the_default(tmp_path, longwatch, unmeasured, monkeypatch):
    arguments = ("demo", "--dashboard", "--folder", str(tmp_path / "demo"))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        code, _, err = longwatch(*arguments, "--port", str(port))
        assert code == 2 and "in use" in err and not (tmp_path / "demo").exists()
        monkeypatch.setattr("longwatch.cli.demo.DEFAULT_PORT", port)

        assert longwatch(*arguments)[0] == 0

    ((folder, chosen),) = unmeasured
    assert folder == tmp_path / "demo" and chosen not in (port, 0)


@pytest.mark.parametrize("name", [".", "notes.txt"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, longwatch, name):
    (tmp_path / "notes.txt").write_text("mine")

    code, _, err = longwatch("demo", "--folder", str(tmp_path / name))

    assert code == 2 and "give --folder a new one" in err and os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("name", ["notes.txt/demo", "loop", "no-repository"])
def test_a_folder_that_cannot_be_used_is_named_with_the_way_out(tmp_path, longwatch, name):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "no-repository/.git").mkdir(parents=True)

    code, _, err = longwatch("demo", "--folder", str(tmp_path / name))

    assert code == 2 and str(tmp_path / name) in err and "give --folder" in err


def test_without_git_it_says_so(longwatch, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    code, _, err = longwatch("demo")
    assert code == 2 and "git is not installed" in err


def test_ctrl_c_leaves_a_folder_in_which_it_can_go_on(tmp_path, longwatch, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    arguments = ("demo", "--folder", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(repository, "commit", interrupt)
        assert longwatch(*arguments)[0] == 130 and os.listdir(tmp_path) == []
    monkeypatch.setattr("longwatch.measure.demo.run.run_demo", interrupt)

    code, _, err = longwatch(*arguments)

    assert code == 130 and f"longwatch demo --folder {tmp_path}" in err


def test_a_fault_counts_as_explained_only_where_the_profile_blames_its_function():
    def told(blamed):
        hotspot = Hotspot(blamed, __file__, 1, 0, 1, "seconds")
        return str(Catch(FAULTS[0], "a" * 40, SimpleNamespace(hotspots=SimpleNamespace(culprit=hotspot))))

    assert told(FAULTS[0].function).endswith(f'{__file__}:1: """{__doc__}"""')
    assert "did not name the function" in told("innocent")
    assert "did not confirm it" in str(Catch(FAULTS[0], "a" * 40, None))


def test_it_says_what_its_commands_need_in_the_users_shell(tmp_path, longwatch, unmeasured, monkeypatch):
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LONGWATCH_PROFILE", "nightly")

    err = longwatch("demo", "--folder", str(tmp_path / "demo"))[2]

    (scripts,) = re.findall(r"once you unset .*LONGWATCH_PROFILE.* and add (.*) to PATH\.", err)
    assert shutil.which("longwatch", path=scripts)
