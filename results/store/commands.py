"""Builds the commands that a user is given to copy. Each works in the folder from which Longwatch was started."""

import os
import re
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from longwatch.results.history.git import Repository
from longwatch.results.project import folder_project, folders_upwards
from longwatch.results.records import Commit, Run, Series
from longwatch.results.settings import UNJUDGED_KINDS
from longwatch.results.store.location import DEFAULT_LOCATION, chosen_location, sqlite_path, without_password
from longwatch.results.store.reader import Store, list_projects
from longwatch.results.text import printable
from longwatch.results.units import format_metric

RUNNER_SOURCES = {"asv", "compare", "bisect", "confirm"}
# The verbs that take each flag. Those that write need a project's name even where the database has just one.
_TAKE_PROJECT = ("compare", "bisect", "regressions", "accept", "import", "load")
_TAKE_THRESHOLD = ("compare", "bisect", "regressions")
_TAKE_BRANCH = ("regressions", "accept")


class Step(NamedTuple):
    """A command, and the words that introduce it, such as "To find the commit"."""

    purpose: str
    command: str


class Commands:
    """For one database, and one project in it. `threshold` and `branch` are those that the user gave."""

    def __init__(
        self, location: str | None, project: str = "", *, threshold: float | None = None, branch: str | None = None
    ) -> None:
        self._location, self._project = chosen_location(location), project
        self._threshold, self._branch = threshold, branch
        self._is_only_project = False
        self._known_commits: dict[str, bool] = {}

    @classmethod
    def of(cls, store: Store, *, threshold: float | None = None, branch: str | None = None) -> Self:
        commands = cls(store.database.location, store.project, threshold=threshold, branch=branch)
        commands._is_only_project = len(list_projects(store.database)) == 1
        return commands

    def line(self, verb: str, *arguments: str, **flags: object) -> str:
        """A flag that is True stands alone, and one that is None or empty is left out."""
        measures = verb in ("run", "bisect", "explain") or bool(flags.get("run") or flags.get("confirm"))
        folder = self._suite_folder if measures and self._suite_folder != Path.cwd() else None
        is_implied = self._is_only_project and verb not in ("import", "load") and not measures
        is_implied = is_implied or self._folder_project == self._project
        carried = {
            "threshold": self._threshold if verb in _TAKE_THRESHOLD else None,
            "branch": self._branch if verb in _TAKE_BRANCH else None,
            "project": self._project if verb in _TAKE_PROJECT and not is_implied else None,
            "db": self._db(folder or Path.cwd()),
        }
        if flags.get("profile") == "default" and os.environ.get("LONGWATCH_PROFILE", "") in ("", "default"):
            del flags["profile"]
        options = []
        for name, value in (flags | {name: one for name, one in carried.items() if name not in flags}).items():
            options += [] if value in (None, "") else [f"--{name}"] + [str(value)] * (value is not True)
        # An imported file may call a commit anything.
        is_like_flag = any(one.startswith("-") for one in arguments)
        words = [*options, "--", *arguments] if is_like_flag else [*arguments, *options]
        start = f"cd {shlex.quote(str(folder))} && " if folder else ""
        return printable(start + shlex.join(["longwatch", verb, *words]))

    def step(self, purpose: str, verb: str, *arguments: str, **flags: object) -> Step:
        return Step(purpose + self.password_hint, self.line(verb, *arguments, **flags))

    @property
    def password_hint(self) -> str:
        """Goes on from a step's purpose."""
        is_left_out = sqlite_path(self._location) is None and self._db(Path.cwd()) not in ("", self._location)
        return ", with the database's password in PGPASSWORD" if is_left_out else ""

    def can_measure(self, commits: Sequence[Commit] = ()) -> bool:
        """Whether this is a clone of the project with its benchmarks. A shallow one stands for its readers' clones."""
        if self.repository is None:
            return False
        for one in (commit.hash for commit in commits if commit.hash not in self._known_commits):
            self._known_commits[one] = self.repository.resolve(one) is not None
        return all(self._known_commits[one.hash] for one in commits) or self.is_shallow

    @cached_property
    def repository(self) -> Repository | None:
        return Repository.find() if self._suite_folder and self._folder_project == self._project else None

    @cached_property
    def is_shallow(self) -> bool:
        return self.repository is not None and self.repository.is_shallow()

    @cached_property
    def _folder_project(self) -> str | None:
        return folder_project()

    @cached_property
    def _suite_folder(self) -> Path | None:
        return next((folder for folder in folders_upwards() if any(folder.glob("asv.conf.json*"))), None)

    def _db(self, folder: Path) -> str:
        """A report may be posted, so it holds no password, and no URL that the environment gives anyway."""
        path, variable = sqlite_path(self._location), os.environ.get("LONGWATCH_DB")
        if path is None:
            return "" if self._location == variable else without_password(self._location)
        # The variable may have been set for this one command alone.
        is_default = path == folder / DEFAULT_LOCATION and (not variable or variable == self._location)
        return "" if is_default else str(path)


def own_runs(store: Store, commit: Commit, series: Sequence[Series]) -> list[Run]:
    """The runs in which Longwatch's runner measured these series, newest first. Imported asv results have no batch."""
    run_ids = (
        store.run_ids.get(commit.hash, ()) if commit.hash in store.ancestry.commits else store.working_tree_run_ids
    )
    held = {one.run_id for one in store.observations(run_ids=run_ids, series_ids=[one.id for one in series])}
    return [run for run in store.runs(held) if run.source in RUNNER_SOURCES and (run.batch or run.profile)]


def bench_pattern(series: Series, others: Sequence[Series], *, names_params: bool) -> str:
    """A short --bench that tells a series from the `others`. asv knows an ordinary benchmark's parameters unnamed."""

    def left(pattern: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if re.search(pattern, name)]

    pattern = _plain(series.benchmark)
    if left(pattern, list({one.benchmark for one in others if one.kind not in UNJUDGED_KINDS} - {series.benchmark})):
        pattern = f"^{pattern}" + ("[(]" if series.params else "$")
    rivals = [format_metric(one) for one in others if one.benchmark == series.benchmark and one.params != series.params]
    for name, value in series.params.items() if names_params else ():
        part = _plain(f"{name}={value}")
        longer = min((f"{pattern}.*{part}{end}" for end in ("", "[,)]")), key=lambda one: len(left(one, rivals)))
        if len(fewer := left(longer, rivals)) < len(rivals):
            pattern, rivals = longer, fewer
    return pattern


def _plain(text: str) -> str:
    """A dot matches any sign, and needs no escape in a pattern, a shell, Markdown or a chat."""
    return re.sub(r"[^\w=/ -]", ".", text)
