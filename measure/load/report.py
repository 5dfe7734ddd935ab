"""Prints the cells of a load run as a table, Markdown or JSON."""

import json
from collections.abc import Sequence
from typing import Any

from longwatch.measure.load.answer import Outcome
from longwatch.measure.load.figures import CellResult
from longwatch.measure.load.traffic import Repeat
from longwatch.results.records import Measurement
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


def render_load(results: Sequence[CellResult], output_format: str) -> str:
    if output_format == "json":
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
    if output_format == "markdown":
        remarks = [f"- {escape_markdown(note)}" for note in notes]
        return fit_markdown([escape_markdown(heading), "", *markdown_table(_HEADER, rows), "", *remarks])
    return "\n".join([one_line(heading), *plain_table(_HEADER, rows), *map(one_line, notes)])


def _row(result: CellResult) -> list[str]:
    figures = {one.metric.name: _measurement_data(one) for one in result.measurements}
    return [
        f"{result.cell.context_length:,}",
        result.cell.traffic,
        *(f"{_shown(figures[name + '_p50'])} / {_shown(figures[name + '_p99'])}" for name in _LATENCY_TITLES),
        *(_shown(figures[name] | {"unit": ""}) for name in ("request_throughput", "output_throughput")),
        _shown(figures["peak_memory"]) if "peak_memory" in figures else "",
        f"{result.outcomes[Outcome.OK]}/{len(result.answers)}",
        "FAILED" if result.failure else "ok",
    ]


def _shown(figure: dict[str, Any]) -> str:
    return format_value(figure["of_completed"] if figure["value"] is None else figure["value"], figure["unit"])


def _measurement_data(one: Measurement) -> dict[str, Any]:
    data = {"status": one.status, "value": one.value, "unit": one.metric.unit, "samples": one.samples}
    return data | {"of_completed": (one.details or {}).get("of_completed")}


def _cell_data(result: CellResult) -> dict[str, Any]:
    return {
        "params": dict(result.params),
        "status": "failed" if result.failure else "ok",
        "reason": result.failure,
        "metrics": {one.metric.name: _measurement_data(one) for one in result.measurements},
        "repeats": [_repeat_data(repeat) for repeat in result.repeats],
    }


def _repeat_data(repeat: Repeat) -> dict[str, Any]:
    requests = [
        {
            "outcome": answer.outcome.value,
            "problem": answer.problem,
            "arrival_s": arrived_at - repeat.started_at,
            "held_back_s": answer.sent_at - arrived_at,
            "first_token_s": answer.token_times[0] - arrived_at if answer.token_times else None,
            "end_to_end_s": answer.ended_at - arrived_at,
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.cached_tokens,
            "output_tokens": answer.output_tokens,
        }
        for arrived_at, answer in repeat.exchanges
    ]
    return {"duration_s": repeat.duration_s, "requests": requests}
