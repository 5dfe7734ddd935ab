"""In float32, greedy tokens equal those of transformers, and log-probabilities agree within 1e-3."""

import pytest
import torch
import transformers
from engine_cases import answer, answers, assert_same_answers, engine, greedy, prompt

from longwatch.cli import main

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 128}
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
    "granite 4": (
        "granitemoehybrid",
        {
            **GRANITE,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 40,
            "mamba_n_heads": 4,
        }
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
}


def random_model(folder, model_type, settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SHAPE | settings)
    )
    for name, parameter in model.named_parameters():  # the default biases of 0 and gains of 1 would hide faults
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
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
    [(SMOLLM2, (1, 7, 512)), pytest.param("ibm-granite/granite-4.0-350m", (), marks=pytest.mark.slow)],
)
def test_real_weights_match(download, name, budgets):
    folder = download(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    check(model, folder, ["Long contexts are hard to serve, because the cache of keys and values", "1, 2,"], budgets, 5)


def test_generate_prints_a_real_answer(download, capsys):
    download(SMOLLM2)
    assert main(["generate", "What is the capital of France?", "--max-tokens", "12"]) == 0
    assert "Paris" in capsys.readouterr().out
