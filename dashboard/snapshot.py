"""One project's results as they stood a moment ago, shared by all readers until they change."""

import threading
import time
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from longwatch.dashboard.figures.palette import Palette
from longwatch.results.alerts import Regressions, explain_alert, find_regressions
from longwatch.results.alerts.shifts import Alert
from longwatch.results.compare.between import Configurations
from longwatch.results.compare.explain import Explanation
from longwatch.results.compare.stored import compare_commits
from longwatch.results.errors import ResultsError
from longwatch.results.project import folder_project
from longwatch.results.records import CellOutcome, Commit, Point, Run
from longwatch.results.reports.summaries import AlertSummaries
from longwatch.results.settings import Budget, Settings
from longwatch.results.store import Store, list_projects
from longwatch.results.store.commands import Commands
from longwatch.results.store.database import Database
from longwatch.results.store.revisions import on_current_branch, resolve
from longwatch.results.wording import Captions

T = TypeVar("T")

# Commits' subjects and machine names can change without a new measurement.
_MAX_AGE_S = 300
_NUM_WATCHED_RUNS = 8


class Snapshot:
    """Remembers the costly answers. They come from the very functions that the command line calls."""

    def __init__(self, store: Store, settings: Settings, stale_after: timedelta) -> None:
        self.store = store
        self.settings = settings
        self.stale_after = stale_after
        self.history = lru_cache(maxsize=128)(store.history)
        self.points_at = lru_cache(maxsize=8)(store.snapshot)
        self.comparison = lru_cache(maxsize=8)(lambda base, head: compare_commits(store, base, head, settings))
        configurations = lru_cache(maxsize=4)(lambda commit: Configurations(store, commit))
        self.choices = lru_cache(maxsize=8)(lambda commit: configurations(commit).choices())
        self.comparison_between = lru_cache(maxsize=8)(
            lambda commit, between: configurations(commit).compare([between], settings)
        )
        self._answers: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    @cached_property
    def captions(self) -> Captions:
        return Captions(self.store.series.values())

    @cached_property
    def commands(self) -> Commands:
        return Commands.of(self.store)

    @cached_property
    def summaries(self) -> AlertSummaries:
        return AlertSummaries(self.store, self.commands, self.captions)

    @cached_property
    def palette(self) -> Palette:
        return Palette(self.store.series.values())

    @property
    def latest(self) -> dict[int, Point]:
        """Each series' point at the branch's newest measured commit."""
        return self.points_at(self.store.measured[-1].hash) if self.store.measured else {}

    @property
    def regressions(self) -> Regressions:
        return self.remember("regressions", lambda: find_regressions(self.store, self.settings))

    def commit(self, revision: str) -> Commit | None:
        """The commit that a parameter of the URL names, unless that is empty."""
        return resolve(self.store, revision) if revision else None

    def budget(self, series_id: int) -> Budget:
        return self.settings.rule(self.store.series[series_id]).budget

    def shown_at(self, series_id: int, commit: Commit) -> Commit:
        return self.store.first_holding(self.history(series_id), commit)

    def explanations(self, alert: Alert) -> dict[int, Explanation]:
        return self.remember(alert.commit, lambda: explain_alert(self.store, alert))

    def cell_outcomes(self, run: Run) -> list[CellOutcome]:
        return self.remember(("cells", run.id), lambda: self.store.cell_outcomes(run))

    def stamp(self) -> str:
        """Changes whenever there is something new to show. Ages grow by themselves, so the minute is part of it."""
        states = [run.status.value for run in self.store.runs(limit=_NUM_WATCHED_RUNS)]
        return f"{_version(self.store)} {states} {time.time() // 60}"

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Readers who ask at the same moment wait for one answer."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._answers:
                self._answers[key] = compute()
            return self._answers[key]


class SnapshotCache:
    """Hands out snapshots of a database, which need not exist yet."""

    def __init__(self, location: str | None, project: str | None, settings: Settings, stale_after: timedelta) -> None:
        self._location = location
        self._project = project
        self._settings = settings
        self._stale_after = stale_after
        self._kept: dict[str, tuple[str, float, Snapshot]] = {}
        self._lock = threading.Lock()

    @cached_property
    def database(self) -> Database:
        database = Database(self._location)
        database.check()
        return database

    @property
    def commands(self) -> Commands:
        """For a database that has no results yet."""
        return Commands(self._location, self._project or "")

    def projects(self) -> list[str]:
        return list_projects(self.database)

    def snapshot(self, project: str = "") -> Snapshot:
        store = self._store(project)
        version = _version(store)
        with self._lock:
            kept = self._kept.get(store.project)
            if kept is None or kept[0] != version or time.monotonic() - kept[1] > _MAX_AGE_S:
                kept = version, time.monotonic(), Snapshot(on_current_branch(store), self._settings, self._stale_after)
                self._kept[store.project] = kept
            return kept[2]

    def _store(self, project: str) -> Store:
        name, known = project or self._project, self.projects()
        if project and known and project not in known:
            raise ResultsError(f"there is no project {project!r} here, only {', '.join(known)}")
        if name is None and len(known) > 1 and (name := folder_project()) not in known:
            # The oldest, so that a link which names none shows the same when another arrives.
            [(name,)] = self.database.query("SELECT name FROM projects ORDER BY id LIMIT 1")
        return Store(self.database, name)


def _version(store: Store) -> str:
    [(num_proofs,)] = store.database.query("SELECT COUNT(*) FROM proofs")
    return f"{sum(store.revisions.values())} {len(store.run_machines)} {len(store.triage())} {num_proofs} {store.tip}"
