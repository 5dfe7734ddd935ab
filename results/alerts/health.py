"""Whether results still arrive, and whether they can be judged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from longwatch.results.records import Machine, Run, RunStatus
from longwatch.results.store import Store
from longwatch.results.store.database import id_list

_RECENT_COMMITS = 3


class Health(NamedTuple):
    """`last_seen` is the newest run's end or start or, where an imported file had neither, its commit's date."""

    run: Run
    last_seen: datetime | None
    is_stale: bool


def check_health(store: Store, stale_after: timedelta) -> Health | None:
    if not (runs := store.runs(limit=1)):
        return None
    seen = runs[0].finished_at or runs[0].started_at or (store.measured or [runs[0].commit])[-1].date
    is_old = seen is not None and datetime.now(UTC) - seen > stale_after
    return Health(runs[0], seen, is_old and runs[0].status is not RunStatus.RUNNING)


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
            f"The newest times of {len(lasting)} series on {machine.name} were disturbed and can raise no alert.{cause}"
            " `longwatch regressions --confirm` judges them."
        )
