"""Measures how often stored `compare` raises a false alarm on real noise, and how often it catches a planted change.

python scripts/compare_noise.py HISTORIES.jsonl
python scripts/compare_noise.py RUNS.db [--runs A-B]

In the first, each line has `values`, one a commit, and `kind`, which is "none" for a history without a change. A trial
compares two neighbouring commits of 20 such histories, given the commits before them.

The second holds many runs of one commit. Each two neighbours are stored again as two commits and compared, both alone
and with the runs before them as their history.
"""

import argparse
import itertools
import json
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from longwatch.results.compare import compare
from longwatch.results.compare.stored import HISTORY_COMMITS, compare_commits
from longwatch.results.records import Commit, Kind, Machine, Measurement, Observation, Run, RunStatus, Series, Status
from longwatch.results.store import Store
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer

NUM_SERIES = 20
NUM_TRIALS = 200

Recorded = tuple[Run, list[Measurement]]


def alarms(
    rng: random.Random, histories: Sequence[list[float]], num_runs: int, factor: float, num_slowed: int
) -> list[int]:
    """The series that regress when the first few are slowed. Neighbouring points stand in for repeated runs."""
    machine = Machine("any", "any")
    series = {one: Series(str(one), id=one, machine=machine) for one in range(NUM_SERIES)}
    base, head, earlier = [], [], {}
    for one, values in enumerate(rng.sample(histories, NUM_SERIES)):
        cut = rng.randrange(HISTORY_COMMITS, len(values) - num_runs)
        earlier[one] = values[cut - HISTORY_COMMITS : cut]
        base += [Observation(one, 0, Status.OK, value) for value in values[cut - num_runs : cut]]
        head += [
            Observation(one, 1, Status.OK, value * (factor if one < num_slowed else 1))
            for value in values[cut : cut + num_runs]
        ]
    comparison = compare(Commit("base"), Commit("head"), series, base, head, history=earlier)
    return [row.series.id for row in comparison.rows if row.is_alarm]


def try_histories(path: Path) -> None:
    cases = map(json.loads, path.read_text().splitlines())
    histories, rng = [case["values"] for case in cases if case["kind"] == "none"], random.Random(0)
    for num_runs in (1, 3):
        false_alarms = sum(bool(alarms(rng, histories, num_runs, 1, 0)) for _ in range(5 * NUM_TRIALS))
        print(f"{num_runs} a side, no change: exit 1 in {false_alarms / (5 * NUM_TRIALS):.1%} of trials")
        for factor, num_slowed in itertools.product((1.1, 1.5), (1, NUM_SERIES)):
            trials = (alarms(rng, histories, num_runs, factor, num_slowed) for _ in range(NUM_TRIALS))
            caught = sum(any(one < num_slowed for one in found) for found in trials)
            print(f"  {num_slowed} slowed {factor}×: caught in {caught / NUM_TRIALS:.0%}")


def plants(series: Sequence[Series]) -> Iterator[tuple[str, float, set[str]]]:
    """What to plant: its name, its factor and the keys of the series that get it."""

    def keys(is_chosen: Callable[[Series], bool]) -> set[str]:
        return {one.key for one in series if is_chosen(one)}

    times = [one for one in series if one.kind is Kind.LATENCY]
    yield "nothing changed", 1, keys(lambda one: True)
    yield "all times doubled", 2, keys(lambda one: one in times)
    for name in sorted({one.benchmark for one in times}):
        yield f"{name} doubled", 2, {one.key for one in times if one.benchmark == name}
    yield "one time of the last cell doubled", 2, keys(lambda one: one in times[-1:])
    yield "5% more memory", 1.05, keys(lambda one: one.kind is Kind.MEMORY)


def replay(runs: Sequence[Recorded], series: Sequence[Series]) -> Counter[str]:
    """Which plants in the last run raise an alarm on a planted series, against the run before it."""
    *earlier, (last, measurements) = runs
    line = [Commit(f"c{index}", parents=(f"c{index - 1}",) if index else ()) for index in range(len(earlier))]
    stored = [(replace(run, commit=commit), found) for commit, (run, found) in zip(line, earlier, strict=True)]
    heads = {Commit(name, parents=(line[-1].hash,)): (factor, keys) for name, factor, keys in plants(series)}
    for head, (factor, keys) in heads.items():
        planted = [_scaled(one, factor) if one.metric.key in keys else one for one in measurements]
        stored.append((replace(last, commit=head, key=head.hash), planted))
    with tempfile.TemporaryDirectory() as folder:
        database = Database(Path(folder, "replay.db"), create=True)
        Writer(database).import_runs(stored)
        store = Store(database)
        rows = {head: compare_commits(store, line[-1], head).rows for head in heads}
    return Counter(
        {head.hash: any(row.is_alarm and row.series.key in heads[head][1] for row in rows[head]) for head in heads}
    )


def _scaled(one: Measurement, factor: float) -> Measurement:
    return one._replace(value=one.value and factor * one.value, samples=tuple(factor * x for x in one.samples))


def try_runs(path: Path, chosen: slice) -> None:
    store = Store.open(path)
    runs = [
        (
            run,
            [
                Measurement(store.series[one.series_id], one.value, one.samples, one.status, one.reason, one.details)
                for one in store.observations(run_ids=[run.id])
            ],
        )
        for run in reversed(store.runs())
        if run.status is RunStatus.COMPLETE
    ]
    for num_earlier in (1, HISTORY_COMMITS):
        heads = [index for index in range(len(runs))[chosen] if index >= num_earlier]
        alarmed: Counter[str] = Counter()
        for head in heads:
            alarmed.update(replay(runs[head - num_earlier : head + 1], list(store.series.values())))
        print(f"{len(heads)} pairs, {'with' if num_earlier > 1 else 'without'} a history")
        for name, count in alarmed.items():
            print(f"  {name}: exit 1 in {count:d} ({count / len(heads):.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noise", type=Path)
    parser.add_argument("--runs", default="0-", metavar="A-B", help="the half-open slice of the runs that are heads")
    arguments = parser.parse_args()
    if arguments.noise.suffix == ".jsonl":
        try_histories(arguments.noise)
    else:
        try_runs(arguments.noise, slice(*(int(end) if end else None for end in arguments.runs.split("-"))))


if __name__ == "__main__":
    main()
