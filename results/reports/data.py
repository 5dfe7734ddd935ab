"""The parts of the JSON reports that comparisons and alerts share."""

from typing import Any

from longwatch.results.compare.explain import Explanation, Move, phase_name
from longwatch.results.records import Series


def series_fields(series: Series) -> dict[str, Any]:
    return {
        "benchmark": series.benchmark,
        "params": series.params,
        "unit": series.unit,
        "kind": series.kind,
        "machine": series.machine.name,
        "environment": series.environment,
    }


def explanation_fields(explanation: Explanation | None) -> dict[str, Any] | None:
    if explanation is None:
        return None
    return {
        "summary": str(explanation),
        "phase": explanation.phase,
        "phases": {phase_name(move.series): _sides(move) for move in explanation.phases},
        "counters": {move.series.name or move.series.benchmark: _sides(move) for move in explanation.counters},
        "scaling": explanation.scaling,
    }


def _sides(move: Move) -> dict[str, float]:
    return {"base": move.before, "head": move.after}
