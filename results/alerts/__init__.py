"""Turns the changes in a history into alerts, and keeps people's decisions on them."""

from longwatch.results.alerts.grouping import Regressions, explain_alert, find_regressions

__all__ = ["Regressions", "explain_alert", "find_regressions"]
