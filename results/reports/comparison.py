"""A comparison as a table, Markdown or JSON."""

import json
import math
from collections import Counter

from longwatch.results.compare import Comparison, Row
from longwatch.results.compare.estimate import Basis
from longwatch.results.compare.verdict import Verdict
from longwatch.results.reports.data import explanation_fields, series_fields
from longwatch.results.reports.headline import Summary
from longwatch.results.reports.summaries import summarise_comparison
from longwatch.results.settings import category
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
from longwatch.results.units import format_ratio, format_value

_HEADER = ("verdict", "what", "benchmark", "parameters", "base", "head", "ratio", "95% interval", "why")
_NOTABLE = (Verdict.FAILED, Verdict.REGRESSED, Verdict.IMPROVED, Verdict.FIXED)
_MAX_NOTABLE_ROWS = 100
_MAX_QUIET_ROWS = 40


def render_comparison(comparison: Comparison, output_format: str = "table", *, show_all: bool = False) -> str:
    summary = summarise_comparison(comparison)
    if output_format == "json":
        return _json(comparison, summary)
    rows = comparison.distinct_rows
    notable = [row for row in rows if row.verdict in _NOTABLE]
    quiet = [row for row in rows if row.verdict not in _NOTABLE]
    if not show_all:
        notable = notable[:_MAX_NOTABLE_ROWS]
        if len(quiet) > _MAX_QUIET_ROWS:
            quiet = [row for row in quiet if row.verdict is not Verdict.UNCHANGED][:_MAX_QUIET_ROWS]
    labels = Labels([row.series for row in notable + quiet])
    notes = []
    if labels.shared:
        notes.append(f"In every row: {labels.shared}.")
    if any(map(_ratio_departs_from_medians, notable + quiet)):
        notes.append(
            "A ratio comes from samples that were taken back to back, which cancels the machine's drift. "
            "So it differs from head ÷ base, the two medians."
        )
    if num_hidden := len(rows) - len(notable) - len(quiet):
        notes.append(f"Not shown: {counted(num_hidden, 'more row')}; --all lists every row.")
    notes += [note for note in comparison.notes if note != comparison.obstacle]
    is_told = summary.gives_every_reason(row.note for row in notable if row.verdict is Verdict.FAILED)
    first, rest = ([_cells(row, labels, is_told) for row in group] for group in (notable, quiet))
    title = " → ".join(comparison.sides) + f" at {comparison.head.short}" * bool(comparison.between)
    tally = f"{title}: {headline(comparison)}. {_tally(comparison)}"
    if output_format == "markdown":
        return _markdown(summary, tally, first, rest, notes)
    table = [*plain_table(_HEADER, first + rest), ""] if first or rest else []
    lines = [*summary.terminal("Verdict"), "", *table, *map(one_line, [*notes, tally])]
    return "\n".join([*lines, *summary.reminder(lines)])


def headline(comparison: Comparison) -> str:
    """The outcome in a few words, such as "2 latency regressions, 1 new failure"."""
    regressed = Counter(
        f"{category(row.series)} regression" if row.budget is None else f"broken {category(row.series)} budget"
        for row in comparison.rows
        if row.verdict is Verdict.REGRESSED
    )
    parts = [counted(count, what) for what, count in regressed.items()]
    if num_failures := sum(row.is_new_failure for row in comparison.distinct_rows):
        parts.append(counted(num_failures, "new failure"))
    if parts:
        return ", ".join(parts)
    if comparison.exit_code == 2:
        return "Cannot judge" if comparison.obstacle else "Nothing to judge"
    num_inconclusive = comparison.counts[Verdict.INCONCLUSIVE]
    return f"No regression found, but {num_inconclusive} inconclusive" if num_inconclusive else "No regression"


def _markdown(summary: Summary, tally: str, notable: list[list[str]], quiet: list[list[str]], notes: list[str]) -> str:
    lines = [*summary.markdown("### Longwatch:"), escape_markdown(tally), ""]
    lines += [f"- {escape_markdown(note)}" for note in notes] + [""] * bool(notes)
    if notable:
        lines += [*markdown_table(_HEADER, notable), ""]
    if quiet:
        start = f"<details><summary>{counted(len(quiet), 'other row')}</summary>"
        lines += [start, "", *markdown_table(_HEADER, quiet), "", "</details>"]
    return fit_markdown(lines).rstrip()


def _cells(row: Row, labels: Labels, is_reason_told: bool) -> list[str]:
    series, verdict = row.series, row.verdict.words
    if row.verdict is Verdict.FAILED:
        verdict = "failed" if row.is_new_failure else "still fails"
        reason = "" if is_reason_told else reason_summary(row.note)
        return [verdict, "", series.cell.suite, labels.of(series), "", "", "", "", reason]
    interval = f"{row.interval[0]:.2f} – {row.interval[1]:.2f}" if row.interval else ""
    return [
        verdict,
        category(series) if row.verdict in _NOTABLE else "",
        series.benchmark,
        labels.of(series),
        format_value(row.base, series.unit),
        format_value(row.head, series.unit),
        format_ratio(row.ratio),
        "exact" if row.basis is Basis.EXACT else interval,
        "; ".join(filter(None, [str(row.explanation or ""), row.note])),
    ]


def _ratio_departs_from_medians(row: Row) -> bool:
    if row.basis is not Basis.PAIRS or not (row.base and row.head and row.ratio):
        return False
    return not math.isclose(row.ratio, row.head / row.base, rel_tol=0.02)


def _tally(comparison: Comparison) -> str:
    counts = comparison.counts
    return f"Series: {', '.join(f'{counts[one]:,} {one.words}' for one in Verdict if counts[one]) or 'none'}."


def _json(comparison: Comparison, summary: Summary) -> str:
    rows = [
        series_fields(row.series)
        | {
            "category": category(row.series),
            "base": row.base,
            "head": row.head,
            "ratio": row.ratio,
            "interval": row.interval,
            "verdict": row.verdict,
            "basis": row.basis,
            "note": row.note,
            "budget": row.budget,
            "new_failure": row.is_new_failure,
            "explanation": explanation_fields(row.explanation),
        }
        for row in comparison.rows
    ]
    counts = {"summary": headline(comparison), "counts": comparison.counts, "notes": comparison.notes}
    ends = {"base": comparison.base.hash, "head": comparison.head.hash}
    between = {"between": {one.name: [one.base, one.head] for one in comparison.between}} if comparison.between else {}
    return json.dumps({**ends, **between, **counts, **summary.fields, "rows": rows})
