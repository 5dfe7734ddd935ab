"""Guards on asv's folders and on the repository."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from longwatch.measure.console import say
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository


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


def commits_in(repository: Repository, range_spec: str) -> list[str]:
    """As asv reads a range, newest first, but with a message in place of its traceback."""
    try:
        hashes = repository.first_parents(*shlex.split(range_spec))
    except ValueError:
        hashes = None
    if hashes is None:
        raise unknown_commit(repository, range_spec)
    if not hashes:
        raise ResultsError(f"The range {range_spec!r} holds no commit: write it as OLD..NEW, which leaves OLD out.")
    return hashes


def unknown_commit(repository: Repository, revision: str) -> ResultsError:
    is_shallow = repository.is_shallow()
    fix = "this clone is shallow, so run `git fetch --unshallow`" if is_shallow else "check the name, or fetch it"
    return ResultsError(f"Unknown commit or range {revision!r}: {fix}.")


def changed_pins(repository: Repository, base: str, head: str) -> list[str]:
    """The packages that both commits require, at different versions."""
    files = ["pyproject.toml", "constraints*.txt", "requirements*.txt"]
    diff = repository.diff(base, head, "--", *files)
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
