"""Random commit graphs in which every commit is as slow as its ancestry makes it."""

import math
import random
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from stored_results import LATENCY, MACHINE, STEPS, Results, ToyRepository

from longwatch.results.records import Commit, Measurement, Run

NUM_STEADY = 8  # measured commits at each end, so that a timing series has levels


@dataclass
class Graph:
    """Commits are numbered, parents first."""

    parents: list[list[int]]
    dates: list[int]
    tip: int
    measured: set[int]
    culprits: dict[int, float]
    adds_up: bool

    def ancestors(self, commit):
        found = {commit}
        for one in reversed(range(commit + 1)):
            found.update(self.parents[one] if one in found else ())
        return found

    def slowness(self, ancestors):
        ratios = [ratio for culprit, ratio in self.culprits.items() if culprit in ancestors]
        return 1 + sum(ratio - 1 for ratio in ratios) if self.adds_up else math.prod(ratios)


def random_graph(rng, *, steady_end):
    parents = [[]]

    def add(*these):
        parents.append(list(dict.fromkeys(these)))
        return len(parents) - 1

    main = 0
    for _ in range(NUM_STEADY - 1):
        main = add(main)
    branches = []
    for _ in range(rng.randint(6, 30)):
        move = rng.choice(
            ["main", "fork", "work", "work", "merge", "merge", "octopus", "update", "nest", "swap", "reset"]
        )
        if move == "main":
            main = add(main)
        elif move == "reset":
            main = parents[main][0] if main >= NUM_STEADY else main
        elif move == "fork" or not branches:
            branches.append(add(rng.randrange(NUM_STEADY - 3, len(parents))))
        else:
            rng.shuffle(branches)
            if move == "work":
                branches[0] = add(branches[0])
            elif move in ("update", "nest"):
                branches[0] = add(branches[0], main if move == "update" else branches[-1])
            elif move == "swap":
                main = add(branches.pop(), main)
            else:
                main = add(main, *branches[: 1 if move == "merge" else 3])
                del branches[: rng.randint(0, 1)]
    middle = range(NUM_STEADY, len(parents))
    share = rng.choice([0.3, 0.6, 0.9, 1])
    measured = {*range(NUM_STEADY), *(one for one in middle if rng.random() < share)}
    culprits = rng.sample(middle, min(len(middle), rng.randint(1, 2)))
    for _ in range(NUM_STEADY * steady_end):
        measured.add(main := add(main))
    skew = rng.choice([0, 20])
    dates = [1_600_000_000 + 100 * one + rng.randint(0, 100 * skew) for one in range(len(parents))]
    sizes = dict(zip(culprits, rng.sample([1.3, 2.0], 2), strict=False))
    return Graph(parents, dates, main, measured, sizes, adds_up=rng.random() < 0.5)


def in_git(graph, root):
    """The repository, each commit's hash, and its ancestors as git lists them."""
    toy, script = ToyRepository(root), ""
    for one, parents in enumerate(graph.parents):
        script += f"commit refs/tags/{one}\nmark :{one + 1}\ncommitter T <t@example.com> {graph.dates[one]} +0000\n"
        script += f"data <<END\n{one}\nEND\n"
        script += "".join(f"{'merge' if index else 'from'} :{old + 1}\n" for index, old in enumerate(parents)) + "\n"

    def git(*arguments, text=""):
        return subprocess.check_output(["git", *arguments], cwd=root, input=text, text=True).split()

    git("fast-import", "--quiet", text=f"{script}reset refs/heads/main\nfrom :{graph.tip + 1}\n")
    hashes = git("rev-parse", *(f"refs/tags/{one}" for one in range(len(graph.parents))))
    toy.git("checkout", "--detach", hashes[-1])
    return toy.repository, hashes, [set(map(hashes.index, git("rev-list", one))) for one in hashes]


def check(seed, folder, *, with_git=False):
    rng = random.Random(seed)
    series = rng.choice([STEPS, LATENCY])
    graph = random_graph(rng, steady_end=series is LATENCY or rng.random() < 0.3)
    stored, numbers = Results(folder / f"{seed}.db"), range(len(graph.parents))
    if with_git:
        repository, hashes, ancestors = in_git(graph, folder / str(seed))
    else:
        hashes, ancestors = [f"c{one}" for one in numbers], list(map(graph.ancestors, numbers))
    runs = []
    for one in rng.sample(sorted(graph.measured), len(graph.measured)):
        value = 1000 * graph.slowness(ancestors[one]) * (rng.uniform(0.993, 1.007) if series is LATENCY else 1)
        runs.append((Run("demo", Commit(hashes[one]), MACHINE), [Measurement(series, value)]))
    stored.writer.import_runs(runs)
    if with_git:
        stored.writer.record_ancestry("demo", repository)
    else:
        commits = [
            Commit(
                hashes[one],
                datetime.fromtimestamp(graph.dates[one], UTC),
                parents=tuple(f"c{old}" for old in graph.parents[one]),
            )
            for one in numbers
        ]
        stored.writer.record_commits("demo", commits, hashes[graph.tip])

    alerts = stored.regressions().alerts

    evidence = graph.measured & ancestors[graph.tip]
    newest = graph.tip
    while newest not in graph.measured:
        newest = graph.parents[newest][0]
    unseen, named = graph.culprits.keys() - ancestors[newest], set()
    for alert in alerts:
        commit, last_good = hashes.index(alert.commit.hash), hashes.index(alert.last_good.hash)
        gap = {hashes.index(one.hash) for one in alert.unmeasured}
        held = graph.culprits.keys() & {commit, *gap}
        assert held and not held & named and alert.state == "confirmed", seed
        assert commit in evidence and held <= ancestors[commit] - ancestors[last_good], seed
        named |= held
        # A commit is ruled out by one that contains it and none of these culprits, or all of them and not it.
        possible = set(numbers)
        # One with another culprit tells nothing until the line has shown how large that is.
        for one in (one for one in evidence if not (unseen - held) & ancestors[one]):
            possible &= ancestors[one] if held <= ancestors[one] else possible
            possible -= set() if held & ancestors[one] else ancestors[one]
        assert gap <= possible, seed
        assert commit in possible or not possible & evidence, seed
    assert named >= graph.culprits.keys() & set().union(*(ancestors[one] for one in evidence)), seed


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_exactly_the_culprits_or_the_gaps_that_hold_them_are_named(first, tmp_path):
    for seed in range(first, first + 20):
        check(seed, tmp_path, with_git=seed % 10 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 2000, 100))
def test_the_culprits_are_named_in_2000_graphs(first, tmp_path):
    for seed in range(first, first + 100):
        check(seed, tmp_path, with_git=seed % 10 == 0)
