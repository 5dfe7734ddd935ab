"""Finds the cells that a sharded or interrupted run left unmeasured."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from longwatch.results.records import Cell, Commit, Run
from longwatch.results.store import Store
from longwatch.results.store.database import id_list
from longwatch.results.text import counted, one_line
from longwatch.results.units import format_params

_MAX_COMMITS = 10
_MAX_CELLS = 40


@dataclass(frozen=True)
class Gap:
    commit: Commit
    cells: tuple[Cell, ...]
    num_expected: int


def find_gaps(store: Store, runs: Iterable[Run]) -> list[Gap]:
    """What these runs planned, or left to other shards and jobs, and no machine has stored. Newest commit first."""
    expected: dict[str, dict[Cell, None]] = defaultdict(dict)
    for run in runs:
        if not run.working_tree:
            elsewhere = (Cell(*cell) for cell in run.details.get("elsewhere", ()))
            expected[run.commit.hash] |= dict.fromkeys([*run.planned, *elsewhere])
    gaps = []
    for commit in reversed(store.commits):
        if cells := expected.get(commit.hash):
            sql = f"SELECT DISTINCT series_id FROM measurements WHERE run_id IN {id_list(store.run_ids[commit.hash])}"
            held = {store.series[one].cell for (one,) in store.database.query(sql) if one in store.series}
            if missing := tuple(cell for cell in cells if cell not in held):
                gaps.append(Gap(commit, missing, len(cells)))
    return gaps


def render_gaps(gaps: list[Gap]) -> str:
    lines = []
    for gap in gaps[:_MAX_COMMITS]:
        count = f"{len(gap.cells)} of {counted(gap.num_expected, 'cell')}"
        lines.append(one_line(f"Missing: {count} at {gap.commit.short} {gap.commit.subject}"))
        lines += [f"  {one_line(f'{cell.suite}({format_params(cell.params)})')}" for cell in gap.cells[:_MAX_CELLS]]
        lines += [f"  and {len(gap.cells) - _MAX_CELLS} more"] * (len(gap.cells) > _MAX_CELLS)
    if older := gaps[_MAX_COMMITS:]:
        lines.append(f"Cells are missing at {counted(len(older), 'older commit')} too.")
    remedy = "Import the other shards, or measure the rest with `longwatch run COMMIT --resume` and the same --profile."
    return "\n".join([*lines, remedy])
