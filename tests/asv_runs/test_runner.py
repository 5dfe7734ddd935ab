"""`longwatch run` has a loop of its own. It takes asv's ranges and leaves asv's files, as a bare `asv run` does."""

import json
import os
import re

import pytest
from asv.commands.run import Run
from toy_project import Project, plain_project

BAR = r"\[[#.]{10}\] (?:[\d.]+ \w+ left|done) +"
ORDINARY = """
    def track_size(rows):
        print("chatter")
        return 1 / (rows - 2)

    track_size.params, track_size.param_names, track_size.unit = [1, 2], ["rows"], "bytes"
    track_size.rounds = 2
"""


def measured(project):
    return [row["commit"] for row in project.rows("toy.latency")]


def asv_files(project):
    files = {path.name: json.loads(path.read_text()) for path in project.root.glob(".asv/results/*/*-checkout-*.json")}
    return {
        name: (file["params"], file["date"], {benchmark: row[:3] for benchmark, row in file["results"].items()})
        for name, file in files.items()
    }


def test_it_leaves_the_files_of_a_bare_asv_run_and_asv_and_the_environment_as_they_were(toy, longwatch):
    toy.commit_toy("10 * length + number", before="if length == 2: raise OSError")
    assert toy.asv("run", "--machine", "box").returncode == 2
    expected, variables = asv_files(toy), dict(os.environ)
    for path in toy.root.glob(".asv/results/box/*.json"):
        path.unlink()

    assert longwatch("run", "--machine", "box", "--profile", "default")[0] == 1

    assert asv_files(toy) == expected
    assert [results["toy.latency"][0] for _, _, results in expected.values()] == [[11, None]]
    assert toy.asv("publish").returncode == 0
    assert not hasattr(Run.run, "__wrapped__") and os.environ == variables


@pytest.mark.slow
def test_tags_a_file_of_hashes_and_existing_name_their_commits(toy, longwatch):
    tagged, listed, _ = toy.commit_toy("1"), toy.commit_toy("2"), toy.commit_toy("3")
    toy.git("tag", "--annotate", "--message", "First", "v1", tagged)
    toy.write({"hashes.txt": f"{listed[:10]}\r\n\nnonsense\n"})

    assert longwatch("run", "TAGS", "--jobs", "0-1")[0] == 0
    code, _, err = longwatch("run", "HASHFILE:hashes.txt", "--jobs", "0-1")
    assert (code, measured(toy)) == (0, [tagged, listed])
    assert "unknown commit nonsense" in err

    assert longwatch("run", "EXISTING", "--jobs", "0-1")[0] == 0
    assert measured(toy) == [tagged, tagged, listed, listed]


@pytest.mark.parametrize("word", ["TAGS", "EXISTING"])
def test_a_word_that_names_no_commit_is_bad_input(toy, longwatch, word):
    toy.commit_toy()

    code, _, err = longwatch("run", word)

    assert code == 2 and "names no commit" in err.splitlines()[-1]


def test_an_existing_environment_gives_a_working_tree_run(toy, longwatch):
    conf = json.loads((toy.root / "asv.conf.json").read_text())
    toy.write({"asv.conf.json": json.dumps(conf | {"environment_type": "existing"})})
    toy.commit_toy("10")
    toy.write({"src/longwatch/toy.py": "NAME = 'edited'\nlatency = lambda *_: 30"})

    code, out, err = longwatch("run", "--jobs", "0-1")

    assert code == 0 and "30 s" in out and "working-tree run" in err
    assert [run.working_tree for run in toy.store().runs()] == [True]
    assert longwatch("run", "HEAD~1..HEAD")[0] == 2


@pytest.mark.slow
def test_a_project_whose_folder_was_moved_measures_its_commit_again(toy, longwatch, monkeypatch):
    commit = toy.commit_toy()
    assert longwatch("run", "--jobs", "0-1")[0] == 0
    moved = Project(toy.root.rename(toy.root.with_name("moved")))
    monkeypatch.chdir(moved.root)

    assert longwatch("run", "--jobs", "0-1")[0] == 0
    assert measured(moved) == [commit, commit]


def test_a_suite_with_a_module_of_its_own_is_measured_once(toy, longwatch):
    toy.write(
        {"benchmarks/toy.py": "from .tracking import asv_benchmarks\n\nglobals().update(asv_benchmarks('toy'))\n"}
    )
    commit = toy.commit_toy()

    assert longwatch("run", "--jobs", "0-1")[0] == 0
    assert measured(toy) == [commit]


def shape(log):
    """Without the bars, which every cell's line must have, and without the time taken."""
    assert "\r" not in log and all(re.match(BAR, line) for line in log.splitlines() if "Cell " in line)
    return re.sub(r"in [\d.]+ m?s:", "in T:", re.sub(BAR, "", log.strip())).splitlines()


def test_a_range_has_one_line_a_cell_and_ends_with_what_it_found(toy, longwatch):
    first, second = toy.commit_toy("10 * length", "one"), toy.commit_toy("20 * length", "two")

    code, out, err = longwatch("run", "ALL")

    assert shape(err) == [
        f"Commit 1 of 2: {second[:8]}  two",
        "Cell 1 of 2: 1 token: latency 20 s",
        "Cell 2 of 2: 2 tokens: latency 40 s",
        f"Commit 2 of 2: {first[:8]}  one",
        "Cell 1 of 2: 1 token: latency 10 s",
        "Cell 2 of 2: 2 tokens: latency 20 s",
        f"Ran 4 cells in T: none failed. Stored in {toy.root / 'longwatch.db'}.",
    ]
    assert (code, err.count("] done"), "] done" in err.strip().splitlines()[-2]) == (0, 1, True)
    assert out.splitlines()[-1] == "To see what got worse, and at which commit: longwatch regressions"
    assert out.splitlines()[-6:-4] == [
        f"What this run found (figures of {second[:8]}, the newest of 2 commits):",
        "- Latency grew from 20 s (1 token) to 40 s (2 tokens).",
    ]


def test_a_resumed_range_is_done_with_the_last_cell_that_it_lacked(toy, longwatch):
    toy.commit_toy()
    longwatch("run")
    toy.commit_toy(before="assert length == 1, 'too long'")
    longwatch("run", "--jobs", "0-1")

    code, out, err = longwatch("run", "ALL", "--resume")

    (line,) = (line for line in err.splitlines() if "Cell " in line)
    assert re.fullmatch(r"\[#+\] done +Cell 1 of 1: 2 tokens: FAILED: AssertionError: too long", line)
    assert code == 1 and "    | Traceback" in err and "Ran 1 cell in" in err and ": 1 failed." in err
    assert "- 1 of 2 cells failed (2 tokens): AssertionError: too long." in out


def test_ordinary_benchmarks_get_the_same_lines_and_none_of_asvs(tmp_path, monkeypatch, longwatch):
    project = plain_project(tmp_path / "plain", ORDINARY)
    commit = project.commit()
    monkeypatch.chdir(project.root)

    code, _, err = longwatch("run")

    assert code == 1 and [line for line in shape(err) if not line.startswith("    | ")][:-1] == [
        f"Measuring {commit[:8]}  Change",
        "Cell 1 of 2, round 1 of 2: suite.track_size · rows=1: -1 B",
        "Cell 2 of 2, round 1 of 2: suite.track_size · rows=2: FAILED: ZeroDivisionError: division by zero",
        "Cell 1 of 2, round 2 of 2: suite.track_size · rows=1: -1 B",
        "Cell 2 of 2, round 2 of 2: suite.track_size · rows=2: FAILED: ZeroDivisionError: division by zero",
    ]


def test_a_value_that_cannot_be_real_fails_in_the_log_as_it_does_in_the_database(toy, longwatch):
    toy.commit_toy("length - 1")

    code, out, err = longwatch("run")

    assert code == 1 and "- 1 of 2 cells failed (1 token)" in out and ": 1 failed." in err
    assert "Cell 1 of 2: 1 token: FAILED: reported 0 seconds, which cannot be a real measurement" in shape(err)


def test_a_bare_asv_run_does_not_say_that_none_failed_beside_a_failed_ordinary_benchmark(toy):
    toy.write({"benchmarks/plain.py": "def track_nothing():\n    raise OSError\n"})
    toy.commit_toy()

    done = toy.asv("run", LONGWATCH_JOBS="0-1")

    assert done.returncode == 2 and "Some benchmarks failed" in done.stderr and "none failed" not in done.stderr
