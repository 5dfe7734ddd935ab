"""What the engine decides on a GPU, with the card's answers made up; and the long-context models that run on one."""

import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from engine_cases import engine, prompt, write_checkpoint
from safetensors.torch import load_file, save_file

from longwatch import SamplingParams
from longwatch.engine import config as settings
from longwatch.engine.core import memory
from longwatch.engine.errors import EngineError
from longwatch.engine.models.architecture import read_architecture
from longwatch.engine.models.model import Model
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.patterns.sparsity import choose_sparsity
from longwatch.kernels.cpu.recording import Recording
from longwatch.kernels.sparse import HeadPattern, Sparsity

GIB, CUDA = 2**30, torch.device("cuda", 0)
LLAMA = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
LLAMA |= {"max_position_embeddings": 2**20}


def plan_a_million(monkeypatch, kv_cache_dtype, host_gib=124, disk_gib=60):
    """Llama-3-8B with `minference` and offload on an H100, whose 81,559 MiB also hold CUDA's context."""
    monkeypatch.setattr(memory, "free_host_bytes", lambda: host_gib * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=disk_gib * GIB))
    model, sparsity = read_architecture(LLAMA), Sparsity(heads=((HeadPattern("vertical_and_slash", 1000, 6096),),))
    config = settings.EngineConfig(model, CUDA, "triton", torch.bfloat16, kv_cache_dtype, sparsity, 16, 1_000_016, 8192)
    return config, memory.plan_memory(config, None, None, 8192, None, 79 * GIB - memory.weight_bytes(model, 2))


@pytest.mark.parametrize(("kv_cache_dtype", "most_gib"), [("auto", 80), ("fp8", 62)])
def test_a_million_tokens_of_llama_fit_one_card_and_the_hosts_memory(monkeypatch, kv_cache_dtype, most_gib):
    config, plan = plan_a_million(monkeypatch, kv_cache_dtype)
    assert 16 * (plan.num_blocks + plan.num_host_blocks) >= 1_000_016
    assert not plan.host_in_file and plan.num_host_blocks * config.block_bytes <= most_gib * GIB
    assert plan.num_blocks * config.block_bytes + plan.workspace_bytes <= plan.free_bytes


@pytest.mark.parametrize(("disk_gib", "fits"), [(100, True), (60, False)])
def test_an_overflow_beyond_the_hosts_memory_goes_to_a_disk_that_holds_it(monkeypatch, disk_gib, fits):
    config, plan = plan_a_million(monkeypatch, "auto", 64, disk_gib)
    assert plan.host_in_file and plan.num_host_blocks * config.block_bytes < 0.85 * disk_gib * GIB
    assert (16 * (plan.num_blocks + plan.num_host_blocks) >= 1_000_016) == fits


@pytest.mark.parametrize(
    ("capability", "stored", "expected", "warns"),
    [
        ((7, 5), "bfloat16", torch.float16, True),
        ((7, 5), "float16", torch.float16, False),
        ((8, 0), "bfloat16", torch.bfloat16, False),
    ],
)
def test_a_card_without_bfloat16_says_that_it_takes_float16(monkeypatch, caplog, capability, stored, expected, warns):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert settings.choose_dtype("auto", read_architecture(LLAMA | {"dtype": stored}), CUDA) == expected
    assert ("float16" in caplog.text) == warns


def test_lengths_that_need_dual_chunk_attention_are_refused_by_name(tmp_path):
    chunks = {"chunk_size": 64, "local_size": 8, "original_max_position_embeddings": 64}
    write_checkpoint(tmp_path, model_type="qwen2", dual_chunk_attention_config=chunks)
    with pytest.raises(EngineError, match=r"past the model's own 64 .*dual chunk attention"):
        engine(tmp_path, max_model_len=65)
    llm = engine(tmp_path)
    with pytest.raises(EngineError, match="dual chunk attention"):
        llm.generate(prompt(64))
    assert len(llm.generate(prompt(60), SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 4


@pytest.mark.parametrize(
    ("name", "config", "advice"),
    [
        ("gradientai/Llama-3-8B-Instruct-Gradient-1048k", None, "configs/Llama_3_8B_Instruct_262k*.json"),
        ("/models/Qwen2.5-7B-Instruct-1M", {"tile": 64}, "configs/Qwen2.5_7B_Instruct_1M*.json"),
        ("mine", None, "longwatch patterns search"),
        ("mine", {"columns": 100}, None),
    ],
)
def test_minference_says_when_it_takes_a_generic_budget_and_where_a_file_is(caplog, name, config, advice):
    choose_sparsity("minference", config, None, ModelSource(name, read_architecture(LLAMA), frozenset()))
    assert advice in caplog.text if advice else not caplog.text


def with_outlier_keys(folder, channels):
    """As in Qwen2's first layer: a few channels of the keys have a bias of hundreds, and the queries one of tens."""
    tensors = load_file(write_checkpoint(folder, model_type="qwen2", rope_theta=1e6) / "model.safetensors")
    for layer in range(2):
        for name, num_heads, sizes in (("q", 4, [5, 10, -7]), ("k", 2, [170, -90, 130]), ("v", 2, [0, 0, 0])):
            bias = torch.zeros(num_heads, 16)
            bias[:, channels] = torch.tensor(sizes).float()
            tensors[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = bias.flatten()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_keys_with_outlier_channels_survive_fp8(tmp_path, monkeypatch, caplog, backend):
    folder = with_outlier_keys(tmp_path, [6, 7, 15])

    def logprobs(kv_cache_dtype):
        return (
            engine(folder, backend=backend, kv_cache_dtype=kv_cache_dtype)
            .logits(prompt(200), range(200))
            .log_softmax(1)
        )

    def divergence():
        return float((exact.exp() * (exact - logprobs("fp8"))).sum(1).mean())

    exact = logprobs("auto")
    centred = divergence()
    monkeypatch.setattr(Model, "centre_keys", lambda model: None)
    assert centred < 0.02 and divergence() > 10 * centred and not caplog.text


def test_centred_keys_are_replayed_and_outliers_that_rope_turns_get_a_warning(tmp_path, monkeypatch, caplog):
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda recording: replays.append(1) or replay(recording))
    folder, params = with_outlier_keys(tmp_path, [1, 7, 15]), SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    with caplog.at_level(logging.WARNING):
        llms = [engine(folder, kv_cache_dtype="fp8", enforce_eager=eager) for eager in (False, True)]
    assert "bias of 170" in caplog.text
    replayed, eager = (llm.generate(prompt(9), params)[0].outputs[0].logprobs for llm in llms)
    assert replayed == eager and len(replays) == 4


@pytest.mark.parametrize("offload_window", [4, 24, 8192])
def test_blocks_that_move_in_batches_end_where_single_moves_would_leave_them(small, offload_window):
    sizes = {"num_kv_blocks": 4, "num_host_blocks": 4, "offload_window": offload_window}
    cache = engine(small, kv_cache_cpu=True, kv_cache_dtype="fp8", **sizes)._runner.cache
    stored = [tensor for layer in cache.layers for tensor in layer.tensors]
    for number, tensor in enumerate(stored):
        tensor[:] = (10 * number + torch.arange(4)).view(4, *[1] * (tensor.dim() - 1))
    # Places are used again, targets are overwritten, and blocks move on from where they have just arrived.
    turns = [[(0, 4), (1, 5)], [(2, 6), (4, 2), (3, 4), (5, 3), (2, 5), (0, 6), (6, 1)], [(5, 0), (4, 2)]]
    holds = dict(enumerate(range(4)))
    for moves in turns:
        cache.host.move(moves)
        for source, target in moves:
            holds[target] = holds[source]
        for number, tensor in enumerate(stored):
            assert [block.unique().tolist() for block in tensor] == [[10 * number + holds[n]] for n in range(4)]
