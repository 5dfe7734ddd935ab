"""Finds the commit that a user means, with or without the project's repository."""

import math
import re
from contextlib import suppress

from longwatch.results.errors import ResultsError
from longwatch.results.history.ancestry import Ancestry
from longwatch.results.history.git import Repository, ask_git
from longwatch.results.history.main_branch import find_main_branch
from longwatch.results.project import folder_project
from longwatch.results.records import Commit
from longwatch.results.store.reader import Store

WORKING_TREE = "WORKTREE"
_MIN_PREFIX = 4


def split_range(base: str, head: str | None) -> tuple[str, str, bool]:
    """The two revisions of `BASE [HEAD]`, `BASE..HEAD` or `BASE...HEAD`, and whether the merge base is meant."""
    match = re.fullmatch(r"(.*?)(\.\.\.?)(.*)", base)
    if match is None:
        return base, head or "HEAD", False
    if head is not None:
        raise ResultsError(f"{base!r} already names both sides; leave out {head!r}")
    return match[1] or "HEAD", match[3] or "HEAD", match[2] == "..."


def project_repository(store: Store) -> Repository | None:
    """The current folder's repository, if it is this project's."""
    repository = Repository.find()
    if repository is None or folder_project() == store.project:
        return repository
    ends = store.commits[:1] + store.commits[-1:]
    return repository if any(repository.resolve(commit.hash) for commit in ends) else None


def open_branch(location: str | None, project: str | None, branch: str | None) -> Store:
    """A store whose history follows `branch`, which need not be measured itself, or else `on_current_branch`."""
    store = Store.open(location, project)
    return on_current_branch(store) if branch is None else _on_branch(store, branch, project_repository(store))


def on_current_branch(store: Store) -> Store:
    """Follows the checked-out branch where that has results of its own, and otherwise the main branch."""
    main = store.main_branch
    if main and main.seen_at is None:
        return _off_a_side_branch(store, main.tip)
    elsewhere = store.run_ids.keys() - store.line_position.keys()
    repository = project_repository(store) if elsewhere and main and main.name else None
    if not (main and repository and repository.resolve("HEAD")):
        return store
    own = (ask_git(repository.root, "rev-list", "--ignore-missing", "HEAD", f"^{main.tip}", "--") or "").split()
    if repository.current_branch() == main.name:
        # A merge since the last run counts. A clone that still has abandoned commits does not.
        is_ahead = main.past_tips.isdisjoint(own) and repository.merge_base("HEAD", main.tip) == main.tip
        own = own if is_ahead else []
    return store if elsewhere.isdisjoint(own) else _on_branch(store, "HEAD", repository)


def _off_a_side_branch(store: Store, tip: str) -> Store:
    """Format 0001 stored the tip of whatever was checked out. The next run mends that, and until then git does."""
    repository = project_repository(store)
    main = find_main_branch(repository, None) if repository and repository.resolve(tip) else None
    if repository and main and main.name == repository.current_branch() and repository.merge_base(main.tip, tip) != tip:
        with suppress(ResultsError):  # It may have no results at all.
            return _on_branch(store, main.tip, repository)
    return store


def _on_branch(store: Store, branch: str, repository: Repository | None) -> Store:
    tip = resolve(store, branch, repository)
    # Git may know commits that the database does not. They count for this reading alone.
    from_git = repository.commits_spanning([*store.run_ids, tip.hash])[::-1] if repository else []
    known = store.ancestry.commits | {one.hash: one for one in from_git}
    store = Store(store.database, store.project, tip.hash)
    store.ancestry = Ancestry(sorted(known.values(), key=lambda one: one.date.timestamp() if one.date else math.inf))
    if tip.hash not in known or store.run_ids.keys().isdisjoint(store.line_position):
        raise ResultsError(f"no results for {branch} or its ancestors; measure some, or give --branch another")
    return store


def line_notes(store: Store) -> list[str]:
    """What the line leaves out of the measured commits."""
    graph, main, notes = store.graph, store.main_branch, []
    if main and main.name and store.tip and store.tip != main.tip:
        notes.append(f"This is the history of {Commit(store.tip).short}, not of the stored {main.name}.")
    if graph.leaves_first_parents:
        notes.append("Most measured commits are on merged branches, so the history runs through those.")
    if count := len(graph.merged):
        notes.append(f"On merged branches, so judged against their own ancestors: {count} of the measured commits.")
    if count := len(store.commits) - len(store.measured) - len(graph.merged):
        remedy = "see `longwatch regressions --branch`"
        notes.append(f"Left out, because they are on other branches: {count} of the measured commits; {remedy}.")
    return notes


def resolve_pair(
    store: Store, base: str, head: str | None = None, repository: Repository | None = None
) -> tuple[Commit, Commit]:
    base, head, wants_merge_base = split_range(base, head)
    first, second = resolve(store, base, repository), resolve(store, head, repository)
    if not wants_merge_base:
        return first, second
    other = resolve(store, "HEAD", repository) if second.hash == WORKING_TREE else second
    fork = repository.merge_base(first.hash, other.hash) if repository else None
    if fork is None and {first.hash, other.hash} <= store.ancestry.commits.keys():
        fork = store.ancestry.merge_base(first.hash, other.hash)
    if fork is None:
        raise ResultsError(
            f"no merge base of {base} and {head} is known; run this in the repository, with its whole history "
            "(git fetch --unshallow), or name both commits"
        )
    return resolve(store, fork, repository), second


def resolve(store: Store, revision: str, repository: Repository | None = None) -> Commit:
    """A stored label, any git revision, or a hash prefix. The commit may have no results.

    Without a repository, HEAD is the newest measured commit, and `~N` counts measured commits.
    """
    known = store.ancestry.commits
    if revision in known:
        return known[revision]
    if revision == WORKING_TREE:
        return Commit(WORKING_TREE, subject="the newest working-tree run")
    full_hash = repository.resolve(revision) if repository else None
    if full_hash in known:
        return known[full_hash]
    wanted = full_hash or revision.lower()
    is_hash = re.fullmatch(r"[0-9a-f]+", wanted)
    # A file may have given a shorter hash than the user does, or a longer one.
    matches = [
        commit
        for commit in known.values()
        if (len(wanted) >= _MIN_PREFIX and commit.hash.lower().startswith(wanted))
        or (is_hash and len(commit.hash) >= 7 and wanted.startswith(commit.hash))
    ]
    matches = [commit for commit in matches if commit.hash in store.run_ids] or matches
    if len(matches) > 1:
        examples = ", ".join(commit.hash for commit in matches[:3])
        raise ResultsError(f"{revision!r} fits {len(matches)} commits, such as {examples}; give more of the hash")
    if matches:
        return matches[0]
    if repository and full_hash:
        return repository.commit(full_hash)
    if repository is None and (commit := _counted_back(store, revision)):
        return commit
    newest = ", ".join(commit.short for commit in store.commits[-3:]) or "none"
    raise ResultsError(f"unknown commit {revision!r} in project {store.project}; the newest measured are: {newest}")


def _counted_back(store: Store, revision: str) -> Commit | None:
    measured = store.measured
    match = re.fullmatch(r"([^~^]+)((?:~\d{0,9}|\^)*)", revision)
    if not match or not measured or (match[1] != "HEAD" and not match[2]):
        return None
    start = measured[-1] if match[1] == "HEAD" else resolve(store, match[1])
    steps = sum(int(count or 1) for count in re.findall(r"[~^](\d*)", match[2]))
    index = measured.index(start) - steps if start in measured else -1
    return measured[index] if index >= 0 else None
