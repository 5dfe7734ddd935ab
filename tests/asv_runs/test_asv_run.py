"""`asv run` and `longwatch run` on a toy suite of cells."""

import json
import os
import signal
import time

import psutil
import pytest
from toy_project import Project

from longwatch.results.records import RunStatus

# For five minutes at most, so that a failing test cannot hang the suite.
WAITS_IN_CELL_2 = (
    "any(length != 2 or os.path.exists(os.environ['TOY_LOG'] + '.go') or time.sleep(0.02) for _ in range(5000))"
)


def latencies(project):
    return sorted((row["commit"], row["params"]["context_length"], row["value"]) for row in project.rows("toy.latency"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def process_in_cell_2(project):
    return psutil.Process(
        int(wait_for(lambda: [pid for length, _, pid, _ in project.samples_taken() if length == "2"])[0])
    )


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def let_cell_2_go():
    with open(os.environ["TOY_LOG"] + ".go", "w"):
        pass


def test_bare_asv_stores_each_commits_own_figures_although_the_package_is_installed(toy):
    before_the_engine = toy.commit()
    first, second = toy.commit_toy("10 * length"), toy.commit_toy("20 * length + number")

    done = toy.asv("run", "ALL")

    assert done.returncode == 0, done.stdout + done.stderr
    measured = [row for row in latencies(toy) if row[0] != before_the_engine]
    assert measured == sorted([(first, 1, 10), (first, 2, 20), (second, 1, 21), (second, 2, 41)])
    assert [20, 21, 22] in [list(row["samples"]) for row in toy.rows("toy.latency.attention")]
    skipped = {(row["status"], row["reason"]) for row in toy.rows("toy.memory") if row["commit"] == before_the_engine}
    assert skipped == {("skipped", "this commit has no longwatch.toy")}
    assert len(toy.rows("probe.compute")) == 3
    # One process of three samples a cell, for both metrics.
    assert (len(toy.samples_taken()), len({pid for _, _, pid, _ in toy.samples_taken()})) == (12, 4)
    assert toy.store().runs()[0].packages["asv"] == "0.6.6"
    assert toy.asv("publish").returncode == 0


def test_a_cell_that_segfaults_is_stored_and_shown_with_its_signal_and_output(toy, longwatch):
    toy.commit_toy(before="if length == 1: print('last words', flush=True); os.kill(os.getpid(), 11)")

    code, out, err = longwatch("run")

    crashed, survivor = toy.rows("toy.latency")
    assert (code, crashed["status"], survivor["status"], survivor["value"]) == (1, "failed", "ok", 10)
    assert crashed["reason"].startswith("killed by SIGSEGV\nlast words")
    assert "failed toy.latency(context_length=1): killed by SIGSEGV" in out
    assert "10 s" in out
    assert "last words" in err


def test_an_error_a_hang_a_missing_operation_and_the_workers_death_each_cost_one_cell(toy, longwatch):
    toy.write({"benchmarks/profiles/default.toml": "timeout_s = 3\n[[toy]]\ncontext_length = [1, 2, 3, 4, 5]"})
    faults = "{1: lambda: 1 / 0, 2: lambda: time.sleep(99), 4: lambda: os.kill(os.getppid(), 9)}.get(length, int)()"
    toy.commit_toy(before=f"{faults}\n    if length == 3: raise NotImplementedError('no such op')")

    assert longwatch("run")[0] == 1

    assert [(row["status"], (row["reason"] or "").partition("\n")[0]) for row in toy.rows("toy.latency")] == [
        ("failed", "ZeroDivisionError: division by zero"),
        ("failed", "timed out after 3 s"),
        ("failed", "NotImplementedError: no such op"),
        ("failed", "the worker ended with status -9"),
        ("ok", ""),
    ]


def test_code_from_outside_the_checkout_fails_the_cell(toy, longwatch):
    toy.write({"src/longwatch/__init__.py": f"__path__.insert(0, {str(toy.root / 'src/longwatch')!r})"})
    toy.commit_toy()

    assert longwatch("run", "--jobs", "0-1")[0] == 1
    assert "WrongCode: longwatch.toy came from" in toy.rows("toy.latency")[0]["reason"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_keeps_finished_cells_leaves_no_process_and_resumes(toy, longwatch, how):
    commit = toy.commit_toy(before=WAITS_IN_CELL_2)
    with toy.start_asv("run") as asv:
        cell = process_in_cell_2(toy)
        worker = cell.parent()
        asv.send_signal(how)
    wait_for(lambda: has_ended(cell) and has_ended(worker))

    assert latencies(toy) == [(commit, 1, 10)]
    assert toy.store().runs()[0].status is RunStatus.INCOMPLETE
    let_cell_2_go()
    assert longwatch("run", "--resume")[0] == 0
    assert latencies(toy) == [(commit, 1, 10), (commit, 2, 10)]


@pytest.mark.slow
def test_a_second_run_waits_for_the_first_and_says_so(toy):
    first, second = toy.commit_toy("10", before=WAITS_IN_CELL_2), toy.commit_toy("20")
    with toy.start_asv("run", first) as one:
        process_in_cell_2(toy)
        with toy.start_asv("run") as other:
            message = other.stderr.readline()
            let_cell_2_go()
            one.communicate()
            other.communicate()

    assert "waiting" in message
    assert latencies(toy) == sorted([(first, 1, 10), (first, 2, 10), (second, 1, 20), (second, 2, 20)])


def test_a_rerun_adds_samples_past_a_damaged_result_file_and_marks_a_dirty_tree(toy, longwatch):
    toy.commit_toy("5")
    commit = toy.commit_toy("10")
    assert longwatch("run", commit[:8], "--bench", r"latency\(context_length=2")[0] == 0
    (result_file,) = toy.root.glob(".asv/results/*/*-checkout-*.json")
    result_file.write_text(result_file.read_text()[:40])
    toy.write({"src/longwatch/toy.py": "raise RuntimeError"})

    code, _, err = longwatch("run", "--jobs", "1-2")

    assert code == 0
    assert latencies(toy) == [(commit, 2, 10), (commit, 2, 10)]
    assert "set aside" in err
    assert json.loads(result_file.read_text())["commit_hash"] == commit
    assert "uncommitted" in err
    assert [run.dirty for run in toy.store().runs()] == [True, False]


def test_new_measures_only_new_commits_and_a_new_host_name_keeps_the_series(toy, longwatch):
    first = toy.commit_toy("10")
    assert longwatch("run", "NEW", "--jobs", "0-1", "--machine", "monday")[0] == 0
    second = toy.commit_toy("20")
    assert longwatch("run", "NEW", "--jobs", "0-1", "--machine", "tuesday")[0] == 0

    code, _, err = longwatch("run", "NEW", "--jobs", "0-1")

    assert (code, err) == (0, "No new commit to measure.\n")
    assert latencies(toy) == sorted([(first, 1, 10), (second, 1, 20)])
    assert longwatch("compare", first, second)[0] == 1


@pytest.mark.parametrize("flag", ["--quick", "--dry-run"])
def test_a_run_that_is_not_stored_says_so(toy, flag):
    toy.commit_toy()

    done = toy.asv("run", flag, LONGWATCH_JOBS="0-1")

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Nothing will be stored" in done.stderr
    assert not (toy.root / "longwatch.db").exists()


@pytest.mark.slow
def test_python_same_is_stored_as_a_working_tree_run_that_compares_with_its_commit(toy, longwatch):
    commit = toy.commit_toy("10")
    assert longwatch("run", f"{commit}^!", "--jobs", "0-1")[0] == 0
    toy.write({"src/longwatch/toy.py": "NAME = 'edited'\nlatency = lambda *_: 30"})

    assert "working-tree run" in toy.asv("run", "--python=same", LONGWATCH_JOBS="0-1").stderr

    code, out, _ = longwatch("compare", "HEAD", "WORKTREE", "--format", "json")
    assert (code, json.loads(out)["rows"][0]["ratio"]) == (1, 3)
    assert 30 not in [point.value for point in toy.store().snapshot(commit).values()]


@pytest.mark.slow
def test_asv_continuous_stores_both_commits(toy):
    first, second = toy.commit_toy("10"), toy.commit_toy("20")

    done = toy.asv("continuous", first, second, LONGWATCH_JOBS="0-1")

    assert "Traceback" not in done.stderr
    assert latencies(toy) == sorted([(first, 1, 10), (second, 1, 20)])


@pytest.mark.slow
def test_asv_find_measures_each_commits_own_code(toy):
    start, _, slow, _ = (toy.commit_toy(latency) for latency in ("10", "10", "20", "20"))

    done = toy.asv("find", f"{start}..HEAD", "toy.latency", LONGWATCH_JOBS="0-1")

    assert f"Greatest regression found: {slow[:8]}" in done.stdout
    assert (slow, 1, 20) in latencies(toy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "Unknown commit or range 'nonsense'"),
        (["HEAD..HEAD"], "holds no commit"),
        (["--profile", "nonsense"], "Unknown profile 'nonsense'"),
        (["--jobs", "4"], "Bad job range '4'"),
        (["--bench", "("], "not a regular expression"),
        (["--machine", "../up"], "Bad machine name"),
        (["--db", "asv.conf.json"], "not a SQLite database"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(toy, longwatch, arguments, message):
    toy.commit_toy()

    code, out, err = longwatch("run", *arguments)

    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nonsense..HEAD"], "Unknown commit"),
        (["run", "--set-commit-hash", "HEAD"], "under another"),
        (["find", "--python=same", "HEAD", "toy"], "blame the wrong one"),
    ],
)
def test_bare_asv_refuses_bad_input_with_one_line_and_exit_2(toy, arguments, message):
    toy.commit_toy()

    done = toy.asv(*arguments)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_pattern_that_matches_nothing_names_the_benchmarks(toy, longwatch):
    toy.commit_toy()

    code, _, err = longwatch("run", "--bench", "nonsense")

    assert code == 2
    assert "toy.latency, toy.memory" in err


def test_a_range_in_a_shallow_clone_says_how_to_fetch_the_history(toy, longwatch, tmp_path, monkeypatch):
    toy.commit_toy("1"), toy.commit_toy("2")
    toy.git("clone", "--depth", "1", toy.root.as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")

    code, _, err = longwatch("run", "HEAD~1..HEAD")

    assert code == 2
    assert "git fetch --unshallow" in err
    code, _, err = longwatch("run", "NEW", "--jobs", "0-1")
    assert (code, "NEW may miss commits" in err) == (0, True)
    assert Project(tmp_path / "shallow").rows("toy.latency")[0]["value"] == 2


def test_a_process_that_had_to_compile_is_replaced_by_a_fresh_one(toy, longwatch):
    preload = "PACKAGES = ()\nmax_model_length = int\ndef preload(model=None):\n    import numba\n"
    kernel = """
        import numba
        NAME = "toy"

        @numba.cfunc("int64()", cache=True)
        def kernel():
            return 10

        def latency(length, number):
            return 10 if kernel.cache_hits else 1000
    """
    commit = toy.commit({"benchmarks/workloads/libraries.py": preload, "src/longwatch/toy.py": kernel})

    assert longwatch("run", "--jobs", "0-1")[0] == 0
    assert latencies(toy) == [(commit, 1, 10)]


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this system does not report waits for a core")
def test_a_cell_that_had_to_share_its_core_gets_a_warning(toy, longwatch):
    crowded = """
        import os, time
        NAME = "toy"

        def latency(length, number):
            if length == 1:
                time.sleep(0.2)
                return 1
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            neighbour, until = os.fork(), time.monotonic() + 0.2
            while time.monotonic() < until:
                pass
            return 1 if neighbour else os._exit(0)
    """
    toy.commit({"src/longwatch/toy.py": crowded})

    calm, disturbed = longwatch("run")[2].split("Cell 2 of 2")

    assert ("for a core" in calm, "for a core" in disturbed) == (False, True)
