"""Decode steps on a CPU replay recorded kernels, and nobody can tell but by the clock."""

import json

import pytest
import torch
from engine_cases import answers, engine, greedy, prompt, write_checkpoint
from safetensors.torch import load_file, save_file

from longwatch.kernels import cpu, reference
from longwatch.kernels.cpu.recording import Recording


def with_biases_and_head_norms(folder):
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    for layer in range(2):
        extra = {"q_norm.weight": 16, "k_norm.weight": 16, "q_proj.bias": 64, "k_proj.bias": 32, "v_proj.bias": 32}
        for name, size in extra.items():
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.randn(size, generator=generator)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return {"model_type": "qwen3"}


def with_a_ragged_mlp(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".mlp." in name]:
        tensors[name] = tensors[name].narrow(int("down" in name), 0, 21).contiguous()
    save_file(tensors, folder / "model.safetensors")
    return {"intermediate_size": 21}


@pytest.fixture
def replays(monkeypatch):
    calls, run = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda recording: calls.append(1) or run(recording))
    return calls


@pytest.mark.parametrize(
    ("change", "kv_cache_dtype"),
    [(lambda folder: {}, "fp8"), (with_biases_and_head_norms, "auto"), (with_a_ragged_mlp, "auto")],
)
def test_answers_are_the_same_to_the_bit_as_without_replay(tmp_path, monkeypatch, replays, change, kv_cache_dtype):
    config = write_checkpoint(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change(tmp_path)))
    # One context grows past a recording's length, and as requests end others take their rows.
    prompts = [prompt(length, seed) for seed, length in enumerate((1018, 3, 40, 9, 250))]
    params = [greedy(count) for count in (14, 4, 9, 12, 11)]

    def run():
        outputs = engine(tmp_path, max_num_seqs=3, kv_cache_dtype=kv_cache_dtype).generate(prompts, params)
        return [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]

    replayed = run()
    assert len(replays) >= 10
    monkeypatch.setattr(cpu, "MAX_CAPTURED_ROWS", 0)
    assert replayed == run()


def through_numpy(gate_up, kernel=cpu.gated_silu):
    out = kernel(gate_up)
    out.numpy()[:] *= 3
    return out


@pytest.mark.parametrize(
    "activation",
    [
        reference.gated_silu,
        lambda gate_up, kernel=cpu.gated_silu: kernel(gate_up).mul_(3),
        lambda gate_up, kernel=cpu.gated_silu: kernel(gate_up[list(range(len(gate_up)))]),
        lambda gate_up, kernel=cpu.gated_silu: kernel(gate_up) * 3 if len(gate_up) == 1 else kernel(gate_up),
        through_numpy,
    ],
    ids=["new tensor", "in place", "index that copies", "for one shape only", "numpy"],
)
def test_an_operation_written_in_torch_is_never_skipped(small, monkeypatch, activation):
    monkeypatch.setattr(cpu, "gated_silu", activation)

    def run():
        outputs = engine(small).generate([prompt(9), prompt(20, 1)], [greedy(5), greedy(10)])
        return [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]

    offered_replay = run()
    monkeypatch.setattr(cpu, "MAX_CAPTURED_ROWS", 0)
    assert offered_replay == run()


def test_a_replayed_step_still_times_each_phase(small, replays):
    llm = engine(small)
    llm.add_request("0", prompt(20), greedy(9))
    llm.step(), llm.step()
    before = llm.stats().phase_s
    llm.step()
    grown = {phase for phase, seconds in llm.stats().phase_s.items() if seconds > before[phase]}
    assert replays and grown == {"attention", "kv_write", "linear", "sampling", "scheduling", "other"}


def test_a_back_end_that_does_not_capture_is_never_asked_to(small, monkeypatch):
    monkeypatch.delattr(reference, "capture")
    assert len(answers(engine(small, backend="reference"), prompt(9))[0]) == 6
