import math
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from stored_results import LATENCY, MACHINE, MEMORY, PROBE, STEPS, Results, ToyRepository, commit, metric, sha

from longwatch.results.errors import ResultsError
from longwatch.results.history.git import commit_url_prefix
from longwatch.results.project import folder_project
from longwatch.results.records import Cell, Commit, Machine, Measurement, Run, RunStatus, Status
from longwatch.results.store import Store
from longwatch.results.store.revisions import resolve, resolve_pair
from longwatch.results.store.writer import ImportCounts

pytestmark = pytest.mark.both_databases

RUN = Run("demo", commit(0), MACHINE)


def values(store, series_id=1):
    return [point.value for point in store.history(series_id)]


def test_a_run_comes_back_as_it_went_in(stored):
    sent = replace(RUN, profile="smoke", jobs="0-2", shard="1/2", dirty=True, packages={"torch": "2.11"})
    sent = stored.writer.start_run(replace(sent, planned=(LATENCY.cell,), details={"threads": 2}))
    stored.writer.add(sent, [Measurement(LATENCY, samples=(0.3, 0.1, 0.2), details={"seed": 1})])
    assert stored.store.runs() == [sent]
    assert stored.store.observations() == [(1, sent.id, Status.OK, 0.2, (0.3, 0.1, 0.2), "", {"seed": 1})]
    stored.writer.finish_run(sent)
    assert stored.store.runs()[0].status is RunStatus.COMPLETE


def test_a_rerun_adds_and_overwrites_nothing(stored):
    for value in (1.0, 5.0, 2.0):
        stored.run(0, {LATENCY: value})
    [point] = stored.store.history(1)
    assert (point.value, point.num_executions) == (2.0, 3)


def test_a_rerun_that_succeeds_clears_a_failure_and_keeps_its_record(stored):
    stored.run(0, {LATENCY: "killed"})
    stored.run(0, {LATENCY: 2.0})
    assert values(stored.store) == [2.0]
    assert [one.reason for one in stored.store.observations()] == ["killed", ""]


@pytest.mark.parametrize("value", [0.0, -1.0, math.nan, math.inf, None])
def test_an_impossible_latency_is_stored_as_failed(stored, value):
    stored.run(0, {LATENCY: Measurement(LATENCY, value)})
    [one] = stored.store.observations()
    assert (one.status, one.value) == (Status.FAILED, None)
    assert one.reason


def test_zero_is_a_real_value_for_memory_and_counters(stored):
    stored.run(0, {MEMORY: 0.0, STEPS: 0})
    assert [(one.status, one.value) for one in stored.store.observations()] == [(Status.OK, 0)] * 2


def test_any_bytes_from_a_crash_can_be_stored(stored):
    stored.run(0, {LATENCY: "a\0b\udcffc"})
    assert stored.store.observations()[0].reason == "a\\0b\\udcffc"


def test_any_name_and_parameter_can_be_stored_as_strict_json(stored):
    stored.run(Commit("v\udcff"), {metric("a\udcff", rate=math.inf, mixed={1: 2, "a": 3}): 1.0})
    [series] = stored.store.series.values()
    assert (series.benchmark, series.params) == ("suite.a\\udcff", {"rate": "Infinity", "mixed": {"1": 2, "a": 3}})


def test_importing_again_adds_only_what_is_new(stored):
    def load(*numbers):
        return stored.writer.import_runs((RUN, [Measurement(LATENCY, number)]) for number in numbers)

    assert load(1.0, 1.0, 2) == ImportCounts(3, 0)
    revisions = stored.store.revisions
    assert load(1.0, 1.0, 2) == ImportCounts(0, 3)
    assert stored.store.revisions == revisions
    assert load(1.0, 1.0, 2.0, 1.0, 3.0) == ImportCounts(2, 3)
    assert [one.value for one in stored.store.observations()] == [1, 1, 2, 1, 3]


def test_writing_to_known_series_uses_up_no_ids(stored):
    for index in range(3):
        stored.run(index, {LATENCY: 1.0})
    stored.run(3, {MEMORY: 1.0})
    assert list(stored.store.series) == [1, 2]


def test_a_large_import_keeps_every_row_in_order(stored):
    numbers = [float(number) for number in range(1, 20_152)]
    stored.writer.import_runs([(RUN, (Measurement(LATENCY, number) for number in numbers))])
    assert [one.value for one in stored.store.observations()] == numbers


def test_an_import_that_raises_stores_nothing(stored):
    def broken():
        yield RUN, [Measurement(LATENCY, 1.0)] * 20_001
        raise ResultsError("line 7")

    with pytest.raises(ResultsError, match="line 7"):
        stored.writer.import_runs(broken())
    assert stored.database.query("SELECT * FROM measurements") == stored.database.query("SELECT * FROM projects") == []


def test_only_the_identity_of_a_metric_splits_a_series(stored):
    first = metric("t", a=1, b=2)
    stored.run(0, {first: 1.0}, packages={"torch": "1"})
    stored.run(1, {metric("t", b=2, a=1): 1.0}, packages={"torch": "2"}, machine=replace(MACHINE, name="renamed"))
    assert [one.machine.name for one in stored.store.series.values()] == ["renamed"]
    stored.run(2, {replace(first, version="2"): 1.0, replace(first, unit="ms"): 1.0, metric("t", a=1, b=3): 1.0})
    stored.run(2, {first: 1.0}, environment="py3.12")
    stored.run(2, {first: 1.0}, machine=Machine.from_hardware("box", {"cpu": "Zen 3"}))
    assert len(stored.store.series) == 6


def test_a_planned_cell_with_no_result_is_missing_and_the_probe_is_no_cell(stored):
    done, crashed, skipped = (metric("t", n=n) for n in (1, 2, 3))
    readings = {
        done: 1.0,
        metric("u", n=2): 1.0,
        crashed: "SIGSEGV",
        PROBE: 1.0,
        skipped: Measurement(skipped, status=Status.SKIPPED),
    }
    stored.run(0, readings, planned=tuple(Cell("suite", {"n": n}) for n in (1, 2, 3, 4)))
    outcomes = stored.store.cell_outcomes(stored.store.runs()[0])
    assert [(one.status, one.reason) for one in outcomes] == [
        ("ok", ""),
        ("failed", "SIGSEGV"),
        ("skipped", ""),
        (None, ""),
    ]


def test_a_run_whose_process_died_reads_as_incomplete(stored):
    stored.writer.start_run(RUN)
    assert stored.store.runs()[0].status is RunStatus.RUNNING
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        ended.wait()
    with stored.database.transaction() as connection:
        connection.exec_driver_sql(f"UPDATE runs SET pid = {ended.pid}")
    assert stored.store.runs()[0].status is RunStatus.INCOMPLETE


def test_a_working_tree_run_stays_out_of_the_history(stored):
    stored.run(0, {LATENCY: 1.0})
    stored.run(0, {LATENCY: 9.0}, working_tree=True)
    assert values(stored.store) == [1.0]


def test_ancestry_orders_commits_whatever_their_dates_and_the_order_of_measuring(stored, tmp_path):
    toy = ToyRepository(tmp_path / "toy")
    commits = [toy.commit(f"Change {year}", year) for year in (2024, 2021, 2023, 2020)]
    for index in (3, 0, 2):
        stored.run(Commit(commits[index].hash), {LATENCY: 1.0 + index})
    stored.writer.record_ancestry("demo", toy.repository)
    assert values(stored.store) == [1, 3, 4]
    assert stored.store.line == commits


def test_without_parents_dates_order_commits_and_then_first_appearance(stored):
    stored.run(Commit("late", datetime(2021, 1, 1, tzinfo=UTC)), {LATENCY: 2.0})
    stored.run(Commit("early", datetime(2020, 1, 1)), {LATENCY: 1.0})
    stored.run(Commit("z"), {LATENCY: 3.0})
    stored.run(Commit("a"), {LATENCY: 4.0})
    assert values(stored.store) == [1, 2, 3, 4]


def test_a_run_with_no_time_of_its_own_takes_its_commits(stored):
    for year in (2021, 2022, 2020):
        stored.run(Commit(str(year), datetime(year, 1, 1, tzinfo=UTC)), {LATENCY: 1.0})
    assert [run.commit.hash for run in stored.store.runs()] == ["2022", "2021", "2020"]


def test_a_branch_stays_off_the_line_even_once_it_is_merged(stored, tmp_path):
    toy = ToyRepository(tmp_path / "toy")
    stored.run(toy.commit("Base"), {LATENCY: 1.0})
    toy.git("checkout", "-b", "feature")
    feature = toy.commit("Feature", 2021)
    stored.run(feature, {LATENCY: 9.0})
    toy.git("checkout", "main")
    stored.run(toy.commit("Main", 2022), {LATENCY: 2.0})
    stored.writer.record_ancestry("demo", toy.repository)
    assert values(stored.store) == [1, 2]
    assert values(Store(stored.database, tip=feature.hash)) == [1, 9]
    toy.git("merge", "feature", "-m", "Merge")
    stored.writer.record_ancestry("demo", toy.repository)
    assert (values(stored.store), stored.store.graph.merged) == ([1, 2], [feature.hash])


def test_a_source_that_knows_less_about_a_commit_erases_nothing(stored):
    known = Commit("b", datetime(2020, 1, 1, tzinfo=UTC), "Subject", ("a",), "https://example.com/b")
    stored.run(known, {LATENCY: 1.0})
    stored.run(Commit("b", datetime(2024, 1, 1, tzinfo=UTC)), {LATENCY: 1.0})
    assert stored.store.commits == [known]


@pytest.mark.parametrize(
    "remote",
    [
        "https://example.com/o/r.git",
        "https://me:token@example.com/o/r",
        "git@example.com:o/r.git",
        "ssh://git@example.com:22/o/r",
    ],
)
def test_a_commit_link_comes_from_the_remote_without_its_credentials(remote):
    assert commit_url_prefix(remote) == "https://example.com/o/r/commit/"


def test_without_a_repository_prefixes_and_head_resolve(stored):
    stored.history({LATENCY: [1.0] * 4})
    stored.run(Commit("abc1234", parents=(sha(3),)), {LATENCY: 1.0})
    revisions = [sha(1)[:6].upper(), "HEAD", "HEAD~2", "HEAD^^^", f"{sha(3)[:8]}~1", "abc1234" + "0" * 33]
    assert [resolve(stored.store, one).hash for one in revisions] == [
        sha(1),
        "abc1234",
        sha(2),
        sha(1),
        sha(2),
        "abc1234",
    ]
    assert resolve_pair(stored.store, f"{sha(2)}...HEAD")[0] == commit(2)


def test_an_ambiguous_or_unknown_commit_is_refused(stored):
    stored.run(Commit("abcd1"), {LATENCY: 1.0})
    stored.run(Commit("abcd2"), {LATENCY: 1.0})
    for revision, message in (("abcd", "fits 2 commits"), ("HEAD~2", "unknown commit"), ("", "unknown commit")):
        with pytest.raises(ResultsError, match=message):
            resolve(stored.store, revision)


def test_the_project_is_the_only_one_or_the_folders(stored, tmp_path):
    stored.run(0, {LATENCY: 1.0})
    assert Store(stored.database).project == "demo"
    Results(stored.path, "other").run(0, {LATENCY: 2.0})
    with pytest.raises(ResultsError, match="--project with one of: demo, other"):
        Store(stored.database)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "other"')
    assert values(Store(stored.database), 2) == [2.0]
    (tmp_path / "asv.conf.json").write_text('{\n  // "project": "old",\n  "project": "demo",\n}')
    assert folder_project() == "demo"
