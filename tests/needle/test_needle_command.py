"""`longwatch needle` from flags to files and database, with a stand-in for the jobs' processes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import pytest
from stored_results import ToyRepository

from longwatch.benchmarks.needle.plan import Cell, JobFailed
from longwatch.benchmarks.needle.records import Reply, make_record
from longwatch.cli import main
from longwatch.measure.needle import process
from longwatch.measure.needle import run as needle_run
from longwatch.measure.needle.estimate import Trial, estimate
from longwatch.measure.needle.options import Options, plan_jobs
from longwatch.results.records import Status
from longwatch.results.store import Store

GRID = ("--model_name", "builtin:tiny", "--min_length", "1000", "--max-length", "3000", "--lengths", "3")
SMALL = (*GRID, "--depths", "2", "--rounds", "2", "--commit", "v1", "--run_name", "run")
ALL_CELLS = [Cell(length, depth, seed) for length in (1000, 2000, 3000) for depth in (0, 100) for seed in (0, 1)]
# 1,000 tokens are 2e9 operations and take a second. A token is 1 KiB of cache.
TRIAL = Trial(1000, 1.0, 1.0, 0.0, 0.0, 10**6, 2000, 1024, 2**21, 2**30, "cpu")


@dataclass
class Engine:
    misses: set = field(default_factory=set)
    stops: dict = field(default_factory=dict)  # what to raise at a cell
    asked: list = field(default_factory=list)

    def measure(self, job):
        for seed, depths in job.rounds().items():
            prefill = None
            for cell in (Cell(job.context_length, depth, seed) for depth in depths):
                if cell in self.stops:
                    raise self.stops.pop(cell)
                self.asked.append(cell)
                text, seconds = "\x1b[2J<no>" if cell in self.misses else "It is 1234567.", 0.5 if prefill else 2.0
                reply = Reply(text, job.context_length, seconds + 1, seconds, peak_memory_bytes=2**30)
                prefill = prefill or reply
                yield make_record(job, cell, "1234567", reply, prefill)


@pytest.fixture
def engine(monkeypatch, location):
    engine = Engine()
    monkeypatch.setattr(process, "measure_apart", engine.measure)
    monkeypatch.setattr(needle_run, "trial_apart", lambda job, shortest_length: TRIAL)
    return engine


def needle(*arguments):
    return main(["needle", *arguments])


def cells_in(path="needle/run.json"):
    return [
        Cell(one["context_length"], one["depth_percent"], one["seed"]) for one in json.loads(Path(path).read_text())
    ]


def stored(name, commit="v1"):
    store = Store.open()
    found = [(store.series[one], point) for one, point in store.snapshot(commit).items()]
    return {(s.params["context_length"], s.params["depth_percent"]): point for s, point in found if s.name == name}


def test_a_wrong_answer_is_a_result_in_the_file_the_heatmap_and_the_database(engine, capsys):
    engine.misses = {Cell(2000, 0, 1)}

    assert needle(*SMALL) == 0

    out, err = capsys.readouterr()
    assert err.index("This is an estimate") < err.index("Job 1 of 3") and "\x1b" not in err + out
    assert next(line for line in out.splitlines() if line.startswith("2,000")).split()[:4] == [
        "2,000",
        "3/4",
        "2.0",
        "s",
    ]
    (missed,) = [one for one in json.loads(Path("needle/run.json").read_text()) if not one["correct"]]
    assert list(missed.items())[:6] == [
        *{"context_length": 2000, "depth_percent": 0, "response": "\x1b[2J<no>", "answer": "1234567"}.items(),
        *{"correct": False, "seed": 1}.items(),
    ]
    texts = {(one.get("x"), one.get("y")): one.text for one in ElementTree.parse("needle/run.svg").findall("{*}text")}
    (x,) = [place[0] for place, text in texts.items() if text == "1/2"]
    column = [text for place, text in texts.items() if place[0] == x]
    assert column == ["2,000", "1/2", "500 ms", "2/2", "2.0 s", "2.0 s", "1.00 GiB"]
    assert {place: point.value for place, point in stored("accuracy").items() if point.value != 1} == {(2000, 0): 0.5}
    assert {place[1]: point.value for place, point in stored("cold_time_to_first_token").items()} == {100: 2.0}
    assert {place[1]: point.value for place, point in stored("time_to_first_token").items()} == {0: 0.5}


def test_an_interrupted_run_resumes_at_the_next_question_and_stores_each_once(engine):
    engine.stops = {Cell(2000, 0, 1): KeyboardInterrupt()}

    assert needle(*SMALL) == 130
    assert len(cells_in()) == 7
    assert needle(*SMALL) == needle(*SMALL) == 0

    assert sorted(engine.asked) == cells_in() == ALL_CELLS
    assert [point.num_executions for point in stored("accuracy").values()] == [1] * 6


def test_a_failing_job_costs_only_itself_and_a_rerun_clears_it(engine, capsys):
    engine.stops = {Cell(2000, 100, 0): JobFailed("killed by SIGSEGV")}

    assert needle(*SMALL) == 1

    assert "killed by SIGSEGV" in capsys.readouterr().err
    assert cells_in() == [cell for cell in ALL_CELLS if cell.context_length != 2000]
    assert (stored("accuracy")[2000, 0].status, stored("accuracy")[2000, 0].reason) == ("failed", "killed by SIGSEGV")
    assert needle(*SMALL) == 0
    assert {point.status for point in stored("accuracy").values()} == {Status.OK}


def test_ranges_that_run_at_once_merge_into_one_file(engine):
    assert needle(*SMALL, "--jobs", "0-1", "--output_path", "first") == 0  # imports everything, on one thread
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda jobs: needle(*SMALL, "--jobs", jobs), ("0-1", "1-2", "2-3"))) == [0, 0, 0]

    assert cells_in() == ALL_CELLS
    assert "12 of 12 found" in Path("needle/run.svg").read_text()


def test_another_machines_range_merges_and_is_stored_under_that_machine(engine):
    needle(*SMALL, "--jobs", "1-3", "--kv_cache_cpu", "--output_path", "there", "--db", "there.db")
    needle(*SMALL, "--jobs", "0-1")
    records = json.loads(Path("there/run.json").read_text())
    for record in records:
        record["origin"] |= {"machine": "big", "hardware": {"cpu": "another"}}
    Path("needle/copied.json").write_text(json.dumps(records), encoding="utf-16")
    Path("needle/notes.json").write_text("{not ours")

    assert needle(*SMALL) == 0

    assert sorted(engine.asked) == cells_in() == ALL_CELLS
    theirs = [one for one in Store.open().series.values() if one.machine.name == "big"]
    assert {(one.params["context_length"], one.params["offload"]) for one in theirs} == {(2000, "on"), (3000, "on")}


@pytest.mark.parametrize("change", ["--attn_type=sparse", "--together", "--haystack-file=h"])
def test_other_settings_never_share_a_run(engine, capsys, change):
    Path("h").write_text("Some text.")
    needle(*SMALL, "--jobs", "0-1")
    before = Path("needle/run.json").read_text()

    assert needle(*SMALL, change) == 2
    assert "choose another --run_name" in capsys.readouterr().err
    assert Path("needle/run.json").read_text() == before
    assert needle(*SMALL[:-2]) == needle(*SMALL[:-2], change) == 0
    assert len(list(Path("needle").glob("tiny-*.json"))) == 2


def test_each_commit_is_measured_afresh_and_a_lost_needle_is_a_regression(engine, tmp_path, capsys):
    repository = ToyRepository(tmp_path)
    for misses in (set(), {Cell(1000, 0, 1)}):
        repository.commit("A change")
        engine.misses = misses
        assert needle(*GRID, "--depths", "2") == 0
    capsys.readouterr()

    assert main(["compare", "HEAD~1", "--format", "json"]) == 1

    rows = [row for row in json.loads(capsys.readouterr().out)["rows"] if row["verdict"] != "unchanged"]
    assert [(row["benchmark"], row["verdict"], row["head"]) for row in rows] == [
        ("needle.accuracy", "regressed", 2 / 3)
    ]


@pytest.mark.parametrize(
    "damage", [lambda text: text[:200], lambda text: text.replace("true", '"yes"'), lambda _: "{}"]
)
def test_a_damaged_result_file_is_named_and_left_as_it_is(engine, capsys, damage):
    needle(*SMALL, "--jobs", "0-1")
    Path("needle/run.json").write_text(damaged := damage(Path("needle/run.json").read_text()))

    assert needle(*SMALL) == 2
    assert "run.json" in capsys.readouterr().err.splitlines()[-1]
    assert Path("needle/run.json").read_text() == damaged


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--jobs", "3-9"], "0-3 is all of them"),
        (["--max_length", "2000000"], "--extend-context"),
        (["--max_length", "500"], "below --min_length"),
        (["--context-lengths", "1,000"], "plain numbers between commas"),
        (["--context-lengths", "10"], "too short"),
        (["--depth-percents", "101"], "from 0 to 100"),
        (["--rounds", "0"], "--rounds"),
        (["--rounds", "99999999999"], "lower --lengths"),
        (["--attn_type", "flash"], "choose one of dense"),
        (["--sparse-config", "mass=1"], "JSON object"),
        (["--pattern_path", "absent.json"], "Cannot read the pattern file"),
        (["--haystack-file", "absent.txt"], "Cannot read the haystack"),
        (["--run_name", "../up"], "it names a file"),
        (["--model", "builtin:lookup", "--together"], "a needle of its own"),
        (["--model", "builtin:none"], "Unknown model"),
        (["--commit", ""], "is a variable empty"),
        (["--output_path", __file__], "Cannot make the folder"),
        (["--db", "copy.py"], "copy.py"),
    ],
)
def test_bad_input_is_one_line_and_measures_nothing(engine, capsys, arguments, message):
    shutil.copy(__file__, "copy.py")

    assert needle(*SMALL, *arguments) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not engine.asked


def test_the_estimate_counts_each_depths_uncached_work_and_what_is_offloaded():
    apart, together = (
        estimate(
            plan_jobs(Options(model="builtin:tiny", context_lengths="4000", num_depths=3, rounds=1, together=one))[0],
            TRIAL,
        )
        for one in (False, True)
    )

    # A whole prefill is 4e9 operations outside attention and 16e9 in it. Its second half is 2e9 and 12e9.
    assert together.seconds == pytest.approx(10, abs=1)
    assert apart.seconds - together.seconds == pytest.approx(7 + 10)
    assert (apart.memory_bytes, apart.offloaded_bytes) == (2**30 + 2**21 + 4000 * 200, 4016 * 1024 - 2**21)
