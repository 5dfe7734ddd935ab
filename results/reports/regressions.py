"""Alerts as a table, Markdown or JSON."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from longwatch.results.alerts import Regressions
from longwatch.results.alerts.shifts import Alert, Shift, State, ratio_or_none, size_of
from longwatch.results.compare.explain import Explanation
from longwatch.results.records import Commit, Seen, Triage
from longwatch.results.reports.data import explanation_fields, series_fields
from longwatch.results.reports.proofs import proof_fields, proof_lines
from longwatch.results.text import (
    Labels,
    escape_markdown,
    fit_markdown,
    markdown_table,
    one_line,
    plain_table,
    reason_summary,
)
from longwatch.results.units import format_change, format_ratio

Explainer = Callable[[Alert], Mapping[int, Explanation]]

_HEADER = ("state", "what", "benchmark", "parameters", "change", "ratio", "confidence", "why")
_MAX_ALERTS = 20
_MAX_SHIFTS = 10


def render_regressions(
    regressions: Regressions, explainer: Explainer, output_format: str = "table", *, show_all: bool = False
) -> str:
    """JSON holds every alert. The others show the fixed ones only with `show_all`."""
    if output_format == "json":
        return _json(regressions, explainer, show_all)
    shown = [alert for alert in regressions.alerts if show_all or alert.state is not State.FIXED]
    shown = shown if show_all else shown[:_MAX_ALERTS]
    notes = _notes(regressions)
    if num_hidden := len(regressions.alerts) - len(shown):
        notes.append(f"Not shown: {num_hidden} of the alerts; --all lists them.")
    is_markdown = output_format == "markdown"
    lines = [f"### Longwatch: {escape_markdown(_headline(regressions))}", ""] if is_markdown else []
    for alert in shown:
        title, facts, rows = _describe(alert, explainer(alert), show_all)
        if is_markdown:
            lines += [f"#### {escape_markdown(title)}", "", *(f"- {escape_markdown(fact)}" for fact in facts), ""]
            lines += [*markdown_table(_HEADER, rows), ""]
        else:
            lines += [
                one_line(title),
                *(f"  {one_line(fact)}" for fact in facts),
                *plain_table(_HEADER, rows, "  "),
                "",
            ]
    if is_markdown:
        return fit_markdown(lines + [f"- {escape_markdown(note)}" for note in notes]).rstrip()
    return "\n".join([*lines, *map(one_line, notes), one_line(_headline(regressions))])


def _headline(regressions: Regressions) -> str:
    counts = Counter(alert.state for alert in regressions.alerts)
    found = "Alerts: " + ", ".join(f"{count} {state}" for state, count in counts.items()) if counts else "No alerts"
    return f"{found} ({regressions.project}: {regressions.num_series} series, {regressions.num_commits} commits)"


def _notes(regressions: Regressions) -> list[str]:
    notes = [str(change) for change in regressions.machine_changes]
    if regressions.num_commits < 2:
        notes.append("It takes two measured commits to find a regression.")
    return [*notes, *regressions.line_notes, *regressions.notes]


def _describe(
    alert: Alert, explanations: Mapping[int, Explanation], show_all: bool
) -> tuple[str, list[str], list[list[str]]]:
    title = f"{alert.state}: {', '.join(alert.categories)} at {alert.commit.short} {alert.commit.subject}".rstrip()
    facts = [f"Last good: {alert.last_good.short}." if alert.last_good else alert.never_good]
    facts += [*proof_lines(alert), *gap_and_packages(alert)]
    if alert.last_measured:
        facts.append(f"No longer measured since {alert.last_measured.short}, so it fails nothing.")
    facts += [" ".join(describe_decision(decision)) for decision in alert.decisions]
    distinct = alert.distinct_shifts
    shifts = distinct if show_all else distinct[:_MAX_SHIFTS]
    labels = Labels([shift.series for shift in shifts])
    if labels.shared:
        facts.append(f"In every row: {labels.shared}.")
    if len(distinct) > len(shifts):
        facts.append(f"These are the worst {len(shifts)} of {len(distinct)}; --all lists the rest.")
    return title, facts, [_cells(shift, labels, explanations.get(shift.series.id)) for shift in shifts]


def gap_and_packages(alert: Alert) -> list[str]:
    facts = []
    if alert.unmeasured:
        names = ", ".join(commit.short for commit in alert.unmeasured[:8]) + ", …" * (len(alert.unmeasured) > 8)
        # A drift may have begun at a measured commit too.
        which = "" if any(shift.drift_end for shift in alert.shifts) else " unmeasured"
        facts.append(f"The cause may also be in the {len(alert.unmeasured)}{which} between: {names}.")
    if alert.package_changes:
        facts.append(f"Package versions changed: {'; '.join(alert.package_changes)}.")
    return facts


def describe_decision(decision: Triage) -> tuple[str, str]:
    """What was decided, and the rest of the sentence."""
    about = f" for {describe_kinds(decision.sizes)}" if decision.sizes else ""
    note = f" Note: {decision.note}" if decision.note else ""
    return "Accepted" if decision.accepted else "Reopened", f"on {decision.created_at:%Y-%m-%d %H:%M} UTC{about}.{note}"


def describe_kinds(sizes: Iterable[Seen]) -> str:
    """Such as "failure (1 series), latency (2 series, up to 1.15×)"."""
    parts = []
    for kind in _kind_fields(sizes):
        size = "" if kind["ratio"] is None else f", {'up to ' * (kind['num_series'] > 1)}{format_ratio(kind['ratio'])}"
        parts.append(f"{kind['category']} ({kind['num_series']:,} series{size})")
    return ", ".join(parts)


def _kind_fields(sizes: Iterable[Seen]) -> list[dict[str, Any]]:
    kinds: dict[str, dict[str, Any]] = {}
    for seen in sorted(sizes, key=lambda one: -size_of(one.before, one.after)):
        worst = {"category": seen.category, "num_series": 0, "ratio": ratio_or_none(seen.before, seen.after)}
        kinds.setdefault(seen.category, worst)["num_series"] += 1
    return list(kinds.values())


def _cells(shift: Shift, labels: Labels, explanation: Explanation | None) -> list[str]:
    series, is_failure = shift.series, shift.after is None
    remarks = [
        shift.breach or shift.caveat,
        f"measured again: {format_ratio(shift.proof.ratio)}" if shift.proof and shift.proof.ratio else "",
        *shift.past,
        reason_summary(shift.reason) if is_failure else str(explanation or ""),
        f"not measured until {shift.commit.short}" if shift.cause else "",
        f"a slow drift, up to {shift.drift_end.short}" if shift.drift_end else "",
        f"fixed in {shift.fixed_in.short}" if shift.fixed_in else "",
    ]
    return [
        shift.state,
        shift.category,
        series.cell.suite if is_failure else series.benchmark,
        labels.of(series),
        "" if is_failure else format_change(shift.before, shift.after, series.unit),
        "" if is_failure else format_ratio(shift.ratio),
        "" if shift.confidence is None or shift.caveat else f"{shift.confidence:.0%}",
        "; ".join(filter(None, remarks)),
    ]


def _json(regressions: Regressions, explainer: Explainer, show_all: bool) -> str:
    rows = []
    for index, alert in enumerate(regressions.alerts):
        explanations = explainer(alert) if show_all or (alert.state.is_open and index < _MAX_ALERTS) else {}
        rows += [shift_fields(shift, explanations.get(shift.series.id)) for shift in alert.shifts]
    alerts = [alert_fields(alert) for alert in regressions.alerts]
    summary = {"project": regressions.project, "summary": _headline(regressions), "notes": _notes(regressions)}
    return json.dumps({**summary, "alerts": alerts, "rows": rows})


def alert_fields(alert: Alert) -> dict[str, Any]:
    return {
        "commit": alert.commit.hash,
        "subject": alert.commit.subject,
        "url": alert.commit.url,
        "last_good": _hash(alert.last_good),
        "unmeasured": [commit.hash for commit in alert.unmeasured],
        "state": alert.state,
        "categories": alert.categories,
        "num_series": len(alert.shifts),
        "package_changes": alert.package_changes,
        "note": alert.note,
        "proof": proof_fields(alert.measured_again.proof if alert.measured_again else None),
        "last_measured": _hash(alert.last_measured),
        "decisions": [
            {
                "accepted": one.accepted,
                "note": one.note,
                "time": one.created_at.isoformat(),
                "commit": one.commit,
                "kinds": _kind_fields(one.sizes or ()),
            }
            for one in alert.decisions
        ],
    }


def shift_fields(shift: Shift, explanation: Explanation | None = None) -> dict[str, Any]:
    return series_fields(shift.series) | {
        "category": shift.category,
        "commit": shift.commit.hash,
        "last_good": _hash(shift.last_good),
        "before": shift.before,
        "after": shift.after,
        "ratio": shift.ratio,
        "first_ratio": ratio_or_none(shift.before, shift.step_after),
        "state": shift.state,
        "last_measured": _hash(shift.last_measured),
        "confidence": shift.confidence,
        "drift_end": _hash(shift.drift_end),
        "fixed_in": _hash(shift.fixed_in),
        "reason": shift.reason or shift.breach,
        "budget": shift.budget,
        "caveat": shift.caveat,
        "note": shift.note,
        "proof": proof_fields(shift.proof),
        "explanation": explanation_fields(explanation),
    }


def _hash(commit: Commit | None) -> str | None:
    return commit.hash if commit else None
