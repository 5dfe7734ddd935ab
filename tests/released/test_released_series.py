"""A database and a needle file that the release wrote open whole, and measuring again continues their series.

The functions that make keys and fingerprints here are the release's, copied on purpose: they must not follow the code.
"""

import json
import os
import platform
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
import released_commands as commands
from asv.util import get_cpu_info
from released_commands import DATA, RUNNER, json_lines, longwatch, restore_database
from released_surface import missing_fields

EXPORT = json_lines((DATA / "export.jsonl").read_text("utf-8"))
_SERIES = """
    SELECT series.id, projects.name AS project, source, series.environment, fingerprint, hardware, series.key,
        benchmark, params, version, unit, kind, suite, series.name, higher_is_better,
        COUNT(*) AS num_measurements, COUNT(value) AS num_values
    FROM series JOIN measurements ON series_id = series.id JOIN runs ON run_id = runs.id
        JOIN projects ON series.project_id = projects.id JOIN machines ON series.machine_id = machines.id
    GROUP BY series.id, source
"""


def digest(identity, length):
    return sha256(json.dumps(identity, separators=(",", ":"), sort_keys=True).encode()).hexdigest()[:length]


def series_key(benchmark, params, version, unit):
    return digest([benchmark, json.loads(params), version, unit], 32)


def this_hardware():
    info = Path("/proc/cpuinfo")
    first_cpu = info.read_text().partition("\n\n")[0] if info.exists() else ""
    return {
        "arch": platform.machine(),
        "cpu": " ".join((get_cpu_info() or platform.processor() or platform.machine()).split()),
        "cpu_model": "/".join(re.findall(r"(?m)^(?:cpu family|model|CPU implementer|CPU part)\s*: (.+)$", first_cpu)),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpus": [],
    }


def query(folder, statement, *values):
    with closing(sqlite3.connect(folder / "longwatch.db")) as database, database:
        database.row_factory = sqlite3.Row
        database.create_function("series_key", 4, series_key)
        return [dict(row) for row in database.execute(statement, values)]


def released_part(today, old):
    """`today` without the keys that it has gained. Parameters identify a series, so they may gain none."""
    if not (isinstance(old, dict) and isinstance(today, dict)):
        return today
    return {key: today[key] if key == "params" else released_part(today[key], old[key]) for key in old if key in today}


@pytest.fixture
def database(tmp_path):
    """The release's database, as if it had been written on this machine by this Python."""
    restore_database(tmp_path)
    hardware, environment = this_hardware(), f"checkout-py{sys.version_info.major}.{sys.version_info.minor}"
    statement = "UPDATE machines SET fingerprint = ?, hardware = ? WHERE name = 'runner'"
    query(tmp_path, statement, digest(hardware, 16), json.dumps(hardware, separators=(",", ":")))
    for table in ("runs", "series"):
        query(tmp_path, f"UPDATE {table} SET environment = ? WHERE environment = 'checkout-py3.11'", environment)
    query(tmp_path, "UPDATE series SET version = replace(version, '7b7b7f48', ?)", commands.prose_hash())
    query(tmp_path, "UPDATE series SET key = series_key(benchmark, params, version, unit)")
    return tmp_path


def assert_series_go_on(folder, measure, is_measured):
    """Each series that `is_measured` gains a value, and none changes. Only a new benchmark may start a series."""
    before = {(row["id"], row["source"]): row for row in query(folder, _SERIES)}
    measure(folder)
    after = {(row["id"], row["source"]): row for row in query(folder, _SERIES)}
    known = {row["benchmark"] for row in before.values()}
    assert [row for key, row in after.items() if key not in before and row["benchmark"] in known] == []
    assert any(map(is_measured, before.values()))
    for key, old in before.items():
        gained = {name: old[name] + is_measured(old) for name in ("num_measurements", "num_values")}
        assert after[key] | {"hardware": json.loads(after[key]["hardware"])} == old | gained | {
            "hardware": json.loads(old["hardware"])
        }


def assert_comparable(folder, project, bench):
    """`bench` must not depend on the clock."""
    arguments = f"compare v1 v2 --project {project} --bench {bench} --format json"
    verdicts = {row["verdict"] for row in json.loads(longwatch(folder, arguments))["rows"]}
    assert verdicts == {"unchanged"}


def test_the_copied_functions_give_the_keys_and_fingerprints_that_the_release_stored(tmp_path):
    restore_database(tmp_path)
    assert query(tmp_path, "SELECT * FROM series WHERE key != series_key(benchmark, params, version, unit)") == []
    runner, remote = query(tmp_path, "SELECT * FROM machines ORDER BY id")
    assert json.loads(runner["hardware"]).keys() == this_hardware().keys()
    assert (runner["fingerprint"], remote["fingerprint"]) == (
        digest(json.loads(runner["hardware"]), 16),
        digest("far", 16),
    )


@pytest.mark.parametrize("way", ["opened", "merged", "imported from its export"])
def test_the_released_database_gives_the_released_export(tmp_path, way):
    restore_database(tmp_path)
    shutil.copy(DATA / "export.jsonl", tmp_path)
    if way != "opened":
        (tmp_path / "longwatch.db").rename(tmp_path / "old.db")
        longwatch(tmp_path, f"import {'old.db' if way == 'merged' else 'export.jsonl'}")
    for row, old in zip(json_lines(longwatch(tmp_path, "export")), EXPORT, strict=True):
        # SQLite's reading of a decimal number can be off by the last bit.
        assert released_part(row, old) == old | {"value": pytest.approx(old["value"], rel=1e-14, abs=0)}


def test_run_continues_the_series_of_every_suite(database):
    assert_series_go_on(database, commands.measure_suites, lambda row: row["source"] == "asv")


def test_needle_continues_its_series(database):
    assert_series_go_on(database, lambda at: commands.measure_needle(at, "v2"), lambda row: row["project"] == "engine")


def test_needle_on_a_server_continues_its_series(database):
    assert_series_go_on(
        database,
        lambda at: commands.measure_needle_on_a_server(at, "v2"),
        lambda row: (row["project"], row["source"]) == ("server", "needle"),
    )
    assert_comparable(database, "server", "accuracy")


def test_load_continues_its_series(database):
    assert_series_go_on(database, lambda at: commands.measure_load(at, "v2"), lambda row: row["source"] == "load")
    assert_comparable(database, "server", "errors")


@pytest.mark.parametrize(
    ("cases", "length"),
    [(commands.SHORT_PEER_CASES, 512), pytest.param(commands.LONG_PEER_CASES, 8000, marks=pytest.mark.slow)],
)
def test_peers_continues_its_series(database, cases, length):
    assert_series_go_on(
        database,
        lambda at: commands.measure_peers(at, cases),
        lambda row: row["source"] == "peers" and json.loads(row["params"])["context_length"] == length,
    )


def test_a_released_needle_file_is_resumed_under_its_default_name_and_stored(tmp_path):
    shutil.copytree(DATA / "results", tmp_path / "needle")
    (path,) = (tmp_path / "needle").iterdir()
    old = json.loads(path.read_text())

    longwatch(tmp_path, f"{commands.NEEDLE} --depth-percents 0,50,100", **RUNNER)

    first, new, last = json.loads(path.read_text())
    assert [released_part(first, old[0]), released_part(last, old[1])] == old
    assert (new["depth_percent"], new["correct"], missing_fields("needle", new)) == (50, True, [])
    assert list(path.parent.glob("*.json")) == [path] and path.with_suffix(".svg").exists()

    names = [
        "project",
        "commit",
        "fingerprint",
        "environment",
        "benchmark",
        "params",
        "version",
        "unit",
        "kind",
        "suite",
        "name",
        "value",
        "run",
    ]
    stored = [{name: row[name] for name in names} for row in json_lines(longwatch(tmp_path, "export"))]
    expected = [
        {name: row[name] for name in names} for row in EXPORT if (row["project"], row["commit"]) == ("longwatch", "v1")
    ]
    assert expected and [row for row in expected if row not in stored] == []
    assert any(row["params"]["depth_percent"] == 50 for row in stored)


def test_a_released_needle_file_adds_nothing_to_the_database_that_already_has_it(tmp_path):
    restore_database(tmp_path)
    shutil.copytree(DATA / "results", tmp_path / "needle")
    before = query(tmp_path, _SERIES)
    longwatch(tmp_path, f"{commands.NEEDLE} --depth-percents 0,100", **RUNNER)
    assert query(tmp_path, _SERIES) == before
