"""Guards on asv's folders and on the repository."""

import json
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from longwatch.measure.console import say
from longwatch.results.errors import ResultsError


@contextmanager
def locked(conf: Any) -> Iterator[None]:
    """Two runs would share one checkout, and store one commit's figures under another."""
    Path(conf.env_dir).mkdir(parents=True, exist_ok=True)
    lock = FileLock(Path(conf.env_dir, "longwatch.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Another run is measuring in this folder: waiting for it to end.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def set_aside_if_damaged(path: Path) -> None:
    """A result file that a kill cut short would fail every later run of its commit."""
    try:
        json.loads(path.read_bytes())
    except FileNotFoundError:
        pass
    except ValueError:
        aside = path.replace(path.with_suffix(".damaged"))
        say(f"Warning: {path} is damaged, and was set aside as {aside.name}.")


def has_edits(root: Path) -> bool:
    return bool(_git(root, "status", "--porcelain", "--untracked-files=no").stdout)


def commits_in(root: Path, range_spec: str) -> list[str]:
    """As asv reads a range, newest first, but with a message in place of its traceback."""
    try:
        done = _git(root, "rev-list", "--first-parent", *shlex.split(range_spec), "--")
    except ValueError:
        raise unknown_commit(root, range_spec) from None
    if done.returncode != 0:
        raise unknown_commit(root, range_spec)
    if not done.stdout.split():
        raise ResultsError(f"The range {range_spec!r} holds no commit: write it as OLD..NEW, which leaves OLD out.")
    return done.stdout.split()


def is_shallow(root: Path) -> bool:
    return _git(root, "rev-parse", "--is-shallow-repository").stdout.strip() == "true"


def unknown_commit(root: Path, revision: str) -> ResultsError:
    fix = "this clone is shallow, so run `git fetch --unshallow`" if is_shallow(root) else "check the name, or fetch it"
    return ResultsError(f"Unknown commit or range {revision!r}: {fix}.")


def changed_pins(root: Path, base: str, head: str) -> list[str]:
    """The packages that both commits require, at different versions."""
    files = ["pyproject.toml", "constraints*.txt", "requirements*.txt"]
    diff = _git(root, "diff", "--no-color", "--no-ext-diff", "--unified=0", base, head, "--", *files).stdout
    pins: dict[str, set[tuple[str, str]]] = {"-": set(), "+": set()}
    for line in diff.splitlines():
        if line[:1] in pins and not line[1:].lstrip().startswith("#"):
            pins[line[0]].update(re.findall(r"([A-Za-z][\w.-]*)(?:\[[\w,-]*\])? ?([=~<>!]=? ?\d[\w.*+,<>=!~]*)", line))
    dropped, added = (
        # pip takes these spellings for one.
        {re.sub(r"[-_.]+", "-", name.lower()) for name, version in side if re.match(r"[=~!]=|[<>]", version)}
        for side in (pins["-"] - pins["+"], pins["+"] - pins["-"])
    )
    return sorted(dropped & added)


def _git(root: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["git", "-C", root, *arguments], capture_output=True, text=True, errors="replace")
