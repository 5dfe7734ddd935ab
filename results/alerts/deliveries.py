"""Remembers which alerts the webhook has had, and recognises one that new data has moved."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from longwatch.results.alerts.shifts import Alert
from longwatch.results.alerts.triage import is_within, position_tolerance
from longwatch.results.encoding import to_json
from longwatch.results.store import Store
from longwatch.results.store.database import Database

if TYPE_CHECKING:
    from sqlalchemy import Connection

_KEY_PREFIX = "notified "


@dataclass(frozen=True)
class Delivery:
    commit: str
    last_good: str
    metric_keys: Sequence[str]
    sent_at: float


def stored_deliveries(database: Database, project: str) -> list[Delivery]:
    sql = "SELECT content FROM cache c JOIN projects p ON p.id = c.project_id WHERE p.name = :name AND c.key LIKE :keys"
    return [Delivery(**json.loads(content)) for (content,) in database.query(sql, name=project, keys=f"{_KEY_PREFIX}%")]


def record_deliveries(connection: "Connection", project: str, deliveries: Iterable[Delivery]) -> None:
    from sqlalchemy import text

    statement = text(
        "INSERT INTO cache (project_id, key, content) SELECT id, :key, :content FROM projects WHERE name = :project"
        " ON CONFLICT (project_id, key) DO NOTHING"
    )
    for one in deliveries:
        connection.execute(
            statement, {"project": project, "key": _KEY_PREFIX + one.commit, "content": to_json(asdict(one))}
        )


def delivered_commits(store: Store, alerts: Sequence[Alert]) -> set[str]:
    """The commits of those alerts that the webhook has had, under that commit or another."""
    order = store.commit_position
    commits = set()
    for delivery in stored_deliveries(store.database, store.project):
        commits.add(delivery.commit)
        if delivery.commit not in order or delivery.last_good not in order:
            continue
        good, bad, keys = order[delivery.last_good], order[delivery.commit], set(delivery.metric_keys)
        related = [
            (order[alert.commit.hash], alert.commit.hash, max(map(position_tolerance, shared)))
            for alert in alerts
            if (shared := [shift for shift in alert.shifts if shift.series.key in keys])
        ]
        # Measuring the commits in a gap moves an alert into it, and more points after it can move it a little.
        inside = {commit for place, commit, _ in related if is_within(place, good, bad)}
        near = [
            (abs(place - bad), commit) for place, commit, tolerance in related if is_within(place, good, bad, tolerance)
        ]
        commits |= inside or {commit for _, commit in sorted(near)[:1]}
    return commits
