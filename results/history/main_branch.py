"""Which branch a project's history follows, and where its tip is."""

import os
import re
import time
from dataclasses import dataclass

from longwatch.results.history.git import Repository, ask_git
from longwatch.results.project import configured_branch

_PULL_REQUEST_VARIABLES = ("GITHUB_BASE_REF", "CI_MERGE_REQUEST_IID")
_PULL_REQUEST_REF = re.compile(r"^refs/(remotes/(origin/)?)?(pull|pr|merge-requests)/", re.MULTILINE)


@dataclass(frozen=True)
class MainBranch:
    """`seen_at` is when a clone learnt of this tip, in epoch seconds. Databases of format 0001 did not say."""

    tip: str
    seen_at: float | None = None
    name: str = ""
    past_tips: frozenset[str] = frozenset()


def find_main_branch(repository: Repository, stored: MainBranch | None) -> MainBranch | None:
    """As this clone sees it, whatever is checked out. None if it knows nothing to add to `stored`."""
    checked_out = repository.current_branch()
    remote_default = ask_git(repository.root, "symbolic-ref", "--quiet", "--short", "refs/remotes/origin/HEAD")
    known = stored.name if stored else ""
    names = [configured_branch(repository.root), remote_default, "main", "master", known or checked_out]
    branches = (_branch(repository, name.removeprefix("origin/"), checked_out) for name in names if name)
    found = next(filter(None, branches), None)
    if stored and found and repository.resolve(stored.tip):
        # A clone that has the stored tip is not behind, whatever the clocks say.
        has_moved = found.tip != stored.tip
        return MainBranch(found.tip, max(found.seen_at or 0, (stored.seen_at or 0) + 0.001 * has_moved), found.name)
    if found or not repository.resolve("HEAD") or (stored and (checked_out or _is_pull_request(repository))):
        return found
    # Some CI systems fetch a bare commit, and then only its date tells whether it is the newest.
    head = repository.commit("HEAD")
    return MainBranch(head.hash, head.date.timestamp() if head.date else None, known)


def _branch(repository: Repository, name: str, checked_out: str) -> MainBranch | None:
    """The local branch or origin's, whichever moved last."""
    refs = [f"refs/heads/{name}", f"refs/remotes/origin/{name}"]
    found = [(_moved_at(repository, ref), tip) for ref in refs if (tip := repository.resolve(ref))]
    if not found:
        return None
    is_ahead = name == checked_out and repository.merge_base(found[0][1], found[-1][1]) == found[-1][1]
    moved_at, tip = found[0] if is_ahead else max(found, key=lambda one: one[0])
    return MainBranch(tip, moved_at or time.time(), name)


def _moved_at(repository: Repository, ref: str) -> float:
    """0 without a reflog. The file's time, since those of its entries follow GIT_COMMITTER_DATE."""
    log = repository.root / (ask_git(repository.root, "rev-parse", "--git-path", f"logs/{ref}") or "")
    return log.stat().st_mtime if log.is_file() else 0


def _is_pull_request(repository: Repository) -> bool:
    refs = ask_git(repository.root, "for-each-ref", "--points-at=HEAD", "--format=%(refname)") or ""
    return any(map(os.environ.get, _PULL_REQUEST_VARIABLES)) or bool(_PULL_REQUEST_REF.search(refs))
