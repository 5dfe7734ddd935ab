"""A seeded, stateful test: random engines under random arrivals, aborts and faults, against each request alone.

LONGWATCH_FUZZ_REQUESTS=100000 makes it a long run.
"""

import logging
import os
import random
from collections import Counter
from functools import cache, partial
from itertools import takewhile
from unittest import mock

import pytest
import torch
from engine_cases import PATTERNS, assert_blocks_conserved, engine, prompt

from longwatch import SamplingParams
from longwatch.kernels import cpu
from longwatch.kernels.cpu.recording import Recording
from longwatch.kernels.fp8 import FORMATS, dequantise, quantise

NUM_REQUESTS = int(os.environ.get("LONGWATCH_FUZZ_REQUESTS", 1200))
REQUESTS_PER_ENGINE = 100
KINDS = {"dense": {}, **PATTERNS}
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "prompt_logprobs": 0},
    {"seed": 1},
    {"seed": 2, "top_k": 20, "top_p": 0.9},
]


def case(number):
    """One of a fixed set of requests, many of which share a prefix, so that each reference is computed once."""
    rng = random.Random(number)
    tokens = prompt(rng.choice([0, 3, 8, 17, 44, 70]), number % 3)["prompt_token_ids"]
    tokens += prompt(rng.randint(1, 14), number)["prompt_token_ids"]
    return {"prompt_token_ids": tokens}, SamplingParams(
        max_tokens=rng.randint(1, 8), logprobs=0, **rng.choice(SAMPLING)
    )


def scores(output):
    """(token, log-probability) of the scored prompt tokens, then of the generated ones."""
    entries = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
    return [(token, entry.logprob) for each in entries for token, entry in each.items()]


class References:
    """Each request alone, cold and unchunked. A kind is a cache type and a pattern."""

    def __init__(self, model):
        self.model = model
        self.engine_alone = cache(lambda kind: self.engine(kind, enable_prefix_caching=False))
        self.scores = cache(lambda kind, number: scores(self.engine_alone(kind).generate(*case(number))[0]))

    def engine(self, kind, **settings):
        return engine(self.model, kv_cache_dtype=kind[0], **KINDS[kind[1]], **settings)

    def exact_vectors(self, kind, number):
        """The output, and the last layer's K and V before they were quantised."""
        with mock.patch.object(cpu, "write_kv", wraps=cpu.write_kv) as write:
            (output,) = self.engine_alone(kind).generate(*case(number))
        return output, torch.cat([torch.stack(call.args[:2], 1) for call in write.call_args_list[1::2]])


class Trial:
    def __init__(self, seed, references, tally):
        self.rng = rng = random.Random(seed)
        self.references, self.tally = references, tally
        self.kind = (rng.choice(["auto", "fp8_e4m3", "fp8_e5m2"]), list(KINDS)[seed % len(KINDS)])
        block_size, offload = rng.choice([1, 3, 4, 8, 16]), rng.random() < 0.3
        num_blocks = -(-rng.choice([92, 150, 400]) // block_size)
        self.settings = {
            "block_size": block_size,
            "num_kv_blocks": rng.randint(1, num_blocks) if offload else num_blocks,
            "kv_cache_cpu": offload,
            "num_host_blocks": num_blocks,
            "offload_window": rng.choice([32, 8192]),
            "max_num_batched_tokens": rng.choice([5, 16, 33, 64, 256]),
            "max_num_seqs": rng.choice([2, 8, 256]),
            "enable_prefix_caching": rng.random() < 0.8,
            "enable_chunked_prefill": rng.random() < 0.9,
            "capacity_policy": rng.choice(["max_utilization"] * 3 + ["guaranteed_no_evict"]),
        }
        self.llm = references.engine(self.kind, **self.settings)
        self.live, self.last_tables = {}, {}
        remove = self.llm._scheduler.remove

        def note_table_and_remove(request):
            self.last_tables[request.id] = list(request.block_tables[-1])
            remove(request)

        self.llm._scheduler.remove = note_table_and_remove

    def run(self):
        rng, llm, num_added = self.rng, self.llm, 0
        while num_added < REQUESTS_PER_ENGINE or llm.has_unfinished_requests():
            if len(self.live) < 12 and rng.random() < 0.4:
                for _ in range(min(rng.randint(1, 6), REQUESTS_PER_ENGINE - num_added)):
                    name, num_added = str(num_added), num_added + 1
                    self.live[name] = rng.randrange(max(NUM_REQUESTS // 250, 40))
                    llm.add_request(name, *case(self.live[name]))
            if self.live and rng.random() < 0.02:
                llm.abort_request(name := rng.choice(list(self.live)))
                del self.live[name]
                self.tally["aborted"] += 1
            self.step(with_fault=rng.random() < 0.01)
            assert_blocks_conserved(llm)
        stats = llm.stats()
        assert not self.live and stats.num_free_blocks == stats.num_blocks
        assert self.kind[1] == "dense" or stats.attention_density < (0.99 if llm.config.model.window else 0.9)
        self.tally.update(preemptions=stats.num_preemptions, cached_tokens=stats.num_cached_tokens)
        self.tally["engines that offloaded"] += stats.peak_used_blocks > stats.num_blocks

    def step(self, with_fault):
        if with_fault:
            planted = {"side_effect": OSError("planted")}
            with (
                mock.patch.object(cpu, self.rng.choice(["rope", "write_kv", "attention"]), **planted),
                mock.patch.object(Recording, "replay", **planted),  # a replayed step calls none of those
            ):
                outputs = self.llm.step()
        else:
            outputs = self.llm.step()
        for output in outputs:
            assert output.request_id in self.live
            assert output.outputs[0].error == ("OSError: planted" if with_fault else None)
            if output.finished:
                number = self.live.pop(output.request_id)
                self.tally["failed" if with_fault else "finished"] += 1
                if not with_fault:
                    self.check(output, number)

    def check(self, output, number):
        actual, expected = scores(output), self.references.scores(self.kind, number)
        assert len(actual) == len(expected), self.settings
        self.tally["inexact without offload"] += actual != expected and not self.settings["kv_cache_cpu"]
        pairs = list(zip(actual, expected, strict=True))
        if actual == expected:
            self.tally["equal to the bit"] += 1
        elif all(a[0] == b[0] and abs(a[1] - b[1]) <= 1e-4 for a, b in pairs):
            self.tally["within 1e-4"] += 1
        else:
            # Streaming sums in another order, and that can tip a value over the midpoint of two fp8 codes.
            assert self.kind[0] != "auto", self.settings
            reference, exact = self.references.exact_vectors(self.kind, number)
            tokens = ([*each.prompt_token_ids, *each.outputs[0].token_ids][:-1] for each in (output, reference))
            num_shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*tokens, strict=True))))
            assert_only_near_ties_flipped(
                self.stored_vectors(output.request_id, num_shared), exact[:num_shared], self.kind[0]
            )
            self.tally["fp8 near-ties"] += 1

    def stored_vectors(self, name, count):
        """[tokens, K or V, heads, D] of the last layer, read from the blocks that the request has just left."""
        cache, block_size = self.llm._runner.cache, self.settings["block_size"]
        kv = cache.layers[-1]
        tiers = zip(kv.tensors, cache.host._layers[-1], strict=True) if cache.host else zip(kv.tensors)
        blocks, offsets = (
            torch.tensor(self.last_tables[name])[torch.arange(count) // block_size],
            torch.arange(count) % block_size,
        )
        keys, values, key_scales, value_scales = (torch.cat(both)[blocks, :, offsets] for both in tiers)
        return dequantise(torch.stack([keys, values], 1), torch.stack([key_scales, value_scales], 1), kv.fp8)


def assert_only_near_ties_flipped(stored, exact, kv):
    """Some value was rounded the other way than in the reference, and each such lay at the midpoint."""
    rounded = dequantise(*quantise(exact, FORMATS[kv]), FORMATS[kv])
    slack = 1e-5 * exact.abs().amax(-1, keepdim=True)
    flipped = (stored - rounded).abs() > slack
    assert flipped.any()
    assert (((stored + rounded) / 2 - exact).abs() <= slack)[flipped].all()


def test_only_a_flip_at_a_midpoint_counts_as_a_near_tie():
    exact = torch.tensor([448.0, 17.0, 20.2])
    assert_only_near_ties_flipped(torch.tensor([448.0, 18.0, 20.0]), exact, "fp8")
    for stored in ([448.0, 16.0, 20.0], [448.0, 18.0, 22.0]):
        with pytest.raises(AssertionError):
            assert_only_near_ties_flipped(torch.tensor(stored), exact, "fp8")


@pytest.mark.parametrize("model", ["small", "windowed"])
def test_every_finished_request_equals_the_same_request_alone(model, caplog, request):
    caplog.set_level(logging.CRITICAL, "longwatch")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # these steps are too small to share
    references, tally = References(request.getfixturevalue(model)), Counter()
    for seed in range(NUM_REQUESTS // REQUESTS_PER_ENGINE):
        Trial(seed, references, tally).run()
    print(dict(tally))
    # Only a hit on tokens that another request generated may round differently, and that takes a coincidence.
    assert tally["inexact without offload"] <= NUM_REQUESTS // 1000
    assert tally["finished"] + tally["failed"] + tally["aborted"] == NUM_REQUESTS
    assert all(
        tally[event] for event in ("failed", "aborted", "preemptions", "cached_tokens", "engines that offloaded")
    )
