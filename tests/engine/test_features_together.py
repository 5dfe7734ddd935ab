"""Where two features meet, the answer stays that of the request alone. On the CPU back end, to the last bit."""

import math
import random
import string
import tempfile

import pytest
import torch
from engine_cases import (
    A_SHAPE,
    PATTERNS,
    SMALL_TILES,
    SPARSE,
    alone,
    answer,
    answers,
    assert_same_answers,
    drain,
    engine,
    greedy,
    prompt,
)

from longwatch import LLM, SamplingParams

CACHE_TYPES = ["auto", "fp8_e4m3", "fp8_e5m2"]
EACH_PATTERN = pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)


def extended(base, length, seed):
    return {"prompt_token_ids": base["prompt_token_ids"] + prompt(length, seed)["prompt_token_ids"]}


@pytest.mark.parametrize("kv", CACHE_TYPES)
@pytest.mark.parametrize("budget", [1, 5, 8])
def test_chunking_with_fp8(small, kv, budget):
    llm = engine(small, kv_cache_dtype=kv, max_num_batched_tokens=budget)
    assert answers(llm, [prompt(19)]) == alone(small, [prompt(19)], kv_cache_dtype=kv)
    assert llm.stats().num_steps == math.ceil(19 / budget) + 5


def test_an_fp8_pool_holds_one_byte_a_value_and_changes_the_answer_little():
    half, fp8 = (engine("builtin:tiny", dtype="float16", kv_cache_dtype=kv) for kv in ("auto", "fp8"))
    assert fp8.config.model.head_dim == 64
    assert fp8.stats().kv_cache_bytes / half.stats().kv_cache_bytes == 68 / 128
    assert fp8.stats().kv_cache_bytes == 512 * fp8.stats().block_bytes
    (_, exact), (_, rounded) = (answers(llm, prompt(50))[0][0] for llm in (half, fp8))
    assert 0 < abs(exact - rounded) < 0.2


def test_one_step_with_cached_prefixes_of_0_4_and_32_tokens(small):
    llm, prompts = engine(small), [prompt(9, 1), extended(prompt(4), 6, 2), extended(prompt(32), 3, 3)]
    llm.generate(prompt(33), greedy(1))
    outputs = llm.generate(prompts, greedy())
    assert [output.num_cached_tokens for output in outputs] == [0, 4, 32]
    assert [answer(output) for output in outputs] == alone(small, prompts)


@pytest.mark.parametrize(("length", "num_cached"), [(4, 0), (8, 4), (9, 8)])
def test_a_fully_cached_prompt_still_computes_its_last_token(small, length, num_cached):
    llm = engine(small)
    in_turn = [llm.generate(prompt(length), greedy())[0] for _ in range(2)]
    in_one_batch = engine(small).generate([prompt(length)] * 2, greedy())
    for outputs in (in_turn, in_one_batch):
        assert [output.num_cached_tokens for output in outputs] == [0, num_cached]
        assert [answer(output) for output in outputs] == alone(small, [prompt(length)] * 2)


def test_a_long_hit_with_a_budget_above_the_remainder(small):
    llm = engine(small, max_num_batched_tokens=16)
    llm.generate(prompt(100), greedy(1))
    before = llm.stats()
    assert answers(llm, prompt(103), greedy(1)) == alone(small, prompt(103), greedy(1))
    assert llm.stats().num_computed_tokens - before.num_computed_tokens == 3


def test_cached_and_fresh_fp8_paths_round_alike(small):
    llm = engine(small, kv_cache_dtype="fp8")
    assert answers(llm, prompt(37)) == answers(llm, prompt(37)) == answers(llm, prompt(37))
    assert llm.stats().num_cached_tokens == 72


@pytest.mark.parametrize("kv", CACHE_TYPES)
def test_nan_in_unused_slots_does_not_leak(small, kv):
    results = []
    for byte in (0, 0xFF):  # all ones is NaN in every type
        llm = engine(small, kv_cache_dtype=kv)
        for layer in llm._runner.cache.layers:
            for tensor in layer.tensors:
                tensor.view(torch.uint8).fill_(byte)
        results.append(answers(llm, [prompt(1), prompt(5, 1), prompt(7, 2)]))
    assert results[0] == results[1]


@EACH_PATTERN
@pytest.mark.parametrize(("kv", "budget", "block_size"), [("fp8_e5m2", 1, 4), ("fp8_e4m3", 13, 3), ("auto", 64, 16)])
def test_sparse_prefill_chunks_and_hits_the_cache(small, pattern, kv, budget, block_size):
    llm = engine(small, kv_cache_dtype=kv, max_num_batched_tokens=budget, block_size=block_size, **pattern)
    prompts = [prompt(200), prompt(200), prompt(150), prompt(230), extended(prompt(101), 60, 1)]
    outputs = [llm.generate(each, greedy())[0] for each in prompts]
    assert [answer(output) for output in outputs] == alone(small, prompts, kv_cache_dtype=kv, **pattern)
    assert all(output.num_cached_tokens >= 96 for output in outputs[1:])
    assert llm.stats().attention_density < 0.6
    assert answer(outputs[0]) != alone(small, prompts[0], kv_cache_dtype=kv)[0]


def test_a_sparse_block_is_not_shared_with_a_prompt_that_ends_its_tile_differently(small):
    llm = engine(small, **SPARSE)
    for seed in range(20):  # each shares the first block of the tile at 96, but not the second
        branch = extended(prompt(100), 30, seed)
        assert answers(llm, branch) == answers(llm, branch) == alone(small, branch, **SPARSE)
    assert llm.stats().attention_density < 0.6


@pytest.mark.parametrize(
    ("attn_type", "everything"),
    [
        ("sparse", {"mass": 1.0}),
        ("a_shape", {"window": 200}),
        ("minference", {"columns": 200}),
        ("adaptive", {"threshold": 0}),
    ],
)
def test_a_full_budget_of_keys_equals_dense(small, attn_type, everything):
    llm = engine(small, attn_type=attn_type, sparse_config=SMALL_TILES | everything)
    assert_same_answers(answers(llm, prompt(200)), alone(small, prompt(200)), 1e-4)
    assert llm.stats().attention_density == 1


@EACH_PATTERN
def test_a_sparse_batch_of_mixed_lengths(small, pattern):
    llm, prompts = engine(small, **pattern), [prompt(n, n) for n in (1, 2, 63, 64, 65, 200)]
    assert answers(llm, prompts) == alone(small, prompts, **pattern)
    assert llm.stats().attention_density < 0.6
    assert_same_answers(alone(small, prompts, backend="reference", **pattern), alone(small, prompts, **pattern), 1e-4)


def test_density_counts_the_pairs_of_the_pattern(small):
    llm = engine(small, **A_SHAPE)
    llm.generate(prompt(40), greedy(2))
    # Tiles at 8, 16 and 24 see one key block of sinks and themselves; the rest is dense.
    expected = sum(4 + position % 8 + 1 if 8 <= position < 32 else position + 1 for position in range(41))
    # In the last layer only the two positions whose logits are wanted attend.
    assert llm.stats().attention_pairs == 4 * (expected + 40 + 41)
    assert llm.stats().attention_density == (expected + 40 + 41) / (41 * 42 / 2 + 40 + 41)


@EACH_PATTERN
def test_the_logits_at_some_positions_agree_with_the_whole_prompts_log_probabilities(small, pattern):
    llm, tokens = engine(small, max_num_batched_tokens=16, **pattern), prompt(150)["prompt_token_ids"]
    (output,) = llm.generate(prompt(150), greedy(1, prompt_logprobs=0))
    for positions in (range(107, 147, 3), range(5)):
        logprobs = llm.logits(prompt(150), positions).log_softmax(-1)
        for row, position in zip(logprobs, positions, strict=True):
            assert row[tokens[position + 1]] == output.prompt_logprobs[position + 1][tokens[position + 1]].logprob
    assert llm.stats().num_cached_tokens >= 96
    with pytest.raises(ValueError, match="within the prompt's 150"):
        llm.logits(prompt(150), range(149, 151))


def test_a_length_past_the_models_own_must_be_asked_for(small):
    with pytest.raises(ValueError, match="extend_context=True"):
        engine(small, max_model_len=5000)
    llm = engine(small, max_model_len=5000, extend_context=True, num_kv_blocks=1300)
    assert len(answers(llm, prompt(4500))[0]) == 6


def test_equal_prompts_with_an_e5m2_cache_hit_it_and_agree(download):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    llm = LLM(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        kv_cache_dtype="fp8_e5m2",
        max_model_len=560,
        enable_prefix_caching=True,
    )
    body = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=120))
    prompts = [first + body for first in "ABCDE" for _ in range(5)]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, skip_special_tokens=False))
    for start in range(0, 25, 5):
        group = outputs[start : start + 5]
        assert len({output.outputs[0].text for output in group}) == 1
        assert group[0].outputs[0].text
        assert all(output.num_cached_tokens >= 64 for output in group[1:])


def test_two_offloaded_prefixes_extended_at_once_both_finish(small):
    llm = engine(small, num_kv_blocks=16, kv_cache_cpu=True)
    llm.generate([prompt(24, 1), prompt(24, 2)], greedy(1))
    llm.generate(prompt(64, 3), greedy(1))  # pushes both to the host
    assert len(llm._scheduler.pool.host.idle) == 12
    prompts = [prompt(48, 1), prompt(44, 2)]
    for number, each in enumerate(prompts):
        llm.add_request(str(number), each, greedy())
    outputs = [output for _, output in sorted(drain(llm).items())]
    assert [output.num_cached_tokens for output in outputs] == [24, 24]
    assert [answer(output) for output in outputs] == alone(small, prompts)


@pytest.mark.parametrize("kv", CACHE_TYPES)
def test_blocks_come_back_from_the_host_with_the_same_bytes_and_scales(small, kv):
    llm = engine(small, num_kv_blocks=8, num_host_blocks=32, kv_cache_cpu=True, kv_cache_dtype=kv)
    seen = {}
    for turn in range(9):
        llm.add_request("0", prompt(20, turn % 3), greedy())
        (first,) = llm.step()
        blocks = list(llm._scheduler.running[0].block_tables[-1][:4])
        assert max(blocks) < 8 and first.num_cached_tokens == (16 if turn >= 3 else 0)
        stored = [tensor[blocks].numpy().tobytes() for layer in llm._runner.cache.layers for tensor in layer.tensors]
        result = (stored, answer(drain(llm)["0"]))
        assert seen.setdefault(turn % 3, result) == result


@pytest.mark.parametrize("pattern", [{}, *PATTERNS.values()], ids=["dense", *PATTERNS])
@pytest.mark.parametrize(("kv", "window"), [("auto", 12), ("fp8_e4m3", 12), ("fp8_e5m2", 8192)])
def test_a_request_larger_than_the_device_pool_streams_through_the_window(small, pattern, kv, window):
    settings, prompts = {"kv_cache_dtype": kv, **pattern}, [prompt(150), prompt(9, 1), prompt(70, 2)]
    llm = engine(
        small, num_kv_blocks=5, kv_cache_cpu=True, offload_window=window, max_num_batched_tokens=40, **settings
    )
    assert_same_answers(answers(llm, prompts), alone(small, prompts, **settings), 1e-4 if kv == "auto" else 1e-2)
    assert llm.stats().peak_used_blocks > 38
    assert not pattern or llm.stats().attention_density < 0.6


def test_a_spill_file_never_has_a_name(small, tmp_path, monkeypatch):
    monkeypatch.setenv("LONGWATCH_SPILL_DIR", str(tmp_path))
    folders, create = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: folders.append(dir) or create(dir=dir))
    llm = engine(small, num_kv_blocks=2, kv_cache_cpu=True)
    assert answers(llm, prompt(40)) == alone(small, prompt(40))
    assert folders == [str(tmp_path)] and not list(tmp_path.iterdir())


def test_at_full_size_tiles_even_a_mass_on_a_tie_ignores_the_budget():
    def run(budget):
        settings = {"attn_type": "sparse", "sparse_config": {"mass": 0.9498673677444458}, "block_size": 16}
        llm = engine("builtin:tiny", max_num_batched_tokens=budget, **settings)
        (output,) = llm.generate(prompt(2200), greedy(prompt_logprobs=0))
        assert llm.stats().attention_density < 0.6
        return output.prompt_logprobs, answer(output), llm.stats().attention_pairs

    assert run(128) == run(700) == run(4096)
