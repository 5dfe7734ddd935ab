"""Remembers what the webhook has been told, and finds what is news to it."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

from longwatch.results.alerts.coverage import Coverage, as_seen
from longwatch.results.alerts.shifts import Alert, Shift
from longwatch.results.encoding import to_json
from longwatch.results.records import Seen, Series, Triage
from longwatch.results.store import Store
from longwatch.results.store.database import Database

if TYPE_CHECKING:
    from sqlalchemy import Connection

_KEY_PREFIX = "notified "


@dataclass(frozen=True)
class Delivery:
    """Each of `sizes` is a `Seen` that names its series alike in every database. Format 0001 has none."""

    commit: str
    last_good: str
    metric_keys: Sequence[str]
    sent_at: float
    sizes: Sequence[Sequence[Any]] | None = None

    @classmethod
    def of(cls, store: Store, alert: Alert) -> Self:
        sizes = [(_name(store.series[one]), *rest) for one, *rest in as_seen(alert.shifts)]
        return cls(alert.commit.hash, (alert.last_good or alert.commit).hash, (), time.time(), sizes)


def stored_deliveries(database: Database, project: str) -> list[Delivery]:
    sql = "SELECT content FROM cache c JOIN projects p ON p.id = c.project_id WHERE p.name = :name AND c.key LIKE :keys"
    deliveries = []
    for (content,) in database.query(sql, name=project, keys=f"{_KEY_PREFIX}%"):
        with suppress(ValueError, TypeError):  # A damaged one only has its alert sent again.
            deliveries.append(Delivery(**json.loads(content)))
    return deliveries


def record_deliveries(connection: "Connection", project: str, deliveries: Iterable[Delivery]) -> None:
    from sqlalchemy import text

    statement = text(
        "INSERT INTO cache (project_id, key, content) SELECT id, :key, :content FROM projects WHERE name = :project"
        " ON CONFLICT (project_id, key) DO NOTHING"
    )
    for one in deliveries:
        key = _KEY_PREFIX + one.commit + ("" if one.sizes is None else f" {one.sent_at}")
        connection.execute(statement, {"project": project, "key": key, "content": to_json(asdict(one))})


def undelivered(store: Store, alerts: Sequence[Alert], deliveries: Iterable[Delivery]) -> dict[str, list[Shift]]:
    """For each alert's commit, the shifts that are new, or larger than when they were sent or accepted."""
    pairs = [(alert.commit.hash, shift) for alert in alerts for shift in alert.shifts]
    coverage, told = Coverage(store, [shift for _, shift in pairs]), set()
    ids, of_metric = {_name(one): one.id for one in store.series.values()}, defaultdict(list)
    for one in store.series.values():
        of_metric[one.key].append(one.id)
    for sent in deliveries:
        sizes = None if sent.sizes is None else tuple(Seen(ids.get(name, -1), *rest) for name, *rest in sent.sizes)
        series_ids = frozenset(one for key in sent.metric_keys for one in of_metric[key])
        at = datetime.fromtimestamp(sent.sent_at, UTC)
        for index, match in coverage.matches(
            Triage(sent.commit, sent.last_good, series_ids, True, "", at, sizes)
        ).items():
            shift = pairs[index][1]
            if not match.has_grown and not (shift.outgrown and at < shift.decisions[-1].created_at):
                told.add(index)
    news = defaultdict(list)
    for index, (commit, shift) in enumerate(pairs):
        if index not in told:
            news[commit].append(shift)
    return news


def _name(series: Series) -> str:
    return f"{series.machine.fingerprint} {series.key} {series.environment}"
