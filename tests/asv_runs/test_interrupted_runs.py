"""Time budgets, what NEW means after an interruption or on other hardware, and processes after a kill."""

import os
import signal
import time

import psutil
import pytest
from stored_results import MACHINE, metric
from toy_project import plain_project

from longwatch.measure import machine
from longwatch.measure.runner.budget import Budget, parse_duration_s
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.priority import Past
from longwatch.results.errors import ResultsError
from longwatch.results.records import Cell, RunStatus

HANGS_IN_CELL_2 = "if length == 2 and not os.path.exists(os.environ['TOY_LOG'] + '.go'): time.sleep(300)"

STARTS_A_DAEMON = """
import os, subprocess, sys, time


def track_forever():
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
    with open(os.environ["TOY_LOG"], "w") as log:
        print(os.getppid(), os.getpid(), daemon.pid, file=log)
    time.sleep(300)


track_forever.timeout = 300
"""


def measured(project):
    return [(row["commit"], row["params"]["context_length"]) for row in project.rows("toy.latency")]


def task(length, estimated_s):
    return Task(Cell("suite", {"length": length}), {}, True, estimated_s)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_spent_budget_fails_nothing_and_new_resumes_even_the_commit_that_was_never_begun(toy, longwatch, monkeypatch):
    old, middle, new = toy.commit_toy(), toy.commit_toy(before=HANGS_IN_CELL_2), toy.commit_toy()
    with monkeypatch.context() as patch:
        patch.setattr(Budget, "left_s", lambda _: -1 if len(toy.samples_taken()) > 9 else 3600)
        code, out, err = longwatch("run", "NEW", "--time-budget", "1h")

    assert (code, measured(toy)) == (0, [(middle, 1), (new, 1), (new, 2)])
    assert [run.status for run in toy.store().runs()] == [RunStatus.INCOMPLETE, RunStatus.COMPLETE]
    assert "budget is spent" in err and "10 s" in out

    open(os.environ["TOY_LOG"] + ".go", "w").close()
    assert longwatch("run", "NEW", "--resume")[0] == 0
    assert measured(toy) == [(commit, length) for commit in (old, middle, new) for length in (1, 2)]
    assert longwatch("run", "NEW", "--resume")[2] == "No new commit to measure.\n"


@pytest.mark.slow
def test_a_pool_starts_at_the_tip_and_new_hardware_first_measures_last_nights_commit_again(toy, longwatch, monkeypatch):
    def night(cpu):
        monkeypatch.setattr(machine, "hardware", lambda device: {"cpu": cpu, "cores": 2, "gpus": []})
        before = len(toy.samples_taken())
        assert longwatch("run", "NEW", "--pool", "--jobs", "0-1")[0] == 0
        return [name for _, name, _, number in toy.samples_taken()[before:] if number == "0"]

    toy.commit_toy(name="ancient"), toy.commit_toy(name="monday")
    assert night("AMD") == ["monday"]
    toy.commit_toy(name="morning"), toy.commit_toy(name="tuesday")
    assert night("Intel") == ["tuesday", "monday", "morning"]
    assert night("Arm") == []


def test_a_budget_stops_ordinary_benchmarks_too_and_the_next_run_starts_with_those_left_out(
    tmp_path, longwatch, monkeypatch
):
    source = (
        "import os\ndef note(name):\n    with open(os.environ['TOY_LOG'], 'a') as log:\n        print(name, file=log)\n"
    )
    source += "".join(f"def track_{name}():\n    note({name!r})\n    return 1\n" for name in "ab")
    project = plain_project(tmp_path / "plain", source)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(project.root)

    for limit in (1, 2):
        project.commit()
        monkeypatch.setattr(Budget, "left_s", lambda _, limit=limit: limit - len(project.samples_taken()))
        assert longwatch("run", "--time-budget", "1h")[0] == 0

    assert project.samples_taken() == [("a",), ("b",)]


def test_suspected_cells_go_first_then_the_longest_unmeasured_then_the_cheapest(stored):
    fresh, stale, suspect, cheap, dear = tasks = [task(length, 1 + length) for length in range(5)]
    metrics = [metric("ttft", length=length) for length in range(3)]
    stored.history({metrics[0]: [1, 1], metrics[1]: [1, None], metrics[2]: [1, 2]})

    past = Past.read(stored.store, {MACHINE.fingerprint}, with_alerts=True)

    assert past.most_useful_first(tasks) == [suspect, cheap, dear, stale, fresh]


def test_a_cell_that_should_not_fit_waits_for_those_that_do_at_this_machines_pace():
    budget, huge, large, small = Budget("1h"), task(1, 90_000), task(2, 9_000), task(3, 60)

    assert budget.choose([huge, large, small]) == small
    assert budget.choose([huge, large]) == large
    budget.pace.note(small.step, 0.6)
    assert budget.choose([huge, large]) == huge
    assert budget.choose([huge, large], num_at_once=8) == large


def test_a_time_is_read_in_hours_minutes_and_seconds():
    assert [parse_duration_s(text) for text in ("600", "90m", "1h 30M", "1.5h", "2min", "45s")] == [
        *(600, 5400, 5400, 5400, 120, 45)
    ]
    for text in ("0", "-5", "soon", "1h30", "nan", "1,5h", "2d"):
        with pytest.raises(ResultsError, match="Bad time budget"):
            parse_duration_s(text)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_ordinary_benchmark_and_what_it_started_end_with_the_run(tmp_path, monkeypatch, how):
    project = plain_project(tmp_path / "plain", STARTS_A_DAEMON)
    monkeypatch.setenv("HOME", str(tmp_path))
    project.commit()
    deadline = time.monotonic() + 200
    with project.start_asv("run") as asv:
        while not project.samples_taken() and asv.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        processes = [psutil.Process(int(pid)) for pid in project.samples_taken()[0]]
        asv.send_signal(how)
        _, err = asv.communicate()

    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [is_alive(process) for process in processes] == [False] * 3
    assert ("--resume" in err) == (how == signal.SIGINT)
