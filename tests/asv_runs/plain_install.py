"""This checkout, installed into a new environment as a user would install it.

Installing torch again would take minutes. So the environment gets links to the libraries that a plain install would
fetch, and to no others: an undeclared dependency fails here as it would for a user.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import urllib.request
import venv
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from toy_project import ROOT, Project


class Environment:
    def __init__(self, folder, without=()):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for library in plain_libraries(without):
            for name in {file.parts[0] for file in library.files or ()} - {"..", "__pycache__"}:
                if not name.endswith(".pth") and not (self.site_packages / name).exists():
                    (self.site_packages / name).symlink_to(str(library.locate_file(name)))
        ours = re.compile("PYTHONPATH|LONGWATCH_(?!CACHE)")
        self._variables = {name: value for name, value in os.environ.items() if not ours.match(name)}

    def install(self, requirement):
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
        # pip and setuptools are borrowed for this one command.
        borrowed = str(metadata.distribution("pip").locate_file(""))
        self.run(self.folder, "python", "-m", "pip", "install", *options, requirement, PYTHONPATH=borrowed)
        program = "import longwatch, sys; print(longwatch.__file__, *sys.path, sep='\\n')"
        package, *path = self.run(self.folder, "python", "-c", program).stdout.splitlines()
        assert Path(package).resolve() == self.site_packages.resolve() / "longwatch/__init__.py"
        assert not [entry for entry in path if Path(entry).is_relative_to(ROOT)], "the checkout has leaked in"

    def start(self, cwd, program, *arguments, **variables):
        command, pipe = [str(self.folder / "bin" / program), *arguments], subprocess.PIPE
        variables = self._variables | variables
        return subprocess.Popen(
            command, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
        )

    def run(self, cwd, *command, codes=(0,), **variables):
        process = self.start(cwd, *command, **variables)
        out, err = process.communicate()
        assert process.returncode in codes, f"{' '.join(command)} exited {process.returncode}:\n{out}{err}"
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def export(self, cwd):
        return [json.loads(line) for line in self.run(cwd, "longwatch", "export").stdout.splitlines()]

    @contextmanager
    def dashboard(self, cwd):
        """A function that fetches a path."""
        with self.start(cwd, "longwatch", "dashboard", "--port", "0") as process:
            try:
                line = process.stderr.readline()
                address = re.search(r"http://\S+/", line)
                assert address, line
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                yield lambda path: opener.open(address[0] + path, timeout=300).read().decode()
            finally:
                process.kill()


def plain_libraries(without=()):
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


def snapshot(folder):
    """A repository whose one commit is this working tree, without the tests and the docs."""
    for name in Project(ROOT).git("ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if os.path.lexists(ROOT / name) and not name.startswith(("tests/", "docs/")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    source = Project(folder)
    source.git("init")
    source.commit()
    return source


def build_wheel(source, folder):
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", str(folder), str(source.root)]
    subprocess.run(command, check=True, capture_output=True)
    return str(next(folder.glob("*.whl")))
