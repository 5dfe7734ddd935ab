"""The demo's throwaway repository: a copy of the installed engine, with a short history and two planted faults."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import NamedTuple

from longwatch.measure.demo.plants import LEAK, NOTHING, QUADRATIC_LOOP, Plant, commit, git
from longwatch.measure.installed import PACKAGE
from longwatch.measure.runner.checkouts.config import own_settings
from longwatch.measure.runner.patching import with_variables
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import ask_git

# Every page of the dashboard shows the project's name, and each alert its commit's subject.
PROJECT = "demo-with-planted-faults"


class Fault(NamedTuple):
    name: str
    plant: Plant
    function: str
    summary: str

    @property
    def tag(self) -> str:
        return f"planted-{self.name}"


FAULTS = (
    Fault("slowdown", QUADRATIC_LOOP, "count_shared_blocks", "count shared blocks in a nested loop"),
    Fault("leak", LEAK, "remember_prompt", "keep every prompt in a list"),
)
# After the first commit. The detector needs three points on each side of a step.
_HISTORY = (None, None, FAULTS[0], None, FAULTS[1], None, None)
NUM_COMMITS = 1 + len(_HISTORY)

# It takes the default's place, so that every command works in the demo's folder without a flag.
_PROFILE = """\
# The demo's cells: small, since every commit is measured.
model = "builtin:tiny"
timeout_s = 600

# The planted loop grows with the square of a request's blocks, so only the long cell shows it. Small blocks and
# chunks bring that out at a length that is quick to measure.
[[inference]]
context_length = [128, 4096]
block_size = 4
chunk_size = 128

# Long chats, so that a prompt that is kept weighs well over the floor of the memory's growth.
[[soak]]
requests_per_sample = 128
num_chats = 4
num_turns = 16
turn_tokens = 64
output_tokens = 1
"""
_ONE_THREAD = """
import os

# Threads that wait for each other would make a busy machine much noisier.
os.environ["OMP_NUM_THREADS"] = "1"
"""
_README = """\
`longwatch demo` made this repository from a copy of Longwatch's engine. The faults at the tags planted-slowdown and
planted-leak were planted on purpose, and the figures in longwatch.db were measured. You can delete the folder.
"""
_LINKED = ("engine", "kernels")  # into src/longwatch, as in a checkout
_OWN_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",  # the profile is sized for a CPU, and a GPU's kernels take minutes to compile
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    # Git reads the user's attributes even without a configuration.
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "core.attributesFile",
    "GIT_CONFIG_VALUE_0": os.devnull,
}


@contextmanager
def inside_demo(folder: Path | None) -> Iterator[Path]:
    """Works in the demo's repository, which is made unless `folder` holds one. Without a folder it is a temporary one.

    The block sees none of the user's settings, since they could name the user's database, repository or git hooks.
    """
    if shutil.which("git") is None:
        raise ResultsError("The demo makes a git repository, and git is not installed: install it.")
    root = Path(os.path.realpath(os.path.expanduser(folder or tempfile.mkdtemp(prefix="longwatch-demo-"))))
    users = [name for name in os.environ if is_longwatch_setting(name) or re.match("GIT_(?!EXEC_PATH$)|ASV_", name)]
    with with_variables(_OWN_SETTINGS, without=users):
        if not _is_demo(root):
            try:
                _create(root)
            except OSError as error:
                cause = error.strerror or error
                raise ResultsError(f"The demo cannot write to {root} ({cause}): give --folder another.") from None
        with chdir(root):
            yield root


def is_longwatch_setting(name: str) -> bool:
    """The folder of compiled kernels is shared with the user's own runs."""
    return name.startswith("LONGWATCH_") and name != "LONGWATCH_CACHE"


def _is_demo(root: Path) -> bool:
    tags = ask_git(root, "tag") if os.path.isdir(root / ".git") else None
    return all(fault.tag in (tags or "").split() for fault in FAULTS)


def _create(root: Path) -> None:
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise ResultsError(f"{root} is neither an empty folder nor an earlier demo's: give --folder a new one.")
    root.mkdir(parents=True, exist_ok=True)
    try:
        _copy_engine(root)
        _commit_history(root)
    except BaseException:
        for entry in root.iterdir():  # or the next try would refuse the folder
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        raise


def _copy_engine(root: Path) -> None:
    installed, package = Path(__file__).parents[2], root / "src" / PACKAGE
    package.mkdir(parents=True)
    # An install may be read-only, and the copies must not be.
    for file in installed.glob("*.py"):
        shutil.copyfile(file, package / file.name)
    for name in (*_LINKED, "benchmarks"):
        for file in (installed / name).rglob("*"):
            if file.is_file() and file.parent.name != "__pycache__":
                copy = root / file.relative_to(installed)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    for name in _LINKED:
        (package / name).symlink_to(f"../../{name}")
    settings = {"version": 1, **own_settings(), "project": PROJECT, "repo": ".", "benchmark_dir": "benchmarks"}
    (root / "asv.conf.json").write_text(json.dumps(settings, indent=4) + "\n")
    (root / "benchmarks/profiles/default.toml").write_text(_PROFILE)
    with (root / "benchmarks/__init__.py").open("a") as module:
        module.write(_ONE_THREAD)
    (root / "README.md").write_text(_README)
    (root / ".gitignore").write_text(".asv/\n__pycache__/\nlongwatch.db*\n")


def _commit_history(root: Path) -> None:
    git(root, "init", "--template=", "--initial-branch=main")
    git(root, "add", "--all", "--force")
    git(root, "commit", "--message", "Demo: copy Longwatch's engine")
    for number, fault in enumerate(_HISTORY, 2):
        if fault:
            git(root, "tag", fault.tag, commit(root, fault.plant, f"Planted {fault.name}: {fault.summary}"))
        else:
            commit(root, NOTHING, f"Demo: add a harmless comment in commit {number}")
