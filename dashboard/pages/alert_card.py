"""One alert: the commit, the series that moved, and why."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dash import html

from longwatch.dashboard.figures.sparkline import HEIGHT, WIDTH, sparkline
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, controls
from longwatch.dashboard.widgets.blocks import breakable, commit_link, facts, link_button, tag
from longwatch.dashboard.widgets.hotspots import flame_card
from longwatch.results.alerts.shifts import Alert, Shift, State
from longwatch.results.reports.headline import MAX_SUBJECT_LENGTH
from longwatch.results.reports.proofs import proof_facts
from longwatch.results.reports.regressions import describe_decision
from longwatch.results.reports.summaries import leading_shift, shift_headline, worst_shifts
from longwatch.results.text import counted, reason_summary
from longwatch.results.units import format_change
from longwatch.results.wording import day, joined, metric_title, percent, split_shared

_NUM_ROWS = 3
_NUM_ROWS_UNFOLDED = 40
_MAX_REPEATED_LENGTH = 40


def alert_card(snapshot: Snapshot, view: View | None, alert: Alert, shifts: Sequence[Shift]) -> Node:
    """`shifts` are those of the alert that the reader's filters leave. Without a view, nothing links or acts."""
    distinct = replace(alert, shifts=tuple(shifts)).distinct_shifts
    is_unfolded = view is not None and view.get("unfold") == alert.commit.short
    shown = worst_shifts(distinct, _NUM_ROWS_UNFOLDED if is_unfolded else _NUM_ROWS)
    summary = snapshot.summaries.of(alert, snapshot.explanations(alert), distinct)
    labels = [tag(alert.state), *(tag(category) for category in alert.categories)]
    title = [
        html.Div(labels, className="tags"),
        html.H3(summary.headline),
        html.P(_origin(alert), className="muted small"),
    ]
    top = html.Header(
        [html.Div(title), html.Div(_actions(snapshot, view, alert, shifts), className="actions") if view else None]
    )
    # The card has a button to accept it, so only the first step is needed.
    steps = [controls.command(step, is_live=view is not None) for step in summary.steps[:1]]
    lead = [facts(summary.facts)] * bool(summary.facts) + steps
    captions, shared = _captions(snapshot, shown)
    rows = [_row(snapshot, view, alert, shift, caption) for shift, caption in zip(shown, captions, strict=True)]
    said = [("In these rows", shared)] * bool(shared) + [describe_decision(one) for one in alert.decisions]
    remarks = [html.P([html.B(name), text]) for name, text in said]
    if hidden := _hidden(alert, shifts):
        remarks.append(html.P(f"Your search or filter hides more of this alert: {hidden}.", className="muted"))
    if len(shown) < len(distinct) and (view is None or is_unfolded):
        remarks.append(html.P(f"And {counted(len(distinct) - len(shown), 'more series')}.", className="muted"))
    if view and (is_unfolded or len(shown) < len(distinct)):
        text = "Show fewer" if is_unfolded else f"Show {counted(len(distinct) - len(shown), 'more series')}"
        remarks.append(html.A(text, href=view.changed(unfold=None if is_unfolded else alert.commit.short)))
    hotspots = alert.hotspots if alert.state.is_open else None
    flame = flame_card(f"flame-{alert.commit.hash}", hotspots) if hotspots and hotspots.flame else None
    return html.Article(
        [
            top,
            html.Div(lead, className="lead") if lead else None,
            *rows,
            html.Footer(remarks) if remarks else None,
            flame,
        ],
        className="card alert",
    )


def searchable_texts(snapshot: Snapshot, alert: Alert, shift: Shift) -> list[str]:
    """All that the card can say of this series."""
    series, cause = shift.series, snapshot.explanations(alert).get(shift.series.id)
    texts = [metric_title(series), series.benchmark, snapshot.captions.of(series), str(cause or "")]
    texts += [one.hash for one in (alert.commit, alert.last_good, shift.commit, shift.last_good, shift.fixed_in) if one]
    texts += [alert.commit.subject, shift.state, shift.category, shift.reason, *alert.package_changes]
    texts += [percent(shift.ratio), format_change(shift.before, shift.after, series.unit)] * (shift.after is not None)
    texts += [shift_headline(shift, snapshot.summaries.headlines), shift.caveat, _certainty(alert, shift)]
    texts += [day(alert.commit.date), "last good" if alert.last_good else alert.never_good]
    texts += [one.hash for one in alert.unmeasured]
    texts += map(" ".join, map(describe_decision, shift.decisions))
    texts += map(" ".join, proof_facts(alert) if shift is alert.measured_again else ())
    if shift.proof and shift.proof.hotspots and (culprit := shift.proof.hotspots.culprit):
        texts += [culprit.name, culprit.place]
    return texts


def _captions(snapshot: Snapshot, shifts: Sequence[Shift]) -> tuple[list[str], str]:
    """What is left of each, and what they all share if that is long enough to bury the rest."""
    captions = [snapshot.captions.of(one.series) for one in shifts]
    shared, rests = split_shared(captions)
    return (rests, shared) if len(captions) > 1 and len(shared) > _MAX_REPEATED_LENGTH else (captions, "")


def _hidden(alert: Alert, shifts: Sequence[Shift]) -> str:
    shown = set(map(id, shifts))
    counts = Counter(one.category for one in alert.shifts if id(one) not in shown)
    return ", ".join(f"{kind} ({counted(count, 'series')})" for kind, count in counts.items())


def _origin(alert: Alert) -> Node:
    commit = alert.commit
    parts = [commit_link(commit), f" {commit.subject}" if len(commit.subject) > MAX_SUBJECT_LENGTH else None]
    parts.append(f" · {day(commit.date)}" if commit.date else None)
    if alert.last_good is None:
        return [*parts, f" · {alert.never_good.lower().rstrip('.')}"]
    return [*parts, " · last good ", commit_link(alert.last_good)]


def _actions(snapshot: Snapshot, view: View, alert: Alert, shown: Sequence[Shift]) -> Node:
    actions = []
    if alert.last_good:
        head = alert.shifts[0].drift_end or alert.commit
        href = view.link("compare", base=alert.last_good.short, head=head.short, series=leading_shift(shown).series.id)
        actions.append(link_button("Compare", href))
    for action in ("reopen", "accept") if not alert.state.is_gone else ():
        kinds = [
            _listing(snapshot, kind, shifts) | {"shown": any(one.category == kind for one in shown)}
            for kind, shifts in alert.by_kind.items()
            if any((one.state is State.ACCEPTED) == (action == "reopen") for one in shifts)
        ]
        about = {
            "data-alert": alert.commit.hash,
            "data-project": snapshot.store.project,
            "data-action": action,
            "data-summary": f"{alert.commit.short} {alert.commit.subject}",
            "data-kinds": json.dumps(kinds),
        }
        actions += [html.Button(action.capitalize(), className="button", **about)] if kinds else []
    return actions


def _listing(snapshot: Snapshot, kind: str, shifts: Sequence[Shift]) -> dict[str, object]:
    """For the dialog: all of a kind, also the series that a search hides."""
    worst = max(shifts, key=lambda one: one.size)
    names = dict.fromkeys(map(joined, map(_name, shifts), _captions(snapshot, shifts)[0]))
    size = "" if worst.after is None else f", {'up to ' * (len(shifts) > 1)}{percent(worst.ratio)}"
    return {
        "kind": kind,
        "count": len(shifts),
        "size": 0 if worst.after is None else worst.size,
        "label": f"{kind.capitalize()}: {counted(len(shifts), 'series')}{size}",
        "description": "; ".join(list(names)[:_NUM_ROWS])
        + (f"; and {rest:,} more" if (rest := len(names) - _NUM_ROWS) > 0 else ""),
    }


def _name(shift: Shift) -> str:
    return shift.series.cell.suite if shift.after is None else metric_title(shift.series)


def _row(snapshot: Snapshot, view: View | None, alert: Alert, shift: Shift, caption: str) -> Node:
    series, is_failure = shift.series, shift.after is None
    image = sparkline(snapshot.history(series.id), snapshot.shown_at(series.id, shift.commit).hash, shift.budget)
    change = reason_summary(shift.reason) if is_failure else format_change(shift.before, shift.after, series.unit)
    colour = "size" + " failed" * is_failure if shift.state.is_open else ""
    parts = [
        html.Span([html.B(breakable(_name(shift))), html.Small(caption)], className="what"),
        html.Img(src=image, width=WIDTH, height=HEIGHT, alt=""),
        html.Span([html.Span(change), html.Small(_certainty(alert, shift))], className="change"),
        html.Strong("Failed" if is_failure else percent(shift.ratio), className=colour),
    ]
    if view is None:
        return html.Div(parts, className="shift")
    return html.A(parts, href=view.link("history", series=series.id, point=shift.commit.short), className="shift")


def _certainty(alert: Alert, shift: Shift) -> str:
    parts = [shift.state.value] if shift.state is not alert.state and not shift.fixed_in else []
    parts += shift.past
    if shift.breach:
        parts.append(shift.breach)
    elif shift.proof and (shift.is_proven or shift.proof.refutes):
        parts.append("measured again" if shift.is_proven else "not there when measured again")
    elif shift.caveat:
        parts.append("needs more evidence")
    elif shift.confidence is not None:
        parts.append("over 99% confidence" if shift.confidence > 0.99 else f"{shift.confidence:.0%} confidence")
    elif shift.after is not None:
        parts.append("short history")
    parts += [f"drifts until {shift.drift_end.short}"] if shift.drift_end else []
    parts += [f"fixed in {shift.fixed_in.short}"] if shift.fixed_in else []
    return " · ".join(parts)
