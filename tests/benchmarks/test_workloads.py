"""Each suite's workload on `builtin:tiny`, at sizes whose counters can be worked out by hand."""

import inspect
import itertools
import mmap
import pkgutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from longwatch import LLM, benchmarks
from longwatch.benchmarks.engine_params import ENGINE_PARAMS, engine_arguments
from longwatch.benchmarks.execution import execute
from longwatch.benchmarks.profile import ProfileCell
from longwatch.benchmarks.suite import Bench, Unsupported, WrongOutput
from longwatch.benchmarks.suites import SUITES
from longwatch.benchmarks.workloads.rig import Rig
from longwatch.engine.patterns import sparsity

SMALL = {
    "inference": {"context_length": 100, "batch_size": 2, "chunk_size": 64, "output_tokens": 4},
    "load": {"num_requests": 8, "input_tokens": 30, "output_tokens": 20, "pool_percent": 25},
    "shared_prefix": {"prefix_tokens": 64, "suffix_tokens": 16, "requests_per_prefix": 4, "output_tokens": 3},
    "chunked_decode": {"context_length": 300, "num_decoders": 4, "chunk_size": 64},
    "soak": {"requests_per_sample": 32, "num_chats": 4, "num_turns": 2, "output_tokens": 3},
}


def measure(name, **params):
    suite = SUITES[name]
    params = {"model": "builtin:tiny"} | {param.name: param.default for param in suite.params} | SMALL[name] | params
    return execute(ProfileCell(suite, params), Bench(3))


def test_inference_counts_its_work_exactly_and_its_phases_add_up():
    readings = measure("inference", batch_size=1)

    # Two chunks and four decode steps, on 2 layers of 4 query heads.
    assert readings["steps"].samples == [6] * 3
    assert readings["computed_tokens"].samples == [104] * 3
    assert readings["attention_pairs"].samples == [4 * (104 * 105 // 2 + sum(range(100, 105)))] * 3
    for reading in (readings["time_to_first_token"], readings["time_per_output_token"]):
        assert set(reading.phases) == {"index", "attention", "kv_write", "linear", "sampling", "scheduling", "other"}
        assert list(map(sum, zip(*reading.phases.values(), strict=True))) == pytest.approx(reading.samples, rel=0.05)


def test_a_profile_can_vary_every_engine_argument_that_could_move_a_figure():
    arguments = engine_arguments(dict.fromkeys(param.name for param in ENGINE_PARAMS))

    others = {"model", "seed", "generation_config", "time_phases", "verbose"}
    assert inspect.signature(LLM).parameters.keys() - arguments.keys() == others
    assert arguments["sparse_config"].keys() == {*sparsity._LEAST, *sparsity._LEAST_OF_HEADS, *sparsity._FRACTIONS}


@pytest.mark.parametrize("attn_type", ["sparse", "adaptive"])
def test_a_small_tile_passes_the_output_check(attn_type):
    settings = {"attn_type": attn_type, "sparse_config.tile": 64}
    readings = measure("inference", batch_size=1, context_length=1500, **settings)

    assert readings["output_error"].samples[0] < 1e-3


def test_a_cells_engine_arguments_reach_the_engine():
    def first(name, **params):
        return measure("inference", batch_size=1, **params)[name].samples[0]

    # 105 tokens fill 7 blocks of 16, or 2 of 64.
    assert first("kv_bytes", block_size=64) / first("kv_bytes", kv_cache_memory_bytes=2**22) == 128 / 112
    assert first("kv_bytes", dtype="bfloat16") / first("kv_bytes", dtype="float32", kv_cache_cpu=True) == 0.5
    sparse = {"context_length": 400, "attn_type": "sparse", "sparse_config.tile": 16, "sparse_config.window": 16}
    assert first("attention_pairs", **sparse, **{"sparse_config.mass": 0.5}) < 0.9 * first("attention_pairs", **sparse)


def test_a_commit_that_lacks_an_attention_type_or_a_sparse_key_is_skipped(monkeypatch):
    monkeypatch.delitem(sparsity._LEAST, "spans")

    for params in ({"attn_type": "later"}, {"attn_type": "sparse", "sparse_config.spans": 4}):
        with pytest.raises(Unsupported):
            measure("inference", **params)


def test_only_a_model_with_experts_has_their_phase_and_counters():
    readings = measure("inference", batch_size=1, model="builtin:experts")

    # A token takes 4 experts in the first layer, and in the last only if its logits are wanted.
    assert readings["steps"].counters["expert_tokens"] == [4 * (104 + 5)] * 3
    assert all(4 * 2 * 5 < reads <= 2 * 32 + 4 * 9 for reads in readings["steps"].counters["expert_reads"])
    assert min(readings["time_per_output_token"].phases["experts"]) > 0
    assert not measure("inference")["steps"].counters


def test_sparse_fp8_chunks_and_a_batch_work_together_and_save_pairs_and_bytes():
    shape = {"context_length": 2048, "batch_size": 2, "chunk_size": 200}
    dense, lean = measure("inference", **shape), measure("inference", **shape, attn_type="sparse", kv_cache_dtype="fp8")

    assert lean["attention_pairs"].samples[0] < 0.8 * dense["attention_pairs"].samples[0]
    assert lean["kv_bytes"].samples[0] < 0.55 * dense["kv_bytes"].samples[0]


def test_a_load_larger_than_the_pool_completes_by_preempting():
    squeezed, roomy = measure("load"), measure("load", pool_percent=100)

    assert min(squeezed["preemptions"].samples) > 0
    assert (roomy["preemptions"].samples, roomy["computed_tokens"].samples) == ([0] * 3, [8 * (30 + 19)] * 3)


def test_the_hit_rate_is_the_shared_share_of_all_prompt_tokens():
    assert measure("shared_prefix")["hit_rate"].samples == [3 * 64 / (4 * 80)] * 3


def test_decoders_advance_in_every_step_of_a_chunked_prompt():
    readings = measure("chunked_decode")

    assert readings["steps"].samples == [300 // (64 - 4)] * 3
    names = ("decode_latency_p50", "decode_latency_p99", "time_to_first_token")
    p50, p99, whole = (readings[name].samples[0] for name in names)
    assert 0 < p50 <= p99 < whole


def test_the_soak_measures_a_planted_leak(monkeypatch):
    leak, add_request = [], LLM.add_request

    def leaking(*args):
        # Mapped, since the heap may have room to spare from earlier tests.
        leak.append(mmap.mmap(-1, 2_000_000))
        leak[-1].write(b"x" * 2_000_000)
        add_request(*args)

    monkeypatch.setattr(LLM, "add_request", leaking)

    assert measure("soak")["memory_growth_per_1000_requests"].samples[0] == pytest.approx(2e9, rel=0.5)


@pytest.mark.parametrize("name", SMALL)
def test_a_truncated_request_fails_its_cell(name, monkeypatch):
    add_request = LLM.add_request

    def truncate(llm, request_id, prompt, params):
        add_request(llm, request_id, prompt, replace(params, max_tokens=min(params.max_tokens, 2)))

    monkeypatch.setattr(LLM, "add_request", truncate)

    with pytest.raises(WrongOutput):
        measure(name)


@pytest.mark.parametrize("name", SMALL)
def test_a_lost_request_fails_its_cell(name, monkeypatch):
    add_request, numbers = LLM.add_request, itertools.count()
    monkeypatch.setattr(LLM, "add_request", lambda *args: None if next(numbers) == 1 else add_request(*args))

    with pytest.raises(WrongOutput):
        measure(name)


def test_a_sample_that_hits_the_prefix_cache_fails_its_cell(monkeypatch):
    monkeypatch.setattr(LLM, "reset_prefix_cache", lambda llm: None)

    with pytest.raises(WrongOutput, match="came from the prefix cache"):
        measure("inference")


def test_asvs_discovery_imports_neither_torch_nor_the_engine():
    modules = [f"longwatch.benchmarks.{module.name}" for module in pkgutil.iter_modules(benchmarks.__path__)]
    code = f"import sys, {', '.join(modules)}; print({{'torch', 'longwatch.engine'}} & set(sys.modules))"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
    assert "longwatch.benchmarks.discovery" in modules


def test_the_suites_and_the_needle_test_offer_every_attention_type_of_the_engine():
    from longwatch.benchmarks import engine_params
    from longwatch.engine.patterns.sparsity import ATTN_TYPES

    assert engine_params.ATTN_TYPES == ATTN_TYPES


def test_on_a_gpu_the_timed_samples_follow_a_whole_one_and_phases_come_from_another_engine(monkeypatch):
    def new_engine(model, **options):
        return SimpleNamespace(config=SimpleNamespace(device="cuda"), options=options)

    monkeypatch.setattr("longwatch.benchmarks.workloads.rig.new_engine", new_engine)
    own, taken = Rig({"model": "builtin:tiny"}, 10, 1), []
    samples = iter([(99, 0), (2, 0), (4, 0), (6, 0), (40, 10)])

    def take():
        taken.append(own.llm.options.get("time_phases", False))
        return dict(zip(("time", "time.attention"), next(samples), strict=True))

    (reading,) = own.sampled(Bench(3), take).values()
    assert taken == [False] * 4 + [True]
    assert reading.samples == [2, 4, 6] and reading.phases == {"attention": [0.5, 1, 1.5]}


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
def test_a_gpus_steps_are_counted_at_llamas_shape_without_one():
    def counts(**params):
        params = {"context_length": 2000, "batch_size": 1, "attn_type": "dense", "kv_cache_dtype": "fp8"} | params
        return {
            name: one.samples[0] for name, one in execute(ProfileCell(SUITES["gpu_step"], params), Bench(3)).items()
        }

    graphs, eager = counts(), counts(enforce_eager=True, attn_type="minference")
    assert eager["decode_launches"] > 32 * 11 > 40 > graphs["decode_launches"]  # a layer makes 11
    assert 0 < eager["prefill_launches"] - graphs["prefill_launches"] <= 32 * 13  # choosing, and sparse attention
    assert graphs["prefill_syncs"] == graphs["decode_syncs"] == eager["decode_syncs"] == 1
    assert graphs["prefill_uploaded_bytes"] > 3 * 8 * 2000 and graphs["decode_uploaded_bytes"] < 200
