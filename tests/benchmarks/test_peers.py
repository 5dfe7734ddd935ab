"""The comparison with other engines: it times only what agrees with us, and judges and stores what it timed."""

import json
import os
import signal
from dataclasses import replace
from importlib.util import find_spec

import psutil
import pytest
import torch
from safetensors.torch import save_file
from stored_results import ToyRepository

from longwatch.cli import main
from longwatch.engine.models.builtin.tiny_weights import tiny_weights
from longwatch.engine.source import resolve_model
from longwatch.kernels.cpu.product import has_bf16
from longwatch.measure.peers import engines, limits, peak_rate
from longwatch.measure.peers import run as peers_run
from longwatch.measure.peers import runner as peers_runner
from longwatch.measure.peers.cases import (
    DECODE,
    LLAMA_CPP,
    OPENVINO,
    OPENVINO_SPARSE,
    OURS,
    PREFILL,
    TRANSFORMERS,
    Load,
    choose_cases,
)
from longwatch.measure.peers.limits import Limits
from longwatch.measure.peers.report import table
from longwatch.measure.peers.run import measurements
from longwatch.measure.peers.runner import DECODE_ROUNDS, CaseResult, CaseRunner, EngineResult
from longwatch.measure.peers.tuning import Option, best_settings
from longwatch.measure.peers.worker import PeerFailure, TimedEngine, Worker
from longwatch.results.project import PEERS_PROJECT
from longwatch.results.records import Commit, Machine, Measurement, Metric, Run
from longwatch.results.store import Store
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer
from longwatch.results.sweeps.scaling import peer_curves

TINY = resolve_model("builtin:tiny").config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    weights = {name: tensor.bfloat16() for name, tensor in tiny_weights(TINY).items() if not name.endswith("bias")}
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": 258, "hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_STREAM_BYTES", 2**16)
    monkeypatch.setattr(limits, "_MATRIX_SIZE", 32)
    monkeypatch.setattr(peak_rate, "_ROUNDS", 100)
    # Unloading OpenVINO leaves a freed signal stack behind, on which the process's next signal would crash.
    return CaseRunner(
        torch.get_num_threads(), tmp_path, lambda name: Worker(name) if name == OPENVINO else TimedEngine()
    )


def small_cases(model, peer, names="prefill-512,decode-512,memory-8000", length=70, batch_size=2):
    # Found and not imported, since OpenVINO would report that to its maker.
    if not find_spec({LLAMA_CPP: "llama_cpp", OPENVINO: "openvino_genai"}.get(peer, peer)):
        pytest.skip("needs the extra `peers`")
    return [replace(case, load=Load(model, length, batch_size)) for case in choose_cases(names, peer, 3)]


def outcome(name, ours, transformers, llama_cpp=None, openvino=None, model=None):
    (case,) = choose_cases(name, TRANSFORMERS, model=model)
    values = {OURS: ours, TRANSFORMERS: transformers, LLAMA_CPP: llama_cpp, OPENVINO: openvino}
    return CaseResult(
        case, {engine: EngineResult([value]) for engine, value in values.items() if value}, Limits(5e10, 2e10)
    )


@pytest.mark.parametrize("peer", [TRANSFORMERS, LLAMA_CPP, OPENVINO])
def test_a_peer_agrees_with_us_and_gets_as_many_samples(runner, model, peer):
    outcomes = list(runner.run(small_cases(model, peer)))
    counts = [{engine: len(entry.samples) for engine, entry in one.entries.items()} for one in outcomes]
    assert counts == [{OURS: count, peer: count} for count in (3, DECODE_ROUNDS, 1)]
    assert outcomes[0].entries[peer].logprob_error < (1e-4 if peer == TRANSFORMERS else 0.1)


def test_bf16_is_compared_with_bf16_and_both_distances_from_float32_are_measured(runner, model, capsys):
    outcomes = list(runner.run(small_cases(model, TRANSFORMERS, "prefill-512,bf16-prefill-512")))
    if not has_bf16():
        assert len(outcomes) == 1 and "bf16-prefill-512: not measured" in capsys.readouterr().err
        return
    exact, rounded = (one.entries for one in outcomes)
    assert [one[TRANSFORMERS].settings["dtype"] for one in (exact, rounded)] == ["float32", "bfloat16"]
    assert exact[OURS].kl is None and all(1e-9 < entry.kl < 1e-2 for entry in rounded.values())
    assert {one.metric.params.get("dtype") for one in measurements(outcomes[1])} == {"bfloat16"}


def test_without_bf16_instructions_those_cases_are_not_measured(runner, model, monkeypatch, capsys):
    monkeypatch.setattr(peers_runner, "has_bf16", lambda: False)
    assert list(runner.run(small_cases(model, TRANSFORMERS, "bf16-prefill-512"))) == []
    assert "not measured" in capsys.readouterr().err


def test_openvinos_sparse_prefill_is_a_series_of_its_own_with_its_kl(runner, model):
    (result,) = runner.run(small_cases(model, OPENVINO, "sparse-8000", 1900, 1))
    assert result.entries[OPENVINO_SPARSE].kl > 0 and result.entries[OURS].kl > 0
    kinds = {(one.metric.params["engine"], one.metric.params["attn_type"]) for one in measurements(result)}
    assert kinds == {(OURS, "sparse"), (OPENVINO, "dense"), (OPENVINO, "xattention")}


def test_the_busy_process_runs_only_beside_its_own_samples(runner, model, monkeypatch):
    others, decode_s = [], TimedEngine.decode_s
    before = set(psutil.Process().children())

    def watched(engine, num_steps):
        others.append(len(set(psutil.Process().children()) - before))
        return decode_s(engine, num_steps)

    monkeypatch.setattr(TimedEngine, "decode_s", watched)
    monkeypatch.setattr(peers_runner, "DECODE_ROUNDS", 2)
    (result,) = runner.run(small_cases(model, TRANSFORMERS, "decode-busy"))
    assert others[-4:] == [1, 0, 0, 1]
    assert [one.metric.params.get("busy_processes") for one in measurements(result)] == [1, None]


def test_a_peer_that_computes_something_else_is_never_timed(runner, model, monkeypatch):
    forward = engines.Transformers._forward
    monkeypatch.setattr(engines.Transformers, "_forward", lambda *arguments: forward(*arguments) * 1.5)
    with pytest.raises(PeerFailure, match="nats from our log-probabilities"):
        next(runner.run(small_cases(model, TRANSFORMERS)))


def test_a_worker_reports_an_error_and_its_own_death():
    worker = Worker("peer")
    assert worker.peak_bytes() > 2**20
    with pytest.raises(PeerFailure, match="peer failed: AttributeError"):
        worker.decode_s(1)
    os.kill(worker._child.pid, signal.SIGKILL)
    with pytest.raises(PeerFailure, match="ended with code -9"):
        worker.peak_bytes()
    worker.close()


def test_prefill_and_decode_each_get_their_best_settings():
    choices = [Option("attention", ("flash", "plain", "other"), True), Option("ubatch", (512, 128), False)]

    def trial(settings):
        prefill = {"flash": 1.0, "plain": 1.3, "other": 0.995}[settings["attention"]] * (settings["ubatch"] / 512)
        return {PREFILL: prefill, DECODE: {"flash": 1.0, "plain": 0.7, "other": 0.9}[settings["attention"]]}

    assert best_settings(choices, trial) == {
        PREFILL: {"attention": "flash", "ubatch": 128},
        DECODE: {"attention": "plain", "ubatch": 128},
    }


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (("prefill-512", 1.0, 2.0, 1.1, 0.9), "2.00×, 1.10×, 0.90× | 0.95× the fastest peer: MISSED, at 0.90×"),
        (("prefill-512", 1.0, 1.25, 3.0, 1.5), "1.25×, 3.00×, 1.50× | 0.95× the fastest peer: met, at 1.25×"),
        (("prefill-512", 1.0, 2.0, 3.0), "2.00×, 3.00×, – | 0.95× the fastest peer: not run"),
        (("bf16-prefill-512", 0.1, 0.4, 0.2, 0.09), "1.3× transformers: met, at 4.00×; 1× openvino: MISSED"),
        (("memory-8000", 5e8, 1e9), "0.50×, –, – | 0.6× transformers: met"),
        (("memory-8000", 7e8, 1e9), "0.6× transformers: MISSED"),
    ],
)
def test_the_table_judges_each_target(measured, expected):
    assert expected in table([outcome(*measured)])


def test_the_least_time_of_a_decode_step_is_that_of_reading_weights_and_cache_once():
    (case,) = choose_cases("decode-8000", TRANSFORMERS)
    weights = sum(t.numel() for name, t in tiny_weights(TINY).items() if t.ndim == 2 and "embed" not in name)
    assert Limits(1e30, 1.0).least_time_s(case, TINY, 1.0) == 4 * weights + 8000 * 2 * 2 * 2 * (64 + 4)


def test_the_scaling_page_gets_each_peers_latest_values_for_its_model_and_hardware(tmp_path):
    database, here, there = Database(tmp_path / "db", create=True), Machine("1", "here"), Machine("2", "there")
    ours = Metric(f"inference.{PREFILL}", {"model": "m", "context_length": 512}, suite="inference", name=PREFILL)
    runs = [
        (here, outcome("prefill-512", 1, 9, model="m")),
        (here, outcome("prefill-512", 1, 2, model="m")),
        (here, outcome("prefill-2048", 1, 8, model="m")),
        (here, outcome("prefill-8000", 1, 5, model="another")),
        (there, outcome("prefill-8000", 1, 5, model="m")),
    ]
    Writer(database).import_runs([(Run("demo", Commit("a"), here), [Measurement(ours, 1.0)])])
    for number, (machine, one) in enumerate(runs):
        run = Run(PEERS_PROJECT, Commit(str(number)), machine, "2 threads")
        Writer(database).import_runs([(run, measurements(one))])
    edited = Run(PEERS_PROJECT, Commit("4"), here, "2 threads", working_tree=True)
    Writer(database).import_runs([(edited, measurements(outcome("prefill-512", 1, 7, model="m")))])
    store = Store(database, "demo")
    ((curve,),) = peer_curves(store, *store.series.values()).values()
    assert (curve.settings["engine"], curve.values) == ("transformers, 2 threads", {512: 2, 2048: 8})


def test_an_edited_tree_is_a_working_tree_run_that_compare_reaches(location, tmp_path, monkeypatch, capsys):
    repository, source = ToyRepository(tmp_path), tmp_path / "src/longwatch/engine.py"
    source.parent.mkdir(parents=True)
    source.write_text("1")
    repository.git("add", "src")
    head = repository.commit("Start")
    monkeypatch.setattr(peers_run, "_PACKAGE", source.parent)
    monkeypatch.setattr(CaseRunner, "run", lambda self, cases: [outcome("prefill-512", float(source.read_text()), 2)])

    for seconds in ("1", "3"):
        source.write_text(seconds)
        assert main(["peers", "--cases", "prefill-512", "--against", TRANSFORMERS]) == 0

    advice = f"compare HEAD WORKTREE --project {PEERS_PROJECT}"
    assert capsys.readouterr().err.count(advice) == 1
    assert sorted(point.value for point in Store.open().snapshot(head.hash).values()) == [1, 2]
    assert main(advice.split()) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cases", "prefill-1"], "Unknown case 'prefill-1': choose from prefill-512"),
        (["--against", "vllm"], "Unknown peer 'vllm'"),
        (["--against", TRANSFORMERS, "--threads", "9999"], "is more than this machine's"),
        (["--against", TRANSFORMERS, "--model", "builtin:tiny"], "The peers cannot load 'builtin:tiny'"),
    ],
)
def test_bad_input_is_refused_in_one_line(flags, message, tmp_path, capsys):
    assert main(["peers", "--db", str(tmp_path / "db"), *flags]) == 2
    assert message in capsys.readouterr().err
