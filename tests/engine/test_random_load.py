"""A seeded, stateful test: random engines under random arrivals, aborts and faults, against each request alone.

LONGWATCH_FUZZ_REQUESTS=100000 makes it a long run.
"""

import logging
import os
import random
from collections import Counter
from unittest import mock

import pytest
from engine_cases import A_SHAPE, SPARSE, assert_blocks_conserved, engine, prompt

from longwatch import SamplingParams
from longwatch.kernels import cpu

NUM_REQUESTS = int(os.environ.get("LONGWATCH_FUZZ_REQUESTS", 2000))
REQUESTS_PER_ENGINE = 100
PATTERNS = {"dense": {}, "sparse": SPARSE, "a_shape": A_SHAPE}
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


class Trial:
    def __init__(self, model, seed, references, tally):
        self.rng = rng = random.Random(seed)
        self.model, self.references, self.tally = model, references, tally
        self.kind = (rng.choice(["auto", "fp8_e4m3", "fp8_e5m2"]), rng.choice(list(PATTERNS)))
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
        self.llm = self.engine(**self.settings)
        self.live = {}

    def engine(self, **settings):
        return engine(self.model, kv_cache_dtype=self.kind[0], **PATTERNS[self.kind[1]], **settings)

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
        assert self.kind[1] == "dense" or stats.attention_density < 0.9
        self.tally.update(preemptions=stats.num_preemptions, cached_tokens=stats.num_cached_tokens)
        self.tally["engines that offloaded"] += stats.peak_used_blocks > stats.num_blocks

    def step(self, with_fault):
        if with_fault:
            with mock.patch.object(
                cpu, self.rng.choice(["rope", "write_kv", "attention"]), side_effect=OSError("planted")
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
        if (self.kind, number) not in self.references:
            (reference,) = self.engine(enable_prefix_caching=False).generate(*case(number))
            self.references[self.kind, number] = scores(reference)
        actual, expected = scores(output), self.references[self.kind, number]
        assert len(actual) == len(expected), self.settings
        self.tally["exact"] += actual == expected
        assert actual == expected, self.settings


@pytest.mark.parametrize("seed", [int(os.environ.get("LONGWATCH_FUZZ_SEED", 0))])
def test_every_finished_request_equals_the_same_request_alone(small, seed, caplog):
    caplog.set_level(logging.CRITICAL, "longwatch")
    references, tally = {}, Counter()
    for number in range(NUM_REQUESTS // REQUESTS_PER_ENGINE):
        Trial(small, f"{seed} {number}", references, tally).run()
    print(dict(tally))
    assert tally["finished"] + tally["failed"] + tally["aborted"] == NUM_REQUESTS
    assert len(tally) == 7 and all(tally.values())
