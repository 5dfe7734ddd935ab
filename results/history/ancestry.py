"""Puts commits in order: by ancestry where parents are known, and by date elsewhere."""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from longwatch.results.records import Commit

# A line leaves the first parents if another has over twice their measured commits, and at least this many more.
_MIN_GAIN = 12


class Ancestry:
    """A project's stored commits, which must be given in order of date."""

    def __init__(self, commits: Sequence[Commit]) -> None:
        self.commits = {commit.hash: commit for commit in commits}
        self.parents = {one.hash: [parent for parent in one.parents if parent in self.commits] for one in commits}
        self._children: dict[str, list[str]] = {commit.hash: [] for commit in commits}
        for commit_hash, parents in self.parents.items():
            for parent in parents:
                self._children[parent].append(commit_hash)
        self.ordered = self._sort(commits)
        self.position = {commit.hash: index for index, commit in enumerate(self.ordered)}

    def line(self, tip: str | None, past_tips: Iterable[str] = (), measured: Iterable[str] = ()) -> list[Commit]:
        """The first parents of `tip`, or else of the newest commit, oldest first.

        Where they are not stored, as after a shallow clone, it goes on at the newest of the `past_tips` before the gap,
        or of the commits that nothing follows, or of the `measured`. Commits with no known relations stay in by date.
        """
        heads = [index for index, commit in enumerate(self.ordered) if not self._children[commit.hash]]
        past, others = (
            sorted(self.position[one] for one in self.commits.keys() & some) for some in (past_tips, measured)
        )
        places = {index for index in heads if not self.ordered[index].parents}
        place = self.position.get(tip or "", len(self.ordered) - 1)
        while place >= 0:
            places.add(place)
            parents = self.ordered[place].parents
            parent = self.position.get(parents[0], place) if parents else place
            for stops in (past, heads, others):
                while stops and stops[-1] >= place:
                    stops.pop()
            place = parent if parent < place else (past or heads or others or [-1])[-1]
        return [self.ordered[place] for place in sorted(places)]

    def ancestors(self, commit_hash: str) -> set[str]:
        """The commit itself included."""
        return _reach(commit_hash, self.parents.__getitem__)

    def newest_descendant(self, commit_hash: str) -> str:
        return max(_reach(commit_hash, self._children.__getitem__), key=self.position.__getitem__)

    def merge_base(self, first: str, second: str) -> str | None:
        return max(self.ancestors(first) & self.ancestors(second), key=self.position.__getitem__, default=None)

    def _sort(self, commits: Sequence[Commit]) -> list[Commit]:
        rank = {commit.hash: index for index, commit in enumerate(commits)}
        num_waiting = {commit.hash: len(self.parents[commit.hash]) for commit in commits}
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


class BranchGraph:
    """The commits that a branch contains: its `line`, and those that were merged into it.

    A set of them is an integer with a bit for each place in the ancestry's order, which makes set operations quick.
    """

    def __init__(self, ancestry: Ancestry, first_parents: list[Commit], measured: Container[str]) -> None:
        self._ordered, self._position, self._measured = ancestry.ordered, ancestry.position, measured
        # Each commit of the line follows the one before it, whether or not git could say so.
        follows = {new.hash: [old.hash] for old, new in pairwise(first_parents)}
        parents = {
            one: [*follows.get(one, ()), *(old for old in known if self._position[old] < self._position[one])]
            for one, known in ancestry.parents.items()
        }
        contained = _reach(first_parents[-1].hash, parents.__getitem__) if first_parents else ()
        self._parents = {one: parents[one] for one in sorted(contained, key=self._position.__getitem__)}
        fullest = [ancestry.commits[one] for one in self._fullest_line()]
        usual, most = (sum(one.hash in measured for one in line) for line in (first_parents, fullest))
        self.leaves_first_parents = most > 2 * usual and most >= usual + _MIN_GAIN
        self.line = fullest if self.leaves_first_parents else first_parents
        # The place of each commit on the line, or of the merge that brought it in.
        self.places: dict[str, int] = {}
        for index, commit in enumerate(self.line):
            new = _reach(commit.hash, lambda one: [old for old in self._parents[one] if old not in self.places])
            self.places |= dict.fromkeys(new, index)
        # The measured commits that are not on the line, in the order of their merges.
        self.merged = [one for one, place in self.places.items() if one in measured and self.line[place].hash != one]

    @property
    def outline(self) -> list[list[str]]:
        """Each measured commit with all that its findings depend on: where it was merged, and how many come before."""
        return [
            [one, self.line[self.places[one]].hash, str(self.ancestors[one].bit_count() if self.merged else "")]
            for one in self._parents
            if one in self._measured
        ]

    @cached_property
    def ancestors(self) -> dict[str, int]:
        """Of each measured commit, itself included."""
        num_children = Counter(parent for parents in self._parents.values() for parent in parents)
        sets: dict[str, int] = {}
        for one, parents in self._parents.items():
            sets[one] = self.bit(one)
            for parent in parents:
                sets[one] |= sets[parent]
                num_children[parent] -= 1
                if not num_children[parent] and parent not in self._measured:
                    del sets[parent]  # or a long history would need the square of its length
        return sets

    def bit(self, commit_hash: str) -> int:
        return 1 << self._position[commit_hash]

    def between(self, good: str, bad: str) -> int:
        """As git's `good..bad`, for two measured commits."""
        return self.ancestors[bad] & ~self.ancestors[good]

    def members(self, bits: int) -> Iterator[Commit]:
        """Oldest first."""
        while bits:
            lowest = bits & -bits
            yield self._ordered[lowest.bit_length() - 1]
            bits ^= lowest

    def _fullest_line(self) -> list[str]:
        """The way back from the tip that passes the most measured commits."""
        counts: dict[str, int] = {}
        for one, parents in self._parents.items():
            counts[one] = (one in self._measured) + max(map(counts.__getitem__, parents), default=0)
        line = list(self._parents)[-1:]
        while line and (parents := self._parents[line[-1]]):
            line.append(max(parents, key=counts.__getitem__))
        return line[::-1]


def _reach(start: str, neighbours: Callable[[str], list[str]]) -> set[str]:
    pending, seen = [start], {start}
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in seen:
                seen.add(neighbour)
                pending.append(neighbour)
    return seen
