"""Gathers the series that one sweep measured, and finds where they have results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from typing import NamedTuple

from longwatch.results.goals import executed_cell
from longwatch.results.records import Commit, Params, Point, Series, Status, canonical_json
from longwatch.results.store import Store
from longwatch.results.wording import joined


def group_series(series: Iterable[Series], settings: Callable[[Series], Params]) -> dict[str, list[Series]]:
    """Those of one suite, machine and environment that have equal `settings`. The keys are short, and stand in URLs."""
    groups = defaultdict(list)
    for one in series:
        identity = canonical_json([one.suite, settings(one), one.machine.fingerprint, one.environment])
        groups[sha256(identity.encode()).hexdigest()[:8]].append(one)
    return dict(groups)


def commits_of(store: Store, series: Iterable[Series]) -> list[Commit]:
    """Those at which any of the series has a value or a failure, oldest first."""
    run_ids = store.runs_measuring(one.id for one in series)
    return [commit for commit in store.commits if not run_ids.isdisjoint(store.run_ids[commit.hash])]


def machine_labels(store: Store) -> dict[int, str]:
    """By series, its machine and environment. The first hardware to have a name keeps it bare, for the sake of URLs."""
    owners: dict[str, str] = {}

    def label(series: Series) -> str:
        name, fingerprint = series.machine.name, series.machine.fingerprint
        hardware = "" if owners.setdefault(name, fingerprint) == fingerprint else f"hardware {fingerprint[:6]}"
        return joined(name, hardware, series.environment)

    return {one.id: label(one) for one in store.series.values()}


class Gaps(NamedTuple):
    """The cells of a group that have no result at one commit. `skipped` has each one's reason."""

    num_cells: int
    skipped: list[str]
    unmeasured: list[Series]

    @property
    def num_unmeasured(self) -> int:
        return len(set(map(executed_cell, self.unmeasured)))


def find_gaps(series: Iterable[Series], points: Mapping[int, Point]) -> Gaps:
    cells = defaultdict(list)
    for one in series:
        cells[executed_cell(one)].append(one)
    skipped, unmeasured = [], []
    for own in cells.values():
        if not (found := [points[one.id] for one in own if one.id in points]):
            unmeasured += own
        elif all(point.status is Status.SKIPPED for point in found):
            skipped.append(found[0].reason)
    return Gaps(len(cells), skipped, unmeasured)
