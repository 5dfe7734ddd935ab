"""What the history says about which cell to measure first, and where."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.session import Session
from longwatch.results.alerts.shifts import State
from longwatch.results.records import Cell
from longwatch.results.settings import Settings
from longwatch.results.store import Store

_LAST_RUNS = """
    SELECT m.series_id, MAX(m.run_id) FROM measurements m JOIN series s ON s.id = m.series_id
    JOIN projects p ON p.id = s.project_id WHERE p.name = :project GROUP BY m.series_id ORDER BY 2
"""


@dataclass(frozen=True)
class Past:
    last_run: Mapping[Cell, int] = field(default_factory=dict)
    last_hardware: Mapping[Cell, str] = field(default_factory=dict)
    suspected: Container[Cell] = ()

    @classmethod
    def read(cls, store: Store | None, fingerprints: Container[str], *, with_alerts: bool) -> Self:
        """Of the machines with these fingerprints."""
        if store is None:
            return cls()
        series = {one.id: one for one in store.series.values() if one.machine.fingerprint in fingerprints}
        rows = store.database.query(_LAST_RUNS, project=store.project)
        newest = {series[one].cell: (run, series[one].machine.fingerprint) for one, run in rows if one in series}
        return cls(
            {cell: run for cell, (run, _) in newest.items()},
            {cell: fingerprint for cell, (_, fingerprint) in newest.items()},
            _suspected_cells(store) if with_alerts else (),
        )

    def most_useful_first(self, tasks: Sequence[Task]) -> list[Task]:
        """A suspected regression wants confirming. Then the longest unmeasured, so that no cell is always left out."""
        return sorted(
            tasks, key=lambda task: (task.cell not in self.suspected, self.last_run.get(task.cell, 0), task.estimated_s)
        )


def read_past(session: Session) -> Past:
    store = session.store()
    fingerprints = {run.machine.fingerprint for run in (store.runs() if store else ()) if session.is_own(run)}
    return Past.read(store, fingerprints, with_alerts=session.budget.is_limited)


def _suspected_cells(store: Store) -> set[Cell]:
    from longwatch.results.alerts import find_regressions  # NumPy would add to every `peakmem_` benchmark's floor

    alerts = find_regressions(store, Settings.load()).alerts
    return {shift.series.cell for alert in alerts for shift in alert.shifts if shift.state is State.SUSPECTED}
