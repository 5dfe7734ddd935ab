"""The Python names of the release: the documented ones, and those that benchmarks import from any commit."""

import ast
import dataclasses
import os
from functools import reduce
from importlib import import_module
from operator import attrgetter

import pytest
from released_surface import describe, released

from longwatch import LLM, SamplingParams
from longwatch.benchmarks.suite import Bench, Reading, Unsupported, WrongOutput
from longwatch.benchmarks.workloads.rig import Rig
from longwatch.engine.errors import EngineDeadError, EngineError
from longwatch.kernels import fp8, ops
from longwatch.results import detect, detect_changes

NAMES = released("python.toml")


def parameters(signature):
    """Those that may be given by position, those that may not, and the catch-alls. Each is (name, default or None)."""
    arguments = ast.parse(f"def _{signature}: ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def pairs(names, values):
        return [(name.arg, value and ast.unparse(value)) for name, value in zip(names, values, strict=True)]

    catch_alls = {kind for kind in ("vararg", "kwarg") if getattr(arguments, kind)}
    return pairs(positional, defaults), pairs(arguments.kwonlyargs, arguments.kw_defaults), catch_alls


def still_holds(old, new):
    """A signature may only have gained parameters that have a default and displace none."""
    if not (old.startswith("(") and new.startswith("(")):
        return old in ("", new)
    (old_positional, old_named, old_catch_alls), (positional, named, catch_alls) = parameters(old), parameters(new)
    rest = positional[len(old_positional) :] + named
    return (
        positional[: len(old_positional)] == old_positional
        and [one for one in rest if one in old_named or one[1] is None] == old_named
        and old_catch_alls <= catch_alls
    )


@pytest.mark.parametrize("module", NAMES)
def test_every_name_keeps_its_signature_or_value(module):
    today = {name: describe(reduce(getattr, name.split("."), import_module(module))) for name in NAMES[module]}
    assert {name: (old, today[name]) for name, old in NAMES[module].items() if not still_holds(old, today[name])} == {}


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ("(a, b=1, e=0, *, c=2, f=0, d=3)", True),
        ("(a, e=0, b=1, *, c=2, d=3)", False),
        ("(a, *, b=1, c=2, d=3)", False),
        ("(a, b=2, *, c=2, d=3)", False),
        ("(a, b=1, *, d=3, c=2)", False),
        ("(a, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d=3, e)", False),
    ],
)
def test_only_an_optional_parameter_counts_as_an_addition(new, holds):
    assert still_holds("(a, b=1, *, c=2, d=3)", new) == holds


def test_errors_keep_their_bases_and_tables_their_entries():
    assert issubclass(EngineError, ValueError) and issubclass(EngineDeadError, RuntimeError)
    assert issubclass(Unsupported, Exception) and issubclass(WrongOutput, Exception)
    assert {"cpu", "triton", "reference"} <= set(ops.BACKENDS)
    assert {fp8.E4M3, fp8.E5M2} <= set(fp8.FORMATS.values())


def test_outputs_and_stats_keep_their_fields():
    llm = LLM("builtin:tiny", device="cpu", num_kv_blocks=8)
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=1, prompt_logprobs=1)
    (output,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, params)
    answer, stats = output.outputs[0], llm.stats()
    entry = answer.logprobs[0][answer.token_ids[0]]

    for record, names in [
        (output, "request_id prompt prompt_token_ids prompt_logprobs outputs finished num_cached_tokens metrics"),
        (output.metrics, "queue_s first_token_s total_s"),
        (answer, "text token_ids logprobs finish_reason stop_reason error index"),
        (entry, "logprob rank decoded_token"),
        (stats, "num_blocks num_free_blocks num_host_blocks num_free_host_blocks peak_used_blocks block_bytes"),
        (stats, "kv_cache_bytes num_running num_waiting num_preemptions num_steps num_computed_tokens"),
        (stats, "num_cached_tokens attention_pairs causal_pairs phase_s attention_density"),
        # Benchmarks read these from the engine of any commit.
        (llm.config, "device backend dtype kv_dtype block_size sparsity"),
        (llm.config.model, "vocab_size num_heads num_kv_heads head_dim"),
    ]:
        attrgetter(*names.split())(record)
    assert (output.prompt_token_ids, output.finished, output.prompt_logprobs[0]) == ([1, 2, 3], True, None)
    assert (len(answer.token_ids), answer.finish_reason, type(entry.logprob)) == (2, "length", float)
    assert (stats.num_blocks, stats.num_free_blocks, stats.attention_density) == (8, 8, 1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.num_blocks = 0


def test_an_unknown_argument_is_a_type_error():
    with pytest.raises(TypeError):
        LLM("builtin:tiny", no_such_argument=1)
    with pytest.raises(TypeError):
        SamplingParams(no_such_argument=1)


def test_the_manuals_example_of_change_detection_holds():
    values = [10.1, 9.9, 10.0, None, 10.0, 12.1, 11.9, 12.0, 12.0]
    (change,) = detect_changes(values)
    assert (change.index, change.last_before, change.ratio, change.end) == (5, 4, pytest.approx(1.2), None)
    history = detect.analyse_history(values)
    assert list(history.changes) == [change]
    assert [level.value for level in history.levels] == pytest.approx([10, 12])


def test_the_manuals_example_of_a_workload_runs():
    params = {"model": "builtin:tiny", "context_length": 64, "attn_type": "dense"}
    rig = Rig(params, max_length=params["context_length"] + 1, pool_sequences=1, device="cpu")
    (prompt,) = rig.prompts(1, params["context_length"])
    rig.finish([rig.submit(prompt[: rig.warm_up_tokens], 1)], 1)
    seconds = []
    for _ in Bench(3).samples():
        rig.llm.reset_prefix_cache()
        started_s = rig.clock_s()
        rig.finish([rig.submit(prompt, 1)], 1)
        seconds.append(rig.clock_s() - started_s)
    readings = {"time_to_first_token": Reading(seconds)} | rig.closing_readings(len(prompt))
    counts = {name: len(reading.samples) for name, reading in readings.items()}
    assert counts.items() >= {"time_to_first_token": 3, "peak_memory": 1, "output_error": 1}.items()


def test_the_spill_folder_comes_from_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGWATCH_SPILL_DIR", os.fspath(tmp_path / "absent-folder"))
    with pytest.raises(EngineError, match="absent-folder"):
        LLM("builtin:tiny", device="cpu", kv_cache_cpu=True, num_kv_blocks=8, num_host_blocks=8)
