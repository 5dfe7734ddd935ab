"""A comparison as a table, Markdown or JSON."""

import json
import math
from collections import Counter
from collections.abc import Hashable, Sequence

from longwatch.results.compare import Comparison, Row
from longwatch.results.compare.estimate import Basis
from longwatch.results.compare.verdict import Verdict
from longwatch.results.reports.data import explanation_fields, series_fields
from longwatch.results.settings import category
from longwatch.results.text import (
    Labels,
    escape_markdown,
    fit_markdown,
    markdown_table,
    one_line,
    plain_table,
    printable,
    reason_summary,
)
from longwatch.results.units import format_ratio, format_value

_HEADER = ("verdict", "what", "benchmark", "parameters", "base", "head", "ratio", "95% interval", "why")
_NOTABLE = (Verdict.FAILED, Verdict.REGRESSED, Verdict.IMPROVED, Verdict.FIXED)
_MAX_NOTABLE_ROWS = 100
_MAX_QUIET_ROWS = 40


def render_comparison(comparison: Comparison, output_format: str = "table", *, show_all: bool = False) -> str:
    if output_format == "json":
        return _json(comparison)
    rows = _one_failure_a_cell(comparison.rows)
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
        notes.append(f"{num_hidden} more rows are not shown; --all lists them.")
    notes += comparison.notes
    title = " → ".join(comparison.sides) + f" at {comparison.head.short}" * bool(comparison.between)
    if output_format == "markdown":
        return _markdown(
            comparison, title, [_cells(row, labels) for row in notable], [_cells(row, labels) for row in quiet], notes
        )
    table = plain_table(_HEADER, [_cells(row, labels) for row in notable + quiet]) if notable or quiet else []
    heading = one_line(f"{title}  {comparison.head.subject}".rstrip())
    remarks = [*map(one_line, notes), *[f"  {printable(comparison.command)}"] * bool(comparison.command)]
    return "\n".join([heading, "", *table, "", *remarks, f"{headline(comparison)}. {_tally(comparison)}"])


def headline(comparison: Comparison) -> str:
    """The outcome in a few words, such as "2 latency regressions, 1 new failure"."""
    regressed = Counter(
        f"{category(row.series)} regression" if row.budget is None else f"broken {category(row.series)} budget"
        for row in comparison.rows
        if row.verdict is Verdict.REGRESSED
    )
    parts = [_counted(count, what) for what, count in regressed.items()]
    if num_failures := sum(row.is_new_failure for row in _one_failure_a_cell(comparison.rows)):
        parts.append(_counted(num_failures, "new failure"))
    if parts:
        return ", ".join(parts)
    if comparison.exit_code == 2:
        return "Cannot judge" if comparison.obstacle else "Nothing to judge"
    num_inconclusive = comparison.counts[Verdict.INCONCLUSIVE]
    return f"No regression found, but {num_inconclusive} inconclusive" if num_inconclusive else "No regression"


def _markdown(
    comparison: Comparison, title: str, notable: list[list[str]], quiet: list[list[str]], notes: list[str]
) -> str:
    lines = [f"### Longwatch: {headline(comparison)}", "", f"{escape_markdown(title)}. {_tally(comparison)}", ""]
    lines += [f"- {escape_markdown(note)}" for note in notes] + [""] * bool(notes)
    if comparison.command:
        lines += [f"      {printable(comparison.command)}", ""]  # So far in, it is a code block of the last note.
    if notable:
        lines += [*markdown_table(_HEADER, notable), ""]
    if quiet:
        summary = f"<details><summary>{_counted(len(quiet), 'other row')}</summary>"
        lines += [summary, "", *markdown_table(_HEADER, quiet), "", "</details>"]
    return fit_markdown(lines).rstrip()


def _cells(row: Row, labels: Labels) -> list[str]:
    series, verdict = row.series, row.verdict.value
    if row.verdict is Verdict.FAILED:
        verdict = "failed" if row.is_new_failure else "still failed"
        return [verdict, "", series.cell.suite, labels.of(series), "", "", "", "", reason_summary(row.note)]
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


def _one_failure_a_cell(rows: Sequence[Row]) -> list[Row]:
    """A cell that crashes fails all its metrics for one reason."""
    kept: dict[Hashable, Row] = {}
    for row in rows:
        series = row.series
        key = (
            (series.cell, series.machine, series.environment, row.note) if row.verdict is Verdict.FAILED else series.id
        )
        kept.setdefault(key, row)
    return list(kept.values())


def _tally(comparison: Comparison) -> str:
    counts = comparison.counts
    return f"Series: {', '.join(f'{counts[verdict]} {verdict}' for verdict in Verdict if counts[verdict]) or 'none'}."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _json(comparison: Comparison) -> str:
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
    summary = {"summary": headline(comparison), "counts": comparison.counts, "notes": comparison.notes}
    ends = {"base": comparison.base.hash, "head": comparison.head.hash}
    between = {"between": {one.name: [one.base, one.head] for one in comparison.between}} if comparison.between else {}
    return json.dumps({**ends, **between, **summary, "command": comparison.command or None, "rows": rows})
