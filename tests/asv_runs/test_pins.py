"""Each commit runs on the libraries that it pins. They come from a folder of toy wheels, and never from an index."""

import json
import subprocess
import zipfile
from importlib import metadata

import pytest
from toy_project import ROOT, Project, plain_project

from longwatch.measure.runner.checkouts.pins import PinsError, read_pins
from longwatch.results.history.git import Repository

ONE_CELL = ("--jobs", "0-1", "--format", "json")


@pytest.fixture(autouse=True)
def wheels(tmp_path, monkeypatch):
    """Older versions of NumPy, which is installed. Each needs tabulate, which is too, and a package that is not."""
    folder = tmp_path / "wheels"
    folder.mkdir()

    def wheel(name, version, code, *requires):
        info = f"{name}-{version}.dist-info"
        header = [
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
            *map("Requires-Dist: {}".format, requires),
        ]
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
            archive.writestr(f"{name}.py", code)
            archive.writestr(f"{info}/METADATA", "\n".join(header) + "\n")
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            archive.writestr(f"{info}/RECORD", f"{name}.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")

    wheel("toy_factor", "1", "FACTOR = 10")
    for minor in (1, 2):
        wheel(
            "numpy", f"0.{minor}", f"from toy_factor import FACTOR\nCOST = {minor} * FACTOR", "tabulate", "toy_factor"
        )
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))


def commit_pinning(toy, version):
    toy.write({"constraints.txt": f"numpy=={version}\n"})
    return toy.commit_toy("getattr(numpy, 'COST', 10)", before="import numpy")


def latency(out):
    return next(row for row in json.loads(out)["rows"] if row["benchmark"] == "toy.latency")


def test_each_side_runs_on_its_own_pin_and_only_what_differs_is_installed_once(toy, longwatch):
    commit_pinning(toy, metadata.version("numpy"))
    commit_pinning(toy, "0.2")

    code, out, _ = longwatch("compare", "HEAD~1", "--run", *ONE_CELL)

    assert (code, latency(out)["base"], latency(out)["head"]) == (1, 10, 20)
    assert f"numpy ({metadata.version('numpy')} → 0.2)" in " ".join(json.loads(out)["notes"])
    assert [run.packages.get("numpy") for run in toy.store().runs()].count("0.2") == 1
    installed = {path.name for path in toy.root.glob(".asv/env/pins/*/*.dist-info")}
    assert installed == {"numpy-0.2.dist-info", "toy_factor-1.dist-info"}

    code, _, err = longwatch("run", "--jobs", "1-2", "--pins", "follow")

    assert code == 0 and "Installing" not in err
    assert [row["value"] for row in toy.rows("toy.latency") if row["params"]["context_length"] == 2] == [20]


@pytest.mark.parametrize(
    ("version", "flags"), [pytest.param("0.2", ("--pins", "installed"), marks=pytest.mark.slow), ("0.3", ())]
)
def test_pins_that_are_not_followed_give_no_verdict(toy, longwatch, version, flags):
    commit_pinning(toy, "0.1")
    commit_pinning(toy, version)

    code, out, err = longwatch("compare", "HEAD~1", "--run", *ONE_CELL, *flags)

    assert (code, json.loads(out)["summary"], latency(out)["verdict"]) == (2, "Cannot judge", "incomparable")
    assert f"numpy (0.1 → {version})" in err
    code, _, err = longwatch("bisect", "HEAD~1", "HEAD", "--bench", "latency", *flags)
    assert code == 2 and f"numpy (0.1 → {version})" in err


def test_run_warns_of_other_pins_and_does_not_measure_those_that_it_cannot_follow(toy, longwatch):
    commit_pinning(toy, "0.3")

    code, _, err = longwatch("run", "--jobs", "0-1")

    assert code == 0 and f"numpy==0.3 ({metadata.version('numpy')})" in err
    assert longwatch("run", "--jobs", "1-2", "--pins", "follow")[0] == 2
    assert [row["params"]["context_length"] for row in toy.rows("toy.latency")] == [1]


@pytest.mark.slow
def test_bisect_finds_the_upgrade_in_another_projects_lock_file_past_a_pin_that_does_not_exist(
    tmp_path, monkeypatch, longwatch
):
    project = plain_project(tmp_path / "plain", "import numpy\ndef track_cost():\n    return numpy.COST\n")
    monkeypatch.chdir(project.root)
    lock = '[[package]]\nname = "numpy"\nversion = "{}"\n'
    commits = [project.commit({"uv.lock": lock.format(one)}) for one in ("0.1", "0.1", "0.3", "0.1", "0.2")]

    _, out, _ = longwatch("bisect", commits[0], "HEAD", "--bench", "cost", "--format", "json")

    assert (json.loads(out)["commit"], json.loads(out)["ratio"]) == (commits[4], pytest.approx(2))


def pins_of(tmp_path, files):
    project = Project(tmp_path)
    project.git("init")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    commit = project.commit()
    return sorted(map(str, read_pins(Repository(tmp_path), commit).requirements.values()))


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "A_B[fast] == 1.0 \\\r\n  --hash=sha256:00  # why\r\n-e .\r\nc\r\nd==1; os_name == 'x'"},
        {"requirements.txt": "a.b==1.0\r\n".encode("utf-16")},
        {"requirements.txt": "-r deps/all.in\n-r absent.txt", "deps/all.in": "-r ../requirements.txt\na-b==1.0"},
        {"requirements.txt": "a-b==1.0", "requirements/oldest.txt": "a-b==0.1", "docs/requirements.txt": "c==1"},
        {"pyproject.toml": '[project]\ndependencies = ["a-b==1.0"]'},
        {"Pipfile.lock": '{"default": {"a-b": {"version": "==1.0"}}}'},
        {"poetry.lock": '[[package]]\nname = "a-b"\nversion = "1.0"\nmarkers = {main = "os_name == \'posix\'"}'},
        {"pylock.toml": '[[packages]]\nname = "a-b"\nversion = "1.0"'},
        {
            "uv.lock": '[[package]]\nname = "own"\nversion = "3"\nsource = {editable = "."}\n'
            '[[package]]\nname = "a-b"\nversion = "0.1"\nresolution-markers = ["python_full_version < \'3.11\'"]\n'
            '[[package]]\nname = "a-b"\nversion = "1.0"\nresolution-markers = ["python_full_version >= \'3.11\'"]'
        },
    ],
)
def test_a_pin_is_read_from_each_kind_of_file(tmp_path, files):
    assert pins_of(tmp_path, files) == ["a-b==1.0"]


def test_older_commits_pin_torch_and_triton_in_the_makefile(tmp_path):
    makefile = "TORCH_VERSION := 2.14.0\nTORCH := torch==$(TORCH_VERSION)\nTRITON := triton==3.9.0\n"

    assert pins_of(tmp_path, {"Makefile": makefile}) == ["torch==2.14.0", "triton==3.9.0"]


def test_a_damaged_lock_file_is_named(tmp_path):
    with pytest.raises(PinsError, match=r"uv\.lock at \w+ cannot be read"):
        pins_of(tmp_path, {"uv.lock": "<<<<<<< HEAD"})


def test_make_install_follows_a_change_of_the_pins(tmp_path):
    Project(tmp_path).write({"Makefile": (ROOT / "Makefile").read_text(), "pyproject.toml": "", ".venv/installed": ""})
    (tmp_path / "constraints.txt").write_text("torch==9.8.7\ntriton==6.5.4\n")
    command = ["make", "--dry-run", "--what-if=constraints.txt", "install"]

    planned = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert "==9.8.7'" in planned and "'triton==6.5.4'" in planned
