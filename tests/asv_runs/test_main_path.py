"""The real engine, from `asv run` to the verdicts, in a throwaway copy of this project."""

import csv
import json
from datetime import timedelta
from types import SimpleNamespace

import pytest
from toy_project import longwatch_clone

from longwatch.dashboard.app import build_app
from longwatch.dashboard.snapshot import SnapshotCache
from longwatch.results.settings import Settings

PROFILE = 'model = "builtin:tiny"\n[[inference]]\ncontext_length = 64\noutput_tokens = 1\n'

# Every commit sleeps in each step, so that the machine's noise is a small share of each time.
PLANTED = """

import time

_ballast, _step = b"x" * {ballast_bytes}, LLM.step
LLM.step = lambda self: time.sleep({sleep_s}) or _step(self)
"""

SILENT_KERNEL = """
load_backend("cpu").attention = lambda q, *_, **__: (torch.zeros(q.shape), torch.zeros(q.shape[:2]))
"""


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    clone = longwatch_clone(tmp_path_factory.mktemp("main_path") / "clone")
    engine = (clone.root / "engine/llm.py").read_text()

    def plant(sleep_s, ballast_bytes=0, extra=""):
        planted = PLANTED.format(sleep_s=sleep_s, ballast_bytes=ballast_bytes)
        return clone.commit({"engine/llm.py": engine + planted + extra})

    clone.write({"one.toml": PROFILE})
    commits = SimpleNamespace(
        base=plant(0.1),
        readme=clone.commit({"README.md": "Words only."}),
        heavy=plant(0.1, 300_000_000),
        slow=plant(1.0, 300_000_000),  # far beyond what a busy machine does to the probe, which would excuse it
        silent=plant(0, extra=SILENT_KERNEL),
    )
    settings = {"LONGWATCH_PROFILE": "one.toml", "LONGWATCH_DB": "longwatch.db", "LONGWATCH_JOBS": "0-1"}
    # One thread, since threads that wait for each other make a busy machine much noisier.
    settings |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    done = clone.asv("run", "ALL", **settings)
    assert "Stored in" in done.stderr, done.stdout + done.stderr
    return clone, commits


@pytest.fixture
def clone(history, monkeypatch):
    monkeypatch.chdir(history[0].root)
    return history[0]


@pytest.fixture
def commits(history):
    return history[1]


def alarms(longwatch, base, head):
    code, out, _ = longwatch("compare", base, head, "--format", "json")
    rows = json.loads(out)["rows"]
    return code, {row["benchmark"].removeprefix("inference.") for row in rows if row["verdict"] == "regressed"}


def test_each_commit_has_its_own_figures(clone, commits):
    first_token = {row["commit"]: row for row in clone.rows("inference.time_to_first_token")}
    memory = {row["commit"]: row["value"] for row in clone.rows("inference.peak_memory")}

    assert 0.1 < first_token[commits.base]["value"] < 1 < first_token[commits.slow]["value"]
    assert len(first_token[commits.base]["samples"]) == 3
    assert memory[commits.heavy] - memory[commits.base] == pytest.approx(300e6, rel=0.03)


def test_compare_names_latency_for_a_slow_step_and_memory_for_a_held_buffer(clone, commits, longwatch):
    assert alarms(longwatch, commits.base, commits.readme) == (0, set())
    assert alarms(longwatch, commits.heavy, commits.slow) == (1, {"time_to_first_token", "time_per_output_token"})
    assert alarms(longwatch, commits.readme, commits.heavy) == (1, {"peak_memory"})


def test_the_dashboard_flags_each_planted_commit_and_no_other(clone, commits):
    app = build_app(SnapshotCache(str(clone.root / "longwatch.db"), None, Settings(), timedelta(days=1)))

    alerts = csv.DictReader(app.test_client().get("/regressions.csv").data.decode("utf-8-sig").splitlines())

    expected = {(commits.slow, "latency"), (commits.heavy, "memory"), (commits.silent, "failure")}
    assert {(alert["commit"], alert["category"]) for alert in alerts} == expected


def test_a_kernel_that_writes_nothing_fails_its_cell_and_is_never_a_gain(clone, commits, longwatch):
    code, out, _ = longwatch("compare", commits.slow, commits.silent, "--format", "json")

    assert (code, {row["verdict"] for row in json.loads(out)["rows"]}) == (1, {"failed"})
    (row,) = (row for row in clone.rows("inference.time_to_first_token") if row["commit"] == commits.silent)
    assert row["value"] is None
    assert row["reason"].startswith("WrongOutput: prefill attention at 64 tokens is off")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"LONGWATCH_MODEL": "builtin:huge"}, "Unknown model 'builtin:huge'"),
        ({"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "empty"}, "Cannot download the model"),
        ({"LONGWATCH_PROFILE": "long.toml"}, "needs 2000002 tokens and the model takes 1048576"),
        ({"LONGWATCH_PROFILE": "quick"}, "Unknown profile 'quick'"),
        ({"LONGWATCH_JOBS": "2"}, "Bad job range '2'"),
    ],
)
def test_bad_settings_get_one_line_and_exit_2_from_bare_asv_and_lose_nothing(clone, settings, message):
    clone.write({"long.toml": PROFILE.replace("64", "2000000")})

    done = clone.asv("run", **settings)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert len(clone.store().runs()) == 5


def test_a_cell_finds_the_pattern_file_that_its_profile_names(tmp_path):
    clone, head = longwatch_clone(tmp_path / "clone"), {"0": ["stream_llm", 4, 8, 1]}
    table = 'attn_type = ["dense", "minference"]\npattern_path = "heads.json"\nsparse_config = {tile = 8, window = 8}\n'
    clone.commit({"patterned.toml": PROFILE + table, "heads.json": json.dumps([head, head])})

    settings = {"LONGWATCH_PROFILE": "patterned.toml", "LONGWATCH_DB": "longwatch.db"}
    done = clone.asv("run", "--python=same", "--bench", "attention_pairs", **settings)

    assert done.returncode == 0, done.stdout + done.stderr
    store = clone.store()
    pairs = {store.series[one.series_id].params.get("attn_type"): one.value for one in store.observations()}
    assert 0 < pairs["minference"] < pairs["dense"]
