"""Prints the cells of a load run as a table, Markdown or JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from longwatch.measure.load.answer import Outcome
from longwatch.measure.load.figures import LATENCIES, CellResult, shown_value
from longwatch.measure.load.paired import SIDES, Pair
from longwatch.measure.load.search import SearchResult
from longwatch.measure.load.traffic import BAND_RATIO, SHORTEST_BAND, Repeat
from longwatch.results.compare import Comparison
from longwatch.results.compare.explain import SATURATION, SERVER_FIGURES
from longwatch.results.goals import ATTAINMENT, BAND, GOALS, MAX_RATE
from longwatch.results.records import Measurement
from longwatch.results.reports.comparison import render_comparison
from longwatch.results.text import escape_markdown, fit_markdown, markdown_table, one_line, plain_table
from longwatch.results.units import format_params, format_value

_LATENCY_TITLES = ("first token", "between tokens", "per output token", "end to end")
_TITLES = {
    "request_throughput": "requests/s",
    "output_throughput": "output tokens/s",
    "request_goodput": "good requests/s",
    ATTAINMENT: "meet the goals",
    "peak_memory": "memory",
    "peak_gpu_memory": "GPU memory",
}
_HEADER = ("tokens", "traffic", *_LATENCY_TITLES, *_TITLES.values(), "whole", "result")
_SERVER_TITLES = {name: figure.words for name, figure in SERVER_FIGURES.items() if name != SATURATION}
_CELL_PARAMS = ("context_length", "concurrency", "request_rate", "time_scale")
_REQUEST_FIELDS = (
    *("outcome", "problem", "arrival_s", "held_back_s", "first_token_s", "end_to_end_s"),
    *("prompt_tokens", "cached_tokens", "output_tokens"),
)


def render_load(results: Sequence[CellResult], output_format: str) -> str:
    if output_format == "json":
        return json.dumps({"cells": [_cell_data(result) for result in results]}, indent=2)
    lines = _lines(results, "Times", is_markdown=output_format == "markdown")
    return fit_markdown(lines) if output_format == "markdown" else "\n".join(lines)


def render_pairs(pairs: Sequence[Pair], comparison: Comparison, output_format: str) -> str:
    """Each server's own figures, and the verdicts as `compare` prints them."""
    verdicts = render_comparison(comparison, output_format, show_all=True)
    sides = dict(zip(SIDES, zip(*pairs, strict=True), strict=True))
    if output_format == "json":
        servers = {side: {"cells": [_cell_data(result) for result in results]} for side, results in sides.items()}
        return json.dumps(json.loads(verdicts) | {"servers": servers}, indent=2)
    is_markdown = output_format == "markdown"
    own = [line for side in SIDES for line in (*_lines(sides[side], f"{side}'s times", is_markdown=is_markdown), "")]
    return fit_markdown([verdicts, "", *own]).rstrip() if is_markdown else "\n".join([*own, verdicts])


def _lines(results: Sequence[CellResult], subject: str, *, is_markdown: bool) -> list[str]:
    settings = {name: value for result in results for name, value in result.params.items() if name not in _CELL_PARAMS}
    settings |= {GOALS: results[0].goals} if results[0].goals else {}
    heading = f"{subject} are p50 / p99 ({format_params(settings)})"
    draw, measured = markdown_table if is_markdown else plain_table, [one for x in results for one in _measured(x)]
    table = draw(_HEADER, [row for result, word in measured for row in _rows(result, word)]) if measured else []
    if own_view := [row for result, _ in measured if (row := _server_row(result))]:
        table += ["", *draw(("tokens", "traffic", *_SERVER_TITLES.values()), own_view)]
    notes = [note for result in results if (note := _note(result))]
    if any(result.failure and result.outcomes[Outcome.OK] for result in results):
        notes.append("A failed cell shows only its whole answers, which flatters it. Such figures are never compared.")
    if any(one.status == 400 for result in results if not result.cell.context_length for one in result.exchanges):
        notes.append("If the file's prompts are too long for this server, --length-scale shortens them.")
    if is_markdown:
        return [escape_markdown(heading), "", *table, "", *(f"- {escape_markdown(note)}" for note in notes)]
    return [one_line(heading), *table, *map(one_line, notes)]


def _measured(result: CellResult) -> list[tuple[CellResult, str]]:
    """What has a row, with its word in the last column."""
    if isinstance(result, SearchResult):
        return [(trial.result, "too high" if trial.objection else "holds") for trial in result.curve]
    return [(result, "ok" if (status := _status(result)) == "ok" else status.upper())]


def _status(result: CellResult) -> str:
    return "failed" if result.failure else "saturated" if result.saturation else "ok"


def _note(result: CellResult) -> str:
    if result.failure:
        return f"failed at {result.cell}: {result.failure}"
    if isinstance(result, SearchResult):
        length = f" at {result.cell.context_length:,} tokens" if result.cell.context_length else ""
        return f"The highest rate that holds{length} is {result.figures()[MAX_RATE].value:g} requests a second."
    if result.saturation:
        return (
            f"saturated at {result.cell}: the server fell {result.saturation:.0f}% short of that rate, "
            "so a queue built up, and a longer run would show longer times"
        )
    return ""


def _rows(result: CellResult, word: str) -> Iterator[list[str]]:
    for band in (None, *result.bands):
        figures, exchanges = result.figures(band), [one for one in result.exchanges if band in (None, one.band)]
        yield [
            *([_band_name(band), ""] if band else _cell_names(result)),
            *(f"{_shown(figures, name + '_p50')} / {_shown(figures, name + '_p99')}" for name in LATENCIES),
            *(_shown(figures, name) for name in _TITLES),
            f"{sum(one.ok for one in exchanges)}/{len(exchanges)}",
            "" if band else word,
        ]


def _server_row(result: CellResult) -> list[str]:
    values = [_shown(result.figures(), name) for name in _SERVER_TITLES]
    return [*_cell_names(result), *values] if any(values) else []


def _cell_names(result: CellResult) -> list[str]:
    return [f"{result.cell.context_length:,}" if result.cell.context_length else "all", result.cell.traffic]


def _band_name(top: int) -> str:
    return f"{1 if top == SHORTEST_BAND else top // BAND_RATIO + 1:,}–{top:,}"


def _shown(figures: Mapping[str, Measurement], name: str) -> str:
    """A rate's unit stands in its column's title."""
    if name not in figures:
        return ""
    unit = figures[name].metric.unit
    return format_value(shown_value(figures[name]), "" if unit.endswith("/s") else unit)


def _figures_data(figures: Mapping[str, Measurement]) -> dict[str, Any]:
    return {
        name: {"status": one.status, "value": one.value, "unit": one.metric.unit, "samples": one.samples}
        | {"of_completed": (one.details or {}).get("of_completed")}
        for name, one in figures.items()
    }


def _cell_data(result: CellResult) -> dict[str, Any]:
    data = {
        "params": dict(result.params),
        "status": _status(result),
        "reason": result.failure or (_note(result) if result.saturation else ""),
        "goals": result.goals.limits_ms,
        "metrics": _figures_data(result.figures()),
        "bands": [{BAND: band, "metrics": _figures_data(result.figures(band))} for band in result.bands],
        "repeats": [_repeat_data(repeat) for repeat in result.repeats],
    }
    if isinstance(result, SearchResult):
        data["trials"] = [_cell_data(trial.result) | {"holds": not trial.objection} for trial in result.curve]
    return data


def _repeat_data(repeat: Repeat) -> dict[str, Any]:
    requests = [{name: getattr(one, name) for name in _REQUEST_FIELDS} for one in repeat.exchanges]
    return {"duration_s": repeat.duration_s, "requests": requests}
