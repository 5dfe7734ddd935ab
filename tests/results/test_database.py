import multiprocessing
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from disks import no_file_beyond
from postgres_server import unused_name
from stored_results import LATENCY, MACHINE, MEMORY, commit

from longwatch.cli import main
from longwatch.results.errors import DatabaseError, NoResultsError
from longwatch.results.records import Measurement, Run, RunStatus
from longwatch.results.store import Store, database, migrations, schema
from longwatch.results.store.backend import FORMAT_VERSION, FORMAT_VERSIONS, VERSION_TABLE
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer

both_databases = pytest.mark.both_databases


def execute(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


@both_databases
def test_the_migrations_build_exactly_the_declared_schema(stored):
    with stored.database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
    scripts = ScriptDirectory(Path(migrations.__file__).parent).walk_revisions()
    assert tuple(script.revision for script in scripts) == FORMAT_VERSIONS[::-1]


@both_databases
def test_ids_of_measurements_and_values_have_64_bits(stored):
    stored.run(0, {LATENCY: 1 + 2**-50})
    with stored.database.transaction() as connection:
        connection.exec_driver_sql(f"UPDATE measurements SET id = {2**40}")
    assert stored.database.query("SELECT id, value FROM measurements") == [(2**40, 1 + 2**-50)]


def test_a_new_database_is_in_wal_mode(stored):
    assert execute(stored.path, "PRAGMA journal_mode") == [("wal",)]


def test_reading_creates_no_database(tmp_path):
    with pytest.raises(NoResultsError, match="longwatch run"):
        Database(tmp_path / "absent.db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["a b.db", "what?.db", "100%#.db", "new/folder/x.db", "postgres.db"])
def test_any_file_name_works(tmp_path, name):
    Database(tmp_path / name, create=True)
    assert execute(tmp_path / name, f"SELECT * FROM {VERSION_TABLE}") == [(FORMAT_VERSION,)]


def test_a_url_and_the_variable_name_the_same_file(stored, monkeypatch):
    assert Database(f"sqlite:///{stored.path}").path == Database("sqlite:///longwatch.db").path == stored.path
    monkeypatch.chdir("/")
    monkeypatch.setenv("LONGWATCH_DB", str(stored.path))
    assert Database().path == stored.path


@pytest.mark.parametrize(
    ("name", "message"),
    [("nosuchdb://x", "neither a path nor"), ("sqlite://", "in memory"), (":memory:", "in memory"), (".", "cannot be")],
)
def test_a_bad_location_is_refused(name, message):
    with pytest.raises(DatabaseError, match=message):
        Database(name, create=True)


def overwrite(path, start, end=None):
    content = bytearray(path.read_bytes())
    content[start:end] = b"\xff" * len(content[start:end])
    path.write_bytes(content)


def damage_a_page_that_no_import_touches(path):
    [(page,)] = execute(path, "SELECT rootpage FROM sqlite_master WHERE name = 'triage'")
    [(size,)] = execute(path, "PRAGMA page_size")
    overwrite(path, (page - 1) * size, page * size)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("commit,value\n" * 100), "not a SQLite database"),
        (lambda path: overwrite(path, 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged"),
        (damage_a_page_that_no_import_touches, "damaged"),
        (lambda path: execute(path, f"UPDATE {VERSION_TABLE} SET version_num = '9999'"), "upgrade Longwatch"),
        (lambda path: execute(path, f"UPDATE {VERSION_TABLE} SET version_num = '0'"), "has format 0 "),
        (lambda path: execute(path, f"DROP TABLE {VERSION_TABLE}"), "another program"),
    ],
)
def test_an_unusable_database_is_explained_and_left_as_it_was(stored, capsys, spoil, message):
    Path("new.csv").write_text("commit,benchmark,value,unit\nv1,parse,1.5,seconds\n")
    spoil(stored.path)
    content = stored.path.read_bytes()
    with pytest.raises(DatabaseError, match=message):
        Database(stored.path, create=True)
    for command in (["import", "new.csv"], ["db", "backup"]):
        assert main(command) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert stored.path.read_bytes() == content
    assert sorted(path.name for path in Path().iterdir()) == ["longwatch.db", "new.csv"]


@pytest.mark.parametrize("command", [["import", "new.csv"], ["db", "backup"]])
def test_a_full_disk_is_named_and_nothing_is_left_half_written(stored, capsys, command):
    stored.history({LATENCY: [1.0, 2.0]})
    rows = (f"v1,parse{index},1.5,seconds\n" for index in range(300))
    Path("new.csv").write_text("commit,benchmark,value,unit\n" + "".join(rows))
    content = stored.path.read_bytes()
    with no_file_beyond(40_000):
        code = main(command)
    assert code == 2 and "free some space" in capsys.readouterr().err
    assert stored.path.read_bytes() == content
    assert [one.value for one in stored.store.observations()] == [1, 2]
    assert not list(Path().glob("*.backup*"))
    assert main(command) == 0


@both_databases
def test_a_lock_stops_writers_with_a_message_and_no_reader(stored):
    stored.history({LATENCY: [1.0, 2.0]})
    with stored.database.transaction():
        with pytest.raises(DatabaseError, match="locked by another process"):
            Writer(Database(stored.path, lock_timeout_s=0.05)).start_run(Run("demo", commit(2), MACHINE))
        assert len(stored.regressions().alerts) == 1


@both_databases
def test_a_writer_says_that_it_waits_for_a_lock_and_then_goes_on(stored, monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(database, "_SILENT_WAIT_S", 0.01)
    monkeypatch.setattr(database, "print", lambda *_, **__: said.set(), raising=False)
    writing = threading.Thread(target=stored.run, args=(0, {LATENCY: 1.0}))
    with stored.database.transaction():
        writing.start()
        assert said.wait(60)
    writing.join()
    assert [one.value for one in stored.store.observations()] == [1]


def write_as_one_of_eight(location, index, start):
    start.wait()
    writer = Writer(Database(location, create=True))
    run = writer.start_run(Run("demo", commit(index % 2), MACHINE))
    for step in range(5):
        # Half of them take the series in the other order, which is how writers deadlock.
        metrics = [LATENCY, MEMORY] if index % 2 else [MEMORY, LATENCY]
        writer.add(run, [Measurement(metric, 1.0 + 5 * index + step) for metric in metrics])
    writer.finish_run(run)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_eight_processes_that_create_one_database_lose_no_row(tmp_path, request, kind):
    where = tmp_path / "new" / "shared.db" if kind == "sqlite" else request.getfixturevalue(kind).url(unused_name())
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "psycopg", "alembic.command", "longwatch.results.store.writer"])
    start = context.Barrier(8, timeout=300)
    writers = [context.Process(target=write_as_one_of_eight, args=(where, index, start)) for index in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()

    assert [writer.exitcode for writer in writers] == [0] * 8
    store = Store.open(where)
    assert [run.status for run in store.runs()] == [RunStatus.COMPLETE] * 8
    assert list(store.revisions.values()) == [40, 40]
    for series_id in store.series:
        assert sorted(one.value for one in store.observations(series_ids=[series_id])) == list(range(1, 41))
