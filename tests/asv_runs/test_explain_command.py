"""`longwatch explain` on a toy suite of cells and on ordinary benchmarks. Sleeping stands in for work."""

import json
import subprocess
import sys

import pytest
from toy_project import ROOT, plain_project

from longwatch.results.hotspots import Hotspots

pytestmark = pytest.mark.usefixtures("brief_profiles")

TOY = """
import time
NAME = "toy"
kept = []

class Engine:
    def innocent(self):
        time.sleep(0.01)

    def guilty(self):
        {guilty}

def latency(length, number):
    Engine().innocent()
    Engine().guilty()
    return {latency}
"""

ORDINARY = """
import library

class Suite:
    params = [1, 2]

    def setup_cache(self):
        return 3

    def setup(self, cached, size):
        library.prepare()

    def time_it(self, cached, size):
        library.work(cached * size)

    def peakmem_it(self, cached, size):
        library.work(cached * size)

    def mem_it(self, cached, size):
        return library.work(cached * size)

def timeraw_import():
    return "import library"

def track_count():
    return 1
"""

LIBRARY = """
import time

def prepare():
    time.sleep({prepare_s})

def passing(size):
    return bytearray({passing} * size)

def work(size):
    passing(size)
    time.sleep({work_s})
    return [str(number) for number in range({kept})]
"""


def toy_code(guilty="pass", latency="10", above=""):
    return {"src/longwatch/toy.py": above + TOY.format(guilty=guilty, latency=latency)}


def line_of(project, hotspot):
    return (project.root / hotspot["file"]).read_text().split("\n")[hotspot["line"] - 1].strip()


def test_it_names_the_line_that_grew_in_the_working_tree_though_all_lines_moved(toy, longwatch, tmp_path):
    toy.commit(toy_code())
    toy.write(toy_code("time.sleep(0.02)", "10 * length", above="# moved\n" * 7))
    page = tmp_path / "new" / "flame.html"

    code, out, _ = longwatch("explain", "HEAD", "WORKTREE", "-b", "latency", "--format", "json", "--output", str(page))

    found = json.loads(out)
    first = found["functions"][0]
    assert (code, found["params"], found["head_commit"]) == (0, {"context_length": 2}, "WORKTREE")
    assert (first["name"], first["file"], first["unit"]) == ("Engine.guilty", "src/longwatch/toy.py", "seconds")
    assert line_of(toy, first) == "time.sleep(0.02)"
    (innocent,) = (one for one in found["functions"] if one["name"] == "Engine.innocent")
    assert min(innocent["base"], innocent["head"]) > 0
    assert str(Hotspots.from_dict(found)) == found["summary"]
    assert "Engine.guilty" in page.read_text() and "<script src" not in page.read_text().partition("<script>")[0]


def test_it_finds_the_memory_of_an_array_on_the_line_that_asked_for_it(toy, longwatch):
    toy.commit(toy_code(above="import numpy\n"))
    toy.commit(toy_code("numpy.ones(5 << 20)", above="import numpy\n"))

    code, out, _ = longwatch("explain", "HEAD~1", "-b", r"memory.*=1\b", "--format", "json")

    first = json.loads(out)["functions"][0]
    assert (code, first["name"], first["library"], first["unit"]) == (0, "Engine.guilty", "ones", "bytes")
    assert first["head"] - first["base"] == pytest.approx(40 << 20, rel=0.01)


@pytest.mark.slow
def test_the_markdown_of_a_comparison_names_the_function(toy, longwatch):
    toy.commit(toy_code())
    toy.commit(toy_code("time.sleep(0.02)", "20"))
    toy.write({"benchmarks/profiles/default.toml": "[[toy]]\ncontext_length = 1\n"})

    code, out, _ = longwatch("compare", "HEAD~1", "--run", "--format", "markdown")

    assert code == 1 and "grew most in Engine.guilty (src/longwatch/toy.py:11)" in out


def test_a_commit_that_fails_is_named_with_its_error(toy, longwatch):
    toy.commit(toy_code())
    broken = toy.commit(toy_code("1 / 0"))

    code, out, err = longwatch("explain", "HEAD~1", "-b", r"latency.*=1\b")

    assert (code, out) == (2, "")
    assert f"cannot be profiled at {broken[:8]}: failed: ZeroDivisionError" in err


@pytest.fixture
def plain(tmp_path, monkeypatch):
    project = plain_project(tmp_path / "plain", ORDINARY)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(project.root)
    project.commit({"library.py": LIBRARY.format(prepare_s=0, passing=1, work_s=0.001, kept=0)})
    project.commit({"library.py": LIBRARY.format(prepare_s=0.03, passing=1 << 20, work_s=0.02, kept=5000)})
    return project


@pytest.mark.parametrize(
    ("bench", "line"),
    [
        (r"time_it\(2", "time.sleep(0.02)"),
        (r"peakmem_it\(2", "return bytearray(1048576 * size)"),
        (r"\.mem_it\(2", "return [str(number) for number in range(5000)]"),
    ],
)
def test_the_kind_of_an_ordinary_benchmark_decides_what_is_ranked(plain, longwatch, bench, line):
    code, out, _ = longwatch("explain", "HEAD~1", "-b", bench, "--format", "json")

    functions = json.loads(out)["functions"]
    assert (code, line_of(plain, functions[0])) == (0, line)
    assert "prepare" not in [one["name"] for one in functions if one["unit"] == "seconds"]


@pytest.mark.parametrize(("bench", "reason"), [("timeraw_import", "runs in a Python"), ("track_count", "is neither")])
def test_what_no_profile_can_explain_is_refused_by_name(plain, longwatch, bench, reason):
    code, _, err = longwatch("explain", "HEAD~1", "-b", bench)

    assert code == 2 and f"suite.{bench} {reason}" in err


@pytest.mark.slow
def test_faults_that_are_planted_in_the_engine_are_named(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/explain_trials.py", tmp_path], capture_output=True, text=True
    )

    assert done.stdout.count(": right in") == 5, done.stdout + done.stderr
