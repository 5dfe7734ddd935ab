"""Plays the nightly workflow on this machine: its own shell commands, with stand-ins for GitHub's actions.

It knows only what that file uses, and stops at anything else, so the two cannot drift apart unnoticed.
"""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

WORKFLOW = Path(__file__).parents[2] / ".github/workflows/nightly.yml"

# `longwatch`, on a host whose name is in $HOSTNAME.
_COMMAND = f"""#!{sys.executable}
import os, platform, socket, sys
socket.gethostname = platform.node = lambda: os.environ["HOSTNAME"]
from longwatch.cli import main
sys.exit(main())
"""


@dataclass
class Job:
    folder: Path
    failed_steps: list[str] = field(default_factory=list)  # by id, or else by name
    log: str = ""

    @property
    def summary(self) -> str:
        return (self.folder.parent / "summary.md").read_text()


@dataclass(frozen=True)
class Night:
    """`settings` holds the repository's `vars.*` and `secrets.*`. Each job gets a fresh clone and a new host name."""

    folder: Path
    remote: Path
    settings: Mapping[str, str]
    kill_at: Mapping[int, str] = field(default_factory=dict)  # for a shard, the text at which its command gets kill -9
    lost: tuple[int, ...] = ()  # shards whose runner never starts

    def play(self) -> tuple[list[Job], Job]:
        """The jobs that measured, and the one that published."""
        jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"]
        assert list(jobs) == ["measure", "publish"]
        matrix = jobs["measure"]["strategy"]["matrix"]
        shards = []
        for index, values in enumerate(itertools.product(*matrix.values())):
            context = {f"matrix.{name}": value for name, value in zip(matrix, values, strict=True)}
            context["strategy.job-index"] = str(index)
            if index not in self.lost:
                shards.append(self._job(f"measure-{index}", jobs["measure"], context, self.kill_at.get(index)))
        return shards, self._job("publish", jobs["publish"], {}, None)

    def _job(self, name: str, definition: Any, context: dict[str, str], kill_at: str | None) -> Job:
        home = self.folder / name
        (home / "bin").mkdir(parents=True)
        (home / "summary.md").touch()
        job, context = Job(home / "work"), {**self.settings, **context, "github.run_attempt": "1"}
        variables = {key: value for key, value in os.environ.items() if not key.startswith("LONGWATCH_")} | {
            "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOSTNAME": f"{self.folder.name}-{name}",
            "GITHUB_REF": subprocess.check_output(
                ["git", "-C", self.remote, "symbolic-ref", "HEAD"], text=True
            ).strip(),
            "GITHUB_STEP_SUMMARY": str(home / "summary.md"),
            **_filled(definition.get("env", {}), context),
        }
        for step in definition["steps"]:
            if not _is_due(step.get("if"), job):
                continue
            if "uses" in step:
                self._act(step, job, context)
            elif _shell(step["run"], job, variables | _filled(step.get("env", {}), context), kill_at) != 0:
                job.failed_steps.append(step.get("id") or step["name"])
        (home / "log.txt").write_text(job.log)
        return job

    def _act(self, step: Any, job: Job, context: Mapping[str, str]) -> None:
        action, artefacts = step["uses"].partition("@")[0], self.folder / "artefacts"
        if action == "actions/checkout":
            assert "with" not in step
            subprocess.run(["git", "clone", "--quiet", "--depth=1", self.remote.as_uri(), job.folder], check=True)
        elif action == "./.github/actions/install":
            (job.folder.parent / "bin/longwatch").write_text(_COMMAND)
            (job.folder.parent / "bin/longwatch").chmod(0o755)
        elif action == "actions/upload-artifact":
            inputs = _filled(step["with"], context)
            for path in job.folder.glob(inputs["path"]):
                (artefacts / inputs["name"]).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, artefacts / inputs["name"])
        elif action == "actions/download-artifact":
            for artefact in artefacts.glob("*"):
                if fnmatch(artefact.name, step["with"]["pattern"]):
                    shutil.copytree(artefact, job.folder / step["with"]["path"] / artefact.name)
        else:
            assert action == "actions/cache", f"no stand-in for {action}"


def _is_due(condition: str | None, job: Job) -> bool:
    return {
        None: not job.failed_steps,
        "always()": True,
        "${{ !cancelled() }}": True,
        "${{ !cancelled() && steps.pull.outcome == 'success' }}": "pull" not in job.failed_steps,
    }[condition]


def _filled(table: Mapping[str, Any], context: Mapping[str, str]) -> dict[str, str]:
    def value(match: re.Match[str]) -> str:
        name, default = match[1], match[2] or ""
        return (context.get(name) or default) if name.startswith(("vars.", "secrets.")) else context[name]

    filled = {key: re.sub(r"\$\{\{ (\S+)(?: \|\| '([^']*)')? \}\}", value, str(text)) for key, text in table.items()}
    assert "${{" not in "".join(filled.values()), filled
    return filled


def _shell(script: str, job: Job, variables: Mapping[str, str], kill_at: str | None) -> int:
    job.log += f"$ {script}\n"
    with subprocess.Popen(
        ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script],
        cwd=job.folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:
        for line in process.stdout or ():
            job.log += line
            if kill_at and kill_at in line:
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode
