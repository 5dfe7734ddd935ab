"""How stored proofs outrank the history, and which pairs of commits are worth measuring."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from stored_results import LATENCY, MACHINE, MEMORY, Results, commit, metric, noisy, sha

from longwatch.cli import main
from longwatch.results.alerts.leads import MAX_ATTEMPTS, find_leads
from longwatch.results.exchange.merge import merge
from longwatch.results.hotspots import FlameNode, Hotspot, Hotspots
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import Measurement, Run
from longwatch.results.reports.webhook import due_messages
from longwatch.results.settings import Settings
from longwatch.results.store import Store
from longwatch.results.store.backend import open_backend
from longwatch.results.store.backup import back_up

INDEX = {sha(index): index for index in range(100)}
GUILTY = Hotspot("count_<blocks>", "engine/core/scheduler.py", 88, 0.001, 0.3, "seconds")
FLAME = (FlameNode(-1, GUILTY.name, GUILTY.place, 0.001, 0.3),)
HOTSPOTS = Hotspots("suite.ttft", {}, sha(7), sha(8), "seconds", 1.0, 1.3, (GUILTY,), (), FLAME, True)


def waited(value):
    return Measurement(LATENCY, value, details={"cpu_wait": 0.6})


def prove(stored, base, head, verdict, ratio, of=LATENCY, **fields):
    series = next(one for one in stored.store.series.values() if one.key == of.key)
    values = {"base_value": 2.0, "head_value": ratio and 2.0 * ratio, "ratio": ratio, "threshold": 0.05}
    pair = {"series_id": series.id, "base": sha(base), "head": sha(head), "verdict": ProofVerdict(verdict)}
    stored.writer.add_proofs(stored.project, [Proof(**pair, **values, created_at=datetime.now(UTC), **fields)])


def alerts(stored, **options):
    return {INDEX[alert.commit.hash]: alert.state for alert in stored.regressions(**options).alerts}


def leads(stored):
    store = stored.store
    found = find_leads(store, Settings(), stored.regressions().alerts, store.series.values())
    return [(INDEX[lead.base], INDEX[lead.head]) for lead in found]


@pytest.mark.both_databases
def test_disturbed_points_blame_no_commit_and_fix_no_regression(stored):
    values = noisy([1.0] * 7 + [1.8] * 15)
    for index in (2, 3, 4, 11, 12, 13, 19, 20, 21):
        values[index] = waited(6.0)
    stored.history({LATENCY: values})

    assert alerts(stored) == {7: "confirmed"}
    assert alerts(stored, settings=Settings(metrics={"ttft": {"max": 3}})) == {7: "confirmed"}


@pytest.mark.both_databases
def test_an_upgrade_marks_the_disturbed_times_that_were_stored_before(location):
    with closing(sqlite3.connect("old.db")) as old:
        old.executescript((Path(__file__).parents[1] / "results/formats/0002.sql").read_text("utf-8"))
        for value, wait in ((4, 0.01), (5, 0.9)):
            old.execute("UPDATE measurements SET details = ? WHERE value = ?", (json.dumps({"cpu_wait": wait}), value))
        old.commit()
    back_up(open_backend("old.db"), str(location))

    store = Store.open(location, "test-data")
    points = store.history(next(one.id for one in store.series.values() if one.name == "steps"))
    assert [(point.value, point.is_disturbed) for point in points] == [(4, False), (5, True), (5, True)]


def test_a_machine_that_is_always_disturbed_says_so_and_leaves_the_verdict_to_measuring(stored, capsys):
    stored.history({LATENCY: [waited(1.0)] * 6 + [waited(2.0)] * 4})
    assert main(["regressions"]) == 0
    assert "can raise no alert. It keeps happening" in capsys.readouterr().out
    assert set(leads(stored)) == {(0, 9)}

    prove(stored, 0, 9, "confirmed", 2.0, is_narrowed=False)
    assert (alerts(stored), leads(stored)) == ({9: "confirmed"}, [(0, 9)])
    prove(stored, 5, 6, "confirmed", 2.0)
    assert alerts(stored) == {6: "confirmed"}


def test_a_rise_on_its_first_night_is_a_lead_and_its_proof_confirms_it(stored):
    stored.history({LATENCY: [*noisy([1.0] * 12, 0.03), 1.12], MEMORY: [5.0] * 13})
    assert "confirmed" not in alerts(stored).values()
    assert leads(stored)[0][1] == 12

    prove(stored, 11, 12, "confirmed", 1.15)

    (alert,) = stored.regressions().alerts
    assert (alert.commit.hash, alert.state, round(alert.shifts[0].ratio, 9)) == (sha(12), "confirmed", 1.15)
    assert alerts(stored, settings=Settings(threshold=50)) == {}


def test_a_refutation_covers_only_its_own_series_commits_and_threshold(stored):
    other = metric("ttft", n=2)
    stored.history({LATENCY: [1.0] * 8 + [1.5] * 4, other: [1.0] * 8 + [1.4] * 4})
    prove(stored, 0, 11, "refuted", 1.0)
    prove(stored, 7, 8, "refuted", 1.04, of=other)
    assert (alerts(stored), leads(stored)[0]) == ({8: "confirmed"}, (7, 8))

    prove(stored, 7, 8, "refuted", 1.0)
    assert alerts(stored) == {8: "refuted"}
    assert (main(["regressions"]), due_messages(None, None, suspected=True)) == (0, [])
    assert alerts(stored, settings=Settings(threshold=2)) == {8: "confirmed"}

    stored.history({LATENCY: [3.0] * 4}, start=12)
    assert alerts(stored) == {12: "confirmed", 8: "refuted"}


def test_where_the_history_names_the_wrong_commit_its_neighbours_are_measured_next(stored):
    stored.history({LATENCY: [1.0] * 8 + [1.3] * 4})
    prove(stored, 7, 8, "refuted", 1.0)
    assert sorted(leads(stored)) == [(5, 7), (8, 10)]


def test_a_rise_that_came_with_new_libraries_is_followed_to_the_commit_that_pinned_them(stored):
    for index in range(20):
        is_new = index >= 8
        packages = {"numpy": "2.0" if is_new else "1.0"}
        stored.run(index, {LATENCY: 1.3 if is_new else 1.0}, packages=packages, batch=f"night {index // 8}")
    prove(stored, 7, 8, "refuted", 1.0)
    assert leads(stored)[0] == (8, 15)

    prove(stored, 8, 15, "confirmed", 1.3)
    prove(stored, 13, 14, "confirmed", 1.3, is_narrowed=True)
    assert alerts(stored) == {14: "confirmed", 8: "refuted"}
    assert (8, 15) not in leads(stored)


def test_an_inconclusive_measurement_decides_nothing_and_is_not_repeated_for_ever(stored):
    stored.history({LATENCY: [1.0] * 8 + [1.5] * 4})
    for _ in range(MAX_ATTEMPTS):
        assert (alerts(stored), (7, 8) in leads(stored)) == ({8: "confirmed"}, True)
        prove(stored, 7, 8, "inconclusive", 1.2, interval=(0.8, 1.8))
    assert (7, 8) not in leads(stored)
    prove(stored, 7, 8, "inconclusive", 1.0, interval=(0.85, 1.15))
    assert alerts(stored) == {8: "suspected"}


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_proven_regression_is_fixed_by_three_good_points_or_by_measuring_the_newest(stored, is_measured):
    stored.history({LATENCY: [*noisy([1.0] * 8), 1.3, 1.0]})
    prove(stored, 7, 8, "confirmed", 1.3)
    assert (alerts(stored), leads(stored)) == ({8: "confirmed"}, [(7, 9)])
    if is_measured:
        prove(stored, 7, 9, "refuted", 1.0)
    else:
        stored.history({LATENCY: [1.0, 1.0]}, start=10)
    assert [(one.state, one.shifts[0].fixed_in.hash) for one in stored.regressions().alerts] == [("fixed", sha(9))]


def test_a_refuted_failure_does_not_excuse_the_next_commits_failure(stored):
    stored.history({LATENCY: [1.0, 1.0, "disk full", "assertion"]})
    prove(stored, 1, 2, "refuted", 1.0, is_failure=True)
    assert (alerts(stored), leads(stored)) == ({3: "confirmed", 2: "refuted"}, [(2, 3)])


@pytest.mark.both_databases
def test_proofs_survive_merging_once_and_every_report_shows_them(stored, tmp_path, capsys):
    shard = Results(tmp_path / "shard.db")
    shard.history({MEMORY: [5.0] * 9, LATENCY: [1.0] * 8 + [1.2]})
    prove(shard, 7, 8, "confirmed", 1.31, interval=(1.28, 1.34), hotspots=HOTSPOTS)
    stored.writer.import_runs([(Run("demo", commit(0), MACHINE), [Measurement(LATENCY, 1.0)])])  # the ids now differ
    for _ in range(2):
        merge(shard.database, stored.database)
    assert [stored.store.series[one.series_id].key for one in stored.store.proofs] == [LATENCY.key]

    def output(*arguments):
        main(arguments)
        return capsys.readouterr().out

    (alert,) = json.loads(output("regressions", "--format", "json"))["alerts"]
    assert (alert["state"], alert["proof"]["ratio"], alert["proof"]["function"]["line"]) == ("confirmed", 1.31, 88)
    output("report", "--output", "report.html")
    texts = {
        "count_<blocks>": [output("regressions")],
        "count\\_&lt;blocks&gt;": [output("regressions", "--format", "markdown")],
        "count_&lt;blocks&gt;": [
            json.loads(output("notify", "--dry-run"))["text"],
            Path("report.html").read_text("utf-8"),
        ],
    }
    for name, shown in texts.items():
        assert all("1.31× at this commit" in text and f"{name} (engine/core/scheduler.py:88)" in text for text in shown)
