"""Models with experts keep the engine's promise, count their routing, and take quantised weights."""

import pytest
import torch
from engine_cases import SPARSE, alone, answers, engine, greedy, prompt
from quantised_cases import FORMATS, Floats, Integers
from safetensors.torch import save_file
from test_against_transformers import OTHER_LAYERS, check, edit_config, random_model, rewrite_tensors

from longwatch.engine.core.memory import weight_bytes
from longwatch.engine.errors import EngineError
from longwatch.engine.models import checkpoint
from longwatch.engine.source import resolve_model
from longwatch.kernels import cpu
from longwatch.kernels.cpu.recording import Recording

LEAN = {"kv_cache_dtype": "fp8", **SPARSE}


@pytest.mark.parametrize("settings", [{}, LEAN, {"quantization": "int4"}], ids=["plain", "sparse fp8", "int4"])
@pytest.mark.parametrize("family", ["qwen3 experts", "granite experts, shared", "gpt-oss"])
def test_an_answer_has_the_same_bits_in_any_company(tmp_path, family, settings):
    random_model(tmp_path, *OTHER_LAYERS[family])
    prompts = [prompt(length, seed) for seed, length in enumerate((90, 1, 37, 9, 60))] + [prompt(80)]
    expected = alone(tmp_path, prompts, greedy(12), **settings)
    squeezed = engine(tmp_path, num_kv_blocks=30, max_num_batched_tokens=24, **settings)
    offloading = engine(tmp_path, num_kv_blocks=6, kv_cache_cpu=True, **settings)
    roomy = engine(tmp_path, **settings)
    for llm in (squeezed, offloading, roomy):
        assert answers(llm, prompts, greedy(12)) == expected
    assert offloading.stats().peak_used_blocks > 6 and roomy.stats().num_cached_tokens


def test_decode_steps_are_replayed_with_fresh_routing_and_experts_are_a_phase(tmp_path, monkeypatch):
    random_model(tmp_path, *OTHER_LAYERS["granite experts, shared"])
    timed, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda recording: timed.append(replay(recording)) or timed[-1])

    def run():
        llm = engine(tmp_path)
        result, stats = answers(llm, [prompt(9, seed) for seed in range(7)], greedy(12)), llm.stats()
        assert stats.phase_s["experts"] > 0
        return result, stats.expert_tokens, stats.expert_reads

    replayed = run()
    assert len(timed) == 10 and all(seconds["experts"] > 0 for seconds in timed)
    monkeypatch.setattr(cpu, "MAX_CAPTURED_ROWS", 0)
    assert run() == replayed


def test_the_counters_follow_transformers_routing(tmp_path):
    model, llm = random_model(tmp_path, *OTHER_LAYERS["qwen3 experts"]), engine(tmp_path)
    llm.generate(prompt(2), greedy(1))  # the last layer, the one with experts, computes only the last token
    assert (llm.stats().expert_tokens, llm.stats().expert_reads) == (3, 3)
    llm.logits(prompt(3, 1), range(2))
    (logits,) = model(torch.tensor([prompt(3, 1)["prompt_token_ids"]]), output_router_logits=True).router_logits
    assert (llm.stats().expert_tokens, llm.stats().expert_reads) == (12, 3 + len(logits.topk(3).indices.unique()))


def test_a_dense_model_has_no_such_phase_and_counts_nothing(small):
    llm = engine(small)
    answers(llm, prompt(9))
    assert "experts" not in llm.stats().phase_s and llm.stats().expert_tokens == llm.stats().expert_reads == 0


def quantised_mixtral(folder, described, writer_of):
    """Returns transformers' model with the weights that the codes stand for."""
    model = random_model(folder, *OTHER_LAYERS["mixtral"])

    def quantise(name, tensor):
        if ".experts." not in name:
            return {name: tensor}
        _, _, layer, _, _, number, part, _ = name.split(".")
        stored, values = writer_of(int(number))(*tensor.shape)
        experts = model.model.layers[int(layer)].mlp.experts
        gate, up = experts.gate_up_proj.data[int(number)].chunk(2)
        {"w1": gate, "w3": up, "w2": experts.down_proj.data[int(number)]}[part].copy_(values)
        return {name.replace("weight", key): value.contiguous() for key, value in stored.items()}

    rewrite_tensors(folder, quantise)
    edit_config(folder, quantization_config=described)
    return model


@pytest.mark.parametrize("name", ["gptq, act-order", "awq", "int8", "block fp8"])
def test_quantised_experts_match_transformers_on_the_dequantised_weights(tmp_path, name):
    described, writer, _ = FORMATS[name]
    check(quantised_mixtral(tmp_path, described, lambda number: writer), tmp_path, [prompt(30)], (), 3)


def test_granites_stacked_experts_may_be_quantised(tmp_path):
    model = random_model(tmp_path, *OTHER_LAYERS["granite experts"])

    def quantise(name, tensor):
        if tensor.ndim < 3:
            return {name: tensor}
        stored, values = Floats((1, tensor.shape[2]))(*tensor.flatten(0, 1).shape)
        own = name.replace("input_linear.weight", "experts.gate_up_proj").replace(
            "output_linear.weight", "experts.down_proj"
        )
        model.get_parameter(own).data.copy_(values.view_as(tensor))
        return {name.replace("weight", key): value.unflatten(0, (8, -1)) for key, value in stored.items()}

    rewrite_tensors(tmp_path, quantise)
    edit_config(tmp_path, quantization_config=FORMATS["fp8 a row"][0])
    check(model, tmp_path, [prompt(30)], (), 3)
    edit_config(tmp_path, num_local_experts=7)
    with pytest.raises(EngineError, match=r"input_linear.weight.* not 7 experts'"):
        engine(tmp_path)


def test_experts_that_are_quantised_differently_are_refused_by_name(tmp_path):
    described = FORMATS["gptq"][0] | {"dynamic": {r"+:.*experts\.2\.": {"bits": 8}}}
    quantised_mixtral(tmp_path, described, lambda number: Integers("gptq", 8 if number == 2 else 4))
    with pytest.raises(EngineError, match=r"experts of model.layers.0.block_sparse_moe are not all quantised alike"):
        engine(tmp_path)


def test_rounding_at_load_packs_the_experts_and_spares_the_router():
    exact, rounded = (engine("builtin:experts", quantization=name) for name in (None, "int8"))
    (router,), experts = rounded._runner.model._weights.layers[0].experts
    assert (router.format.bits, experts.gate_up[0].format.bits, experts.down[0].format.bits) == (32, 8, 8)
    one, other = (llm.logits(prompt(40), range(40)) for llm in (exact, rounded))
    assert 0 < ((one - other).norm(dim=1) / one.norm(dim=1)).median() < 0.03


@pytest.mark.parametrize("family", ["qwen3 experts", "granite experts", "granite experts, shared", "gpt-oss"])
def test_the_memory_check_counts_every_expert_and_dummy_weights_run(tmp_path, family):
    model = random_model(tmp_path, *OTHER_LAYERS[family])
    num_weights = sum(one.numel() for name, one in model.named_parameters() if one.ndim > 1 and "bias" not in name)
    assert weight_bytes(resolve_model(tmp_path).config, 2) == 2 * num_weights
    first, second = (answers(engine(tmp_path, load_format="dummy"), prompt(9)) for _ in range(2))
    assert first == second != answers(engine(tmp_path), prompt(9))


def test_a_file_with_a_tensor_for_each_of_many_experts_is_not_parsed_for_each(tmp_path, monkeypatch):
    save_file({str(number): torch.tensor([number]) for number in range(1000)}, file := tmp_path / "many")
    openings, safe_open = [], checkpoint.safe_open
    monkeypatch.setattr(checkpoint, "safe_open", lambda *arguments: openings.append(1) or safe_open(*arguments))
    monkeypatch.setattr(checkpoint, "_OPENINGS", 10)
    reader = checkpoint._Reader(file)
    assert [reader.read(str(number)).item() for number in range(1000)] == list(range(1000))
    assert len(openings) == 10
