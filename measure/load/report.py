"""Prints the cells of a load run as a table, Markdown or JSON."""

import json
from collections.abc import Sequence
from typing import Any

from longwatch.cli.options import ReportFormat
from longwatch.measure.load.answer import Outcome
from longwatch.measure.load.figures import CellResult, Figure, Repeat
from longwatch.results.reports.text import escape_markdown, fit_markdown, markdown_table, one_line, plain_table
from longwatch.results.units import format_params, format_value

_LATENCY_TITLES = {
    "time_to_first_token": "first token",
    "inter_token_time": "between tokens",
    "time_per_output_token": "per output token",
    "end_to_end_time": "end to end",
}
_HEADER = ("tokens", "traffic", *_LATENCY_TITLES.values(), "requests/s", "output tokens/s", "memory", "whole", "result")
_CELL_PARAMS = ("context_length", "concurrency", "request_rate")


def render_load(results: Sequence[CellResult], output_format: ReportFormat) -> str:
    if output_format is ReportFormat.JSON:
        return json.dumps({"cells": [_cell_data(result) for result in results]}, indent=2)
    settings = {name: value for result in results for name, value in result.params.items() if name not in _CELL_PARAMS}
    heading, rows = f"Times are p50 / p99 ({format_params(settings)})", [_row(result) for result in results]
    notes = [
        f"failed at {result.cell.context_length:,} tokens, {result.cell.traffic}: {result.failure}"
        for result in results
        if result.failure
    ]
    if any(result.failure and result.outcomes[Outcome.OK] for result in results):
        notes.append("A failed cell shows only its whole answers, which flatters it. Such figures are never compared.")
    if output_format is ReportFormat.MARKDOWN:
        remarks = [f"- {escape_markdown(note)}" for note in notes]
        return fit_markdown([escape_markdown(heading), "", *markdown_table(_HEADER, rows), "", *remarks])
    return "\n".join([one_line(heading), *plain_table(_HEADER, rows), *map(one_line, notes)])


def _row(result: CellResult) -> list[str]:
    figures = {figure.name: figure for figure in result.figures}
    return [
        f"{result.cell.context_length:,}",
        result.cell.traffic,
        *(f"{_shown(figures[name + '_p50'])} / {_shown(figures[name + '_p99'])}" for name in _LATENCY_TITLES),
        *(_shown(figures[name]._replace(unit="")) for name in ("request_throughput", "output_throughput")),
        _shown(figures["peak_memory"]) if "peak_memory" in figures else "",
        f"{result.outcomes[Outcome.OK]}/{len(result.answers)}",
        "FAILED" if result.failure else "ok",
    ]


def _shown(figure: Figure) -> str:
    return format_value(figure.of_completed if figure.value is None else figure.value, figure.unit)


def _cell_data(result: CellResult) -> dict[str, Any]:
    fields = ("status", "value", "unit", "samples", "of_completed")
    return {
        "params": dict(result.params),
        "status": "failed" if result.failure else "ok",
        "reason": result.failure,
        "metrics": {figure.name: {name: getattr(figure, name) for name in fields} for figure in result.figures},
        "repeats": [_repeat_data(repeat) for repeat in result.repeats],
    }


def _repeat_data(repeat: Repeat) -> dict[str, Any]:
    requests = [
        {
            "outcome": answer.outcome.value,
            "problem": answer.problem,
            "arrival_s": arrived_at - repeat.traffic.started_at,
            "held_back_s": answer.sent_at - arrived_at,
            "first_token_s": answer.token_times[0] - arrived_at if answer.token_times else None,
            "end_to_end_s": answer.ended_at - arrived_at,
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.cached_tokens,
            "output_tokens": answer.output_tokens,
        }
        for arrived_at, answer in repeat.traffic.exchanges
    ]
    return {"duration_s": repeat.traffic.duration_s, "requests": requests}
