"""Throwaway git repositories for asv. Their figures are constants in the code, so no test depends on the clock."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from longwatch.results.exchange.export import export_rows
from longwatch.results.store import Store
from longwatch.results.store.database import Database

ROOT = Path(__file__).parents[2]

_SUITES = """
from .suite import Metric, Param, Suite

METRICS = (Metric("latency", "seconds", "latency"), Metric("memory", "bytes", "memory"))
TOY = Suite("toy", 1, (Param("context_length"),), METRICS, "toy:measure", ("longwatch.toy",), lambda params: 1)
SUITES = {"toy": TOY}
"""

_WORKLOAD = """
import os

from longwatch import toy

from ..suite import Reading


def measure(params, bench):
    length, samples = params["context_length"], []
    for number in bench.samples():
        with open(os.environ["TOY_LOG"], "a") as log:
            print(length, toy.NAME, os.getpid(), number, file=log)
        samples.append(toy.latency(length, number))
    return {"latency": Reading(samples, {"attention": samples}), "memory": Reading([1000])}
"""


@dataclass(frozen=True)
class Project:
    root: Path

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(dedent(text))

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        done = subprocess.run(["git", *identity, *arguments], cwd=self.root, capture_output=True, text=True, check=True)
        return done.stdout.strip()

    def commit(self, files=None, subject="Change"):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def commit_toy(self, latency="10", name="toy", before="pass"):
        """`latency` is an expression of `length` and the sample's `number`."""
        code = f"import os, time\nNAME = {name!r}\ndef latency(length, number):\n    {before}\n    return {latency}\n"
        return self.commit({"src/longwatch/toy.py": code}, name)

    def start_asv(self, *arguments, **variables):
        """A bare `asv`, with no terminal and no machine file."""
        return subprocess.Popen(
            [sys.executable, "-m", "asv", *arguments],
            cwd=self.root,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts background jobs with Ctrl-C ignored, which asv would inherit.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def asv(self, *arguments, **variables):
        process = self.start_asv(*arguments, **variables)
        out, err = process.communicate(timeout=600)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def store(self):
        return Store.open(self.root / "longwatch.db")

    def rows(self, benchmark):
        return [row for row in export_rows(Database(self.root / "longwatch.db")) if row["benchmark"] == benchmark]

    def samples_taken(self):
        """The length, the commit's name, the process and the sample's number, in the order in which they ran."""
        log = Path(os.environ["TOY_LOG"])
        return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


def _new_project(root, conf):
    root.mkdir()
    project = Project(root)
    project.git("init")
    project.write({"asv.conf.json": json.dumps(conf), ".gitignore": (ROOT / ".gitignore").read_text()})
    return project


def _real_conf():
    return json.loads((ROOT / "asv.conf.json").read_text())


def cell_project(root):
    """Our configuration, worker and profile reader around a toy suite. Its package has our name, as a clone's has."""
    project = _new_project(root, _real_conf())
    shutil.copytree(ROOT / "benchmarks", root / "benchmarks", ignore=shutil.ignore_patterns("workloads", "__pycache__"))
    project.write(
        {
            "benchmarks/suites.py": _SUITES,
            "benchmarks/workloads/toy.py": _WORKLOAD,
            "benchmarks/workloads/libraries.py": "PACKAGES = ('asv',)\npreload = max_model_length = lambda *_: None\n",
            "benchmarks/profiles/default.toml": "[[toy]]\ncontext_length = [1, 2]\n",
            "src/longwatch/__init__.py": "",
        }
    )
    return project


def plain_project(root, benchmarks):
    """Someone else's asv project: ordinary benchmarks and no worker."""
    conf = _real_conf() | {"project": "plain"}
    del conf["longwatch_worker"]
    project = _new_project(root, conf)
    project.write({"benchmarks/__init__.py": "", "benchmarks/suite.py": benchmarks})
    return project


def longwatch_clone(root):
    """This project's working tree as the first commit of a new repository."""
    project = _new_project(root, _real_conf())
    for folder in ("benchmarks", "engine", "kernels", "measure", "results", "src"):
        junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / folder, root / folder, symlinks=True, ignore=junk)
    return project
