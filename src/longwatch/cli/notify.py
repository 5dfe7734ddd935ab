"""`longwatch notify`."""

import json
import os
import sys
from typing import Annotated

from typer import Option

from longwatch.cli.options import Db, Project
from longwatch.results.errors import ResultsError


def notify(
    suspected: Annotated[bool, Option("--suspected", help="Send an alert before it is confirmed.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the messages that are due, and send none.")] = False,
    project: Project = None,
    db: Db = None,
) -> None:
    """Post each new alert, once, to the webhook in LONGWATCH_WEBHOOK_URL. Without that variable it does nothing."""
    from longwatch.results.alerts import find_regressions
    from longwatch.results.reports.text import one_line
    from longwatch.results.reports.webhook import URL_VARIABLE, Webhook, deliver, message, unsent
    from longwatch.results.settings import Settings
    from longwatch.results.store import Store

    # Never a flag, which would show the secret in the list of processes.
    url = os.environ.get(URL_VARIABLE, "").strip()
    if not url and not dry_run:
        print(f"{URL_VARIABLE} is not set, so no alert is sent.", file=sys.stderr)
        return
    webhook = None if dry_run else Webhook(url)
    store = Store.open(db, project)
    alerts = find_regressions(store, Settings.load()).alerts
    if webhook is None:
        for alert in unsent(store, alerts, suspected=suspected):
            print(json.dumps(message(store.project, alert)))
        return
    errors = []
    for alert, error in deliver(store, alerts, webhook, suspected=suspected):
        done = (
            f"Could not send the alert at {alert.commit.short}" if error else f"Sent the alert at {alert.commit.short}"
        )
        print(one_line(f"{done}."), file=sys.stderr)
        errors.append(error)
    if not errors:
        print("No new alert to send.", file=sys.stderr)
    if failure := next(filter(None, errors), None):
        raise ResultsError(f"{failure}; check {URL_VARIABLE}. The next `longwatch notify` sends what was not delivered")
