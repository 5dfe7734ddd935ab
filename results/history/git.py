"""The one place that runs git."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit

_REMOTE = re.compile(r"(?:https?://(?:[^@/]*@)?([^/]+)/|(?:ssh://)?git@([^:/]+)(?::\d+/|[:/]))(.+?)(?:\.git)?/?")


class GitError(ResultsError):
    """A git command failed."""


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def find(cls, folder: str | os.PathLike[str] = ".") -> Self | None:
        """The repository that holds `folder`, if there is one and git is installed."""
        root = ask_git(Path(folder), "rev-parse", "--show-toplevel")
        return cls(Path(root)) if root else None

    def resolve(self, revision: str) -> str | None:
        """The full hash of any git revision."""
        return ask_git(self.root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")

    def head(self) -> str | None:
        """Unlike `resolve`, it reads no object, which a shared clone cannot once its origin has been moved."""
        return ask_git(self.root, "rev-parse", "HEAD")

    def merge_base(self, *hashes: str) -> str | None:
        return ask_git(self.root, "merge-base", "--octopus", "--end-of-options", *hashes)

    def commit(self, revision: str) -> Commit:
        full_hash = self.resolve(revision)
        if full_hash is None:
            raise ResultsError(f"{self.root} has no commit {revision!r}; check the name, or fetch it")
        return self._log([full_hash], "--no-walk")[0]

    def first_parents(self, *revisions: str) -> list[str] | None:
        """The hashes in a range, newest first. None if git does not know the range."""
        listed = ask_git(self.root, "rev-list", "--first-parent", *revisions, "--")
        return None if listed is None else listed.split()

    def current_branch(self) -> str:
        """Empty where HEAD is detached."""
        return ask_git(self.root, "symbolic-ref", "--quiet", "--short", "HEAD") or ""

    def has_edits(self) -> bool:
        """Whether a tracked file differs from HEAD."""
        return bool(ask_git(self.root, "status", "--porcelain", "--untracked-files=no"))

    def is_shallow(self) -> bool:
        return ask_git(self.root, "rev-parse", "--is-shallow-repository") == "true"

    def diff(self, *arguments: str) -> str:
        """The changed lines alone, whatever the user's git settings."""
        return ask_git(self.root, "diff", "--no-color", "--no-ext-diff", "--unified=0", *arguments) or ""

    def commits_spanning(self, hashes: Iterable[str]) -> list[Commit]:
        """Those of `hashes` that the repository has, and every commit between them."""
        asked = "".join(f"{one}\n" for one in hashes if re.fullmatch(r"[0-9a-f]{40,64}", one))
        answers = ask_git(self.root, "cat-file", "--batch-check", stdin=asked) or ""
        known = [line.split()[0] for line in answers.splitlines() if line.split()[1] == "commit"]
        if not known:
            return []
        oldest: str | None = known[0]
        # In slices, to stay within the limit on a command's length.
        for start in range(0, len(known), 500):
            oldest = oldest and self.merge_base(oldest, *known[start : start + 500])
        before = ask_git(self.root, "rev-parse", f"{oldest}^@") if oldest else ""
        return self._log(known + [f"^{parent}" for parent in (before or "").split()])

    def _log(self, revisions: list[str], *options: str) -> list[Commit]:
        arguments = ["rev-list", "--no-commit-header", "--format=%H%x00%ct%x00%P%x00%s", *options, "--stdin"]
        lines = ask_git(self.root, *arguments, stdin="\n".join(revisions) + "\n") or ""
        prefix = commit_url_prefix(ask_git(self.root, "config", "remote.origin.url") or "")
        commits = []
        for line in filter(None, lines.split("\n")):
            full_hash, seconds, parents, subject = line.split("\0", 3)
            date = datetime.fromtimestamp(int(seconds), UTC)
            named = tuple(parents.split()) or self._hidden_parents(full_hash)
            commits.append(Commit(full_hash, date, subject, named, prefix and prefix + full_hash))
        return commits

    def _hidden_parents(self, full_hash: str) -> tuple[str, ...]:
        """A shallow clone shows its oldest commits without parents, but their objects name them."""
        header = (ask_git(self.root, "cat-file", "commit", full_hash) or "").partition("\n\n")[0]
        return tuple(re.findall(r"(?m)^parent (\w+)$", header))


def commit_url_prefix(remote: str) -> str:
    """Where a forge shows a remote's commits. A user name or token in the remote is dropped."""
    match = _REMOTE.fullmatch(remote)
    return f"https://{match[1] or match[2]}/{match[3]}/commit/" if match else ""


def run_git(*arguments: str, folder: Path = Path(), stdin: bytes = b"", config: Iterable[str] = ()) -> bytes:
    """Git's output. `config` has settings such as "user.name=Longwatch"."""
    options = [part for setting in config for part in ("-c", setting)]
    done = subprocess.run(["git", "-C", folder, *options, *arguments], input=stdin, capture_output=True)
    if done.returncode != 0:
        said = re.sub(r"(?<=://)[^/@\s]+@", "", done.stderr.decode(errors="replace"))  # a remote's token
        raise GitError(f"git {arguments[0]} failed: {' '.join(said.split())[:400]}")
    return done.stdout


def ask_git(folder: Path, *arguments: str, stdin: str = "") -> str | None:
    """Git's answer as text. None if it has none, or is not installed."""
    try:
        return run_git(*arguments, folder=folder, stdin=stdin.encode()).decode(errors="replace").rstrip("\n")
    except (GitError, OSError, ValueError):
        return None
