"""Prints what runs measured: a table for each suite, with a row for each cell."""

from collections import defaultdict
from collections.abc import Sequence

from longwatch.results.records import Cell, Kind, Observation, Run, Series, Status, by_series
from longwatch.results.settings import UNJUDGED_KINDS
from longwatch.results.store import Store, to_point
from longwatch.results.text import Labels, one_line, plain_table, reason_summary
from longwatch.results.units import format_metric, format_value

_Results = list[tuple[Series, list[Observation]]]


def render_runs(store: Store, runs: Sequence[Run]) -> str:
    return "\n\n".join(_render_run(store, run) for run in runs)


def _render_run(store: Store, run: Run) -> str:
    suites: dict[str, _Results] = defaultdict(list)
    for series_id, observations in by_series(store.observations(run_ids=[run.id])).items():
        series = store.series[series_id]
        if series.kind not in UNJUDGED_KINDS:
            suites[series.cell.suite].append((series, observations))
    lines = [one_line(f"{run.commit.short} {run.commit.subject}")]
    for suite, results in suites.items():
        lines += ["", *_table(run, suite, results)]
    return "\n".join(lines)


def _table(run: Run, suite: str, results: _Results) -> list[str]:
    # Counts and checks are for `compare`; a reader wants the times and sizes.
    shown = [one for one in results if one[0].kind is not Kind.CHECK and one[0].unit != "count"]
    rows: dict[Cell, dict[str, str]] = defaultdict(dict)
    troubles: dict[Cell, str] = {}
    labels = Labels([series for series, _ in results])
    for series, observations in shown or results:
        point = to_point(run.commit, observations)
        rows[series.cell] |= {name: str(value) for name, value in series.params.items() if name in labels.varied}
        is_ok = point.status is Status.OK
        rows[series.cell][series.name or "value"] = format_value(point.value, series.unit) if is_ok else point.status
        if not is_ok:
            troubles.setdefault(series.cell, f"{point.status} {format_metric(series)}: {reason_summary(point.reason)}")
    header = list(dict.fromkeys([*labels.varied, *(name for row in rows.values() for name in row)]))
    table = plain_table(header, [[row.get(name, "") for name in header] for row in rows.values()], indent="  ")
    return [one_line(f"{suite} ({labels.shared})"), *table, *(f"  {one_line(text)}" for text in troubles.values())]
