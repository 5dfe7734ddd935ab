"""One project's results as they stood a moment ago, shared by all readers until they change."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from longwatch.dashboard.wording import Captions
from longwatch.results.alerts import Regressions, explain_alert, find_regressions
from longwatch.results.alerts.shifts import Alert
from longwatch.results.compare import Comparison
from longwatch.results.compare.explain import Explanation
from longwatch.results.compare.stored import compare_commits
from longwatch.results.project import folder_project
from longwatch.results.records import CellOutcome, Commit, Run, RunStatus
from longwatch.results.settings import Settings
from longwatch.results.store import Store, list_projects
from longwatch.results.store.database import Database
from longwatch.results.sweeps.needle import NeedleTest, find_tests

T = TypeVar("T")

# Subjects and machine names can change without a new measurement.
_MAX_AGE_S = 300
_NUM_WATCHED_RUNS = 8


@dataclass(frozen=True)
class Health:
    """`last_seen` is the newest run's end or start or, where an imported file had neither, its commit's date."""

    run: Run
    last_seen: datetime | None
    is_stale: bool


class Snapshot:
    """Remembers the costly answers. They come from the very functions that the command line calls."""

    def __init__(self, store: Store, settings: Settings, stale_after: timedelta) -> None:
        self.store = store
        self.settings = settings
        self.stale_after = stale_after
        self.history = lru_cache(maxsize=128)(store.history)
        self.points_at = lru_cache(maxsize=8)(store.snapshot)
        self._answers: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        self._compare = lru_cache(maxsize=8)(lambda base, head: compare_commits(store, base, head, settings))

    @cached_property
    def captions(self) -> Captions:
        return Captions(self.store.series.values())

    @cached_property
    def measured(self) -> list[Commit]:
        """The measured commits of the history's branch, oldest first."""
        return [commit for commit in self.store.line if commit.hash in self.store.run_ids]

    @property
    def regressions(self) -> Regressions:
        return self.remember("regressions", lambda: find_regressions(self.store, self.settings))

    @property
    def needle_tests(self) -> dict[str, NeedleTest]:
        return self.remember("needle tests", lambda: find_tests(self.store))

    def explanations(self, alert: Alert) -> dict[int, Explanation]:
        return self.remember(alert.commit, lambda: explain_alert(self.store, alert))

    def comparison(self, base: Commit, head: Commit) -> Comparison:
        return self._compare(base, head)

    def cell_outcomes(self, run: Run) -> list[CellOutcome]:
        return self.remember(("cells", run.id), lambda: self.store.cell_outcomes(run))

    def stamp(self) -> str:
        """Changes whenever there is something new to show. Ages grow by themselves, so the minute is part of it."""
        states = [run.status.value for run in self.store.runs(limit=_NUM_WATCHED_RUNS)]
        return f"{_version(self.store)} {states} {time.time() // 60}"

    def health(self) -> Health | None:
        runs = self.store.runs(limit=1)
        if not runs:
            return None
        seen = runs[0].finished_at or runs[0].started_at or (self.measured or [runs[0].commit])[-1].date
        is_old = seen is not None and datetime.now(UTC) - seen > self.stale_after
        return Health(runs[0], seen, is_old and runs[0].status is not RunStatus.RUNNING)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Readers who ask at the same moment wait for one answer."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._answers:
                self._answers[key] = compute()
            return self._answers[key]


class Source:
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
        return Database(self._location)

    def projects(self) -> list[str]:
        return list_projects(self.database)

    def snapshot(self, project: str = "") -> Snapshot:
        store = self._store(project)
        version = _version(store)
        with self._lock:
            kept = self._kept.get(store.project)
            if kept is None or kept[0] != version or time.monotonic() - kept[1] > _MAX_AGE_S:
                kept = version, time.monotonic(), Snapshot(store, self._settings, self._stale_after)
                self._kept[store.project] = kept
            return kept[2]

    def _store(self, project: str) -> Store:
        name = project or self._project
        if name is None and len(known := self.projects()) > 1:
            # The page has a menu of projects, so any will do to begin with.
            name = own if (own := folder_project()) in known else known[0]
        return Store(self.database, name)


def _version(store: Store) -> str:
    return f"{sum(store.revisions.values())} {len(store.run_machines)} {len(store.triage())} {store.tip}"
