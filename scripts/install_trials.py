"""Installs this checkout from a wheel and from git into new environments, and uses it there as a newcomer would.

Installing torch again would take minutes. So each environment gets links to the libraries that a plain install would
fetch, and to no others: an undeclared dependency fails here as it would for a user. Exits 1 on the first fault.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import urllib.parse
import urllib.request
import venv
from collections.abc import Container, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests/asv_runs"), str(ROOT / "tests")]
from mock_endpoint import Mock  # noqa: E402
from toy_project import Project  # noqa: E402

ENGINE_LIBRARIES = ("numba", "torch", "transformers", "triton")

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


class Environment:
    def __init__(self, folder: Path, without: Container[str] = ()) -> None:
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for library in plain_libraries(without):
            for name in {file.parts[0] for file in library.files or ()} - {"..", "__pycache__"}:
                if not name.endswith(".pth") and not (self.site_packages / name).exists():
                    (self.site_packages / name).symlink_to(str(library.locate_file(name)))
        ours = re.compile("PYTHONPATH|LONGWATCH_(?!CACHE)")
        self._variables = {name: value for name, value in os.environ.items() if not ours.match(name)}

    def install(self, requirement: str) -> None:
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
        # pip and setuptools are borrowed for this one command.
        borrowed = sysconfig.get_path("purelib")
        self.run(self.folder, "python", "-m", "pip", "install", *options, requirement, PYTHONPATH=borrowed)
        program = "import longwatch, sys; print(longwatch.__file__, *sys.path, sep='\\n')"
        package, *path = self.run(self.folder, "python", "-c", program).stdout.splitlines()
        assert Path(package).resolve() == self.site_packages.resolve() / "longwatch/__init__.py"
        assert not [entry for entry in path if Path(entry).is_relative_to(ROOT)], "the checkout has leaked in"

    def start(self, cwd: Path, program: str, *arguments: str, **variables: str) -> "subprocess.Popen[str]":
        command, pipe = [str(self.folder / "bin" / program), *arguments], subprocess.PIPE
        variables = self._variables | variables
        return subprocess.Popen(
            command, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
        )

    def run(
        self, cwd: Path, *command: str, codes: Container[int] = (0,), **variables: str
    ) -> "subprocess.CompletedProcess[str]":
        process = self.start(cwd, *command, **variables)
        out, err = process.communicate()
        assert process.returncode in codes, f"{' '.join(command)} exited {process.returncode}:\n{out}{err}"
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def export(self, cwd: Path) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.run(cwd, "longwatch", "export").stdout.splitlines()]

    @contextmanager
    def dashboard(self, cwd: Path) -> Iterator[Any]:
        """A function that fetches a path."""
        with self.start(cwd, "longwatch", "dashboard", "--port", "0") as process:
            try:
                assert process.stderr
                line = process.stderr.readline()
                address = re.search(r"http://\S+/", line)
                assert address, line
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                yield lambda path: opener.open(address[0] + path, timeout=300).read().decode()
            finally:
                process.kill()


def plain_libraries(without: Container[str] = ()) -> list[metadata.Distribution]:
    """The installed copies of what pyproject.toml asks for with no extra, and of what those ask for in turn."""
    pending = [(text, "") for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]]
    found = {}
    while pending:
        text, asked_as = pending.pop()
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        if name in without or (requirement.marker and not requirement.marker.evaluate({"extra": asked_as})):
            continue
        library = metadata.distribution(name)
        assert requirement.specifier.contains(library.version, prereleases=True), f"{text} is not met"
        for extra in ("", *requirement.extras):
            if (name, extra) not in found:
                found[name, extra] = library
                pending += [(one, extra) for one in library.requires or ()]
    return list(found.values())


def snapshot(folder: Path) -> Project:
    """A repository whose one commit is this working tree, without the tests and the docs."""
    for name in Project(ROOT).git("ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if os.path.lexists(ROOT / name) and not name.startswith(("tests/", "docs/")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    source = Project(folder)
    source.git("init")
    source.commit()
    return source


def build_wheel(source: Project, folder: Path) -> str:
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", str(folder), str(source.root)]
    subprocess.run(command, check=True, capture_output=True)
    return str(next(folder.glob("*.whl")))


def smoke(environment: Environment, work: Path, *options: str) -> str:
    """Runs the smoke profile, sees it in the dashboard, and returns the commit that it was filed under."""
    work.mkdir(exist_ok=True)
    num_before = len(environment.export(work)) if (work / "longwatch.db").exists() else 0
    environment.run(work, "longwatch", "run", "--profile", "smoke", *options)
    rows = environment.export(work)[num_before:]
    assert {row["status"] for row in rows} == {"ok"}
    assert "inference.time_to_first_token" in {row["benchmark"] for row in rows}
    (commit,) = {row["commit"] for row in rows}
    with environment.dashboard(work) as fetch:
        assert "theme.css" in fetch("") and "--" in fetch("assets/theme.css")
        assert "context_length=128" in fetch(f"runs.csv?commit={urllib.parse.quote(commit)}")
    return str(commit)


def another_project(environment: Environment, folder: Path) -> None:
    """A project that asv builds into a virtualenv of its own. That fetches a few small packages."""
    folder.mkdir()
    toy = Project(folder)
    toy.git("init")
    toy.write({"asv.conf.json": json.dumps(TOY_CONFIG), ".gitignore": ".asv/\nlongwatch.db*\n__pycache__/\n"})
    toy.write({"benchmarks/__init__.py": "", "benchmarks/naps.py": TOY_BENCHMARK})
    toy.write({"pyproject.toml": '[project]\nname = "toy"\nversion = "1"\n'})
    commits = [toy.commit({"src/toy.py": f"import time\ndef nap(): time.sleep({nap_s})\n"}) for nap_s in (0.05, 0.5)]
    environment.run(folder, "python", "-m", "asv", "run", "ALL")
    done = environment.run(folder, "longwatch", "compare", "HEAD~1", "--format", "json", codes=[1])
    (row,) = json.loads(done.stdout)["rows"]
    assert row["verdict"] == "regressed" and row["environment"].startswith("virtualenv-"), row
    with environment.dashboard(folder) as fetch:
        assert commits[1] in fetch("regressions.csv")
    print(f"Another project: {row['benchmark']} regressed {row['ratio']:.1f}× in {row['environment']}.")


def other_commands(environment: Environment, folder: Path) -> None:
    folder.mkdir()
    (folder / "old.csv").write_text("commit,benchmark,value,unit\nv1,parse,1.5,seconds\n")
    environment.run(folder, "longwatch", "import", "old.csv")
    with Mock().in_thread() as url:
        environment.run(folder, "longwatch", "load", url, "--repeats=1", "--project=mock", "--commit=v1")
    assert len({row["project"] for row in environment.export(folder)}) == 2
    assert "torch is not installed" in environment.run(folder, "longwatch", "doctor", "--seconds", "0").stdout
    lacking = {
        "serve": ["serve", "builtin:tiny"],
        "ray": ["run", "--profile", "smoke", "--ray"],
        "postgres": ["export", "--db", f"postgresql:///results?host={folder}"],
    }
    for extra, command in lacking.items():
        assert f"[{extra}]" in environment.run(folder, "longwatch", *command, codes=[2]).stderr
    print(f"Without torch: import, load and doctor work, and the extras {', '.join(lacking)} are named.")


def both_installs(source: Project, wheel: str, folder: Path) -> None:
    """The second measures into the first one's database, as an upgrade would."""
    for kind, requirement in (("wheel", wheel), ("git", f"git+{source.root.as_uri()}")):
        environment = Environment(folder / kind)
        environment.install(requirement)
        print(f"From {kind}: the smoke profile is filed under {smoke(environment, folder / 'work')}.", flush=True)
    done = environment.run(folder / "work", "longwatch", "compare", "HEAD~1", "--format", "json", codes=(0, 1))
    counts = json.loads(done.stdout)["counts"]
    assert not any(counts.get(verdict) for verdict in ("added", "removed", "incomparable", "failed")), counts
    print(f"The two installs compare: {counts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["engine", "without-torch"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = snapshot(folder / "source")
        wheel = build_wheel(source, folder)
        if only != "without-torch":
            both_installs(source, wheel, folder)
        if only != "engine":
            light = Environment(folder / "light", without=ENGINE_LIBRARIES)
            light.install(wheel)
            other_commands(light, folder / "others")
            another_project(light, folder / "toy")


if __name__ == "__main__":
    main()
