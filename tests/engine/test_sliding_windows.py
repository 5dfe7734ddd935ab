"""A windowed layer's memory stops growing, and the engine's promise holds for it."""

import json

import pytest
from engine_cases import PATTERNS, alone, answer, answers, drain, engine, greedy, prompt, write_checkpoint

from longwatch.engine.errors import EngineError

FIVE_TO_ONE = {"num_layers": 6, "model_type": "mistral", "max_position_embeddings": 2**16}
FIVE_TO_ONE |= {"sliding_window": 1024, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The full layer is not the last, where only a prompt's last, dense tile attends."""
    kinds = {"sliding_window": 13, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    return write_checkpoint(tmp_path_factory.mktemp("mixed"), num_layers=3, model_type="mistral", **kinds)


def test_32k_tokens_fit_a_quarter_of_what_full_layers_need(tmp_path_factory):
    mixed = write_checkpoint(tmp_path_factory.mktemp("five"), **FIVE_TO_ONE)
    full = write_checkpoint(
        tmp_path_factory.mktemp("full"), **FIVE_TO_ONE | {"layer_types": None, "sliding_window": None}
    )
    whole_bytes = 32_768 * 6 * 2 * 2 * 16 * 4  # tokens, layers, K and V, heads, head size, float32
    settings = {"block_size": 16, "num_kv_blocks": None, "kv_cache_memory_bytes": whole_bytes // 4}
    with pytest.raises(EngineError, match="needs 2,048 KV blocks"):
        engine(full, **settings).generate(prompt(32_766), greedy(3))
    llm = engine(mixed, **settings)
    assert len(answers(llm, prompt(32_766), greedy(3))[0]) == 3
    stats = llm.stats()
    assert whole_bytes / 6 < stats.peak_used_blocks * stats.block_bytes < 0.23 * whole_bytes
    assert stats.num_free_blocks == stats.num_blocks


def test_with_windows_alone_any_length_fits_a_fixed_pool(tmp_path):
    model = write_checkpoint(tmp_path, model_type="mistral", sliding_window=13)
    llm = engine(model, num_kv_blocks=6)
    assert answers(llm, prompt(300), greedy(40)) == alone(model, prompt(300), greedy(40))


def test_a_window_wider_than_max_model_len_and_one_rank_are_accepted(tmp_path, small):
    model = write_checkpoint(tmp_path, model_type="mistral", sliding_window=4096, max_position_embeddings=32_768)
    assert answers(engine(model, max_model_len=1024, tensor_parallel_size=1), prompt(50)) == alone(small, prompt(50))


@pytest.mark.parametrize("pattern", [{}, *PATTERNS.values()], ids=["dense", *PATTERNS])
@pytest.mark.parametrize("pool", [{}, {"num_kv_blocks": 9, "kv_cache_cpu": True}], ids=["resident", "offloaded"])
def test_fp8_patterns_chunks_hits_and_offload_keep_the_bits(mixed, tmp_path, pattern, pool):
    if path := pattern.get("pattern_path"):  # it has two layers, and this model three
        pattern = pattern | {"pattern_path": tmp_path / "heads.json"}
        pattern["pattern_path"].write_text(json.dumps([{}, json.loads(path.read_text())[0], {}]))
    llm = engine(mixed, kv_cache_dtype="fp8", max_num_batched_tokens=24, **pattern, **pool)
    prompts = [prompt(150), prompt(150), prompt(101), prompt(170)]
    outputs = [llm.generate(each, greedy())[0] for each in prompts]
    assert [answer(output) for output in outputs] == alone(mixed, prompts, kv_cache_dtype="fp8", **pattern)
    assert all(output.num_cached_tokens >= 64 for output in outputs[1:])
    assert (llm.stats().attention_density < 0.7) == bool(pattern)


def test_a_prefix_whose_window_was_evicted_is_computed_again(windowed):
    llm = engine(windowed, num_kv_blocks=20, max_num_batched_tokens=8)
    llm.generate(prompt(120), greedy(1))  # the full layer's blocks stay, but only the last of the windowed one's
    for name, length in (("late", 118), ("early", 30)):
        llm.add_request(name, prompt(length), greedy())
        output = drain(llm)[name]
        assert (output.num_cached_tokens > 0) == (name == "late")
        assert [answer(output)] == alone(windowed, prompt(length))
