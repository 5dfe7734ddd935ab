"""Keeps a SQLite database on a branch of a git remote, where no cache's expiry can take it.

Only git's plumbing is used, so the working tree, the index and the local branches are never touched.
"""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longwatch.files import replacing
from longwatch.results.alerts.deliveries import stored_deliveries
from longwatch.results.errors import ResultsError
from longwatch.results.exchange.merge import merge
from longwatch.results.history.git import GitError, ask_git, run_git
from longwatch.results.store import list_projects
from longwatch.results.store.backend import LOCK_TIMEOUT_S, explained_errors, open_backend, stored_version
from longwatch.results.store.backup import back_up
from longwatch.results.store.database import Database, open_copy
from longwatch.results.store.sqlite import SqliteFile
from longwatch.results.text import counted

PART_BYTES = 40 << 20  # GitHub warns of a file over 50 MiB, and refuses one over 100
_PART_NAME = re.compile(r"longwatch\.db\.[0-9]{4}")
_MAX_PUSHES = 5
_COUNTS = """
    SELECT (SELECT COUNT(*) FROM measurements), (SELECT COUNT(*) FROM runs), (SELECT COUNT(*) FROM triage),
    (SELECT COUNT(*) FROM runs WHERE status = 'complete'), (SELECT COUNT(*) FROM proofs)
"""


@dataclass(frozen=True)
class DataBranch:
    remote: str
    name: str

    def __post_init__(self) -> None:
        if not shutil.which("git"):
            raise ResultsError("the history is kept with git, which is not installed")
        if ask_git(Path(), "rev-parse", "--git-dir") is None:
            raise ResultsError("the history is kept with git, and this is no repository; run it in a clone")
        if ask_git(Path(), "check-ref-format", self._ref) is None:
            raise ResultsError(f"--branch {self.name!r} cannot be the name of a git branch")

    def pull(self, location: str | None) -> int | None:
        """Merges the branch's database into this one. Returns the count of new measurements; None if there is none."""
        target = open_backend(location)
        is_empty = stored_version(target) is None
        if (head := self._head()) is None:
            return None
        with tempfile.TemporaryDirectory() as folder:
            theirs = self._download(head, Path(folder))
            if is_empty and target.path and not target.path.exists():
                # Page for page, which is quick and lets git store each later version as a small difference.
                back_up(open_backend(theirs.path), os.fspath(target.path))
                return int(_contents(theirs)[0])
            return sum(merged.num_added for merged in merge(theirs, Database(location, create=True)))

    def push(self, database: Database) -> bool:
        """First merges what others have pushed, and never forces. Returns whether the branch changed."""
        if database.path is None:
            raise ResultsError(f"{database} is a server, which keeps the history itself; push is for a SQLite file")
        database.check()
        for attempts_left in reversed(range(_MAX_PUSHES)):
            head = self._head()
            with tempfile.TemporaryDirectory() as folder:
                if head:
                    theirs = self._download(head, Path(folder))
                    merge(theirs, database)
                    if _contents(theirs) == _contents(database):
                        return False
                copy = Path(folder, "ours.db")
                back_up(open_backend(database.path), os.fspath(copy))
                commit = _commit(copy, head, f"Store {counted(_contents(database)[0], 'measurement')}")
            try:
                run_git("push", "--quiet", "--no-verify", "--", self.remote, f"{commit}:{self._ref}")
                return True
            except GitError:
                if not attempts_left or self._head() == head:  # it was not for another's push
                    raise
        raise AssertionError

    @property
    def _ref(self) -> str:
        return f"refs/heads/{self.name}"

    def _head(self) -> str | None:
        """None only if the remote answers that it has no such branch: an outage must not pass for an empty history."""
        lines = run_git("ls-remote", "--", self.remote, self._ref).decode(errors="replace").splitlines()
        return next((line.split()[0] for line in lines if line.split()[1] == self._ref), None)

    def _download(self, head: str, folder: Path) -> Database:
        run_git("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--", self.remote, self._ref)
        names = run_git("ls-tree", "--full-tree", "--name-only", head).decode(errors="replace").splitlines()
        if not names or not all(map(_PART_NAME.fullmatch, names)):
            raise ResultsError(f"the branch {self.name!r} holds other files than a history; name another with --branch")
        path = folder / "history.db"
        with replacing(path) as draft, draft.open("wb") as file:
            for name in names:
                file.write(run_git("cat-file", "blob", f"{head}:{name}"))
        theirs = SqliteFile(path, LOCK_TIMEOUT_S, shown_as=f"the history on the branch {self.name}")
        with explained_errors(theirs):
            theirs.check()
        return open_copy(theirs)


def _contents(database: Database) -> tuple[Any, ...]:
    """Rows are only ever added, so of two databases where one has merged the other, equal counts mean equal rows."""
    num_deliveries = sum(len(stored_deliveries(database, project)) for project in list_projects(database))
    tips = database.query("SELECT name, tip FROM projects ORDER BY name")
    return (*database.query(_COUNTS)[0], num_deliveries, tips)


def _commit(path: Path, parent: str | None, subject: str) -> str:
    entries = []
    with path.open("rb") as file:
        for number, part in enumerate(iter(lambda: file.read(PART_BYTES), b"")):
            blob = run_git("hash-object", "-w", "--stdin", stdin=part).decode().strip()
            entries.append(f"100644 blob {blob}\tlongwatch.db.{number:04}\n")
    tree = run_git("mktree", stdin="".join(entries).encode()).decode().strip()
    parents = ["-p", parent] if parent else []
    identity = ["user.name=Longwatch", "user.email=longwatch@localhost"]
    return run_git("commit-tree", "--no-gpg-sign", "-m", subject, *parents, tree, config=identity).decode().strip()
