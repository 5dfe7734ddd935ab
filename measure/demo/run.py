"""Measures the demo's history, has its alerts confirmed and explained, and holds them against what was planted."""

import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from longwatch.measure.confirm.run import confirm_alerts
from longwatch.measure.console import say
from longwatch.measure.demo.plants import git
from longwatch.measure.demo.repository import FAULTS, NUM_COMMITS, PROJECT, Fault
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.run import run
from longwatch.results.alerts import explain_alert, find_regressions
from longwatch.results.alerts.shifts import Alert, State
from longwatch.results.hotspots import Hotspot
from longwatch.results.reports.summaries import AlertSummaries
from longwatch.results.settings import Settings
from longwatch.results.store import Store

# Only a machine that is never quiet comes near it.
_CONFIRMING_BUDGET = "6m"


@dataclass(frozen=True)
class Catch:
    """What Longwatch made of one planted fault. `alert` is at its commit, and was proven side by side."""

    fault: Fault
    commit: str
    alert: Alert | None

    @property
    def culprit(self) -> Hotspot | None:
        """The planted function, if the profile blames it."""
        culprit = self.alert and self.alert.hotspots and self.alert.hotspots.culprit
        return culprit if culprit and culprit.name == self.fault.function else None

    def __str__(self) -> str:
        planted = f"The {self.fault.name} was planted at {self.commit[:8]}, in {self.fault.function}."
        if self.alert is None:
            return f"{planted} Longwatch did not confirm it."
        if self.culprit is None:
            return f"{planted} Longwatch confirmed that commit, but its profile did not name the function."
        # Later plants only add to a file's end, so today's file has the line in the same place.
        line = linecache.getline(os.path.abspath(self.culprit.file), self.culprit.line).strip()
        return f"{planted} Longwatch confirmed that commit, and blamed this line:\n    {self.culprit.place}: {line}"


def run_demo(root: Path) -> tuple[str, bool]:
    """Inside the demo's repository. Returns the report, and whether both faults were confirmed and explained."""
    say(f"The demo works in {root}, a throwaway repository with {NUM_COMMITS} commits of Longwatch's engine.")
    say("A slowdown and a leak were planted in two of them, on purpose. Every figure below is really measured.")
    say("\nStep 1 of 2: measure each commit, as `longwatch run ALL` does.")
    _, has_failed = run(RunOptions(resume=True), "ALL")
    if has_failed:
        return "Some cells failed, for the reasons above. `longwatch doctor` checks the set-up.", False
    say("Step 2 of 2: measure the suspects side by side and profile them, as `longwatch regressions --confirm` does.")
    store, settings = Store.open(project=PROJECT), Settings()

    def misses_any() -> bool:
        return not all(catch.alert for catch in catches(root, find_regressions(store.reopened(), settings).alerts))

    for note in confirm_alerts(store, RunOptions(time_budget=_CONFIRMING_BUDGET), settings, wants_hints=misses_any):
        say(note)
    store = store.reopened()
    found = find_regressions(store, settings)
    caught = catches(root, found.alerts)
    summaries, lines = AlertSummaries(store), []
    for alert in (one for one in found.alerts if one.state.is_open):
        lines += ["", *summaries.of(alert, explain_alert(store, alert)).terminal(alert.state.capitalize())]
    lines += ["", *map(str, caught)]
    if not (is_caught := all(catch.culprit for catch in caught)):
        lines.append("A very busy machine can hide a fault: run the demo again once it is idle.")
    return "\n".join(lines), is_caught


def catches(root: Path, alerts: Sequence[Alert]) -> list[Catch]:
    proven = {
        alert.commit.hash: alert
        for alert in alerts
        if alert.state in (State.CONFIRMED, State.ACCEPTED) and any(shift.is_proven for shift in alert.shifts)
    }
    hashes = [git(root, "rev-parse", fault.tag) for fault in FAULTS]
    return [Catch(fault, one, proven.get(one)) for fault, one in zip(FAULTS, hashes, strict=True)]
