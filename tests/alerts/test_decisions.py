"""A decision, or a message to the webhook, covers what the person saw and nothing else."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from stored_results import LATENCY, MEMORY, STEPS, Results, commit, metric, noisy, sha

from longwatch.cli import main
from longwatch.results.records import Commit, Kind, Machine
from longwatch.results.store.backend import open_backend
from longwatch.results.store.backup import back_up

RELEASED_DUMP = Path(__file__).parents[1] / "results/formats/0001-alerts.sql"
BYTES = metric("cache_bytes", Kind.COUNTER, "bytes")


def states(stored):
    return {alert.commit.hash: alert.state for alert in stored.regressions().alerts}


def listed(capsys, *flags):
    capsys.readouterr()
    main(["regressions", "--format", "json", *flags])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("num_points_between", [1, 2, 3])
@pytest.mark.parametrize("level", [1.35, 4.0])
def test_a_regression_right_after_an_accepted_one_is_open(stored, num_points_between, level):
    stored.history({LATENCY: noisy([1.0] * 20 + [1.15] * num_points_between, 0.003)})
    assert main(["accept", sha(20)]) == 0

    stored.history({LATENCY: noisy([level] * 9, 0.003)}, start=20 + num_points_between)

    assert states(stored) == {sha(20): "accepted", sha(20 + num_points_between): "confirmed"}


@pytest.mark.parametrize(("again", "state"), [(1.6, "accepted"), (1.2, "accepted"), (2.0, "confirmed")])
def test_an_accepted_alert_that_grows_is_open_until_it_is_accepted_again(stored, capsys, again, state):
    stored.history({LATENCY: noisy([1.0] * 12 + [1.5] * 4, 0.002)})
    assert main(["accept", sha(12)]) == 0
    for _ in range(2):
        stored.history({LATENCY: noisy([again] * 4, 0.002)}, start=12)

    assert states(stored) == {sha(12): state}
    main(["regressions"])
    assert ("larger than the accepted 1.50×" in capsys.readouterr().out) == (state == "confirmed")
    assert main(["accept", sha(12)]) == main(["regressions"]) == 0


@pytest.mark.parametrize(("level", "state"), [(1.2, "accepted"), (1.6, "confirmed")])
def test_a_series_that_joins_is_accepted_only_at_about_the_size_that_was_seen(stored, level, state):
    stored.history({LATENCY: noisy([1.0] * 12 + [1.15] * 6, 0.003)})
    assert main(["accept", sha(12)]) == 0
    for index, value in enumerate(noisy([1.0] * 12 + [level] * 6, 0.003)):
        stored.run(index, {LATENCY: value}, machine=Machine.from_hardware("other", {}))
    assert states(stored) == {sha(12): state}


def test_of_two_regressions_in_an_accepted_gap_the_one_that_was_seen_stays_accepted(stored):
    stored.writer.record_commits("demo", map(commit, range(9)))
    stored.run(0, {STEPS: 100}), stored.run(8, {STEPS: 115})
    assert main(["accept", sha(8)]) == 0
    stored.history({STEPS: [100, 115, 115, 460, 460, 460]}, start=1)
    stored.run(8, {STEPS: 460}), stored.run(8, {STEPS: 460})
    assert states(stored) == {sha(2): "accepted", sha(4): "confirmed"}


def test_a_larger_change_from_a_late_shard_is_an_alert_with_decisions_of_its_own(stored):
    late = metric("steps", Kind.COUNTER, "count", size=2)
    stored.history({STEPS: [100, 150, 150], late: [100, None, None]})
    assert main(["accept", sha(1)]) == 0
    stored.run(3, {late: 210})
    assert states(stored) == {sha(1): "accepted", sha(3): "confirmed"}

    assert main(["accept", sha(3)]) == main(["reopen", sha(1)]) == 0
    assert states(stored) == {sha(1): "confirmed", sha(3): "accepted"}
    assert main(["accept", sha(1)]) == main(["reopen", sha(3)]) == 0
    assert states(stored) == {sha(1): "accepted", sha(3): "confirmed"}


def test_a_decision_does_not_pass_to_a_commit_of_another_branch(stored):
    stored.history({LATENCY: noisy([1.0] * 12, 0.003)})
    side = [Commit(f"side{index}", parents=(f"side{index - 1}" if index else sha(11),)) for index in range(3)]
    for one, other, value in zip(side, range(12, 15), noisy([1.5] * 3, 0.003), strict=True):
        stored.run(one, {LATENCY: value}), stored.run(other, {LATENCY: value})

    assert main(["accept", "side0", "--branch", "side2"]) == 0

    assert [main(["regressions", "--branch", tip]) for tip in ("side2", sha(14))] == [0, 1]


def test_a_decision_follows_an_alert_from_a_merge_to_the_merged_commit(stored):
    side = Commit("side", parents=(sha(0),))
    stored.writer.record_commits("demo", [commit(0), side])
    stored.history({STEPS: [10] * 6})
    stored.run(Commit("merge", parents=(sha(5), "side")), {STEPS: 12})
    assert main(["accept", "merge"]) == 0
    stored.run(side, {STEPS: 12})
    assert states(stored) == {"side": "accepted"}


def test_a_kind_is_accepted_or_reopened_alone(stored, capsys):
    stored.history({BYTES: [1, 2], MEMORY: [1.0, "SIGSEGV"], STEPS: [1, 3]})

    def accepted():
        return {row["category"] for row in listed(capsys)["rows"] if row["state"] == "accepted"}

    assert main(["accept", sha(1), "--kind", "memory"]) == 0
    assert "This covers memory (1 series, 2.00×)." in capsys.readouterr().err
    assert accepted() == {"memory"}
    assert main(["accept", sha(1), "--kind", "Failure", "--kind", "counter"]) == main(["regressions"]) == 0
    assert main(["reopen", sha(1), "--kind", "failure"]) == 0
    assert accepted() == {"memory", "counter"}
    assert main(["accept", sha(1), "--kind", "speed"]) == 2
    assert "its kinds are failure, counter, memory" in capsys.readouterr().err


def test_every_decision_is_shown_with_its_note_and_time_also_after_merging(stored, capsys):
    start = datetime.now(UTC)
    other = Results("other.db")
    other.run(0, {metric("first"): 1.0})  # so that the series have other ids
    stored.history({STEPS: [1, 2], BYTES: [1, 3]})
    assert main(["import", str(stored.path), "--db", "other.db"]) == 0
    assert main(["accept", sha(1), "--note", "Ann: worth it"]) == 0
    assert main(["accept", sha(1), "--db", "other.db"]) == 0
    assert main(["reopen", sha(1), "--kind", "memory", "--note", "Bo: not the memory"]) == 0
    for _ in range(2):
        assert main(["import", "other.db"]) == main(["import", str(stored.path), "--db", "other.db"]) == 0

    ours, theirs = listed(capsys), listed(capsys, "--db", "other.db")

    assert (ours["alerts"], ours["rows"]) == (theirs["alerts"], theirs["rows"])
    decisions = ours["alerts"][0]["decisions"]
    assert [(one["accepted"], one["note"], [kind["ratio"] for kind in one["kinds"]]) for one in decisions] == [
        (True, "Ann: worth it", [3, 2]),
        (True, "", [3, 2]),
        (False, "Bo: not the memory", [3]),
    ]
    times = [datetime.fromisoformat(one["time"]) for one in decisions]
    assert start <= times[0] < times[1] < times[2] <= datetime.now(UTC)
    main(["regressions"])
    out = capsys.readouterr().out
    assert "Note: Ann: worth it" in out and f"Reopened on {times[2]:%Y-%m-%d %H:%M} UTC for memory" in out


@pytest.mark.both_databases
@pytest.mark.parametrize("is_merged", [False, True])
def test_what_the_release_accepted_and_sent_stays_so_and_covers_nothing_new(location, capsys, is_merged):
    """The release told v8 and v9 as one alert. `newest` was 15% slower at its last commit, v20."""
    with closing(sqlite3.connect("old.db")) as connection:
        connection.executescript(RELEASED_DUMP.read_text("utf-8"))
    if is_merged:
        assert main(["import", "old.db"]) == 0
    else:
        back_up(open_backend("old.db"), str(location))

    def due():
        capsys.readouterr()
        assert main(["notify", "--dry-run", "--suspected"]) == 0
        return [json.loads(line)["commit"] for line in capsys.readouterr().out.splitlines()]

    alerts = {
        one["commit"]: (one["state"], *(each["note"] for each in one["decisions"])) for one in listed(capsys)["alerts"]
    }
    assert alerts == {
        "v8": ("accepted", "Made-up note"),
        "v9": ("accepted", "Made-up note"),
        "v15": ("confirmed", "First thought", "Second thought"),
        "v20": ("accepted", "Only 15%"),
    }
    assert main(["reopen", "v8"]) == 0
    assert due() == []

    stored = Results(location, "test-data")
    series = next(one for one in stored.store.series.values() if one.benchmark == "newest")
    for index, value in enumerate(noisy([400] * 5, 0.003), 21):
        stored.run(replace(commit(0), hash=f"v{index}"), {series: value}, machine=series.machine)
    assert (states(stored)["v20"], states(stored)["v21"], due()) == ("accepted", "confirmed", ["v21"])
