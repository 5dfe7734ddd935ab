"""Whether results still arrive."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from longwatch.results.records import Run, RunStatus
from longwatch.results.store import Store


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
