"""Whether results still arrive, and whether they can be judged."""

import socket
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from longwatch.results.alerts.shifts import Shift
from longwatch.results.goals import executed_cell
from longwatch.results.records import Cell, CellOutcome, Commit, Kind, Machine, Run, RunStatus, Status
from longwatch.results.store import Store
from longwatch.results.store.commands import Commands
from longwatch.results.store.database import id_list
from longwatch.results.text import counted, reason_summary
from longwatch.results.wording import shorten

_RECENT_COMMITS = 3


class Health(NamedTuple):
    """`runs` are those of the last command, newest first: it makes one for each commit, and ends with its oldest.

    `last_seen` is the newest run's end or start or, where an imported file had neither, its commit's date.
    `failures` has the cells that failed in each of those runs, by its id, and `is_empty` says that none has a value.
    """

    runs: Sequence[Run]
    last_seen: datetime | None
    is_stale: bool
    failures: dict[int, set[Cell]]
    is_empty: bool

    @property
    def state(self) -> str:
        """Running, failed, incomplete, empty or complete."""
        statuses = {run.status for run in self.runs}
        if RunStatus.RUNNING in statuses:
            return RunStatus.RUNNING
        if self.failures:
            return Status.FAILED
        if RunStatus.INCOMPLETE in statuses:
            return RunStatus.INCOMPLETE
        return "empty" if self.is_empty else RunStatus.COMPLETE

    @property
    def telling_run(self) -> Run:
        """The one that shows why the state is as it is."""
        unfinished = [run for run in self.runs if run.status is not RunStatus.COMPLETE]
        return ([run for run in self.runs[::-1] if run.id in self.failures] or unfinished or self.runs)[0]


class BlindSpot(NamedTuple):
    """`gist` goes on from "No alert is open, but"."""

    gist: str
    why: str

    def __str__(self) -> str:
        return f"{self.gist[:1].upper()}{self.gist[1:]}. {self.why}"


def check_health(store: Store, stale_after: timedelta) -> Health | None:
    if not (runs := store.runs(limit=1)):
        return None
    if batch := runs[0].batch:
        runs = store.runs(
            one for (one,) in store.database.query("SELECT id FROM runs WHERE batch = :batch", batch=batch)
        )
    seen = runs[0].finished_at or runs[0].started_at or (store.measured or [runs[0].commit])[-1].date
    is_old = seen is not None and datetime.now(UTC) - seen > stale_after
    cells = id_list(one.id for one in store.series.values() if one.kind is not Kind.PROBE)
    rows = f"FROM measurements WHERE run_id IN {id_list(run.id for run in runs)} AND series_id IN {cells}"
    failures = defaultdict(set)
    for run_id, series_id in store.database.query(
        f"SELECT run_id, series_id {rows} AND value IS NULL AND status = 'failed'"
    ):
        failures[run_id].add(executed_cell(store.series[series_id]))
    is_empty = not store.database.query(f"SELECT 1 {rows} AND value IS NOT NULL LIMIT 1")
    return Health(runs, seen, is_old and runs[0].status is not RunStatus.RUNNING, dict(failures), is_empty)


def commit_outcomes(store: Store, commit: Commit) -> list[CellOutcome]:
    """Over all the commit's runs, such as its shards. A cell's newest result counts, and the worst of its machines'."""
    cells: dict[Cell, dict[tuple[Machine, str], CellOutcome]] = defaultdict(dict)
    for run in reversed(store.runs(store.run_ids[commit.hash])):
        elsewhere = (CellOutcome(Cell(*cell), None) for cell in run.details.get("elsewhere", ()))
        for one in (*store.cell_outcomes(run), *elsewhere):
            places, place = cells[one.cell], (run.machine, run.environment)
            if place not in places or one.status in (Status.OK, Status.FAILED) or places[place].status is None:
                places[place] = one
    order = [None, Status.SKIPPED, Status.OK, Status.FAILED]
    return [max(places.values(), key=lambda one: order.index(one.status)) for places in cells.values()]


def blind_spots(store: Store, series_ids: Collection[int], shifts: Iterable[Shift]) -> Iterator[BlindSpot]:
    """Why having no alert does not mean that all is well at the newest commit."""
    if not store.measured:
        return
    tip, told = store.measured[-1], {one.series.id for one in shifts if one.after is None and one.state.is_open}
    points = {one: point for one, point in store.snapshot(tip.hash).items() if one in series_ids}
    failing = {
        executed_cell(store.series[one]): point.reason
        for one, point in points.items()
        if point.status is Status.FAILED and one not in told
    }
    if count := len(failing):
        reasons = Counter(failing.values())
        reason = shorten(reason_summary(reasons.most_common(1)[0][0]), 140)
        yield BlindSpot(
            f"{counted(count, 'benchmark')} fail{'s' * (count == 1)} at {tip.short}",
            "A failure raises no alert if it was always there, or was accepted. "
            f"The {'commonest ' * (len(reasons) > 1)}reason: {reason}",
        )
    # The first series usually answers, so hardly any history is read.
    valued = (one for one, point in points.items() if point.quiet_value is not None)
    has_past = any(sum(point.quiet_value is not None for point in store.history(one)) > 1 for one in valued)
    if len(store.measured) > 1 and not has_past:
        why = "No series has a usable value both there and at an earlier commit."
        yield BlindSpot(f"nothing could be judged at {tip.short}", why)


def disturbance_notes(store: Store, series_ids: Iterable[int]) -> Iterator[str]:
    """For each machine whose newest times were disturbed. Otherwise they would silently raise no alert."""
    recent = store.measured[-_RECENT_COMMITS:]
    runs = id_list(run_id for commit in recent for run_id in store.run_ids[commit.hash])
    marked = store.database.query(f"SELECT DISTINCT series_id FROM measurements WHERE disturbed AND run_id IN {runs}")
    newest: dict[Machine, list[bool]] = defaultdict(list)  # for each series, whether all its recent times were
    for one in sorted({one for (one,) in marked}.intersection(series_ids)):
        flags = [point.is_disturbed for point in store.history(one)[-_RECENT_COMMITS:]]
        if flags[-1]:
            newest[store.series[one].machine].append(sum(flags) == _RECENT_COMMITS)
    for machine, lasting in newest.items():
        cause = " It keeps happening: look for other work, a CPU quota or too many threads." if any(lasting) else ""
        yield (
            f"{machine.name} was busy during the newest runs of {len(lasting):,} series, so their times count as "
            f"disturbed and can raise no alert.{cause} {_way_to_judge(store)}"
        )


def _way_to_judge(store: Store) -> str:
    commands, (run,) = Commands.of(store), store.runs(store.run_ids[store.measured[-1].hash], limit=1)
    if not (commands.can_measure() and run.host == socket.gethostname()):
        return "Measure them again there, when it is quiet."
    return f"To judge them, run `{commands.line('regressions', confirm=True, profile=run.profile)}`."
