"""Bad input gets an error that names its cause, before any work."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from engine_cases import engine, prompt, write_checkpoint
from safetensors.torch import load_file, save_file

from longwatch import LLM, SamplingParams
from longwatch.cli import main
from longwatch.engine.core import memory
from longwatch.engine.errors import EngineError
from longwatch.engine.source import resolve_model


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window in config.json"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"]}, "each of the 2 layers"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "'linear_attention' layers"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "'sliding_attention' layers"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 16, "num_experts": 8}, "linear attention"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "MLA"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3", "text_config": "small"}, "text_config in config.json"),
        ({"num_local_experts": 8}, "experts in a 'llama' model"),
        ({"model_type": "qwen2_moe", "num_experts": 8}, "'qwen2_moe' is not supported"),
        ({"model_type": "mixtral"}, "lacks model.layers.0.mlp.experts.0.gate_proj"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok .* only 8 experts"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 1}, "mlp_only_layers in config.json"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step in config.json"),
        ({"model_type": "gpt_oss", "swiglu_limit": 0}, "swiglu_limit in config.json"),
        ({"model_type": "granitemoehybrid"}, "'mamba' layers"),
        ({"quantization_config": {"quant_method": "gptq"}}, "Quantised weights"),
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' RoPE"),
        ({"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "hidden_size in config.json"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"intermediate_size": 64}, r"\(48, 32\), but config.json implies \(64, 32\)"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_by_name(tmp_path, fields, cause):
    with pytest.raises(EngineError, match=cause):
        engine(write_checkpoint(tmp_path, **fields))


def test_damaged_files_are_named(tmp_path):
    weights = write_checkpoint(tmp_path) / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(weights).items()}, tmp_path / "int8")
    for damage, cause in [
        (lambda: (tmp_path / "int8").replace(weights), "quantised weights"),
        (lambda: weights.write_bytes(b"truncated"), "Cannot read .*model.safetensors"),
        (weights.unlink, "lacks model.safetensors"),
        (lambda: (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../x"}}'), "weight_map"),
        (lambda: (tmp_path / "config.json").write_text("{"), "config.json is not valid JSON"),
    ]:
        damage()
        with pytest.raises(EngineError, match=cause):
            engine(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(small, tmp_path, encoding):
    fields = json.loads((write_checkpoint(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields, indent=1), encoding, newline="\r\n")
    assert resolve_model(tmp_path).config == resolve_model(small).config


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_dtype": "int4"},
        {"dtype": "float64"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"backend": "metal"},
        {"attn_type": "flash"},
        {"block_size": 0},
        {"kv_cache_cpu": "false"},
        {"enable_prefix_caching": None},
        {"num_host_blocks": -5},
        {"max_num_seqs": -1},
        {"max_num_batched_tokens": 1.5},
        {"max_model_len": 5000},
        {"capacity_policy": "fair"},
        {"sparse_config": {"tiles": 8}},
        {"sparse_config": {"mass": 2}},
        {"num_kv_blocks": 10**12},
        {"kv_cache_memory_bytes": 1, "num_kv_blocks": None},
        {"num_host_blocks": 10**15, "kv_cache_cpu": True},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(small, settings):
    with pytest.raises(EngineError, match=next(iter(settings))):
        engine(small, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"seed": 2**64},
        {"top_k": -2},
        {"min_p": 1.5},
        {"presence_penalty": 2.5},
        {"frequency_penalty": -2.5},
        {"repetition_penalty": 0},
        {"logit_bias": [1]},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("nan")}},
        {"max_tokens": 0},
        {"stop": ""},
        {"stop_token_ids": 3},
    ],
    ids=str,
)
def test_a_bad_sampling_setting_is_named(settings):
    with pytest.raises(EngineError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_an_unknown_argument_is_an_error():
    with pytest.raises(TypeError, match="pipeline_parallel_size"):
        LLM("builtin:tiny", pipeline_parallel_size=2)
    with pytest.raises(TypeError, match="best_of"):
        SamplingParams(best_of=2)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [1, 96]}, "96 is outside"),
        ({"prompt_token_ids": [-1]}, "-1 is outside"),
        ({"prompt_token_ids": [1.5]}, "whole numbers"),
        ({"tokens": [1]}, "A prompt is a string or"),
        ("text", "no tokenizer"),
        (prompt(4096), "4,096 tokens, but max_model_len is 4,096"),
    ],
)
def test_a_bad_prompt_is_refused_and_nothing_of_its_batch_is_left(small, bad, cause):
    llm = engine(small)
    with pytest.raises(EngineError, match=cause):
        llm.generate([prompt(3), bad])
    assert not llm.has_unfinished_requests()


def test_the_plan_is_one_line_and_follows_what_is_free(small, monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 2**26)
    assert 2**24 < LLM(small, device="cpu").stats().kv_cache_bytes < 2**25
    (line,) = capsys.readouterr().err.splitlines()
    assert "64 MiB free" in line and "workspace" in line
    with pytest.raises(EngineError, match=r"64 MiB free: lower max_num_batched_tokens"):
        engine(small, max_num_batched_tokens=10**6, num_kv_blocks=None)
    assert engine(small, max_num_batched_tokens=10**6).stats().num_blocks == 512  # no step can be that large
    unchunked = engine("builtin:tiny", enable_chunked_prefill=False, num_kv_blocks=4096)
    with pytest.raises(EngineError, match=r"15,000 tokens in one step needs .* set enable_chunked_prefill=True"):
        unchunked.generate(prompt(15_000))
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 500 * 2**20)
    offloading = LLM("builtin:tiny", device="cpu", attn_type="sparse", kv_cache_cpu=True, max_num_batched_tokens=3072)
    assert 0 < offloading.stats().kv_cache_bytes < 2**27
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 1000)
    with pytest.raises(EngineError, match="The weights need"):
        engine(small)


@pytest.mark.parametrize(
    ("group", "folder", "files"),
    [
        ("0::/jobs/7", "jobs", {"memory.max": "5000", "memory.current": "3000", "memory.stat": "inactive_file 100"}),
        (
            "4:memory:/",
            "memory",
            {
                "memory.limit_in_bytes": "5000",
                "memory.usage_in_bytes": "3000",
                "memory.stat": "total_inactive_file 100",
            },
        ),
    ],
)
def test_free_memory_respects_an_enclosing_cgroup(tmp_path, group, folder, files):
    files = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    for name, text in {"proc/meminfo": "MemAvailable: 9 kB", "proc/self/cgroup": group, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_host_bytes(tmp_path) == 2100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["hi", "--model", "builtin:huge"], "Unknown model"),
        (["hi", "--model", "./nowhere"], "not a folder"),
        (["hi", "--model", "not a name!"], "Unknown model"),
        ([" ", "--model", "builtin:tiny"], "empty"),
        (["x" * 2**20, "--model", "builtin:tiny"], "max_model_len"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_generate_refuses_in_one_line(capsys, arguments, cause):
    assert main(["generate", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_no_network_is_one_line(tmp_path):
    with socket.socket() as closed:  # bound but not listening
        closed.bind(("127.0.0.1", 0))
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        command = [sys.executable, "-m", "longwatch.cli", "generate", "hi"]
        result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=100)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "Cannot download" in line and "network" in line
