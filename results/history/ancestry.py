"""Puts commits in order: by ancestry where parents are known, and by date elsewhere."""

import heapq
from collections.abc import Callable, Sequence

from longwatch.results.records import Commit


class Ancestry:
    """A project's stored commits, which must be given in order of date."""

    def __init__(self, commits: Sequence[Commit]) -> None:
        self.commits = {commit.hash: commit for commit in commits}
        self._parents = {one.hash: [parent for parent in one.parents if parent in self.commits] for one in commits}
        self._children: dict[str, list[str]] = {commit.hash: [] for commit in commits}
        for commit_hash, parents in self._parents.items():
            for parent in parents:
                self._children[parent].append(commit_hash)
        self.ordered = self._sort(commits)
        self.position = {commit.hash: index for index, commit in enumerate(self.ordered)}

    def line(self, tip: str | None) -> list[Commit]:
        """The history that runs through `tip`, oldest first, without the branches that were never merged into it.

        Commits with no known relation to `tip`, such as those of a shallow clone or an import, stay in.
        """
        if tip not in self.commits or all(len(children) < 2 for children in self._children.values()):
            return self.ordered
        newest = max(_reach(tip, self._children.__getitem__), key=self.position.__getitem__)
        related = _reach(tip, lambda one: self._parents[one] + self._children[one])
        elsewhere = related - self.ancestors(newest)
        return [commit for commit in self.ordered if commit.hash not in elsewhere]

    def ancestors(self, commit_hash: str) -> set[str]:
        """The commit itself included."""
        return _reach(commit_hash, self._parents.__getitem__)

    def merge_base(self, first: str, second: str) -> str | None:
        return max(self.ancestors(first) & self.ancestors(second), key=self.position.__getitem__, default=None)

    def _sort(self, commits: Sequence[Commit]) -> list[Commit]:
        rank = {commit.hash: index for index, commit in enumerate(commits)}
        num_waiting = {commit.hash: len(self._parents[commit.hash]) for commit in commits}
        ready = [rank[one] for one, count in num_waiting.items() if count == 0]
        ordered = []
        while ready:
            commit = commits[heapq.heappop(ready)]
            ordered.append(commit)
            for child in self._children[commit.hash]:
                num_waiting[child] -= 1
                if num_waiting[child] == 0:
                    heapq.heappush(ready, rank[child])
        # Only an imported file can claim that a commit is its own ancestor.
        return ordered + [commit for commit in commits if num_waiting[commit.hash] > 0]


def _reach(start: str, neighbours: Callable[[str], list[str]]) -> set[str]:
    pending, seen = [start], {start}
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in seen:
                seen.add(neighbour)
                pending.append(neighbour)
    return seen
