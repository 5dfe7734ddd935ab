"""Writes measurements as JSON Lines or CSV."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any, TextIO

from longwatch.results.records import Run
from longwatch.results.store import Store, list_projects
from longwatch.results.store.database import Database, id_list

COLUMNS = (
    *("project", "commit", "machine", "benchmark", "params", "value", "unit", "status", "samples", "reason", "details"),
    *("kind", "higher_is_better", "version", "suite", "name", "environment", "fingerprint", "date", "run", "run_info"),
    "graph",
)
# In a CSV these columns hold JSON, or nothing for null.
JSON_COLUMNS = ("params", "value", "samples", "details", "higher_is_better", "run_info", "graph")
_FORMULA_STARTS = ("=", "+", "-", "@")


def export_rows(database: Database, project: str | None = None) -> Iterator[dict[str, Any]]:
    """One row a measurement, run by run. Only a run's first row has its `run_info`, and a project's its `graph`."""
    database.check()
    stores = [Store(database, name) for name in ([project] if project else list_projects(database))]
    return (row for store in stores for row in _project_rows(store))


def write_jsonl(rows: Iterable[Mapping[str, Any]], output: TextIO) -> None:
    for row in rows:
        output.write(json.dumps(row) + "\n")


def write_csv(rows: Iterable[Mapping[str, Any]], output: TextIO) -> None:
    writer = csv.writer(output)
    writer.writerow(COLUMNS)
    for row in rows:
        writer.writerow([_csv_field(column, row[column]) for column in COLUMNS])


def guard_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run, and before text that begins with one."""
    risky = text.startswith(("'", "\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if risky else text


def unguard_formula(text: str) -> str:
    """Undoes `guard_formula`."""
    return text[1:] if text.startswith("'") and guard_formula(text[1:]) == text else text


def _csv_field(column: str, value: Any) -> str:
    if value is None:
        return ""
    return json.dumps(value) if column in JSON_COLUMNS else guard_formula(value)


def _project_rows(store: Store) -> Iterator[dict[str, Any]]:
    position, graph = store.ancestry.position, _graph(store)
    for run in sorted(store.runs(), key=lambda run: (position[run.commit.hash], run.id)):
        run_info: dict[str, Any] | None = _run_info(run)
        for observation in store.observations(run_ids=[run.id]):
            series = store.series[observation.series_id]
            yield {
                "project": store.project,
                "commit": run.commit.hash,
                "machine": run.machine.name,
                "benchmark": series.benchmark,
                "params": series.params,
                "value": observation.value,
                "unit": series.unit,
                "status": observation.status,
                "samples": list(observation.samples),
                "reason": observation.reason,
                "details": observation.details,
                "kind": series.kind,
                "higher_is_better": series.higher_is_better,
                "version": series.version,
                "suite": series.suite,
                "name": series.name,
                "environment": run.environment,
                "fingerprint": run.machine.fingerprint,
                "date": _iso(run.commit.date),
                "run": run.key,
                "run_info": run_info,
                "graph": graph,
            }
            run_info = graph = None


def _graph(store: Store) -> dict[str, Any] | None:
    """The main branch, and the commits that no row tells of."""
    sql = f"SELECT id FROM runs r WHERE id IN {id_list(store.run_machines)} AND EXISTS"
    told = {run for (run,) in store.database.query(f"{sql} (SELECT 1 FROM measurements WHERE run_id = r.id)")}
    commits = [
        asdict(one) | {"date": _iso(one.date)}
        for one in store.ancestry.ordered
        if told.isdisjoint(store.run_ids.get(one.hash, ()))
    ]
    if branch := store.main_branch:
        return asdict(branch) | {"past_tips": sorted(branch.past_tips), "commits": commits}
    return {"commits": commits} if commits else None


def _run_info(run: Run) -> dict[str, Any]:
    plain = ("source", "batch", "status", "host", "profile", "jobs", "shard", "dirty", "working_tree")
    return {name: getattr(run, name) for name in (*plain, "packages", "details")} | {
        "started_at": _iso(run.started_at),
        "finished_at": _iso(run.finished_at),
        "planned": [[cell.suite, cell.params] for cell in run.planned],
        "hardware": run.machine.hardware,
        "subject": run.commit.subject,
        "parents": run.commit.parents,
        "url": run.commit.url,
    }


def _iso(moment: datetime | None) -> str | None:
    return moment.isoformat() if moment else None
