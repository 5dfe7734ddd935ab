"""Ends the open alerts of series that are no longer measured, and not of those that are measured rarely."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from longwatch.results.alerts.shifts import Shift, State
from longwatch.results.store import Store
from longwatch.results.store.database import id_list

# The measured commits that a series must have missed: in a quarter, usually, and within two weeks.
_FEW, _USUAL, _MANY = 5, 30, 100
_QUARTER_S, _TWO_WEEKS_S = 90 * 86400, 14 * 86400
# It must also have missed this many times the longest of its recent pauses.
_PAUSES, _NUM_RECENT_PAUSES = 3, 20


def with_endings(store: Store, shifts: list[Shift]) -> list[Shift]:
    measured = store.measured + [store.ancestry.commits[one] for one in store.graph.merged]
    measured.sort(key=lambda one: (store.line_position[one.hash], store.commit_position[one.hash]))
    quiet = {shift.series.id for shift in shifts if shift.state.is_open}
    # Most series are at the newest commits, and their histories need no reading.
    for commit in measured[: -_FEW - 1 : -1]:
        if quiet:
            quiet -= {one for one, _ in _executions(store, quiet, store.run_ids[commit.hash])}
    if not quiet:
        return shifts
    place = {run: index for index, commit in enumerate(measured) for run in store.run_ids[commit.hash]}
    runs = defaultdict(list)
    for one, run in _executions(store, quiet):
        if run in place:
            runs[one].append(run)
    sql = "SELECT r.id, COALESCE(r.started_at, c.date) FROM runs r JOIN commits c ON c.id = r.commit_id WHERE r.id IN "
    times = {run: at for run, at in store.database.query(sql + id_list(place)) if at is not None}
    now, last_measured = max(times.values(), default=0), {}
    for one, own in runs.items():
        places = sorted({place[run] for run in own})[-_NUM_RECENT_PAUSES - 1 :]
        pause = max((later - earlier for earlier, later in pairwise(places)), default=1)
        silence_s = min((now - times[run] for run in own if run in times), default=_TWO_WEEKS_S)
        least = _FEW if silence_s >= _QUARTER_S else _USUAL if silence_s >= _TWO_WEEKS_S else _MANY
        if len(measured) - 1 - places[-1] >= max(least, _PAUSES * pause):
            last_measured[one] = measured[places[-1]]
    return [
        replace(shift, state=State.ENDED, last_measured=last_measured[shift.series.id])
        if shift.state.is_open and shift.series.id in last_measured
        else shift
        for shift in shifts
    ]


def _executions(store: Store, series_ids: set[int], run_ids: list[int] | None = None) -> list[tuple[int, int]]:
    """Series and run. A failure counts as measured, and a skip does not."""
    of_runs = "" if run_ids is None else f" AND run_id IN {id_list(run_ids)}"
    return store.database.query(
        f"SELECT series_id, run_id FROM measurements WHERE series_id IN {id_list(series_ids)}{of_runs}"
        " AND (value IS NOT NULL OR status = 'failed')"
    )
