"""Disks that are read-only or full."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from disks import no_file_beyond, read_only
from stored_results import LATENCY, sha

from longwatch.cli import main
from longwatch.files import write_whole
from longwatch.measure.runner.asv_results import write_json
from longwatch.results.store.backend import FORMAT_VERSIONS

FORMATS = Path(__file__).parents[1] / "results/formats"


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
@pytest.mark.parametrize("beside", [(), ("-wal",), ("-wal", "-shm")])
def test_a_read_only_database_is_read_merged_and_restored(location, tmp_path, capsys, version, beside):
    def exported(db):
        capsys.readouterr()
        assert main(["export", "--db", db]) == 0
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        return [(row["commit"], row["benchmark"], row["value"]) for row in rows]

    (folder := tmp_path / "archive").mkdir()
    with closing(sqlite3.connect("live.db")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.executescript((FORMATS / f"{version}.sql").read_text(encoding="utf-8"))
        if not beside:  # otherwise all rows are in the log alone
            connection.execute("PRAGMA wal_checkpoint")
        for suffix in ("", *beside):
            shutil.copy(f"live.db{suffix}", folder / f"old.db{suffix}")
    rows = map(json.loads, (FORMATS / f"{version}.jsonl").read_text().splitlines())
    expected, old = [(row["commit"], row["benchmark"], row["value"]) for row in rows], str(folder / "old.db")

    with read_only(folder):
        assert exported(old) == expected
        assert main(["compare", sha(0), sha(2), "--db", old, "--project", "test-data"]) == 1
        assert main(["regressions", "--db", old, "--project", "test-data"]) == 1
        assert main(["import", old, "--db", "merged.db"]) == 0
        assert main(["db", "backup", "restored.db", "--db", old]) == 0
        assert main(["accept", sha(4), "--note", "fine", "--db", old, "--project", "test-data"]) == 2
        assert f"{old} is read-only" in capsys.readouterr().err
    assert exported("merged.db") == exported("restored.db") == expected


def test_a_report_that_does_not_fit_leaves_the_previous_one(stored, capsys):
    stored.history({LATENCY: [1.0] * 8 + [2.0] * 8})
    assert main(["report", "--output", "out/report.html"]) == 0
    previous = Path("out/report.html").read_bytes()
    with no_file_beyond(len(previous) // 2):
        assert main(["report", "--output", "out/report.html"]) == 2
    assert "cannot write out/report.html: File too large" in capsys.readouterr().err
    assert [path.read_bytes() for path in Path("out").iterdir()] == [previous]


@pytest.mark.parametrize("write", [write_whole, write_json])
def test_a_file_keeps_its_content_until_the_new_is_whole_and_then_its_link_and_permissions(tmp_path, write):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    with no_file_beyond(100), pytest.raises(OSError, match=f"File too large: '{link}'"):
        write(link, "new" * 100)
    assert real.read_text() == "old"
    write(link, "new")
    assert (real.read_text().strip('"'), real.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o640, True)
    assert sorted(tmp_path.iterdir()) == [link, real]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("num_commits", [1, 100])
def test_an_export_to_a_full_disk_exits_2(stored, num_commits):
    stored.history({LATENCY: [1.0] * num_commits})
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "longwatch.cli", "export"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr.endswith(b"No space left on device; free some space and try again\n")
