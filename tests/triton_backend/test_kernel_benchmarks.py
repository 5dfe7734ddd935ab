import runpy
from pathlib import Path

import pytest
import torch

from longwatch.benchmarks.workloads import kernel_attention
from longwatch.benchmarks.workloads.kernel_inputs import structured_heads

SCRIPT = Path(__file__).parents[2] / "scripts" / "bench_kernels.py"
PROFILE = """
[[kernel_prefill]]
context_length = [40, 1000000000]
[[kernel_decode]]
context_length = 50
batch_size = 2
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "small.toml").write_text(PROFILE)
    monkeypatch.setattr("sys.argv", [SCRIPT.name, "--profile", str(tmp_path / "small.toml")])
    monkeypatch.setattr(kernel_attention, "MIN_SAMPLE_S", 1e-9)
    return runpy.run_path(str(SCRIPT))


def test_the_script_prints_what_it_measured_and_says_what_it_skipped(script, capsys):
    assert script["main"]() == 0
    out, err = capsys.readouterr()
    rows = {cells[1]: cells[2:-1] for line in out.splitlines() if len(cells := f" {line} ".split(" | ")) > 2}
    assert rows["40"][-1] == "1.00"  # too short to be sparse
    assert float(rows["50 × 2"][1]) > 0
    assert "1,000,000,000" not in rows and "skipped" in err


def test_a_kernel_that_writes_nothing_fails_the_script_and_gets_no_figure(script, capsys, monkeypatch):
    backend = kernel_attention.present_shapes("fp8").backend
    monkeypatch.setattr(backend, "attention", lambda q, *_: (torch.zeros_like(q), None))
    assert script["main"]() == 1
    out, err = capsys.readouterr()
    assert "FAILED" in err and "| 40 |" not in out


def test_targets_are_judged_against_torch_and_the_measured_bandwidth(script):
    prefill = [{"context_length": 2**15, "torch_time": 12.0, "dense_time": 20.0, "sparse_time": 4.0}]
    decode = [{"context_length": 2**15, "batch_size": 16, "byte_rate": 75.0}]
    verdicts = [line.split(" | ")[-1] for line in script["target_table"](prefill, decode, 100.0).splitlines()[2:]]
    assert verdicts == ["0.60, missed |", "5.00, met |", "3.00, missed |", "not run |", "0.75, met |", "not run |"]


def test_the_inputs_have_sinks_locality_and_some_sparsity_to_find():
    heads = structured_heads(8192, range(8064, 8065), torch.device("cpu"), torch.float32)
    logits = torch.einsum("ghd,kgd->ghk", heads.q[0].unflatten(0, (8, 4)), heads.k[:8065]) / 128**0.5
    weights = logits.softmax(-1).flatten(0, 1)
    assert weights[:, :4].sum(-1).mean() > 0.05 and weights[:, -256:].sum(-1).mean() > 0.3
    by_block = torch.nn.functional.pad(weights, (0, 63)).unflatten(-1, (-1, 64)).sum(-1).sort(descending=True).values
    assert 0.1 < (by_block.cumsum(-1) < 0.95).float().mean() < 0.5
