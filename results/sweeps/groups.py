"""Gathers the series that one sweep measured."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from hashlib import sha256

from longwatch.results.records import Commit, Params, Series, canonical_json
from longwatch.results.store import Store


def group_series(series: Iterable[Series], settings: Callable[[Series], Params]) -> dict[str, list[Series]]:
    """Those of one suite, machine and environment that have equal `settings`. The keys are short, and stand in URLs."""
    groups = defaultdict(list)
    for one in series:
        identity = canonical_json([one.suite, settings(one), one.machine.fingerprint, one.environment])
        groups[sha256(identity.encode()).hexdigest()[:8]].append(one)
    return dict(groups)


def commits_of(store: Store, run_ids: Collection[int]) -> list[Commit]:
    """Oldest first."""
    return [commit for commit in store.commits if any(one in run_ids for one in store.run_ids[commit.hash])]


def machine_label(series: Series) -> str:
    return " · ".join(filter(None, [series.machine.name, series.environment]))
