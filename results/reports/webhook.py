"""Posts each new alert to a webhook, once. The URL is a secret: it is never stored, and no message holds any of it."""

import html
import json
import os
import re
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from longwatch.results.alerts import find_regressions
from longwatch.results.alerts.deliveries import Delivery, delivered_commits, record_deliveries
from longwatch.results.alerts.shifts import Alert, Shift, State
from longwatch.results.errors import ResultsError
from longwatch.results.reports.regressions import alert_fields, shift_fields
from longwatch.results.reports.text import one_line, reason_summary
from longwatch.results.settings import Settings
from longwatch.results.store import Store
from longwatch.results.units import format_change, format_metric, format_ratio

URL_VARIABLE = "LONGWATCH_WEBHOOK_URL"
_TIMEOUT_S = 20  # other writers wait meanwhile, and give up after 60
_MAX_LINES = 5
_MAX_ROWS = 50


class DeliveryError(ResultsError):
    """The webhook did not take an alert."""


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            is_sound = False
        if not is_sound or not re.fullmatch(r"[!-~]+", self.url):
            raise ResultsError(f"{URL_VARIABLE} must be an http:// or https:// URL, with no space and no user name")

    def post(self, message: dict[str, Any]) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "longwatch", "Idempotency-Key": message["id"]}
        request = urllib.request.Request(self.url, json.dumps(message).encode(), headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()
        except HTTPError as error:
            error.close()
            raise DeliveryError(f"the webhook answered with status {error.code}") from None
        except (OSError, HTTPException, ValueError) as error:
            # Only the error's type, since its text can quote the URL.
            cause = error.reason if isinstance(error, URLError) else error
            raise DeliveryError(f"the webhook gave no answer ({type(cause).__name__})") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one without the body, and the alert would pass for delivered."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def due_messages(location: str | None, project: str | None, *, suspected: bool) -> list[dict[str, Any]]:
    store = Store.open(location, project)
    alerts = find_regressions(store, Settings.load()).alerts
    return [message(store.project, alert) for alert in _due(store, alerts, suspected=suspected)]


def send_due(location: str | None, project: str | None, say: Callable[[str], None], *, suspected: bool) -> None:
    """An alert that fails stays due and holds up no other. Its error is raised at the end."""
    # Never a flag, which would show the secret in the list of processes.
    if not (url := os.environ.get(URL_VARIABLE, "").strip()):
        say(f"{URL_VARIABLE} is not set, so no alert is sent.")
        return
    webhook, store = Webhook(url), Store.open(location, project)
    alerts = find_regressions(store, Settings.load()).alerts
    has_sent, errors = False, []
    for alert in _due(store, alerts, suspected=suspected):
        try:
            # Under the writers' lock, so that of two runners on one database only one sends it.
            with store.database.transaction() as connection:
                if alert.commit.hash in delivered_commits(store, alerts):
                    continue
                webhook.post(message(store.project, alert))
                keys = sorted({shift.series.key for shift in alert.shifts})
                delivery = Delivery(alert.commit.hash, (alert.last_good or alert.commit).hash, keys, time.time())
                record_deliveries(connection, store.project, [delivery])
        except DeliveryError as error:
            errors.append(error)
            say(f"Could not send the alert at {alert.commit.short}.")
        else:
            has_sent = True
            say(f"Sent the alert at {alert.commit.short}.")
    if errors:
        raise ResultsError(
            f"{errors[0]}; check {URL_VARIABLE}. The next `longwatch notify` sends what was not delivered"
        )
    if not has_sent:
        say("No new alert to send.")


def _due(store: Store, alerts: Sequence[Alert], *, suspected: bool) -> list[Alert]:
    """Oldest first."""
    delivered = delivered_commits(store, alerts)
    states = (State.CONFIRMED, State.SUSPECTED) if suspected else (State.CONFIRMED,)
    due = [alert for alert in alerts if alert.state in states and alert.commit.hash not in delivered]
    return sorted(due, key=lambda alert: store.line_position[alert.commit.hash])


def message(project: str, alert: Alert) -> dict[str, Any]:
    """Slack and its like show `text`. The other fields are those of `regressions --format json`."""
    shifts = alert.distinct_shifts
    lines = [
        f"{project}: {alert.state} regression in {', '.join(alert.categories)}"
        f" at {alert.commit.short} {alert.commit.subject}".rstrip(),
        *(f"• {format_metric(shift.series)}: {_change(shift)}" for shift in shifts[:_MAX_LINES]),
        *[f"and {len(shifts) - _MAX_LINES} more"] * (len(shifts) > _MAX_LINES),
    ]
    # A commit's subject must not become a link, or call a whole channel.
    text = "\n".join(html.escape(one_line(line), quote=False).replace("@", "@\u200b") for line in lines)
    return {
        "id": sha256(f"{project} {alert.commit.hash}".encode()).hexdigest()[:32],
        "text": f"{text}\n{html.escape(one_line(alert.commit.url))}".rstrip(),
        "project": project,
        **alert_fields(alert),
        "rows": [shift_fields(shift) for shift in shifts[:_MAX_ROWS]],
    }


def _change(shift: Shift) -> str:
    if shift.after is None:
        return f"fails: {reason_summary(shift.reason)}"
    return (
        shift.breach or f"{format_change(shift.before, shift.after, shift.series.unit)} ({format_ratio(shift.ratio)})"
    )
