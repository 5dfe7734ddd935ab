"""Merging databases, by `import` and through a git branch, and one alert from runners that take turns."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from stored_results import LATENCY, MACHINE, STEPS, Results, ToyRepository, commit, metric, sha

from longwatch.cli import main
from longwatch.results.alerts.shifts import State
from longwatch.results.alerts.triage import decide
from longwatch.results.exchange import branch as data_branch
from longwatch.results.exchange.export import export_rows
from longwatch.results.records import Machine, Measurement, Run, RunStatus
from longwatch.results.store import Store
from longwatch.results.store.database import Database

SHORT, MEDIUM, LONG = (metric("ttft", length=length) for length in (1, 2, 3))
OTHER = Machine.from_hardware("other", {"cpu": "Ice Lake", "cores": 2})


def shard(path, planned, elsewhere, readings, at=0):
    """Without all its readings, it is left as a killed run is."""
    results = Results(Path(path))
    details = {"elsewhere": [[one.suite, one.params] for one in elsewhere]}
    cells = tuple(one.cell for one in planned)
    run = results.writer.start_run(Run("demo", commit(at), MACHINE, batch=str(path), planned=cells, details=details))
    results.writer.add(run, [Measurement(one, samples=(value, value)) for one, value in readings.items()])
    if len(readings) == len(planned):
        results.writer.finish_run(run)
    return results, run


def rows(location):
    return sorted(export_rows(Database(location)), key=str)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LONGWATCH_DB", raising=False)
    return tmp_path


@pytest.fixture
def clone(folder, monkeypatch):
    repository = ToyRepository(folder / "clone")
    repository.commit("Start")
    repository.git("clone", "--bare", ".", folder / "remote.git")
    repository.git("remote", "add", "origin", folder / "remote.git")
    monkeypatch.chdir(repository.root)
    return repository


def on_remote(*arguments):
    return subprocess.check_output(["git", "-C", "../remote.git", *arguments], text=True).split()


@pytest.mark.both_databases
def test_shards_merge_into_exactly_their_rows_and_merging_again_adds_nothing(stored, capsys):
    shard("shards/a/longwatch.db", [SHORT, MEDIUM], [LONG], {SHORT: 1, MEDIUM: 2})
    shard("shards/b/longwatch.db", [LONG], [SHORT, MEDIUM], {LONG: 3})
    expected = sorted(rows("shards/a/longwatch.db") + rows("shards/b/longwatch.db"), key=str)

    assert [main(["import", "shards"]), main(["import", "shards"])] == [0, 0]

    assert rows(None) == expected
    assert capsys.readouterr().out.splitlines() == [
        "Imported 3 new measurements from 2 files into demo.",
        "Imported 0 new measurements from 2 files into demo; 3 already stored.",
    ]


def test_the_cells_of_a_lost_shard_and_of_a_killed_one_are_missing_until_they_arrive(folder, capsys):
    killed, run = shard("a.db", [SHORT, MEDIUM], [LONG], {SHORT: 1})

    assert main(["import", "a.db"]) == 0

    assert capsys.readouterr().out.splitlines()[1:4] == [
        f"Missing: 2 of 3 cells at {sha(0)[:8]} Change 0",
        "  suite(length=2)",
        "  suite(length=3)",
    ]
    assert Store.open().runs()[0].status is RunStatus.INCOMPLETE
    killed.writer.add(run, [Measurement(MEDIUM, 2)])
    killed.writer.finish_run(run)
    shard("no-suffix", [LONG], [SHORT, MEDIUM], {LONG: 3})
    assert main(["import", "a.db", "no-suffix"]) == 0
    assert "Missing" not in capsys.readouterr().out
    assert ({run.status for run in Store.open().runs()}, len(rows(None))) == ({RunStatus.COMPLETE}, 3)


def test_a_damaged_a_newer_and_a_foreign_database_are_named_and_left_alone_and_the_rest_goes_in(folder, capsys):
    for name in ("good.db", "cut.db", "newer.db"):
        shard(name, [SHORT], [], {SHORT: 1})
    os.truncate("cut.db", 10_000)
    Path("text.db").write_text("not a database " * 100)
    for name, sql in [
        ("newer.db", "UPDATE longwatch_version SET version_num = '9'"),
        ("foreign.db", "CREATE TABLE t (a)"),
    ]:
        with closing(sqlite3.connect(name, isolation_level=None)) as connection:
            connection.execute(sql)
    before = {path: path.read_bytes() for path in folder.glob("*.db")}

    assert main(["import", *map(str, before)]) == 2

    err = capsys.readouterr().err
    for phrase in ("cut.db is damaged", "newer.db has format 9", "foreign.db: left out", "text.db is not a SQLite"):
        assert phrase in err
    assert len(rows(None)) == 1
    assert {path: path.read_bytes() for path in before} == before


def test_an_accepted_alert_stays_accepted_although_its_series_gets_another_id(folder):
    theirs = Results(folder / "theirs.db")
    theirs.history({STEPS: [1, 2]})
    decide(theirs.store, theirs.regressions().alerts[0], accepted=True, note="Meant")
    ours, _ = shard("longwatch.db", [SHORT], [], {SHORT: 1})

    assert [main(["import", "."]), main(["import", "theirs.db"])] == [0, 0]

    (decision,) = ours.store.triage()
    assert [ours.store.series[one].key for one in decision.series_ids] == [STEPS.key]
    assert [(alert.state, alert.note) for alert in ours.regressions().alerts] == [(State.ACCEPTED, "Meant")]


def test_the_newest_decision_holds_although_an_older_one_is_merged_after_it(folder):
    theirs, ours = Results(folder / "theirs.db"), Results(folder / "longwatch.db")
    for results, accepted in ((theirs, True), (ours, False)):
        results.history({STEPS: [1, 2]})
        decide(results.store, results.regressions().alerts[0], accepted=accepted)

    assert [main(["import", "theirs.db"]), main(["import", "longwatch.db", "--db", "theirs.db"])] == [0, 0]

    assert [results.regressions().alerts[0].state for results in (ours, theirs)] == [State.CONFIRMED] * 2


def test_a_history_branch_in_the_first_format_is_pulled_and_pushed_to(clone, capsys):
    clone.git("checkout", "--orphan", "longwatch-history")
    with closing(sqlite3.connect("longwatch.db.0000")) as connection:
        connection.executescript((Path(__file__).parent / "formats/0001-alerts.sql").read_text("utf-8"))
    clone.git("add", "longwatch.db.0000"), clone.commit("Store"), clone.git("push", "origin", "longwatch-history")
    clone.git("checkout", "main")

    assert main(["pull"]) == main(["accept", "v15"]) == main(["push"]) == main(["pull", "--db", "../b.db"]) == 0

    assert (main(["regressions", "--db", "../b.db"]), len(rows("../b.db"))) == (0, 63)
    assert "Second thought" in capsys.readouterr().out


def test_two_runners_that_push_at_once_lose_no_row_and_a_push_of_nothing_new_adds_no_commit(clone, monkeypatch):
    shard("../a.db", [SHORT], [], {SHORT: 1}), shard("../b.db", [LONG], [], {LONG: 3}, at=1)
    assert (main(["pull"]), Path("longwatch.db").exists()) == (0, False)
    make_commit = data_branch._commit

    def overtaken(*arguments):
        monkeypatch.setattr(data_branch, "_commit", make_commit)
        assert main(["push", "--db", "../b.db"]) == 0
        return make_commit(*arguments)

    monkeypatch.setattr(data_branch, "_commit", overtaken)
    monkeypatch.setattr(data_branch, "PART_BYTES", 50_000)
    assert main(["push", "--db", "../a.db"]) == 0

    assert [main(["pull"]), main(["push"]), main(["pull", "--db", "../b.db"])] == [0, 0, 0]
    assert [row["value"] for row in rows(None)] in ([1, 3], [3, 1]) and rows(None) == rows("../b.db")
    assert len(on_remote("rev-list", "longwatch-history")) == 2
    assert len(on_remote("ls-tree", "--name-only", "longwatch-history")) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["push", "--branch", "main"], "holds other files"),
        (["push", "--branch", "a..b"], "cannot be the name"),
        (["pull", "--remote", "../nowhere"], "git ls-remote failed"),
    ],
)
def test_a_branch_of_code_is_never_written_and_an_outage_is_no_empty_history(clone, capsys, arguments, message):
    shard("longwatch.db", [SHORT], [], {SHORT: 1})
    before = on_remote("show-ref")

    assert main(arguments) == 2

    assert message in capsys.readouterr().err
    assert on_remote("show-ref") == before


def test_runners_that_take_turns_raise_one_alert_for_one_regression_and_it_can_be_accepted(stored):
    for at, seconds in [(0, 1), (1, 1), (2, 2), (3, 2), (4, 2)]:
        stored.run(at, {LATENCY: seconds})
    for at, seconds in [(0, 3), (5, 6), (6, 6), (7, 6)]:
        stored.run(at, {LATENCY: seconds, SHORT: seconds}, machine=OTHER)

    (alert,) = stored.regressions().alerts

    assert (alert.commit.hash, alert.last_good.hash, alert.unmeasured, len(alert.shifts)) == (sha(2), sha(1), (), 3)
    assert [main(["regressions"]), main(["accept", sha(2)]), main(["regressions"])] == [1, 0, 0]


def test_a_shard_that_missed_the_bad_commit_raises_no_second_alert(stored):
    stored.history({SHORT: [1, 2, 2], LONG: [3, None, 7]})

    assert [(alert.commit.hash, len(alert.shifts)) for alert in stored.regressions().alerts] == [(sha(1), 2)]


def test_a_much_larger_change_on_other_hardware_is_an_alert_of_its_own(stored):
    for at, seconds in [(0, 1), (1, 1.2)]:
        stored.run(at, {LATENCY: seconds})
    for at, seconds in [(0, 1), (2, 5)]:
        stored.run(at, {LATENCY: seconds}, machine=OTHER)

    assert {alert.commit.hash for alert in stored.regressions().alerts} == {sha(1), sha(2)}


def test_an_accepted_alert_hides_no_much_larger_regression_that_a_late_shard_finds(stored):
    stored.history({SHORT: [1, 1.3, 1.3, 1.3]})
    assert main(["accept", sha(1)]) == 0
    stored.history({MEDIUM: [1, None, None, None, 1.3, 1.3, 1.3], LONG: [1, None, None, None, 10, 10, 10]})

    found = [(alert.commit.hash, alert.state, len(alert.shifts)) for alert in stored.regressions().alerts]

    assert found == [(sha(4), State.CONFIRMED, 1), (sha(1), State.ACCEPTED, 2)]
    assert [main(["accept", sha(1)]), main(["regressions"])] == [0, 1]
    assert [main(["accept", sha(4)]), main(["regressions"])] == [0, 0]
