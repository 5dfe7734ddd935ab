"""Load raises latency, and never changes, cuts or loses an answer."""

import gc
import random
from array import array
from collections import deque

import pytest
import torch
from engine_cases import (
    SPARSE,
    alone,
    answer,
    answers,
    assert_blocks_conserved,
    drain,
    engine,
    greedy,
    prompt,
    write_checkpoint,
)
from torch.utils._python_dispatch import TorchDispatchMode

from longwatch.engine.core.block_pool import BlockPool

POLICIES = pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict"])


@POLICIES
@pytest.mark.parametrize(
    ("budget", "caching", "chunked"), [(3, True, True), (128, True, True), (128, False, True), (40, True, False)]
)
def test_a_flood_into_a_small_pool_changes_no_answer(small, policy, budget, caching, chunked):
    prompts = [prompt(32 + number % 5 * 4, number % 6) for number in range(24)]
    settings = {"capacity_policy": policy, "enable_prefix_caching": caching, "enable_chunked_prefill": chunked}
    llm = engine(small, num_kv_blocks=48, max_num_batched_tokens=budget, kv_cache_dtype="fp8", **settings)
    assert answers(llm, prompts, greedy(16)) == alone(small, prompts, greedy(16), kv_cache_dtype="fp8")
    stats = llm.stats()
    assert stats.num_free_blocks == stats.num_blocks == 48
    if budget > 3:
        assert (stats.num_preemptions > 0) == (policy == "max_utilization")


def test_a_short_prompt_passes_a_long_one_and_neither_answer_changes(small):
    llm, prompts = engine(small, max_num_batched_tokens=16), {"long": prompt(400), "short": prompt(20, 1)}
    for name, tokens in prompts.items():
        llm.add_request(name, tokens, greedy())
    outputs = drain(llm)
    assert list(outputs) == ["short", "long"]
    assert [answer(outputs[name]) for name in prompts] == alone(small, list(prompts.values()))
    assert llm.stats().num_steps == -(-(400 + 20 + 5) // 16) + 5  # no step's budget was left unused


def test_raising_the_batch_limit_breaks_nothing(small):
    prompts, results = [prompt(32, seed) for seed in range(64)], []
    for limit in (64, 128, 10**9):
        llm = engine(small, max_num_seqs=limit, num_kv_blocks=None, kv_cache_memory_bytes=2**21, block_size=16)
        results.append((llm.stats().num_blocks, answers(llm, prompts, greedy(96))))
    assert results[0] == results[1] == results[2]
    assert {len(tokens) for tokens in results[0][1]} == {96}


def test_blocks_are_conserved_under_staggered_arrivals_and_aborts(small):
    llm, rng, finished, aborted = (
        engine(small, num_kv_blocks=32, max_num_batched_tokens=7),
        random.Random(0),
        set(),
        set(),
    )
    for number in range(200):
        llm.add_request(str(number), prompt(rng.randint(1, 40), number % 9), greedy(4))
        for _ in range(rng.randint(0, 5)):
            finished |= {output.request_id for output in llm.step() if output.finished}
            assert_blocks_conserved(llm)
        mid_chunk = [r.id for r in llm._scheduler.running if r.num_computed < r.num_prompt_tokens]
        if mid_chunk and rng.random() < 0.3:
            llm.abort_request(mid_chunk[0])
            aborted.add(mid_chunk[0])
    finished |= drain(llm).keys()
    assert len(aborted) > 10 and len(finished) + len(aborted) == len(finished | aborted) == 200
    assert llm.stats().num_free_blocks == 32


def test_a_request_that_can_never_fit_is_refused_and_the_next_is_served(small):
    llm = engine(small, num_kv_blocks=8)
    with pytest.raises(ValueError, match=r"33 tokens.*needs 9 KV blocks.*the pool has 8 \(32 tokens\)"):
        llm.generate([prompt(5), prompt(33)], greedy(1))
    assert not llm.has_unfinished_requests() and llm.stats().num_steps == 0
    assert answers(llm, prompt(5)) == alone(small, prompt(5))
    assert len(answers(llm, prompt(32), greedy(1))[0]) == 1
    assert len(answers(llm, prompt(30), greedy(None))[0]) == 3


@POLICIES
def test_a_long_request_is_not_starved_by_a_stream_of_short_ones(small, policy):
    llm = engine(small, num_kv_blocks=32, max_num_batched_tokens=8, capacity_policy=policy, **SPARSE)
    llm.add_request("first", prompt(6), greedy(20))
    llm.add_request("long", prompt(120, 1), greedy(8))
    for number in range(60):
        llm.add_request(str(number), prompt(3, number), greedy(5))
        if any(output.request_id == "long" and output.finished for output in llm.step()):
            return
    pytest.fail("the long request was still waiting after 60 steps")


def test_a_growing_chat_reuses_its_history_and_is_refused_when_too_long():
    llm, history, hits = engine("builtin:tiny", max_model_len=400), [], []
    with pytest.raises(ValueError, match=r"The prompt has \d+ tokens, but max_model_len is 400"):
        while True:
            history.append({"role": "user", "content": "Tell me more."})
            (output,) = llm.chat(history, greedy(4))
            hits.append(output.num_cached_tokens)
            history.append({"role": "assistant", "content": output.outputs[0].text})
    assert len(hits) > 5 and hits == sorted(set(hits))
    assert llm.chat(history[:1], greedy(4))[0].outputs[0].finish_reason == "length"


def container_sizes(root):
    """The total length of the containers reachable from the engine's own objects."""
    total, seen, queue = 0, set(), [root]
    while queue:
        item = queue.pop()
        is_container = isinstance(item, list | dict | set | deque | tuple | array)
        if id(item) not in seen and (is_container or type(item).__module__.startswith("longwatch.engine")):
            seen.add(id(item))
            total += len(item) if is_container else 0
            queue += gc.get_referents(item)
    return total


def test_no_container_grows_with_the_number_of_requests_served(small):
    llm, sizes = engine(small, num_kv_blocks=16), {}
    for served in range(0, 20_000, 1000):
        llm.generate(
            [{"prompt_token_ids": [n % 96, n // 96 % 96, n // 9216, 0]} for n in range(served, served + 1000)],
            greedy(1),
        )
        sizes[served + 1000] = container_sizes(llm)
    assert sizes[20_000] == sizes[2000] > 16


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end(small):
    llm = engine(small, num_kv_blocks=8)
    for seed in (1, 2, 1):
        llm.generate(prompt(13, seed), greedy(1))
    llm.generate(prompt(11, 3), greedy(1))
    outputs = llm.generate([prompt(13, 1), prompt(13, 2)], greedy(1))
    assert [output.num_cached_tokens for output in outputs] == [12, 8]


def test_idle_prefixes_do_not_spread_over_the_whole_of_a_large_pool():
    pool = BlockPool(1000, max_idle_blocks=10)
    for number in range(500):
        (block,) = pool.acquire((), 1)
        pool.publish(block, bytes(number))
        pool.release([block])
    assert len(pool.device.untouched) == 1000 - 11


def test_memory_for_prompt_logprobs_follows_the_chunk(tmp_path):
    class LargestTensor(TorchDispatchMode):
        num_elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.num_elements = max(self.num_elements, result.numel())
            return result

    llm = engine(write_checkpoint(tmp_path, vocab_size=32_768), max_num_batched_tokens=64, num_kv_blocks=513)
    with LargestTensor() as largest:
        (output,) = llm.generate(prompt(2048), greedy(1, prompt_logprobs=2))
    assert len(output.prompt_logprobs) == 2048 and len(answer(output)) == 1
    assert largest.num_elements == 64 * 32_768
