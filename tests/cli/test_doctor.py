import json
import random
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from stored_results import LATENCY, ToyRepository, commit, metric

from longwatch.cli import main
from longwatch.measure.doctor import checks
from longwatch.measure.doctor.disturbances import find_disturbances
from longwatch.measure.doctor.sensitivity import NUM_SERIES, judge_noise
from longwatch.results.settings import Settings

CONFIG = {"version": 1, "repo": ".", "branches": ["HEAD"], "plugins": [".longwatch.results.asv_plugin"]}


def troubles(findings):
    found = [one for one in findings if one.level != "ok"]
    assert all(one.fix for one in found)
    return " | ".join(f"{one.level}: {one.detail}; {one.fix}" for one in found)


def test_it_measures_noise_without_torch_a_repository_or_a_database_and_writes_nothing(location, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # threads that wait for each other crawl on a busy machine

    assert main(["doctor", "--seconds", "1", "--format", "json"]) == 0

    report = json.loads(capsys.readouterr().out)
    levels = {finding["check"]: finding["level"] for finding in report["findings"]}
    assert levels.items() >= {"engine": "warning", "git": "ok", "asv": "ok", "database": "ok"}.items()
    assert report["noise"]["num_processes"] >= 12 and report["noise"]["process_spread_percent"] > 0
    assert [one["method"] for one in report["noise"]["visible"]][::2] == ["compare", "compare --run"]
    assert list(Path().iterdir()) == []


def test_a_problem_exits_2_and_the_other_checks_still_run(location, capsys, monkeypatch):
    location.write_text("commit,value\n" * 100)
    monkeypatch.setenv("LONGWATCH_CACHE", str(location))

    assert main(["doctor", "--seconds", "0"]) == 2

    out = capsys.readouterr().out
    assert f"problem  database  {location} is not a SQLite database, or its start is damaged\n" in out
    assert f"ok       engine    torch {metadata.version('torch')}" in out
    assert "Fix: set LONGWATCH_CACHE to a writable folder" in out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"plugins": ["longwatch.results.asv_plugin"]}, "with its leading dot"),
        ({"branches": ["trunk"]}, "no branch 'trunk'"),
        ({"benchmark_dir": "absent"}, "absent/__init__.py is missing"),
        ({"environment_type": "existing"}, "measures the working tree"),
        ({"repo": ""}, "No repo specified"),
    ],
)
def test_a_fault_in_the_configuration_is_named(location, change, message):
    ToyRepository(Path.cwd()).commit("First")
    Path("benchmarks").mkdir()
    Path("benchmarks/__init__.py").touch()
    Path("asv.conf.json").write_text(json.dumps(CONFIG | change))
    found = troubles(checks.check_config())
    assert message in found if message else found == ""


def test_a_shallow_clone_is_told_how_to_fetch_its_history(tmp_path, monkeypatch):
    toy = ToyRepository(tmp_path / "whole")
    toy.commit("First")
    toy.commit("Second")
    toy.git("clone", "--depth=1", toy.root.as_uri(), "../shallow")
    monkeypatch.chdir(toy.root)
    assert troubles(checks.check_git()) == ""
    monkeypatch.chdir("../shallow")
    assert "git fetch --unshallow" in troubles(checks.check_git())


@pytest.mark.both_databases
def test_a_sound_database_is_counted_and_a_held_lock_is_a_warning(stored, monkeypatch):
    monkeypatch.setattr(checks, "_LOCK_WAIT_S", 0)
    stored.history({LATENCY: [1.0, 2.0]})
    with stored.database.transaction():
        sound, held, _ = checks.check_database(None)
    assert sound.detail == f"{stored.database} has format 0003 and 2 measurements"
    assert held.level == "warning" and "locked" in held.detail


def test_a_newer_database_and_a_full_disk_are_problems(stored, monkeypatch):
    with closing(sqlite3.connect(stored.path, isolation_level=None)) as connection:
        connection.execute("UPDATE longwatch_version SET version_num = '9999'")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    newer, full = checks.check_database(None)
    assert (newer.level, newer.fix, full.level, full.check) == ("problem", "upgrade Longwatch", "problem", "disk")


def test_a_wrong_pin_is_a_problem_and_a_missing_extra_is_not():
    extras = ['no-such-thing>=1; extra == "ray"', 'pytest[dev]>=1; extra == "serve"']
    pin, listed = checks.check_packages(["asv==0.0.1", "numpy>=2", "no-such-thing; sys_platform == 'x'", *extras])
    assert (pin.level, pin.fix) == ("problem", "pip install asv==0.0.1")
    assert (listed.level, listed.detail) == ("ok", "ray no, serve yes")


@pytest.mark.parametrize(
    ("name", "noisy", "quiet", "message"),
    [
        ("devices/system/cpu/cpu0/cpufreq/scaling_governor", "powersave", "performance", "powersave governor"),
        ("devices/system/cpu/intel_pstate/no_turbo", "0", "1", "turbo"),
        ("fs/cgroup/cpu.max", "50000 100000", "max 100000", "a quota of 0.5 cores"),
        ("class/power_supply/BAT0/status", "Discharging", "Full", "battery"),
    ],
)
def test_a_setting_that_adds_noise_is_named(tmp_path, monkeypatch, name, noisy, quiet, message):
    monkeypatch.setattr(psutil, "cpu_percent", lambda **_: [])
    (tmp_path / name).parent.mkdir(parents=True)
    for content in (noisy, quiet):
        (tmp_path / name).write_text(f"{content}\n")
        assert (message in troubles(find_disturbances(tmp_path))) == (content == noisy)


def made_up_rounds(rng, count, drift, jitter):
    """`drift` falls on both processes of a round, as a neighbour's load does, and `jitter` on each sample."""
    levels = [rng.lognormvariate(0, drift) for _ in range(count)]
    return [[tuple(level * rng.lognormvariate(0, jitter) for _ in range(10)) for _ in range(2)] for level in levels]


def visible(rounds, settings=None):
    return [one.percent for one in judge_noise(rounds, settings or Settings()).visible]


def test_on_a_quiet_machine_the_thresholds_decide_and_drift_spares_only_compare_run():
    quiet = made_up_rounds(random.Random(0), 10, drift=0, jitter=0.001)
    assert visible(quiet) == [12, 6, 4]
    assert visible(quiet, Settings(threshold=22)) == [25, 25, 25]
    _, with_history, interleaved = visible(made_up_rounds(random.Random(0), 10, drift=0.1, jitter=0.001))
    assert with_history >= 50 and interleaved == 4


def test_compare_finds_the_size_that_doctor_promises_in_fresh_noise_and_misses_half_of_it(stored):
    rng = random.Random(1)
    percent = visible(made_up_rounds(rng, 60, drift=0.05, jitter=0.02))[1]
    metrics = [metric(f"time{index}") for index in range(NUM_SERIES)]
    columns = {one: [pair[0][:5] for pair in made_up_rounds(rng, 17, drift=0.05, jitter=0.02)] for one in metrics}
    stored.history({one: runs[:16] for one, runs in columns.items()})

    def share_found(head, slowdown):
        readings = {one: tuple(slowdown * sample for sample in runs[16]) for one, runs in columns.items()}
        stored.run(replace(commit(head), parents=(commit(15).hash,)), readings)
        return stored.compare(15, head).counts["regressed"] / NUM_SERIES

    assert share_found(16, 1 + percent / 100) >= 0.8
    assert share_found(17, 1 + percent / 200) <= 0.6
