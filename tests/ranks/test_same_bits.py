"""The number of ranks changes no bit of any answer."""

import json
import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from engine_cases import PATTERNS, SMALL_TILES, alone, answers, greedy, prompt, write_checkpoint
from quantised_cases import FORMATS, Integers, gptq, write_quantised
from rank_cases import in_rank, plant, write_model
from safetensors.torch import load_file, save_file
from test_against_transformers import OTHER_LAYERS, random_model
from test_random_load import References, Trial, scores

from longwatch import SamplingParams
from longwatch.engine.models.architecture import ModelConfig
from longwatch.engine.models.shard import Shard
from longwatch.kernels import cpu
from longwatch.kernels.cpu.recording import Recording

OFFLOAD = {"kv_cache_cpu": True, "num_kv_blocks": 5, "num_host_blocks": 200, "offload_window": 32}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """SmolLM2's heads."""
    return write_model(tmp_path_factory.mktemp("uneven"), 9, 3)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """For weights that are made up. The full layer is not the last, where only a prompt's last, dense tile attends."""
    kinds = {"sliding_window": 13, "layer_types": ["full_attention", "sliding_attention"]}
    return write_model(tmp_path_factory.mktemp("gemma"), 4, 2, model_type="gemma3_text", **kinds)


def mostly_slow(cases, *quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def observe(llm):
    """All that a user can see of a few requests, but for times and bytes."""
    prompts = [prompt(length, length % 2) for length in (150, 1, 67, 90)]
    sampled = SamplingParams(seed=1, top_k=20, max_tokens=3, logprobs=3, prompt_logprobs=1)
    outputs = llm.generate(prompts, [greedy(3), greedy(3), sampled, greedy(3)])
    logits, stats = llm.logits(prompt(100), range(20, 100)), llm.stats()
    seen = [(scores(output), output.num_cached_tokens) for output in outputs]
    return seen, logits.numpy().tobytes(), replace(stats, phase_s={}, rank_pids=(), block_bytes=0, kv_cache_bytes=0)


def assert_same_bits(ranked, model, sizes=(2, 3), **settings):
    expected = observe(ranked(model, 1, max_num_batched_tokens=48, **settings))
    for size in sizes:
        assert observe(ranked(model, size, max_num_batched_tokens=48, **settings)) == expected
    return expected[-1]


def test_every_head_is_computed_once_and_beside_its_kv_head():
    for num_kv_heads, group in ((kv, group) for kv in range(1, 9) for group in range(1, 8)):
        config = ModelConfig(1, 1, 1, 1, num_kv_heads * group, num_kv_heads, 1, 1, 1.0, ropes=(None,))
        for size in range(1, config.num_heads + 1):
            heads, kv_heads = (split.parts for split in Shard(0, size).split_heads(config))
            assert len(heads) == size and all(heads)
            assert [head for own in heads for head in own] == list(range(config.num_heads))
            assert sum(map(len, kv_heads)) == max(num_kv_heads, size)
            for own, own_kv in zip(heads, kv_heads, strict=True):
                as_kernels_see_it = [kv for kv in own_kv for _ in range(len(own) // len(own_kv))]
                assert as_kernels_see_it == [head // group for head in own]


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8", **OFFLOAD}], ids=str)
def test_heads_that_do_not_divide(ranked, uneven, settings):
    assert_same_bits(ranked, uneven, **settings)


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(4, 1), (8, 8)])
def test_one_kv_head_for_all_ranks_or_several_for_each(ranked, tmp_path, num_heads, num_kv_heads):
    assert_same_bits(ranked, write_model(tmp_path, num_heads, num_kv_heads))


@pytest.mark.parametrize("name", mostly_slow(FORMATS, "gptq 2, dynamic", "packed, act-order", "block fp8"))
def test_quantised_checkpoints(ranked, tmp_path, name):
    write_quantised(tmp_path, name)
    assert_same_bits(ranked, tmp_path, (2,))


def test_weights_that_are_made_up_and_rounded_at_load(ranked, uneven):
    assert_same_bits(ranked, uneven, (3,), load_format="dummy", quantization="int4")


@pytest.mark.parametrize("name", PATTERNS)
def test_every_pattern_keeps_the_same_keys_also_when_they_are_offloaded(ranked, small, name):
    stats = assert_same_bits(ranked, small, (3,), **PATTERNS[name], **OFFLOAD)
    assert stats.attention_density < 0.8 and stats.peak_used_blocks > stats.num_blocks


@pytest.mark.parametrize("name", mostly_slow(["dense", *PATTERNS], "minference"))
@pytest.mark.parametrize("pool", [pytest.param({}, marks=pytest.mark.slow), OFFLOAD], ids=["resident", "offloaded"])
def test_sliding_windows_with_fp8_and_int4(ranked, gemma, name, pool):
    settings = {"load_format": "dummy", "quantization": "int4", "kv_cache_dtype": "fp8"}
    stats = assert_same_bits(ranked, gemma, **settings, **PATTERNS.get(name, {}), **pool)
    assert (stats.attention_density < 0.9) == (name != "dense") and stats.num_cached_tokens
    assert (stats.peak_used_blocks > stats.num_blocks) == bool(pool)


@pytest.mark.parametrize("family", mostly_slow(OTHER_LAYERS, "granite experts, shared", "gpt-oss"))
def test_every_family_with_fp8_sparse_prefill_and_offload(ranked, tmp_path, family):
    random_model(tmp_path, *OTHER_LAYERS[family])
    stats = assert_same_bits(ranked, tmp_path, kv_cache_dtype="fp8", **PATTERNS["sparse"], **OFFLOAD)
    assert bool(stats.expert_reads) == (family in ("mixtral", "gpt-oss") or "experts" in family)


def test_heads_of_different_budgets_break_ties_as_on_one_rank(ranked, tmp_path):
    """Keys of zero draw equal attention, so every choice is among ties."""
    file = write_model(tmp_path, 4, 2) / "model.safetensors"
    save_file({name: value * ("k_proj" not in name) for name, value in load_file(file).items()}, file)
    budgets = [(3, 1), (5, 2), (40, 9), (9, 20)]
    layer = {str(head): ["vertical_and_slash", *budget, 1] for head, budget in enumerate(budgets)}
    (path := tmp_path / "patterns.json").write_text(json.dumps([layer, layer]))
    assert_same_bits(ranked, tmp_path, (2,), attn_type="minference", sparse_config=SMALL_TILES, pattern_path=path)


def test_a_rank_holds_only_its_share_of_the_weights_and_the_cache(ranked, tmp_path):
    model = write_model(tmp_path, 4, 2, hidden=192, inner=288, head_dim=48, vocab=4032)
    llm = ranked(model, 2, num_kv_blocks=None, kv_cache_memory_bytes=3 * 2**19)
    count = """
import gc, torch
gc.collect()
tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor)
result = sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())
"""
    whole_bytes = (model / "model.safetensors").stat().st_size + 3 * 2**19
    assert [in_rank(llm, number, count) for number in (0, 1)] == pytest.approx([whole_bytes / 2] * 2, rel=0.02)
    stats = llm.stats()
    assert stats.kv_cache_bytes == stats.num_blocks * stats.block_bytes == 3 * 2**19


def test_copies_of_a_kv_head_count_against_the_pools_bytes(ranked, small):
    one, three = (ranked(small, size, num_kv_blocks=None, kv_cache_memory_bytes=3 * 2**16).stats() for size in (1, 3))
    assert one.kv_cache_bytes == three.kv_cache_bytes == 3 * 2**16 and 2 * one.num_blocks == 3 * three.num_blocks


@pytest.mark.parametrize(("budget", "caching"), [(128, True), (128, False), (7, True)])
def test_a_flood_of_chunked_prompts_on_two_ranks_changes_and_cuts_no_answer(ranked, small, budget, caching):
    prompts = [prompt(32 + number % 5 * 4, number % 6) for number in range(16)]
    llm = ranked(small, 2, num_kv_blocks=40, max_num_batched_tokens=budget, enable_prefix_caching=caching)
    assert answers(llm, prompts, greedy(8)) == alone(small, prompts, greedy(8))
    stats = llm.stats()
    assert stats.num_free_blocks == 40 and (stats.num_preemptions or budget < 128) and stats.phase_s["communication"]


def test_raising_the_batch_limit_breaks_nothing_on_two_ranks_with_int4_in_groups_of_128(ranked, tmp_path):
    """Half of 384 inputs would cut a group in two."""
    shape = {"hidden": 128, "inner": 384, "head_dim": 32}
    file = write_model(tmp_path, 4, 2, **shape, quantization_config=gptq(4, 128)) / "model.safetensors"
    torch.manual_seed(0)
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        stored, _ = Integers("gptq", 4, 128)(*tensors.pop(name).shape)
        tensors |= {name.replace("weight", part): tensor.contiguous() for part, tensor in stored.items()}
    save_file(tensors, file)
    prompts, results = [prompt(8, seed) for seed in range(64)], []
    for size, limit in ((1, 64), (2, 64), (2, 128)):
        llm = ranked(tmp_path, size, max_num_seqs=limit, num_kv_blocks=None, kv_cache_memory_bytes=3 * 2**19)
        results.append((answers(llm, prompts, greedy(24)), llm.stats().num_blocks, llm.stats().num_preemptions))
    assert results[0] == results[1] == results[2]
    assert {len(tokens) for tokens in results[0][0]} == {24} and results[0][2] > 0


class RecordedTrial(Trial):
    """Notes every output, to compare with the same trial on other ranks. Its faults strike one rank."""

    def step(self, with_fault):
        size = self.llm.config.tensor_parallel_size
        if with_fault and self.llm.has_unfinished_requests() and size > 1:
            plant(self.llm, len(self.seen) % size, "raise OSError('planted')")
        if with_fault and size == 1:
            planted = {"side_effect": OSError("planted")}
            with mock.patch.object(cpu, "gated_silu", **planted), mock.patch.object(Recording, "replay", **planted):
                outputs = self.llm.step()
        else:
            outputs = self.llm.step()
        for output in outputs:
            error = output.outputs[0].error or ""
            assert ("OSError: planted" in error) if with_fault else not error
            self.seen.append((output.request_id, output.num_cached_tokens, scores(output)))
            if output.finished:
                del self.live[output.request_id]
                self.tally["failed" if with_fault else "finished"] += 1


@pytest.mark.parametrize("seed", mostly_slow(range(18), 11))
def test_random_load_with_aborts_and_faults_gives_the_same_bits(ranked, tmp_path, caplog, seed):
    caplog.set_level(logging.CRITICAL, "longwatch")
    windows = {"model_type": "mistral", "sliding_window": 13, "layer_types": ["full_attention", "sliding_attention"]}
    model = write_checkpoint(tmp_path, **windows if seed >= 12 else {})
    results = []
    for size in (1, 2, 3):
        with mock.patch("test_random_load.engine", partial(ranked, tensor_parallel_size=size)):
            trial = RecordedTrial(seed, References(model), Counter())
        trial.seen = []
        trial.run()
        results.append((trial.seen, trial.tally, trial.llm.stats().attention_density))
    assert results[0] == results[1] == results[2], trial.settings
    assert trial.tally["finished"] > 50
