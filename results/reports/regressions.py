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
from longwatch.results.reports.headline import Headlines, Summary
from longwatch.results.reports.proofs import proof_fields
from longwatch.results.reports.summaries import AlertSummaries, summarise_alert, worst_shifts
from longwatch.results.text import (
    Labels,
    counted,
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
    regressions: Regressions,
    explainer: Explainer,
    output_format: str = "table",
    *,
    show_all: bool = False,
    summaries: AlertSummaries | None = None,
) -> str:
    """JSON holds every alert. The others show the fixed ones only with `show_all`. Commands need `summaries`."""
    alerts = regressions.alerts
    headlines = (
        summaries.headlines if summaries else Headlines([one.series for alert in alerts for one in alert.shifts])
    )
    shown = list(alerts) if show_all else [alert for alert in alerts if alert.state is not State.FIXED][:_MAX_ALERTS]
    explanations = {alert.commit.hash: explainer(alert) for alert in shown}

    def summary_of(alert: Alert) -> Summary:
        steps = summaries.steps(alert) if summaries else ()
        return summarise_alert(alert, explanations[alert.commit.hash], headlines, steps=steps)

    has_open = bool(alerts) and alerts[0].state.is_open
    verdict = summary_of(alerts[0]) if has_open else Summary(without_alerts(regressions))
    if output_format == "json":
        return _json(regressions, verdict, explanations, headlines)
    notes = _notes(regressions)
    if num_hidden := len(alerts) - len(shown):
        notes.append(f"Not shown: {counted(num_hidden, 'more alert')}, fixed or ranked lower; --all lists every alert.")
    parts = [
        (alert, *_describe(alert, summary_of(alert), explanations[alert.commit.hash], show_all)) for alert in shown
    ]
    if output_format == "markdown":
        lines = [] if has_open else verdict.markdown("### Longwatch:")
        for alert, summary, remarks, rows in parts:
            lines += summary.markdown(f"#### {alert.state.capitalize()}:" if lines else "### Longwatch:")
            lines += [escape_markdown(remark) for remark in remarks] + ["", *markdown_table(_HEADER, rows), ""]
        return fit_markdown(lines + [f"- {escape_markdown(note)}" for note in (*notes, _tally(regressions))])
    lines = [] if has_open else [*verdict.terminal("Verdict"), ""]
    for alert, summary, remarks, rows in parts:
        lines += [*summary.terminal(alert.state.capitalize()), "", *(f"  {one_line(one)}" for one in remarks)]
        lines += [*plain_table(_HEADER, rows, "  "), ""]
    lines += map(one_line, [*notes, _tally(regressions)])
    return "\n".join([*lines, *verdict.reminder(lines)])


def without_alerts(regressions: Regressions) -> str:
    """The verdict where none is open."""
    if regressions.notes:
        return f"No alert is open, but {', and '.join(regressions.blind_spots) or 'not everything could be judged'}"
    if regressions.num_commits < 2:
        return "Nothing can be judged yet"
    extent = f"{counted(regressions.num_series, 'series')} over {counted(regressions.num_commits, 'commit')}"
    return f"No open alerts in {extent}"


def _tally(regressions: Regressions) -> str:
    counts = Counter(alert.state for alert in regressions.alerts)
    found = "Alerts: " + ", ".join(f"{count:,} {state}" for state, count in counts.items()) if counts else "No alerts"
    extent = f"{counted(regressions.num_series, 'series')}, {counted(regressions.num_commits, 'commit')}"
    return f"{found} ({regressions.project}: {extent})"


def _notes(regressions: Regressions) -> list[str]:
    notes = [str(change) for change in regressions.machine_changes]
    if regressions.num_commits < 2:
        notes.append("It takes two measured commits to find a regression.")
    return [*notes, *regressions.line_notes, *regressions.notes]


def _describe(
    alert: Alert, summary: Summary, explanations: Mapping[int, Explanation], show_all: bool
) -> tuple[Summary, list[str], list[list[str]]]:
    """The summary, what else there is to say, and the table's rows."""
    good = f"Last good: {alert.last_good.short}." if alert.last_good else alert.never_good
    remarks = [f"Kinds: {', '.join(alert.categories)}. {good}"]
    if alert.last_measured:
        remarks.append(f"No longer measured since {alert.last_measured.short}, so it fails nothing.")
    remarks += [" ".join(describe_decision(decision)) for decision in alert.decisions]
    distinct = alert.distinct_shifts
    shifts = distinct if show_all else worst_shifts(distinct, _MAX_SHIFTS)
    labels = Labels([shift.series for shift in shifts])
    if labels.shared:
        remarks.append(f"In every row: {labels.shared}.")
    if len(distinct) > len(shifts):
        remarks.append(f"These are {len(shifts)} of its {len(distinct):,} rows; --all lists the rest.")
    is_told = summary.gives_every_reason(shift.reason for shift in shifts if shift.after is None)
    return summary, remarks, [_cells(shift, labels, explanations.get(shift.series.id), is_told) for shift in shifts]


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


def _cells(shift: Shift, labels: Labels, explanation: Explanation | None, is_reason_told: bool) -> list[str]:
    series, is_failure = shift.series, shift.after is None
    remarks = [
        shift.breach or shift.caveat,
        f"measured again: {format_ratio(shift.proof.ratio)}" if shift.proof and shift.proof.ratio else "",
        *shift.past,
        reason_summary(shift.reason) if is_failure and not is_reason_told else str(explanation or ""),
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


def _json(
    regressions: Regressions,
    verdict: Summary,
    explanations: Mapping[str, Mapping[int, Explanation]],
    headlines: Headlines,
) -> str:
    rows = [
        shift_fields(shift, explanations.get(alert.commit.hash, {}).get(shift.series.id))
        for alert in regressions.alerts
        for shift in alert.shifts
    ]
    alerts = [
        alert_fields(alert) | {"headline": summarise_alert(alert, {}, headlines).headline}
        for alert in regressions.alerts
    ]
    about = {"project": regressions.project, "summary": _tally(regressions), "notes": _notes(regressions)}
    return json.dumps({**about, **verdict.fields, "alerts": alerts, "rows": rows})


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
