import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.dialects import postgresql
from sqlalchemy.schema import CreateTable
from stored_results import LATENCY, MACHINE, commit

from longwatch.results import migrations, schema
from longwatch.results.database import FORMAT_VERSION, VERSION_TABLE, Database
from longwatch.results.errors import DatabaseError, NoResultsError
from longwatch.results.records import Measurement, Run
from longwatch.results.store import Store
from longwatch.results.writer import Writer


def execute(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def test_the_migrations_build_exactly_the_declared_schema(stored):
    with stored.database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
    assert ScriptDirectory(Path(migrations.__file__).parent).get_heads() == [FORMAT_VERSION]


def test_the_schema_compiles_for_postgresql_with_wide_ids():
    tables = {
        table.name: str(CreateTable(table).compile(dialect=postgresql.dialect()))
        for table in schema.metadata.sorted_tables
    }
    assert "id BIGSERIAL" in tables["measurements"]
    assert "value DOUBLE PRECISION" in tables["measurements"]


def test_a_new_database_is_in_wal_mode(stored):
    assert execute(stored.path, "PRAGMA journal_mode") == [("wal",)]


def test_reading_creates_no_database(tmp_path):
    with pytest.raises(NoResultsError, match="longwatch run"):
        Database(tmp_path / "absent.db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["a b.db", "what?.db", "100%#.db", "new/folder/x.db"])
def test_any_file_name_works(tmp_path, name):
    Database(tmp_path / name, create=True)
    assert execute(tmp_path / name, f"SELECT * FROM {VERSION_TABLE}") == [(FORMAT_VERSION,)]


def test_a_url_and_the_variable_name_the_same_file(stored, monkeypatch):
    assert Database(f"sqlite:///{stored.path}").path == Database("sqlite:///longwatch.db").path == stored.path
    monkeypatch.chdir("/")
    monkeypatch.setenv("LONGWATCH_DB", str(stored.path))
    assert Database().path == stored.path


@pytest.mark.parametrize(
    ("location", "message"),
    [("nosuchdb://x", "neither a path nor"), ("sqlite://", "in memory"), (":memory:", "in memory"), (".", "cannot be")],
)
def test_a_bad_location_is_refused(location, message):
    with pytest.raises(DatabaseError, match=message):
        Database(location, create=True)


def damage(path):
    content = path.read_bytes()
    path.write_bytes(content[:100] + b"\xff" * (len(content) - 100))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("commit,value\n" * 100), "not a SQLite database"),
        (damage, "damaged"),
        (lambda path: execute(path, f"UPDATE {VERSION_TABLE} SET version_num = '9999'"), "upgrade Longwatch"),
        (lambda path: execute(path, f"DROP TABLE {VERSION_TABLE}"), "another program"),
    ],
)
def test_an_unusable_database_is_explained_and_left_as_it_was(stored, spoil, message):
    spoil(stored.path)
    content = stored.path.read_bytes()
    with pytest.raises(DatabaseError, match=message):
        Database(stored.path, create=True)
    assert stored.path.read_bytes() == content


def test_a_lock_stops_writers_with_a_message_and_no_reader(stored):
    stored.history({LATENCY: [1.0, 2.0]})
    with closing(sqlite3.connect(stored.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseError, match="locked by another process"):
            Writer(Database(stored.path, lock_timeout_s=0.05)).start_run(Run("demo", commit(2), MACHINE))
        assert len(stored.regressions().alerts) == 1


def test_eight_writers_that_create_one_database_lose_no_row(tmp_path):
    def write(index):
        writer = Writer(Database(tmp_path / "shared.db", create=True))
        run = writer.start_run(Run("demo", commit(0), MACHINE))
        for step in range(3):
            writer.add(run, [Measurement(LATENCY, 1.0 + 3 * index + step)])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    assert sorted(one.value for one in Store.open(tmp_path / "shared.db").observations()) == list(range(1, 25))
