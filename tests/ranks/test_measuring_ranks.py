"""Benchmarks and the needle test on two ranks."""

import json
import subprocess
import sys
from functools import wraps

import pytest

from longwatch import LLM
from longwatch.benchmarks.execution import execute
from longwatch.benchmarks.profile import load_profile
from longwatch.benchmarks.suite import Bench, Unsupported
from longwatch.benchmarks.workloads import rig
from longwatch.benchmarks.workloads.resident_memory import peak_resident_bytes


@pytest.fixture
def cell(tmp_path):
    path = tmp_path / "two.toml"
    path.write_text(
        'model = "builtin:tiny"\n[[inference]]\ncontext_length = 64\noutput_tokens = 2\ntensor_parallel_size = 2'
    )
    return load_profile(str(path)).cells[0]


def test_a_cell_counts_every_ranks_memory_and_has_a_phase_for_communication(ranked, cell, monkeypatch):
    pids = []

    @wraps(LLM)
    def load(model, **options):
        llm = ranked(model, block_size=16, **options)
        pids.extend(llm.stats().rank_pids)
        return llm

    monkeypatch.setattr(rig, "LLM", load)
    readings = execute(cell, Bench(3))

    peaks = [peak_resident_bytes(pid) for pid in (None, *pids)]
    assert len(pids) == 2 and readings["peak_memory"].samples[0] == pytest.approx(sum(peaks), rel=0.1)
    latency = readings["time_to_first_token"]
    assert min(latency.phases["communication"]) > 0 and min(latency.phases["linear"]) > 0
    assert list(map(sum, zip(*latency.phases.values(), strict=True))) == pytest.approx(latency.samples, rel=0.05)


def test_a_commit_without_ranks_skips_the_cell(cell, monkeypatch):
    def old(model, block_size=16, max_model_len=None, num_kv_blocks=None, max_num_seqs=1, time_phases=False,
            attn_type=None, kv_cache_dtype=None, max_num_batched_tokens=None):  # fmt: skip
        raise AssertionError("no engine is made")

    monkeypatch.setattr(rig, "LLM", old)
    with pytest.raises(Unsupported, match="has no tensor_parallel_size"):
        execute(cell, Bench(3))


@pytest.mark.parametrize("name", ["nightly", "nightly-gpu"])
def test_the_nightly_profiles_have_a_cell_on_two_ranks(name):
    assert any(cell.params.get("tensor_parallel_size") == 2 for cell in load_profile(name).cells)


@pytest.mark.slow
def test_the_needle_test_keeps_the_results_of_two_ranks_in_series_of_their_own(tmp_path):
    def longwatch(line):
        command = [sys.executable, "-m", "longwatch.cli", *line.split(), "--db", "results.db"]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    longwatch(
        "needle --model_name builtin:lookup --context_lengths 3000 --depths 2 --rounds 1 --attn_type minference"
        " --tensor_parallel_size 2 --commit 0123456789abcdef0123456789abcdef01234567"
    )

    rows = [json.loads(line) for line in longwatch("export --format jsonl").splitlines()]
    accuracies = [row for row in rows if row.get("benchmark") == "needle.accuracy"]
    assert [(row["value"], row["params"]["tensor_parallel_size"]) for row in accuracies] == [(1, 2)] * 2
