"""Decode steps as graphs. In the interpreter a `Tape` is the graph, and on `meta` nothing is computed."""

import json
import logging

import pytest
import torch
from test_triton_engine import prompt, recorded_syncs
from torch.utils._pytree import tree_leaves

from longwatch import LLM, SamplingParams
from longwatch.kernels import triton as backend
from longwatch.kernels.counting import Counter
from longwatch.kernels.triton import graph

SMALL = {"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2**20}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4}
WINDOWS = {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 6}
WINDOWS |= {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def engine(tmp_path):
    def make(device, shape=None, **settings):
        (tmp_path / "config.json").write_text(json.dumps(SMALL | (shape or {})))
        defaults = {"dtype": "float32", "kv_cache_dtype": "fp8", "block_size": 4, "num_kv_blocks": 64}
        return LLM(tmp_path, device=device, backend="triton", load_format="dummy", verbose=False, **defaults | settings)

    return make


@pytest.fixture
def captures(monkeypatch):
    """Each captured step, with its graph."""
    seen = []

    def capture(step, **options):
        result, made = graph.capture(step, **options)
        seen.append((step, made))
        return result, made

    monkeypatch.setattr(backend, "capture", capture)
    return seen


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, logprobs=0, ignore_eos=True)


def answers(llm, lengths, counts):
    outputs = [one.outputs[0] for one in llm.generate(list(map(prompt, lengths)), list(map(greedy, counts)))]
    assert [len(output.token_ids) for output in outputs] == counts
    return {
        (n, at, token): one.logprob
        for n, out in enumerate(outputs)
        for at, step in enumerate(out.logprobs)
        for token, one in step.items()
    }


@pytest.mark.parametrize(
    "shape",
    [{}, *(pytest.param(one, marks=pytest.mark.slow) for one in (EXPERTS, WINDOWS))],
    ids=["plain", "experts", "windows"],
)
def test_replays_give_the_eager_answers_while_requests_grow_and_leave(device, engine, captures, shape):
    lengths, counts = [3, 7, 2, 11], [3, 6, 4, 6]  # four rows, then three in the same graph, then two
    replayed = answers(engine(device, shape), lengths, counts)
    assert [made is not None for _, made in captures] == [True, True]
    assert replayed == pytest.approx(answers(engine(device, shape, enforce_eager=True), lengths, counts), abs=1e-4)
    assert len(captures) == 2


@pytest.mark.slow
def test_checking_a_graph_counts_its_routing_once(device, engine):
    llm = engine(device, EXPERTS)
    answers(llm, [3], [4])
    assert llm.stats().expert_tokens == 2 * (1 + 3)  # of the prompt, only the last token reaches the last layer's MLP


def described(tape):
    """Each call with its numbers, and its tensors' sizes and addresses. Those made on the tape are only numbered."""
    made, calls, outside = {}, [], set()

    def describe(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        address = leaf.untyped_storage().data_ptr()
        if address in tape.made:
            address = f"made {made.setdefault(address, len(made))}"
        else:
            outside.add(address)
        return address, leaf.storage_offset(), leaf.shape, leaf.stride(), leaf.dtype

    for func, *rest in tape.calls:
        calls.append((func, [describe(leaf) for leaf in tree_leaves(rest)]))
    return calls, outside


class AllocationTape(graph.Tape):
    """Also notes the memory that the step itself allocates, which a graph keeps for its replays."""

    def __init__(self):
        super().__init__()
        self.made = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage().data_ptr() not in given:
                self.made[leaf.untyped_storage().data_ptr()] = leaf
        return result


def test_a_captured_step_never_waits_allocates_nothing_new_and_keeps_its_addresses_and_sizes(device, engine, captures):
    llm = engine(device)
    for name, length, count in (("a", 3, 7), ("b", 6, 7), ("c", 2, 7), ("d", 4, 4)):
        llm.add_request(name, prompt(length), greedy(count))
    llm.step(), llm.step()
    tapes, contents = [], set()
    while llm.has_unfinished_requests():  # contexts grow into new blocks, and a request leaves
        llm.step()
        ((step, made),) = captures
        with torch.inference_mode(), recorded_syncs(device) as syncs:
            (tape := AllocationTape()).record(step)
        assert made and syncs == []
        tapes.append(tape)
        (layout,) = step.args[1]
        contents.add((*layout.decode.table[:, 2].tolist(), *layout.block_tables.tolist()))

    (calls, outside), *later = map(described, tapes)
    assert len(calls) > 10 and len(later) == 4 and len(contents) == 5
    assert all(other == (calls, outside) for other in later)
    assert {layout.block_tables.data_ptr(), layout.slots.data_ptr()} <= outside
    if device == "cuda":
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.inference_mode():
            made.replay()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.slow
def test_only_the_step_that_checks_a_new_graph_waits_twice(device, engine):
    llm, counts = engine(device), []
    llm.add_request("0", prompt(3), greedy(4))
    while llm.has_unfinished_requests():
        with recorded_syncs(device) as syncs:
            llm.step()
        counts.append(len(syncs))
    assert counts == [1, 1, 2, 1]


def drifting(kernel):
    """Depends on Python's state, which no replay follows."""
    calls = []
    return lambda x: kernel(x) * (9.0 if calls.append(1) or len(calls) == 4 else 1.0)


def waiting(kernel):
    return lambda x: kernel(x) * (1.0 if float(x.sum()) < torch.inf else 2.0)


@pytest.mark.parametrize(("fault", "cause"), [(drifting, "gave another result"), (waiting, "cannot be captured")])
def test_a_graph_that_fails_or_differs_falls_back_with_one_warning(device, engine, monkeypatch, caplog, fault, cause):
    if device == "cuda" and fault is waiting:
        pytest.skip("a failed capture can leave torch's own generator unusable for the other tests")
    expected = answers(engine(device, enforce_eager=True), [3], [5])
    monkeypatch.setattr(backend, "gated_silu", fault(backend.gated_silu))
    with caplog.at_level(logging.WARNING):
        assert answers(engine(device), [3], [5]) == pytest.approx(expected, abs=1e-4)
    (message,) = caplog.messages
    assert cause in message and "enforce_eager" in message


def test_every_batch_and_length_has_a_graph_that_is_at_most_twice_as_large():
    shapes = {(rows, n): graph.captured_shape(rows, n) for rows in range(1, 257) for n in (1, 513, 8192, 8193, 2**24)}
    assert all(rows <= own_rows <= 2 * rows and n <= own_n for (rows, n), (own_rows, own_n) in shapes.items())
    assert len(set(shapes.values())) == graph.MAX_GRAPHS


def counted_steps(llm, length, count):
    llm.add_request("0", {"prompt_token_ids": [1] * length}, SamplingParams(temperature=0, max_tokens=count))
    counters = []
    while llm.has_unfinished_requests():
        with Counter() as counter:
            assert not any(output.outputs[0].error for output in llm.step())
            llm.stats()  # as the server does
        counters.append(counter)
    return counters


@pytest.mark.parametrize("shape", [{}, EXPERTS], ids=["plain", "experts"])
def test_a_decode_step_waits_once_and_its_launches_and_uploads_ignore_depth_and_context(engine, shape):
    def counts(num_layers, length):
        llm = engine("meta", shape | {"num_hidden_layers": num_layers}, num_kv_blocks=2**14, attn_type="sparse")
        steps = counted_steps(llm, length, 8)
        assert {step.syncs for step in steps} == {1}
        return [(step.launches, step.uploaded_bytes) for step in steps[-5:]]

    shallow = counts(1, 40)
    assert shallow == counts(3, 40_000)
    assert all(launches < 40 and num_bytes <= 128 for launches, num_bytes in shallow)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_counts_on_meta_are_those_of_a_card(device, engine):
    def counts(device):
        prefill, *_, decode = counted_steps(engine(device, attn_type="sparse", num_kv_blocks=512), 1500, 5)
        return [(step.launches, step.syncs, step.uploaded_bytes) for step in (prefill, decode)]

    assert counts(device) == counts("meta")
