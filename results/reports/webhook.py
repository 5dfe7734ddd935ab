"""Posts what is news to a webhook, once. The URL is a secret: it is never stored, and no message holds any of it."""

import os
import re
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from email.utils import mktime_tz, parsedate_tz
from hashlib import sha256
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import parse_qs, urlsplit

from longwatch.results.alerts import explain_alert, find_regressions
from longwatch.results.alerts.deliveries import Delivery, record_deliveries, stored_deliveries, undelivered
from longwatch.results.alerts.shifts import Alert, Shift, State
from longwatch.results.errors import ResultsError
from longwatch.results.reports.chat import SERVICES, Payload, alert_lines, commit_link, encode
from longwatch.results.reports.regressions import alert_fields, shift_fields
from longwatch.results.reports.summaries import AlertSummaries
from longwatch.results.settings import Settings
from longwatch.results.store import Store

URL_VARIABLE = "LONGWATCH_WEBHOOK_URL"
SERVICE_VARIABLE = "LONGWATCH_WEBHOOK_SERVICE"
# By the path, which is the same on all of a service's hosts and behind a relay.
_PATHS = {"discord": r"/api(/v\d+)?/webhooks/\d+/[^/]+/?$", "teams": r"/workflows/[^/]+/triggers/[^/]+/paths/invoke"}
_TIMEOUT_S = 20  # other writers wait meanwhile, and give up after 60
_MAX_WAIT_S = 120  # for all alerts together
_MAX_ATTEMPTS = 5
_MAX_ROWS = 50


class DeliveryError(ResultsError):
    """The webhook did not take an alert. `wait_s` is set if it asked for a pause."""

    def __init__(self, message: str, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.wait_s = wait_s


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

    def post(self, message: Payload, message_id: str = "") -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "longwatch"}
        headers["Idempotency-Key"] = message_id or message["id"]
        parts = urlsplit(self.url)
        if _service(self.url) == "discord" and "wait" not in parse_qs(parts.query):
            # Otherwise Discord answers before it has saved the message, and keeps quiet if that fails.
            parts = parts._replace(query=f"{parts.query}&wait=true".lstrip("&"))
        request = urllib.request.Request(parts.geturl(), encode(message), headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()
        except HTTPError as error:
            error.close()
            is_busy = error.code == HTTPStatus.TOO_MANY_REQUESTS
            wait_s = _wait_s(error.headers.get("Retry-After", "").strip()) if is_busy else None
            raise DeliveryError(f"the webhook answered with status {error.code}", wait_s) from None
        except (OSError, HTTPException, ValueError) as error:
            # Only the error's type, since its text can quote the URL.
            cause = error.reason if isinstance(error, URLError) else error
            raise DeliveryError(f"the webhook gave no answer ({type(cause).__name__})") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one without the body, and the alert would pass for delivered."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _wait_s(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", retry_after):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(mktime_tz(date) - time.time(), 0) if date and date[0] < 10_000 else 1


def _service(url: str) -> str:
    if not (name := os.environ.get(SERVICE_VARIABLE, "").strip().lower()):
        return next((name for name, path in _PATHS.items() if re.search(path, url.partition("?")[0])), "slack")
    if name not in SERVICES:
        raise ResultsError(f"{SERVICE_VARIABLE} must be one of {', '.join(SERVICES)}, or unset")
    return name


def due_messages(location: str | None, project: str | None, *, suspected: bool) -> list[Payload]:
    service = _service(os.environ.get(URL_VARIABLE, "").strip())
    outbox = _Outbox(Store.open(location, project), suspected)
    return [outbox.message(alert, service)[0] for alert in outbox.due()]


def send_due(location: str | None, project: str | None, say: Callable[[str], None], *, suspected: bool) -> None:
    """An alert that fails stays due and holds up no other. Its error is raised at the end."""
    # Never a flag, which would show the secret in the list of processes.
    if not (url := os.environ.get(URL_VARIABLE, "").strip()):
        say(f"{URL_VARIABLE} is not set, so no alert is sent.")
        return
    webhook, service = Webhook(url), _service(url)
    outbox = _Outbox(Store.open(location, project), suspected)
    has_sent, errors, waited_s = False, [], 0.0
    again = "The next `longwatch notify` sends what was not delivered"
    for alert in outbox.due():
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                if outbox.send(alert, webhook, service):
                    has_sent = True
                    say(f"Sent the alert at {alert.commit.short}.")
                break
            except DeliveryError as error:
                if error.wait_s is None:
                    errors.append(error)
                    say(f"Could not send the alert at {alert.commit.short}.")
                    break
                if attempt == _MAX_ATTEMPTS or (waited_s := waited_s + error.wait_s) > _MAX_WAIT_S:
                    raise ResultsError(
                        f"{error} and asks to wait {error.wait_s:.0f} s; Longwatch tries {_MAX_ATTEMPTS} times, and "
                        f"waits {_MAX_WAIT_S} s in all. {again}"
                    ) from None
                say(f"The webhook is busy: waiting {error.wait_s:.0f} s.")
                time.sleep(error.wait_s)
    if errors:
        raise ResultsError(f"{errors[0]}; check {URL_VARIABLE}. {again}")
    if not has_sent:
        say("No new alert to send.")


class _Outbox:
    def __init__(self, store: Store, suspected: bool) -> None:
        self._store, self._alerts = store, find_regressions(store, Settings.load()).alerts
        self._states = (State.CONFIRMED, State.SUSPECTED) if suspected else (State.CONFIRMED,)
        self._summaries = AlertSummaries(store)
        self._deliveries = stored_deliveries(store.database, store.project)
        self._news = undelivered(store, self._alerts, self._deliveries)

    def due(self) -> list[Alert]:
        """Oldest first."""
        due = [alert for alert in self._alerts if self._news_in(alert)]
        return sorted(due, key=lambda alert: self._store.commit_position[alert.commit.hash])

    def send(self, alert: Alert, webhook: Webhook, service: str) -> bool:
        store, message = self._store, self.message(alert, service)
        # Under the writers' lock, so that of two runners on one database only one sends it.
        with store.database.transaction() as connection:
            stored = stored_deliveries(store.database, store.project)
            if len(stored) != len(self._deliveries):
                self._deliveries, self._news = stored, undelivered(store, self._alerts, stored)
            if not self._news_in(alert):
                return False
            webhook.post(*message)
            record_deliveries(connection, store.project, [delivery := Delivery.of(store, alert)])
        self._deliveries.append(delivery)
        return True

    def message(self, alert: Alert, service: str) -> tuple[Payload, str]:
        """With its id. The news comes first, and the other fields are those of `regressions --format json`."""
        project, news, explanations = self._store.project, self._news_in(alert), explain_alert(self._store, alert)
        num_sent = sum(one.commit == alert.commit.hash for one in self._deliveries)
        has_grown = num_sent > 0 or any(shift.outgrown for shift in news)
        new = set(map(id, news))
        alert = replace(alert, shifts=tuple(one for one in alert.shifts if one.state is not State.REFUTED))
        shifts = replace(alert, shifts=tuple(sorted(alert.shifts, key=lambda one: id(one) not in new))).distinct_shifts
        name = f"{project} {alert.commit.hash}" + (f" {num_sent}" if num_sent else "")
        fields: Payload = {"id": sha256(name.encode()).hexdigest()[:32], "project": project, "grown": has_grown}
        fields |= alert_fields(alert)
        fields["rows"] = [shift_fields(shift, explanations.get(shift.series.id)) for shift in shifts[:_MAX_ROWS]]
        summary = self._summaries.of(alert, explanations, [one for one in shifts if id(one) in new])
        fields |= summary.fields
        lines = alert_lines(project, summary, shifts, self._summaries.headlines, has_grown)
        return SERVICES[service](lines, commit_link(alert), fields), fields["id"]

    def _news_in(self, alert: Alert) -> Sequence[Shift]:
        return [shift for shift in self._news[alert.commit.hash] if shift.state in self._states]
