"""Measures how often `compare` raises a false alarm on real noise, and how often it catches a planted slowdown.

python scripts/compare_noise.py HISTORIES.jsonl

Each line has `values`, one a commit, and `kind`, which is "none" for a history without a change. A trial compares two
neighbouring commits of 20 such histories, given the commits before them.
"""

import argparse
import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path

from longwatch.results.compare import compare
from longwatch.results.compare.stored import HISTORY_COMMITS
from longwatch.results.records import Commit, Machine, Observation, Series, Status

NUM_SERIES = 20
NUM_TRIALS = 200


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histories", type=Path)
    cases = map(json.loads, parser.parse_args().histories.read_text().splitlines())
    histories, rng = [case["values"] for case in cases if case["kind"] == "none"], random.Random(0)
    for num_runs in (1, 3):
        false_alarms = sum(bool(alarms(rng, histories, num_runs, 1, 0)) for _ in range(5 * NUM_TRIALS))
        print(f"{num_runs} a side, no change: exit 1 in {false_alarms / (5 * NUM_TRIALS):.1%} of trials")
        for factor, num_slowed in itertools.product((1.1, 1.5), (1, NUM_SERIES)):
            trials = (alarms(rng, histories, num_runs, factor, num_slowed) for _ in range(NUM_TRIALS))
            caught = sum(any(one < num_slowed for one in found) for found in trials)
            print(f"  {num_slowed} slowed {factor}×: caught in {caught / NUM_TRIALS:.0%}")


if __name__ == "__main__":
    main()
