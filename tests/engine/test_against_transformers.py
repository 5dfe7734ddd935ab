"""In float32, greedy tokens equal those of transformers, and log-probabilities agree within 1e-3."""

import copy
import json
import os

import pytest
import torch
import transformers
from engine_cases import answer, answers, assert_same_answers, engine, greedy, prompt
from safetensors.torch import load_file, save_file

from longwatch.cli import main

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 128}
KINDS = ["sliding_attention", "full_attention", "sliding_attention"]
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1, "num_hidden_layers": 3}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 10, "num_hidden_layers": 3, "layer_types": KINDS}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GRANITE_4 = GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 40}
GRANITE_4 |= {"mamba_n_heads": 4, "layer_types": ["attention"] * 2}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21, "head_dim": 24}
GPT_OSS = {"head_dim": 16, "sliding_window": 9, "num_local_experts": 6, "swiglu_limit": 1.5}  # so that it clamps
FAMILIES = {
    "llama": ("llama", {}),
    "tied, one KV head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1, "head_dim": 80}),
    "biases, no groups": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "llama3 RoPE": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    ),
    "YaRN": ("llama", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "granite": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite 4 without RoPE": ("granitemoehybrid", GRANITE_4),
}
# Families with a kind of layer that Llama lacks. Each is also held to transformers after a cache hit and after
# preemption, and runs in Triton's interpreter.
OTHER_LAYERS = {
    "mistral, window": ("mistral", {"sliding_window": 13}),
    "ministral": ("ministral", {"sliding_window": 8, "head_dim": 12, "num_hidden_layers": 3, "layer_types": KINDS}),
    "qwen2, window": ("qwen2", QWEN_WINDOW),
    "qwen3, window": ("qwen3", QWEN_WINDOW | {"head_dim": 24}),
    "gemma 3": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA_ROPES, "final_logit_softcapping": 4.0}),
    "gemma 3, uneven groups": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 7, "layer_types": None, "sliding_window_pattern": 3, "num_key_value_heads": 1},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "smollm3, window": ("smollm3", QWEN_WINDOW | {"no_rope_layers": [1, 0, 1], "pad_token_id": 0}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 13}),
    "qwen3 experts": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3 experts, every other layer": ("qwen3_moe", QWEN_EXPERTS | QWEN_WINDOW | {"decoder_sparse_step": 2}),
    "granite experts": ("granitemoe", GRANITE | {"num_experts_per_tok": 1, "tie_word_embeddings": True}),
    "granite experts, shared": ("granitemoeshared", GRANITE | {"shared_intermediate_size": 40}),
    "granite 4 experts": ("granitemoehybrid", GRANITE_4 | {"num_local_experts": 3, "num_experts_per_tok": 3}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
}


def random_model(folder, model_type, settings):
    return randomised(transformers.AutoConfig.for_model(model_type, **SHAPE | settings), folder)


def randomised(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")  # for any size
    for name, parameter in model.named_parameters():  # the default biases of 0 and gains of 1 would hide faults
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 2 if "sinks" in name else 0.2)
    model.save_pretrained(folder, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return model.eval()


@torch.no_grad()
def judged_by(model, output):
    """What transformers would have answered at each step of this output, and its scores for the prompt."""
    prompt_ids, generated = output.prompt_token_ids, output.outputs[0].token_ids
    logprobs = model(torch.tensor([prompt_ids + generated[:-1]])).logits[0].log_softmax(-1)
    best = logprobs[len(prompt_ids) - 1 :].max(-1)
    prompt_scores = [logprobs[position, token].item() for position, token in enumerate(prompt_ids[1:])]
    return list(zip(best.indices.tolist(), best.values.tolist(), strict=True)), prompt_scores


def check(model, folder, prompts, budgets, max_tokens, **settings):
    outputs = engine(folder, **settings).generate(prompts, greedy(max_tokens, prompt_logprobs=0))
    expected, prompt_scores = zip(*(judged_by(model, output) for output in outputs), strict=True)
    assert_same_answers([answer(output) for output in outputs], expected, 1e-3)
    for output, scores in zip(outputs, prompt_scores, strict=True):
        assert output.prompt_logprobs[0] is None
        pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        assert [entry[token].logprob for token, entry in pairs] == pytest.approx(scores, abs=1e-3)
    for budget in budgets:
        llm = engine(folder, max_num_batched_tokens=budget, enable_prefix_caching=False, **settings)
        assert_same_answers(answers(llm, prompts, greedy(max_tokens)), expected, 1e-3)
        assert_same_answers(answers(llm, prompts[:1], greedy(max_tokens)), expected[:1], 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_checkpoint_matches_alone_and_in_a_mixed_batch(family, tmp_path):
    model = random_model(tmp_path, *FAMILIES[family])
    check(model, tmp_path, [prompt(37), prompt(1, 1), prompt(530 if family == "llama" else 150, 2)], (1, 7, 512), 8)


@pytest.mark.parametrize("family", OTHER_LAYERS)
def test_other_layers_match_alone_batched_chunked_after_a_hit_and_after_preemption(family, tmp_path):
    model, prompts = random_model(tmp_path, *OTHER_LAYERS[family]), [prompt(70), prompt(1, 1), prompt(37, 2)]
    check(model, tmp_path, prompts, (7,), 8)

    def matches(llm, prompts, max_tokens):
        outputs = llm.generate(prompts, greedy(max_tokens))
        assert_same_answers(map(answer, outputs), [judged_by(model, output)[0] for output in outputs], 1e-3)
        return [output.num_cached_tokens for output in outputs]

    llm = engine(tmp_path, max_num_batched_tokens=16)
    assert matches(llm, prompts[:1], 30) == [0]
    assert matches(llm, [prompt(70), prompt(42), prompt(90)], 4) == [68, 40, 68]
    llm = engine(tmp_path, num_kv_blocks=12)
    matches(llm, [prompt(3, seed) for seed in range(6)], 24)
    assert llm.stats().num_preemptions


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in ("gemma 3", "gpt-oss") else pytest.mark.slow) for name in OTHER_LAYERS],
)
def test_other_layers_match_in_tritons_interpreter(family, tmp_path):
    pytest.importorskip("triton")
    model = random_model(tmp_path, *OTHER_LAYERS[family])
    (output,) = engine(tmp_path, backend="triton").generate(prompt(22), greedy(2))
    assert_same_answers([answer(output)], [judged_by(model, output)[0]], 1e-3)


def edit_config(folder, without=(), **fields):
    old = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: old[key] for key in old if key not in without} | fields))


def rewrite_tensors(folder, rewrite):
    tensors = {}
    for file in list(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            tensors |= rewrite(name, tensor)
        file.unlink()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_runs_from_a_multimodal_checkpoint_with_an_old_and_terse_config(tmp_path, prefix):
    text = SHAPE | {"num_hidden_layers": 6, "sliding_window": 10, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    fields = {"text_config": text, "vision_config": vision | {"image_size": 32}, "mm_tokens_per_image": 4}
    model = randomised(transformers.AutoConfig.for_model("gemma3", **copy.deepcopy(fields)), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": "gemma3"}))
    rewrite_tensors(tmp_path, lambda name, tensor: {name.replace("language_model.model.", prefix): tensor})
    assert any(name.startswith(prefix) for name in load_file(tmp_path / "model.safetensors"))
    check(model, tmp_path, [prompt(40)], (), 4)
    assert engine(tmp_path).config.max_model_len == 1024


def test_gemma_3s_old_keys_mean_the_same_as_the_new(tmp_path):
    model = random_model(tmp_path, "gemma3_text", GEMMA | {"rope_parameters": GEMMA_ROPES})
    old = {"rope_theta": 5e4, "rope_local_base_freq": 300, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_config(tmp_path, ("rope_parameters", "layer_types"), sliding_window_pattern=2, **old)
    check(model, tmp_path, [prompt(40)], (), 4)


def test_partial_rope_matches_phi_3_under_llamas_names(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    model = random_model(tmp_path, "phi3", {"rope_parameters": rope, "pad_token_id": 0})

    def unfuse(name, tensor):
        for fused, rows in {"qkv": {"q": 48, "k": 24, "v": 24}, "gate_up": {"gate": 72, "up": 72}}.items():
            if fused in name:
                return dict(
                    zip((name.replace(fused, part) for part in rows), tensor.split([*rows.values()]), strict=True)
                )
        return {name: tensor}

    rewrite_tensors(tmp_path, unfuse)
    edit_config(tmp_path, model_type="llama")
    check(model, tmp_path, [prompt(40)], (7,), 4)


def test_sinks_match_where_the_keys_are_offloaded(tmp_path):
    model = random_model(tmp_path, *OTHER_LAYERS["gpt-oss"])
    check(model, tmp_path, [prompt(60)], (7,), 4, num_kv_blocks=2, kv_cache_cpu=True, offload_window=8)


@pytest.mark.parametrize("family", ["mixtral", "qwen3 experts", "granite experts, shared"])
def test_experts_match_under_the_names_that_transformers_uses_inside(tmp_path, family):
    model = random_model(tmp_path, *OTHER_LAYERS[family])
    rewrite_tensors(tmp_path, lambda name, tensor: {})
    assert any("experts.gate_up_proj" in name for name in model.state_dict())
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    if family.startswith("qwen3"):  # as on the hub
        edit_config(tmp_path, ("num_local_experts",), num_experts=7)
    check(model, tmp_path, [prompt(30)], (), 3)


def test_gpt_oss_in_mxfp4_matches_transformers_unpacking_of_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = random_model(tmp_path, "gpt_oss", GPT_OSS | {"hidden_size": 64, "intermediate_size": 96})

    def packed(name, tensor):
        if not name.endswith("_proj"):
            return {name: tensor}
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 125, shape).byte()
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    rewrite_tensors(tmp_path, packed)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    check(model, tmp_path, [prompt(30)], (), 3)
    check(model, tmp_path, [prompt(30)], (), 3, backend="reference")


def test_linear_rope_stretches_the_longest_context_by_its_factor(tmp_path):
    model = random_model(tmp_path, "llama", FAMILIES["linear RoPE"][1] | {"max_position_embeddings": 128})
    check(model, tmp_path, [prompt(510)], (), 2, max_model_len=512)


def test_the_reference_back_end_matches_too(tmp_path):
    check(random_model(tmp_path, "qwen3", {}), tmp_path, [prompt(20), prompt(3, 1)], (7,), 4, backend="reference")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_types_stay_close(tmp_path, backend, dtype):
    model = random_model(tmp_path, "llama", {})
    (output,) = engine(tmp_path, dtype=dtype, backend=backend).generate(prompt(30), greedy(2, prompt_logprobs=0))
    scores = [next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]]
    assert scores == pytest.approx(judged_by(model, output)[1], abs=0.25 if dtype == "bfloat16" else 0.03)


@pytest.mark.parametrize(
    ("name", "budgets"),
    [
        (SMOLLM2, (1, 7, 512)),
        pytest.param("ibm-granite/granite-4.0-350m", (), marks=pytest.mark.slow),
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", (), marks=pytest.mark.slow),
    ],
)
def test_real_weights_match(download, name, budgets):
    folder = download(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    check(model, folder, ["Long contexts are hard to serve, because the cache of keys and values", "1, 2,"], budgets, 5)


def test_generate_prints_a_real_answer(download, capsys):
    download(SMOLLM2)
    assert main(["generate", "What is the capital of France?", "--max-tokens", "12"]) == 0
    assert "Paris" in capsys.readouterr().out
