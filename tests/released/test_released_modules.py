"""A program that was written against the release's `results`, with the modules' names of that time."""

import subprocess
import sys
from importlib import import_module

import pytest

PROGRAM = """
from longwatch.results import export
from longwatch.results.alerts import find_regressions
from longwatch.results.compare_stored import compare_commits
from longwatch.results.database import Database
from longwatch.results.records import Commit, Machine, Measurement, Metric, Run
from longwatch.results.revisions import resolve_pair
from longwatch.results.settings import Settings
from longwatch.results.shifts import State
from longwatch.results.store import Store
from longwatch.results.verdict import Verdict
from longwatch.results.writer import Writer

database, machine = Database("mine.db", create=True), Machine.from_hardware("box", {})
for number in range(12):
    commit = Commit(f"v{number}", parents=(f"v{number - 1}",))
    value = (1 if number < 8 else 2) + number % 2 / 1000
    Writer(database).import_runs([(Run("mine", commit, machine), [Measurement(Metric("time"), value)])])
store = Store(database)
(row,) = compare_commits(store, *resolve_pair(store, "v7", "v8"), Settings()).rows
(alert,) = find_regressions(store).alerts
print(row.verdict is Verdict.REGRESSED, alert.commit.hash, alert.state is State.CONFIRMED)
print(len(list(export.export_rows(database))))
"""


def test_it_stores_compares_and_finds_its_regression(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout == "True v8 True\n12\n", done.stderr


@pytest.mark.parametrize(
    "name",
    [
        *("analysis.Findings", "ancestry.Ancestry", "backup.back_up", "database.open_backend", "estimate.Estimate"),
        *("explain.Explanation", "git.Repository", "merge.merge", "triage.decide", "reports.text.plain_table"),
    ],
)
def test_a_module_keeps_its_released_name(name):
    module, attribute = name.rsplit(".", 1)

    assert callable(getattr(import_module(f"longwatch.results.{module}"), attribute))
