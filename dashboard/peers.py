"""The curves of other engines, which `longwatch peers` has stored, for the Scaling page to draw beside ours."""

from collections import defaultdict

from longwatch.results.project import PEERS_PROJECT
from longwatch.results.records import Series
from longwatch.results.store import Store, list_projects
from longwatch.results.sweeps.curves import AXES, Curve, Reading, find_curves

_SUITE = "inference"  # whose metrics the comparison shares
_OURS = "longwatch"


def peer_curves(store: Store, like: Series) -> dict[str, list[Curve]]:
    """By metric, each peer's latest values against context length, for the model and hardware of this series."""
    if like.suite != _SUITE or PEERS_PROJECT not in list_projects(store.database):
        return {}
    peers, wanted = Store(store.database, PEERS_PROJECT), (like.machine.fingerprint, like.params.get("model"), 1)
    run_ids = [run_id for ids in peers.run_ids.values() for run_id in ids]  # without working-tree runs
    readings: dict[str, list[Reading]] = defaultdict(list)
    for one in peers.series.values():
        found = (one.machine.fingerprint, one.params.get("model"), one.params.get("batch_size"))
        if found == wanted and one.params.get("engine") != _OURS:
            params = {"engine": f"{one.params.get('engine')}, {one.environment}", AXES[0]: one.params.get(AXES[0])}
            latest = peers.observations(run_ids=run_ids, series_ids=[one.id])[-1:]
            readings[f"{_SUITE}.{one.name}"] += [Reading(params, each.value, one.id) for each in latest]
    return {name: find_curves(found, AXES[0]) for name, found in readings.items()}
