"""Follows the leads that can be measured here, worst first, and profiles what is proven, while time lasts."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from longwatch.measure.confirm.prover import Prover
from longwatch.measure.console import say
from longwatch.measure.recording import Recorder
from longwatch.measure.runner.budget import Budget, OutOfTime
from longwatch.measure.runner.checkouts.config import config_folder
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.session import open_session
from longwatch.results.alerts import find_regressions
from longwatch.results.alerts.leads import Lead, find_leads
from longwatch.results.alerts.shifts import Alert, State
from longwatch.results.compare.stored import select_series
from longwatch.results.errors import DatabaseError, ResultsError
from longwatch.results.hotspots import refusal
from longwatch.results.settings import Settings
from longwatch.results.store import Store

MAX_CELLS = 3  # that are measured for one pair of commits before their verdicts are looked at


def confirm_alerts(
    store: Store,
    options: RunOptions,
    settings: Settings,
    bench: str | None = None,
    wants_hints: Callable[[], bool] = lambda: True,
) -> list[str]:
    """Returns a note for each open alert that could not be measured. A hint is a lead that no alert shows."""
    budget, chosen = Budget(options.time_budget), select_series(store.series, bench)
    reasons: dict[tuple[int, str, str, bool], str] = {}  # of every lead that was taken up; empty if it was measured
    profiled: set[str] = set()  # the alerts' commits, also where it failed

    def leads(fingerprint: str = "") -> list[Lead]:
        fresh = store.reopened()
        own = [one for one in chosen.values() if one.machine.fingerprint == fingerprint]
        return find_leads(fresh, settings, find_regressions(fresh, settings, bench=bench).alerts, own)

    def profile_proven(prover: Prover) -> None:
        for alert in find_regressions(store.reopened(), settings, bench=bench).alerts:
            if alert.commit.hash not in profiled and _profile(prover, alert, budget):
                profiled.add(alert.commit.hash)

    if config_folder() is None:
        return _notes(leads(), reasons, "this folder has no asv.conf.json, so run the command in the project's clone")
    # The rounds stay out of the history: extra points would move the very steps that are being judged.
    with tempfile.TemporaryDirectory() as folder:
        scratch = replace(options, db=os.path.join(folder, "rounds.db"), project=store.project)
        with open_session(scratch, "confirm") as session:
            recorder = Recorder(options.db, session.recorder.source, session.recorder.machine)
            session.budget, prover = budget, Prover(session, store, recorder, settings)
            fingerprint = recorder.machine.fingerprint
            try:
                while batch := _next_batch(prover, leads(fingerprint), reasons):
                    # A noisy history has hints for any budget, and an alert is sent only once: it cannot wait for them.
                    if batch[0].alert is None:
                        profile_proven(prover)
                        if not wants_hints():
                            break
                    reasons |= dict.fromkeys((lead.question for lead in batch), _settle(prover, batch))
                    budget.require_time()
                profile_proven(prover)
            except OutOfTime:
                say("The time budget is spent. The next `regressions --confirm` goes on from here.")
    return _notes(leads(), reasons, "the time budget was spent")


def _next_batch(prover: Prover, leads: Sequence[Lead], reasons: dict[tuple[int, str, str, bool], str]) -> list[Lead]:
    """Those of one pair of commits. Leads that cannot be measured here get their reason."""
    reasons |= {lead.question: why for lead in leads if lead.question not in reasons and (why := prover.obstacle(lead))}
    if not (left := sorted((lead for lead in leads if lead.question not in reasons), key=prover.overrun_s)):
        return []
    first = left[0]
    same = [lead for lead in left if (*lead.question[1:], lead.is_recheck) == (*first.question[1:], first.is_recheck)]
    cells = list(dict.fromkeys(lead.series.cell for lead in same))[:MAX_CELLS]
    # Several hints can ask one question, and each would store the same proof.
    questions = {lead.question: lead for lead in reversed(same)}
    return [lead for lead in same if lead.series.cell in cells and questions[lead.question] is lead]


def _settle(prover: Prover, batch: Sequence[Lead]) -> str:
    """Why they could not be measured, if they could not."""
    try:
        prover.settle(batch)
    except DatabaseError:
        raise
    except ResultsError as error:  # such as pins that cannot be built: other commits may still be measured
        say(str(error))
        return str(error)
    return ""


def _profile(prover: Prover, alert: Alert, budget: Budget) -> bool:
    """One profile an alert, of the worst series that is proven and can have one here. False if there is none yet."""
    if alert.hotspots:
        return True
    for shift in alert.shifts:
        proof = shift.proof
        if shift.state is not State.CONFIRMED or not (proof and proof.confirms) or proof.is_failure:
            continue
        lead = Lead(shift.series, proof.base, proof.head)
        if refusal(shift.series) or prover.obstacle(lead):
            continue
        budget.require_time()
        try:
            prover.profile(lead, proof)
        except DatabaseError:
            raise
        except ResultsError as error:  # the proof stands without it
            say(str(error))
        return True
    return False


def _notes(leads: Sequence[Lead], reasons: dict[tuple[int, str, str, bool], str], default: str) -> list[str]:
    notes = (
        f"Not measured again for the alert at {lead.alert.short}: {why.rstrip('.')}."
        for lead in leads
        if lead.alert and not lead.is_recheck and (why := reasons.get(lead.question, default))
    )
    return list(dict.fromkeys(notes))
