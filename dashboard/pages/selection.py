"""How Scaling, Load, Needle and Trade-offs choose a group of series and a commit, and say what that leaves out."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dash import html

from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.view import QueryValue, View
from longwatch.dashboard.widgets import Node, blocks, controls
from longwatch.results.params import is_number, told_apart
from longwatch.results.records import Commit, Point, Series, Status
from longwatch.results.store import Store, list_projects
from longwatch.results.sweeps.groups import Gaps, commits_of, find_gaps
from longwatch.results.text import counted, reason_summary
from longwatch.results.wording import commit_label, param_value, shorten

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Grouping(Generic[Key]):
    """One page's groups. `find` gives the default first, and is told which series the newest commit has.

    `params` has the name in the URL and the label of a key, or of each field of a tuple. `dependents` are the page's
    own parameters that mean nothing in another group.
    """

    noun: str
    params: Mapping[str, str]
    find: Callable[[Store, Container[int]], Mapping[Key, Sequence[Series]]]
    dependents: str
    commits: Callable[[Store, Sequence[Series]], list[Commit]] = commits_of

    def choose(self, snapshot: Snapshot, view: View) -> "Selection[Key] | None":
        groups = snapshot.remember((self.noun, "groups"), lambda: self._measured(snapshot))
        if not (keys := list(groups)):
            return None
        for depth, name in enumerate(self.params):
            # A URL that names the first field leaves out only those that are empty.
            if view.get(name) or view.get(next(iter(self.params))):
                keys = [key for key in keys if str(_fields(key)[depth]) == view.get(name)] or keys
        commit, versus = snapshot.commit(view.get("commit")), snapshot.commit(view.get("versus"))
        commit = commit or newest_of(snapshot.store, self.commits_in(snapshot, keys[0], groups[keys[0]]))
        return Selection(snapshot, self, groups, keys[0], commit, versus)

    def commits_in(self, snapshot: Snapshot, key: Key, series: Sequence[Series]) -> list[Commit]:
        return snapshot.remember((self.noun, "commits", key), lambda: self.commits(snapshot.store, series))

    def elsewhere(self, snapshot: Snapshot, view: View) -> list[Node]:
        """For a project without any group: where such results are."""
        notices = in_other_projects(snapshot, View(view.page), lambda store: bool(self.find(store, ())))
        return [*notices, blocks.notice(words)] if (words := self.not_offered(snapshot, view, 0)) else notices

    def not_offered(self, snapshot: Snapshot, view: View, num_offered: int) -> list[Node]:
        if not (count := len(self._stored(snapshot)) - num_offered):
            return []
        why = f"only ran on uncommitted edits or {'was' if count == 1 else 'were'} always skipped"
        text = f"This page leaves out {counted(count, self.noun)} that {why}: "
        return [text, html.A("see the runs", href=view.link("runs")), ". "]

    def _stored(self, snapshot: Snapshot) -> Mapping[Key, Sequence[Series]]:
        return snapshot.remember((self.noun, "stored"), lambda: self.find(snapshot.store, snapshot.latest))

    def _measured(self, snapshot: Snapshot) -> dict[Key, Sequence[Series]]:
        latest = {one for one, point in snapshot.latest.items() if point.status is not Status.SKIPPED}
        return {
            key: series
            for key, series in self._stored(snapshot).items()
            if any(one.id in latest for one in series) or self.commits_in(snapshot, key, series)
        }


@dataclass(frozen=True)
class Selection(Generic[Key]):
    """`versus` is a second commit to hold the first against."""

    snapshot: Snapshot
    grouping: Grouping[Key]
    groups: Mapping[Key, Sequence[Series]]
    key: Key
    commit: Commit
    versus: Commit | None

    @property
    def series(self) -> Sequence[Series]:
        return self.groups[self.key]

    @property
    def points(self) -> Mapping[int, Point]:
        return self.snapshot.points_at(self.commit.hash)

    @property
    def commits(self) -> list[Commit]:
        """Those that measured the group, oldest first."""
        return self.commits_of(self.key)

    def commits_of(self, key: Key) -> list[Commit]:
        return self.grouping.commits_in(self.snapshot, key, self.groups[key])

    def pin(self, view: View, **own: QueryValue) -> tuple[View, Node]:
        """`own` are the page's other choices."""
        fields = dict(zip(self.grouping.params, _fields(self.key), strict=True))
        project = self.snapshot.store.project
        return controls.pin(view, project=project, **fields, commit=self.commit, versus=self.versus, **own)

    def group_selects(self, labels: Mapping[Key, str] | None = None) -> list[Node]:
        """Each offers what goes with those before it. `labels` are for keys that are no words."""
        selects, own, names = [], _fields(self.key), list(self.grouping.params)
        for depth, (name, label) in enumerate(self.grouping.params.items()):
            values = [one[depth] for one in map(_fields, self.groups) if one[:depth] == own[:depth] and one[depth]]
            values = sorted(values) if all(map(is_number, values)) else values
            words = {str(one): labels[one] if labels else param_value(name, one) for one in values}
            options = told_apart(words, {value: {name: value} for value in words})
            resets = " ".join([*names[depth + 1 :], "commit versus sort q", self.grouping.dependents])
            if options.keys() - {str(own[depth])} or (options and depth < 2):
                grow = 2 if labels else 1
                selects.append(controls.select(name, label, options, str(own[depth]), resets=resets, grow=grow))
        return selects

    def commit_selects(self) -> list[Node]:
        return controls.commit_selects(self.commits, self.commit, self.versus)

    def unmeasured(self, view: View, title: str, advice: str = "") -> Node:
        """In place of the charts, at a commit that has nothing to draw."""
        newest = newest_of(self.snapshot.store, self.commits)
        way_out = blocks.link_button(f"Show the results of {newest.short}", view.changed(commit=newest.short))
        advice = advice or f"This {self.grouping.noun} has no results at {self.commit.short}."
        advice = " ".join([advice, *self._skipped(find_gaps(self.series, self.points))])
        return blocks.empty_state(title, advice, *([way_out] if newest != self.commit else []))

    def notices(self, view: View) -> Iterable[Node]:
        """What other commits have, and this one has not."""
        store, gaps = self.snapshot.store, find_gaps(self.series, self.points)
        position = store.ancestry.position
        here, sentences = position.get(self.commit.hash, len(position)), []

        def link(commit: Commit) -> list[Node]:
            branch = "" if commit.hash in store.line_position else ", on another branch"
            return [html.A(commit_label(commit), href=view.changed(commit=commit.short)), f"{branch}. "]

        if newer := [commit for commit in self.commits if position[commit.hash] > here]:
            sentences += [f"A newer commit has results for this {self.grouping.noun}: ", *link(newest_of(store, newer))]
        if gaps.unmeasured and (others := commits_of(store, gaps.unmeasured)):
            earlier = [commit for commit in others if position[commit.hash] < here]
            share = f"{gaps.num_unmeasured:,} of the {counted(gaps.num_cells, 'cell')}"
            text = f"{self.commit.short} did not measure {share} of this {self.grouping.noun}. "
            sentences += [text, "The nearest commit with any of them is ", *link((earlier or others[:1])[-1])]
        sentences += [*self._skipped(gaps), *self.grouping.not_offered(self.snapshot, view, len(self.groups))]
        return [blocks.notice(sentences)] if sentences else []

    def no_overlay(self) -> Node:
        assert self.versus
        return blocks.notice(f"{self.versus.short} has none of these results; overlay another commit.", "warning")

    def _skipped(self, gaps: Gaps) -> list[str]:
        reasons = shorten("; ".join(dict.fromkeys(map(reason_summary, gaps.skipped))), 300).rstrip(".")
        return [f"{self.commit.short} skipped {counted(len(gaps.skipped), 'cell')}: {reasons}. "] if reasons else []


def newest_of(store: Store, commits: Sequence[Commit]) -> Commit:
    """On the branch that the dashboard follows, if any is."""
    return next((commit for commit in reversed(commits) if commit.hash in store.line_position), commits[-1])


def in_other_projects(snapshot: Snapshot, view: View, has_results: Callable[[Store], bool]) -> list[Node]:
    """A notice that links to the view in each other project that has results for it."""
    database = snapshot.store.database
    others = [name for name in list_projects(database) if name != snapshot.store.project]
    links = [html.A(name, href=view.changed(project=name)) for name in others if has_results(Store(database, name))]
    parts = [part for link in links for part in (", ", link)][1:]
    subject = "Another project has" if len(links) == 1 else "Other projects have"
    return [blocks.notice([f"{subject} results for this page: ", *parts, "."])] if links else []


def _fields(key: Hashable) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)
