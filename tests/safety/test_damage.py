"""A damaged database is refused, and never read as other figures."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from stored_results import LATENCY, MEMORY, STEPS, ToyRepository, sha

from longwatch.cli import main
from longwatch.measure.doctor.checks import check_database
from longwatch.results.errors import DatabaseError
from longwatch.results.store import Store, database
from longwatch.results.store.database import Database

PAGE_BYTES = 4096
COMMANDS = [
    ["db", "backup"],
    ["export"],
    ["import", "longwatch.db", "--db", "other.db"],
    ["push"],
    ["dashboard", "--port", "0"],
    ["report", "--output", "report.html"],
    ["regressions"],
    ["compare", sha(0), sha(1)],
]


@pytest.fixture
def content(stored):
    """Of a database whose samples, reasons and details each fill pages of their own."""
    stored.run(0, {LATENCY: (1.5,) * 1500, MEMORY: "a long traceback " * 500}, details={"note": "x" * 9000})
    stored.run(1, {LATENCY: (3.5,) * 600, MEMORY: 100})
    return stored.path.read_bytes()


def zeroed(content, page):
    return content[: page * PAGE_BYTES] + bytes(PAGE_BYTES) + content[(page + 1) * PAGE_BYTES :]


def read_everything(path):
    store = Store.open(path)
    return store.observations(), [run.details for run in store.runs()]


@pytest.mark.parametrize("spoil", [lambda content: content[:-50], lambda content: content[:-4096] + bytes(4096)])
def test_every_command_refuses_a_damaged_file(stored, content, capsys, spoil):
    subprocess.run(["git", "init", "-q", "--bare", "remote"], check=True)
    ToyRepository(Path.cwd()).git("remote", "add", "origin", "remote")
    stored.path.write_bytes(spoiled := spoil(content))
    for command in COMMANDS:
        assert main(command) == 2, command
        out, err = capsys.readouterr()
        assert not out and "is damaged" in err and "restore a backup" in err, command
    assert any("is damaged" in finding.detail for finding in check_database(None))
    assert stored.path.read_bytes() == spoiled


def test_a_file_cut_by_any_number_of_bytes_is_refused_without_reading_it_all(stored, content, monkeypatch):
    monkeypatch.setattr(database, "_QUICKLY_CHECKED_BYTES", 0)
    for size in [1, 15, 99, *range(512, len(content), 512), len(content) - 1]:
        stored.path.write_bytes(content[:size])
        with pytest.raises(DatabaseError, match="damaged"):
            Database(stored.path)


def test_a_part_of_a_page_is_damage_unless_the_log_holds_that_page(stored, content, tmp_path):
    with closing(sqlite3.connect(stored.path)) as open_elsewhere:
        open_elsewhere.execute("SELECT * FROM runs").fetchall()
        stored.run(2, {LATENCY: (2.5,) * 1500})
        log, expected = Path(f"{stored.path}-wal").read_bytes(), read_everything(stored.path)
    for name, kept in (("growing.db", content + b"\1" * 50), ("cut.db", content[:-50])):
        (tmp_path / name).write_bytes(kept)
        (tmp_path / f"{name}-wal").write_bytes(log)
    assert read_everything(tmp_path / "growing.db") == expected
    with pytest.raises(DatabaseError, match="damaged"):
        Database(tmp_path / "cut.db")


def test_any_zeroed_page_fails_the_check_and_is_never_read_as_figures(stored, content, monkeypatch):
    monkeypatch.setattr(database, "_QUICKLY_CHECKED_BYTES", 0)  # as for a large file
    expected = read_everything(stored.path)
    assert stored.database.query("PRAGMA freelist_count") == [(0,)]
    for page in range(len(content) // PAGE_BYTES):
        stored.path.write_bytes(zeroed(content, page))
        with pytest.raises(DatabaseError, match="damaged"):
            Database(stored.path).check()
        try:
            assert read_everything(stored.path) == expected
        except DatabaseError as error:
            assert "damaged" in str(error)


def test_samples_that_really_are_zero_are_no_damage(stored):
    stored.run(0, {STEPS: (7.0,) * 1000 + (0.0,) * 900, MEMORY: (0.0,) * 2000})
    assert [one.value for one in Store.open(stored.path).observations()] == [7, 0]


@pytest.mark.parametrize(
    "spoiled",
    ["substr(content, 1, 90)", "'[]'", "replace(content, '2.0', '9.0')", "zeroblob(99)", "CAST(x'ff' AS TEXT)"],
)
def test_a_damaged_analysis_is_worked_out_again(stored, capsys, spoiled):
    stored.history({LATENCY: [1.0] * 8 + [2.0] * 8})
    expected = main(["regressions"]), capsys.readouterr().out
    with closing(sqlite3.connect(stored.path, isolation_level=None)) as connection:
        assert connection.execute(f"UPDATE cache SET content = {spoiled} WHERE content <> {spoiled}").rowcount == 1
    assert (main(["regressions"]), capsys.readouterr().out) == expected
    assert stored.store.cached("analysis")
