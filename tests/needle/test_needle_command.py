"""`longwatch needle` from flags to files and database, with a stand-in for the jobs' processes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import pytest
from stored_results import ToyRepository

from longwatch.benchmarks.workloads.needle.plan import Question, Reply
from longwatch.benchmarks.workloads.needle.prompts import Prompt
from longwatch.cli import main
from longwatch.measure.needle import origin
from longwatch.measure.needle import run as needle_run
from longwatch.measure.needle.estimate import Trial, estimate
from longwatch.measure.needle.local import JobFailed
from longwatch.measure.needle.options import Options, plan_jobs
from longwatch.measure.needle.records import make_record
from longwatch.results.records import Status
from longwatch.results.store import Store

GRID = ("--model_name", "builtin:tiny", "--min_length", "1000", "--max-length", "3000", "--lengths", "3")
SMALL = (*GRID, "--depths", "2", "--rounds", "2", "--commit", "v1", "--run_name", "run")
ALL_QUESTIONS = [
    Question(length, depth, seed) for length in (1000, 2000, 3000) for depth in (0, 100) for seed in (0, 1)
]
ONE = (*GRID, "--jobs", "0-1", "--depths", "2", "--rounds", "1")
NAMINGS = pytest.mark.parametrize("naming", [(), ("--run_name", "run")], ids=["default name", "explicit name"])
# 1,000 tokens are 2e9 operations and take a second. A token is 1 KiB of cache.
TRIAL = Trial(1000, 1.0, 1.0, 0.0, 0.0, 10**6, 2000, 1024, 2**21, 2**30, "cpu")


@dataclass
class Engine:
    misses: set = field(default_factory=set)
    stops: dict = field(default_factory=dict)  # what to raise at a question
    asked: list = field(default_factory=list)

    def measure(self, job, keep):
        for seed, depths in job.rounds().items():
            prefill = None
            for question in (Question(job.context_length, depth, seed) for depth in depths):
                if question in self.stops:
                    raise self.stops.pop(question)
                self.asked.append(question)
                text, seconds = "\x1b[2J<no>" if question in self.misses else "It is 1234567.", 0.5 if prefill else 2.0
                reply = Reply(text, job.context_length, seconds + 1, seconds, peak_memory_bytes=2**30)
                prefill = prefill or reply
                keep(make_record(job, question, Prompt(question.depth_percent, [], ["1234567"], 16), reply, prefill))


@pytest.fixture
def engine(monkeypatch, location):
    engine = Engine()
    monkeypatch.setattr(needle_run, "measure_in_child", engine.measure)
    monkeypatch.setattr(needle_run, "trial_in_child", lambda job, shortest_length: TRIAL)
    return engine


@pytest.fixture
def repository(engine, tmp_path):
    repository = ToyRepository(tmp_path)
    Path("engine.py").write_text("sound")
    repository.git("add", "engine.py")
    repository.commit("Start")
    return repository


def needle(*arguments):
    return main(["needle", *arguments])


def questions_in(path="needle/run.json"):
    return [
        Question(one["context_length"], one["depth_percent"], one["seed"]) for one in json.loads(Path(path).read_text())
    ]


def stored(name, commit="v1"):
    store = Store.open()
    found = [(store.series[one], point) for one, point in store.snapshot(commit).items()]
    return {(s.params["context_length"], s.params["depth_percent"]): point for s, point in found if s.name == name}


def test_a_wrong_answer_is_a_result_in_the_file_the_heatmap_and_the_database(engine, capsys):
    engine.misses = {Question(2000, 0, 1)}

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
    assert column == ["2,000", "1/2", "500 ms", "2/2", "2.0 s", "75% (30–95%)", "2.0 s", "1 GiB"]
    assert {place: point.value for place, point in stored("accuracy").items() if point.value != 1} == {(2000, 0): 0.5}
    assert {place[1]: point.value for place, point in stored("cold_time_to_first_token").items()} == {100: 2.0}
    assert {place[1]: point.value for place, point in stored("time_to_first_token").items()} == {0: 0.5}


def test_an_interrupted_run_resumes_at_the_next_question_and_stores_each_once(engine):
    engine.stops = {Question(2000, 0, 1): KeyboardInterrupt()}

    assert needle(*SMALL) == 130
    assert len(questions_in()) == 7
    assert needle(*SMALL) == needle(*SMALL) == 0

    assert sorted(engine.asked) == questions_in() == ALL_QUESTIONS
    assert [point.num_executions for point in stored("accuracy").values()] == [1] * 6


def test_a_failing_job_costs_only_itself_and_a_rerun_clears_it(engine, capsys):
    engine.stops = {Question(2000, 100, 0): JobFailed("killed by SIGSEGV")}

    assert needle(*SMALL) == 1

    assert "killed by SIGSEGV" in capsys.readouterr().err
    assert questions_in() == [question for question in ALL_QUESTIONS if question.context_length != 2000]
    assert (stored("accuracy")[2000, 0].status, stored("accuracy")[2000, 0].reason) == ("failed", "killed by SIGSEGV")
    assert needle(*SMALL) == 0
    assert {point.status for point in stored("accuracy").values()} == {Status.OK}


def test_ranges_that_run_at_once_merge_into_one_file(engine):
    assert needle(*SMALL, "--jobs", "0-1", "--output_path", "first") == 0  # imports everything, on one thread
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda jobs: needle(*SMALL, "--jobs", jobs), ("0-1", "1-2", "2-3"))) == [0, 0, 0]

    assert questions_in() == ALL_QUESTIONS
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

    assert sorted(engine.asked) == questions_in() == ALL_QUESTIONS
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
    for misses in (set(), {Question(1000, 0, seed) for seed in range(3)} | {Question(2000, 0, 1)}):
        repository.commit("A change")
        engine.misses = misses
        assert needle(*GRID, "--depths", "2") == 0
    capsys.readouterr()

    assert main(["compare", "HEAD~1", "--format", "json"]) == 1

    rows = [row for row in json.loads(capsys.readouterr().out)["rows"] if row["verdict"] != "unchanged"]
    assert {(row["benchmark"], row["params"]["context_length"], row["verdict"], row["head"]) for row in rows} == {
        ("needle.accuracy", 1000, "regressed", 0),
        ("needle.score", 1000, "regressed", 3 / 6),
        ("needle.accuracy", 2000, "inconclusive", 2 / 3),
        ("needle.score", 2000, "inconclusive", 5 / 6),
    }


def num_asked_with(engine, code, *arguments):
    """The engine finds needles only while its code says "sound"."""
    Path("engine.py").write_text(code)
    engine.misses, engine.asked = set() if "sound" in code else set(ALL_QUESTIONS), []
    assert needle(*arguments) == 0
    return len(engine.asked)


def accuracies(commit):
    return [(point.value, point.num_executions) for point in stored("accuracy", commit.hash).values()]


def working_tree_accuracies(capsys):
    capsys.readouterr()
    main(["compare", "HEAD", "WORKTREE", "--format", "json"])
    return [row["head"] for row in json.loads(capsys.readouterr().out)["rows"] if row["benchmark"] == "needle.accuracy"]


def answers_in_folder():
    return [one for path in Path("needle").glob("*.json") for one in json.loads(path.read_text())]


@NAMINGS
def test_an_edited_tree_is_measured_afresh_and_stays_out_of_the_history(engine, repository, capsys, naming):
    assert num_asked_with(engine, "sound", *ONE, *naming) == 2
    assert "working-tree" not in capsys.readouterr().err

    assert num_asked_with(engine, "broken", *ONE, *naming) == 2

    out, err = capsys.readouterr()
    assert "0/2" in out and "`longwatch compare HEAD WORKTREE`" in err
    assert accuracies(repository.repository.commit("HEAD")) == [(1, 1)] * 2
    assert working_tree_accuracies(capsys) == [0, 0]


@NAMINGS
def test_each_version_of_the_tree_resumes_only_its_own_answers(engine, repository, capsys, naming):
    for code, num_asked in [("broken", 2), ("sound", 2), ("sound again", 2), ("sound", 0), ("broken", 0)]:
        assert num_asked_with(engine, code, *ONE, *naming) == num_asked
        out = capsys.readouterr().out
        found = "2/2" if "sound" in code else "0/2"
        assert found in out and f"{found[0]} of 2 found" in Path(out.split("Heatmap: ")[1].strip()).read_text()

    assert len({json.dumps(one) for one in answers_in_folder()}) == 6
    assert accuracies(repository.repository.commit("HEAD")) == [(1, 1)] * 2
    assert working_tree_accuracies(capsys) == [0, 0]


def test_an_edited_tree_resumes_and_its_ranges_are_compared_as_one_run(engine, repository, capsys):
    flags = (*GRID, "--depths", "2", "--rounds", "1")
    num_asked_with(engine, "sound", *flags)

    counts = [num_asked_with(engine, "broken", *flags, "--jobs", jobs) for jobs in ("0-1", "0-3", "0-3")]

    assert counts == [2, 4, 0]
    assert working_tree_accuracies(capsys) == [0] * 6 and len(Store.open().working_tree_run_ids) == 1


@pytest.mark.parametrize("commit", ["HEAD", "v1"])
def test_an_explicit_commit_does_not_hide_an_edit(engine, repository, commit):
    assert [num_asked_with(engine, code, *ONE, "--commit", commit) for code in ("sound", "broken")] == [2, 2]
    assert len(Store.open().working_tree_run_ids) == (commit == "HEAD")


def test_an_edit_to_an_untracked_file_of_the_engine_is_another_version(engine, repository, monkeypatch):
    assert num_asked_with(engine, "import new", *ONE) == 2
    monkeypatch.setattr(origin, "engine_digest", lambda: "another")
    assert num_asked_with(engine, "import new", *ONE) == 2


def test_an_edit_to_the_engine_during_a_run_stops_it_before_the_next_job(engine, monkeypatch, capsys):
    sound = origin.engine_digest()
    monkeypatch.setattr(needle_run, "engine_digest", lambda: "edited" if engine.asked else sound)

    assert needle(*SMALL) == 2
    assert "has changed since this run began" in capsys.readouterr().err and questions_in() == ALL_QUESTIONS[:4]


def test_a_named_run_starts_again_at_another_commit_and_each_answer_keeps_its_commit(engine, repository, capsys):
    first = repository.repository.commit("HEAD")
    num_asked_with(engine, "sound", *ONE, "--run_name", "run", "--db", "elsewhere.db")
    Path("engine.py").write_text("broken")
    repository.git("add", "engine.py")
    second = repository.commit("Break it")

    assert num_asked_with(engine, "broken", *ONE, "--run_name", "run") == 2

    assert "Asking 2 questions again" in capsys.readouterr().err
    assert {one["origin"]["commit"] for one in json.loads(Path("needle/run.json").read_text())} == {second.hash}
    assert (accuracies(first), accuracies(second)) == ([(1, 1)] * 2, [(0, 1)] * 2)
    assert len(answers_in_folder()) == 4


def test_another_machines_range_merges_if_it_has_the_same_edits(engine, repository):
    flags = (*GRID, "--depths", "2", "--rounds", "1", "--run_name", "run")
    for number, code in enumerate(["broken", "broken otherwise"]):
        there = ("--output_path", "there", "--db", "there.db", "--machine", "big")
        num_asked_with(engine, code, *flags, "--jobs", f"{number}-{number + 1}", *there)
    shutil.copytree("there", "needle")

    assert num_asked_with(engine, "broken", *flags) == 4
    assert not Store.open().run_ids


@pytest.mark.parametrize("code", ["sound", "sound, with an edit"])
def test_answers_that_name_no_edits_of_a_dirty_tree_are_kept_but_never_resumed_or_filed_under_head(
    engine, repository, code
):
    num_asked_with(engine, "broken", *ONE, "--run_name", "run", "--db", "elsewhere.db")
    records = answers_in_folder()
    for record in records:
        del record["origin"]["edits"]  # as earlier releases wrote it
    Path("needle/run.json").write_text(json.dumps(records))

    assert num_asked_with(engine, code, *ONE, "--run_name", "run") == 2

    assert all(record in answers_in_folder() for record in records)
    assert accuracies(repository.repository.commit("HEAD")) == ([(1, 1)] * 2 if code == "sound" else [])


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
