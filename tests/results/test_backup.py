"""Backups, migrations, and databases in every format that was released."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from postgres_server import PASSWORD, unused_name
from stored_results import LATENCY, MACHINE, MEMORY, Results, commit, sha

from longwatch.cli import main
from longwatch.results.alerts import find_regressions
from longwatch.results.errors import DatabaseError
from longwatch.results.records import Measurement, Run
from longwatch.results.store import Store, backend, database, schema
from longwatch.results.store.backend import FORMAT_VERSIONS, VERSION_TABLE, open_backend
from longwatch.results.store.backup import back_up
from longwatch.results.store.database import Database
from longwatch.results.store.migrations import upgrade
from longwatch.results.store.writer import Writer

FORMATS = Path(__file__).parent / "formats"
both_databases = pytest.mark.both_databases

NEXT_MIGRATION = """
from alembic import op

revision, down_revision = "9999", {previous!r}


def upgrade():
    op.execute("UPDATE measurements SET value = 2 * value")
    op.execute({last_step!r})
"""


def fixture(version, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((FORMATS / f"{version}.sql").read_text(encoding="utf-8"))
    return path


def contents(location):
    opened = Database(location)
    return {name: opened.query(f"SELECT * FROM {name} ORDER BY 1, 2") for name in schema.metadata.tables}


def values(location):
    return [value for (value,) in open_backend(location).query("SELECT value FROM measurements ORDER BY id", {})]


@both_databases
@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_a_database_of_each_released_format_opens_whole_and_takes_new_results(location, capsys, version):
    back_up(open_backend(fixture(version, Path("old.db"))), str(location))
    expected = [json.loads(line) for line in (FORMATS / f"{version}.jsonl").read_text().splitlines()]

    assert main(["export"]) == 0

    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [{name: row[name] for name in expected[0]} for row in rows] == expected
    store = Store.open(location, "test-data")
    assert [one.hash for one in store.line] == [sha(index) for index in range(5)]
    alerts = {alert.commit.hash: alert.state for alert in find_regressions(store).alerts}
    assert alerts == {sha(2): "accepted", sha(4): "confirmed"}
    steps = next(series for series in store.series.values() if series.name == "steps")
    run = Run("test-data", commit(5), steps.machine, steps.environment)
    Writer(store.database).import_runs([(run, [Measurement(steps, 6)])])
    assert [point.value for point in Store.open(location, "test-data").history(steps.id)] == [4, 5, 5, 6]


@both_databases
def test_what_the_release_measured_is_upgraded_whole(location, capsys):
    data = Path(__file__).parents[1] / "released/data"
    with closing(sqlite3.connect("old.db")) as connection:
        connection.executescript((data / "database.sql").read_text("utf-8"))
    back_up(open_backend("old.db"), str(location))
    expected = [json.loads(line) for line in (data / "export.jsonl").read_text("utf-8").splitlines()]

    assert main(["export"]) == 0

    out, err = capsys.readouterr()
    fields = ("commit", "benchmark", "params", "value", "samples")
    assert [[json.loads(line)[name] for name in fields] for line in out.splitlines()] == [
        [row[name] for name in fields] for row in expected
    ]
    assert "from format 0001" in err


def test_every_table_survives_the_way_to_postgresql_and_back(location, postgres, capsys):
    before, url = contents(fixture(FORMAT_VERSIONS[-1], location)), postgres.url(unused_name())
    assert all(before.values())

    assert main(["db", "backup", url]) == main(["db", "backup", "--db", url]) == 0

    out = capsys.readouterr().out
    backup = Path(out.splitlines()[1])
    assert contents(url) == contents(backup) == before
    assert PASSWORD not in out and PASSWORD.encode() not in backup.read_bytes()


@both_databases
def test_backups_taken_during_a_run_hold_whole_cells_only(stored):
    run, stop = stored.writer.start_run(Run("demo", commit(0), MACHINE)), threading.Event()
    cell = [Measurement(LATENCY, 1.0), Measurement(MEMORY, 1.0)]

    def measure():
        while not stop.is_set():
            stored.writer.add(run, cell)

    stored.writer.add(run, cell)
    running = threading.Thread(target=measure)
    running.start()
    try:
        copies = [back_up(open_backend(stored.path), "backups/").path for _ in range(3)]
    finally:
        stop.set()
        running.join()

    assert sorted(Path("backups").absolute().iterdir()) == sorted(copies)
    for copy in copies:
        store = Store(Database(copy, create=True))
        assert list(store.revisions.values()) == [len(store.observations()) / 2] * 2


def test_a_backup_holds_what_is_only_in_the_write_ahead_log(stored):
    with closing(sqlite3.connect(stored.path)) as reader:
        reader.execute("SELECT * FROM runs").fetchall()
        stored.run(0, {LATENCY: 1.0})
        assert values(shutil.copy(stored.path, "plain-copy.db")) == []
        assert values(back_up(open_backend(stored.path)).path) == [1]


@both_databases
def test_a_backup_overwrites_nothing(stored, capsys):
    stored.run(0, {LATENCY: 1.0})
    Results("other.db").run(0, {LATENCY: 2.0})
    Path("stale.db-wal").touch()
    for destination in (str(stored.path), "stale.db"):
        assert main(["db", "backup", destination, "--db", "other.db"]) == 2
        assert "overwrites nothing" in capsys.readouterr().err
    assert values(stored.path) == [1]


def test_a_backup_of_nothing_is_refused(location, capsys):
    assert main(["db", "backup"]) == 2
    assert "no results" in capsys.readouterr().err and not list(Path().iterdir())


@pytest.fixture
def release_next_format(tmp_path, monkeypatch):
    def release(last_step):
        scripts = shutil.copytree(upgrade.SCRIPTS, tmp_path / "scripts")
        script = NEXT_MIGRATION.format(previous=FORMAT_VERSIONS[-1], last_step=last_step)
        (scripts / "versions/v9999.py").write_text(script)
        monkeypatch.setattr(upgrade, "SCRIPTS", scripts)
        monkeypatch.setattr(backend, "FORMAT_VERSIONS", (*FORMAT_VERSIONS, "9999"))
        monkeypatch.setattr(database, "FORMAT_VERSION", "9999")

    return release


@both_databases
def test_a_migration_backs_up_first_and_once(stored, release_next_format, capsys):
    stored.run(0, {LATENCY: 1.0})
    release_next_format("CREATE TABLE more (id INTEGER)")

    Database(stored.path)
    Database(stored.path)

    (backup,) = Path().glob("*.backup")
    assert backup.name in capsys.readouterr().err
    assert (values(backup), values(stored.path)) == ([1], [2])
    assert open_backend(backup).query(f"SELECT * FROM {VERSION_TABLE}", {}) == [(FORMAT_VERSIONS[-1],)]


@both_databases
def test_a_migration_that_fails_changes_nothing(stored, release_next_format):
    stored.run(0, {LATENCY: 1.0})
    release_next_format("DROP TABLE absent")
    with pytest.raises(DatabaseError, match="absent"):
        Database(stored.path)
    assert values(stored.path) == [1]
    assert stored.database.query(f"SELECT * FROM {VERSION_TABLE}") == [(FORMAT_VERSIONS[-1],)]
