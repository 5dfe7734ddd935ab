"""`builtin:lookup` answers rightly through every pattern, and wrongly where the engine is made to go wrong."""

import json

import pytest
import torch
from safetensors.torch import save_file

from longwatch import LLM, SamplingParams
from longwatch.engine.lookup_task import WORDS, plant_needle
from longwatch.engine.models.builtin.lookup_weights import lookup_weights
from longwatch.engine.source import resolve_model

GREEDY = SamplingParams(temperature=0, max_tokens=4)


def lookup(**settings):
    return LLM("builtin:lookup", **{"device": "cpu", "num_kv_blocks": 2048, "verbose": False, **settings})


def ask(llm, needle):
    return llm.generate({"prompt_token_ids": needle.token_ids}, GREEDY)[0].outputs[0].text


@pytest.mark.parametrize("length", [200, 201, 777, 5000])
def test_a_prompt_has_its_length_and_one_true_record_of_each_key(length):
    needles = [plant_needle(length, depth, 3) for depth in (0, 50, 100)]
    for needle in needles:
        entries = [WORDS[token] for token in needle.token_ids if WORDS[token].kind == "entry"]
        assert len(needle.token_ids) == length
        assert len(entries) == len({word[:3] for word in entries}) == 8 * 3
        assert "".join(f"{WORDS[needle.token_ids[p]].value:02}" for p in needle.positions) == needle.answer
    assert len({needle.answer for needle in needles}) == 3
    assert needles[1].token_ids[: needles[1].positions.start] == needles[2].token_ids[: needles[1].positions.start]


def test_transformers_gets_the_answer_from_the_same_weights(tmp_path):
    from transformers import LlamaForCausalLM

    config = resolve_model("builtin:lookup").config
    save_file(lookup_weights(config), tmp_path / "model.safetensors")
    fields = {"model_type": "llama", "vocab_size": len(WORDS), "hidden_size": 128, "intermediate_size": 32}
    fields |= {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32, "rope_theta": config.ropes[0].theta}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"eos_token_id": None}))
    needle = plant_needle(1500, 30, 0)
    tokens = LlamaForCausalLM.from_pretrained(tmp_path).generate(torch.tensor([needle.token_ids]), max_new_tokens=4)
    assert "".join(str(WORDS[token]) for token in tokens[0, -4:]) == needle.answer + " end"


@pytest.mark.parametrize("attn_type", ["dense", "sparse", "minference", "adaptive"])
@pytest.mark.parametrize("kv", ["auto", "fp8", "fp8_e5m2"])
def test_every_depth_is_found(attn_type, kv):
    # With few spans, the deeper needles lie in the same span as the question.
    llm = lookup(attn_type=attn_type, kv_cache_dtype=kv, sparse_config={"spans": 2})
    for seed, depth in enumerate((0, 40, 80, 100)):
        needle = plant_needle(4000, depth, seed)
        assert ask(llm, needle) == needle.answer
    assert attn_type == "dense" or llm.stats().attention_density < 0.5


def test_a_long_prompt_is_answered_from_the_host_tier_and_the_next_depth_shares_its_beginning():
    llm = lookup(attn_type="minference", kv_cache_dtype="fp8", kv_cache_cpu=True, num_kv_blocks=64)
    for depth in (100, 50):
        needle = plant_needle(20_000, depth, 0)
        assert ask(llm, needle) == needle.answer
    assert llm.stats().num_cached_tokens == 9728  # the start of the needle's span
    assert llm.stats().attention_density < 0.12


def test_a_pattern_that_drops_the_needle_loses_the_relayed_digits():
    needle = plant_needle(4000, 30, 0)
    answer = ask(lookup(attn_type="a_shape"), needle)
    assert (answer[:2], answer[4:]) == (needle.answer[:2], needle.answer[4:])
    assert answer != needle.answer


@pytest.mark.parametrize("damage", ["block", "scales", "values"])
def test_damage_to_the_needles_block_gives_a_wrong_answer(damage):
    llm, needle = lookup(attn_type="minference", kv_cache_dtype="fp8"), plant_needle(4000, 30, 0)
    llm.add_request("0", {"prompt_token_ids": needle.token_ids}, GREEDY)
    llm.step(), llm.step()
    table, number = llm._scheduler.running[0].block_tables[-1], needle.positions.start // 16
    for kv in llm._runner.cache.layers:
        if damage == "block":
            kv.keys[table[number]] = 0
        elif damage == "scales":
            kv.key_scales[table[number]] /= 2
        else:
            kv.values[table[number]] = kv.values[table[number + 1]]
    outputs = []
    while llm.has_unfinished_requests():
        outputs += llm.step()
    text = outputs[-1].outputs[0].text
    assert len(text) == 6 and text != needle.answer
