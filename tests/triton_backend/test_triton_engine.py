"""The engine on the Triton kernels. A GPU runs these at full size, and the interpreter runs the same code small."""

import random
import traceback
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton_steps import Shape, Step

from longwatch import LLM, SamplingParams
from longwatch.engine.lookup_task import plant_needle
from longwatch.kernels import ops
from longwatch.kernels import triton as backend
from longwatch.kernels.sparse import Sparsity

GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
SMALL_TILES = {"tile": 32, "key_block": 8, "mass": 0.3, "sinks": 8, "window": 32, "min_length": 32}
LONG_PROMPT = 286_429  # times a few thousand, an offset no longer fits 32 bits


def engine(device, backend="triton", **settings):
    defaults = {
        "dtype": "float16" if backend == "triton" else "float32",
        "attn_type": "sparse",
        "sparse_config": SMALL_TILES,
        "kv_cache_dtype": "fp8",
        "max_num_batched_tokens": 96,
        "num_kv_blocks": 64,
    }
    return LLM("builtin:tiny", device=device, backend=backend, verbose=False, **defaults | settings)


def prompt(length):
    return {"prompt_token_ids": random.Random(length).choices(range(256), k=length)}


def answers(llm, prompts, params=GREEDY):
    """Each prompt's tokens, and their log-probabilities."""
    outputs = [output.outputs[0] for output in llm.generate(prompts, params)]
    assert all(output.finish_reason == "length" for output in outputs)
    logprobs = [step[token].logprob for out in outputs for token, step in zip(out.token_ids, out.logprobs, strict=True)]
    return [list(output.token_ids) for output in outputs], logprobs


def test_sparse_fp8_chunked_generation_gives_the_cpu_back_ends_tokens(device):
    prompts = [prompt(200), prompt(5)]
    ours, cpu = engine(device, dtype="float32"), engine("cpu", "cpu")
    (tokens, logprobs), (expected_tokens, expected_logprobs) = answers(ours, prompts), answers(cpu, prompts)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-2)
    assert ours.stats().attention_density == pytest.approx(cpu.stats().attention_density, rel=0.01)
    assert ours.stats().attention_density < 0.6
    assert ours.stats().num_steps > GREEDY.max_tokens + 1  # the prompt took several chunks


def test_single_keys_score_as_their_logits(device):
    Step.random(Shape(24, num_kv_heads=2), device, [(72, 16, 99), (16, 8, 99)]).check_logits(range(12, 84))


def test_minference_with_spans_finds_the_lookup_models_needle(device):
    tiles = {"tile": 32, "key_block": 16, "window": 32, "sinks": 4, "min_length": 64, "spans": 2}
    settings = {"sparse_config": tiles | {"columns": 16, "diagonals": 1}, "num_kv_blocks": 32}
    length, settings = (1_000_000, {"num_kv_blocks": 2**16}) if device != "cpu" else (260, settings)
    llm = LLM("builtin:lookup", device=device, backend="triton", attn_type="minference", verbose=False, **settings)
    needle = plant_needle(length, 20, 0)
    (output,) = llm.generate({"prompt_token_ids": needle.token_ids}, SamplingParams(temperature=0, max_tokens=3))
    assert output.outputs[0].text == needle.answer
    assert llm.stats().attention_density < 0.9


@pytest.mark.slow
def test_a_long_prompt_gets_the_same_answer_with_offload(device):
    if device != "cpu":
        length, window = LONG_PROMPT, 2**15
        settings = {"sparse_config": None, "max_num_batched_tokens": 8192, "dtype": "float32"}
    else:
        length, window, settings = 100, 64, {}
    blocks = length // 16 + 2
    resident = engine(device, num_kv_blocks=blocks, **settings)
    offload = {"kv_cache_cpu": True, "num_host_blocks": blocks, "offload_window": window}
    streamed = engine(device, num_kv_blocks=blocks // 4, **offload, **settings)
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0, ignore_eos=True)
    expected_tokens, expected_logprobs = answers(resident, prompt(length), params)
    tokens, logprobs = answers(streamed, prompt(length), params)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=3e-2)


def test_the_end_of_a_long_prompt_equals_the_reference(device):
    length, group = (LONG_PROMPT, 4) if device == "cuda" else (413, 1)
    shape = Shape(128, group=group, sparsity=Sparsity(min_length=128))
    start = length // 128 * 128 - 128
    step = Step.random(shape, device, [(start, length + 1 - start, length)])  # a tile of each kind
    step.check_scores()
    step.check_attention(ops.build_index(backend, step.q, step.kv, step.layout(), 1.0, shape.sparsity))


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a device, on a machine that has none."""

    NAMES = ("tolist", "item", "cpu", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False  # so that the code takes a GPU's path
        if function.__name__ in self.NAMES:
            self.reads.append(f"{function.__name__} in {traceback.extract_stack(limit=2)[0]}")
        return function(*args, **kwargs or {})


@contextmanager
def recorded_syncs(device):
    syncs = []
    if device != "cuda":
        with HostReads(syncs):
            yield syncs
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield syncs
    finally:
        torch.cuda.set_sync_debug_mode("default")
    syncs += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


def test_a_step_waits_for_the_device_once(device):
    llm = engine(device, max_num_batched_tokens=128)
    sampled = SamplingParams(temperature=0.8, top_p=0.9, seed=1, max_tokens=2, logprobs=2, prompt_logprobs=1)
    sampled.top_k, sampled.min_p, sampled.logit_bias = 20, 0.01, {3: 1}
    sampled.repetition_penalty, sampled.frequency_penalty = 1.1, 0.1
    llm.add_request("sampled", prompt(70), sampled)
    llm.add_request("greedy", prompt(3), SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))
    for _ in ("prefill", "decode"):
        with recorded_syncs(device) as syncs:
            outputs = llm.step()
        assert len(syncs) == 1, syncs
        assert outputs and all(output.outputs[0].finish_reason != "error" for output in outputs)


def test_a_gpu_gets_the_triton_back_end_by_default(device):
    llm = LLM("builtin:tiny", device=device, num_kv_blocks=4, verbose=False)
    assert llm.config.backend == ("triton" if device == "cuda" else "cpu")
