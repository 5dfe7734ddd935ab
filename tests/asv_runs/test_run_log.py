"""What a run writes to a CI log."""

import re

from toy_project import plain_project

BAR = r"\[[#.]{10}\] (?:[\d.]+ \w+ left|done) +"
ORDINARY = """
    def track_size(rows):
        print("chatter")
        return 1 / (rows - 2)

    track_size.params, track_size.param_names, track_size.unit = [1, 2], ["rows"], "bytes"
    track_size.rounds = 2
"""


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
    assert out.splitlines()[-4:-2] == [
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
