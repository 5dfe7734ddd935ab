"""What only PostgreSQL has: a server, users and passwords. Tests marked `both_databases` cover the rest."""

import sys

import pytest
from postgres_server import PASSWORD, unused_name
from stored_results import LATENCY, Results

from longwatch.cli import main
from longwatch.results.errors import DatabaseError, NoResultsError
from longwatch.results.store.backend import VERSION_TABLE
from longwatch.results.store.database import Database


def refusal(capsys, *arguments):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    return err


def test_only_a_writer_creates_the_database_under_any_name(postgres):
    url = postgres.url("nightly%20%22results%22%25")
    with pytest.raises(NoResultsError):
        Database(url)
    Results(url).run(0, {LATENCY: 1.0})
    assert Database(url.replace("postgresql:", "postgres:")).query("SELECT current_database()") == [
        ('nightly "results"%',)
    ]


def test_a_writer_outlives_the_loss_of_its_connections(postgres):
    stored = Results(postgres.new_schema())
    stored.run(0, {LATENCY: 1.0})
    postgres.execute("SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE application_name='longwatch'")
    stored.run(1, {LATENCY: 2.0})
    assert [one.value for one in stored.store.observations()] == [1, 2]


def test_a_user_without_rights_is_told_what_to_ask_for(postgres):
    user = unused_name()
    postgres.execute(f"CREATE USER {user} PASSWORD 'a@b'")
    postgres.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(DatabaseError, match="createdb"):
        Database(postgres.url(unused_name(), user, "a%40b"), create=True)
    with pytest.raises(DatabaseError, match="grant"):
        Database(postgres.url("postgres", user, "a%40b"), create=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (f"UPDATE {VERSION_TABLE} SET version_num = '9999'", "upgrade Longwatch"),
        (f"DROP TABLE {VERSION_TABLE}", "another program"),
    ],
)
def test_a_newer_or_foreign_database_is_refused_and_keeps_its_rows(postgres, change, message):
    stored = Results(postgres.new_schema())
    stored.run(0, {LATENCY: 1.0})
    with stored.database.transaction() as connection:
        connection.exec_driver_sql(change)
    with pytest.raises(DatabaseError, match=message):
        Database(stored.path, create=True)
    assert stored.database.query("SELECT value FROM measurements") == [(1.0,)]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://tester:wrong-s3cret@/postgres?host={server}", "password authentication failed"),
        ("postgresql://tester:s3cret@/postgres?host={empty}", "that the server is running"),
        (f"postgresql://tester@/absent?host={{server}}&password={PASSWORD}", "no results in"),
        ("postgresql://tester:a@s3cret@/postgres?host={server}", "%40"),
        ("postgresql://tester:s3cret/postgres?host={server}", "neither a path nor"),
        ("postgresql:/tester:s3cret@/postgres?host={server}", "neither a path nor"),
        ("postgresql+nosuch://tester:s3cret@/postgres?host={server}", "neither a path nor"),
        ("host={server} user=tester password=s3cret", "neither a path nor"),
    ],
)
def test_no_message_holds_the_password(postgres, capsys, tmp_path, url, message):
    line = refusal(capsys, "export", "--db", url.format(server=postgres.folder, empty=tmp_path))
    assert message in line and "s3cret" not in line


@pytest.mark.parametrize("verb", ["export", "import"])
def test_a_url_in_the_wrong_place_is_quoted_without_its_password(location, capsys, verb):
    line = refusal(capsys, verb, "postgresql://tester:s3cret@/results")
    assert "tester:***@" in line and "s3cret" not in line


def test_a_missing_driver_names_the_extra(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "[postgres]" in refusal(capsys, "export", "--db", f"postgresql:///results?host={tmp_path}")
