"""The sentences with which a run ends."""

import re

import pytest

from longwatch.benchmarks.profile import BUILT_IN, load_profile
from longwatch.results.records import Cell, Kind, Measurement, Metric, RunStatus
from longwatch.results.reports.highlights import render_highlights
from longwatch.results.reports.runs import cell_names

MIB = 2**20
_UNITS = {"kv_bytes": ("bytes", Kind.COUNTER), "accuracy": ("fraction", Kind.ACCURACY)}


def own(name, length, suite="inference", **params):
    usual = {"model": "org/Small", "context_length": length, "attn_type": "dense", "kv_cache_dtype": "auto"}
    params = {**usual, "batch_size": 1, **params}
    return Metric(f"{suite}.{name}", params, *_UNITS.get(name, ("seconds", Kind.LATENCY)), suite=suite, name=name)


def first_token(length, **params):
    return own("time_to_first_token", length, **params)


def decode(length, **params):
    return own("time_per_output_token", length, **params)


def around(value):
    return (0.99 * value, value, 1.01 * value)


def sentences(stored, num_runs=1, **options):
    store = stored.store
    runs = sorted(store.runs(), key=lambda run: run.id)[-num_runs:]
    return [line.removeprefix("- ") for line in render_highlights(store, runs, **options).splitlines()[1:]]


STORY = {
    first_token(512): around(0.7),
    first_token(512, attn_type="sparse"): around(0.69),
    first_token(8000): around(20),
    first_token(8000, attn_type="sparse"): around(12.5),
    own("kv_bytes", 8000, attn_type="sparse"): 400 * MIB,
    own("kv_bytes", 8000, attn_type="sparse", kv_cache_dtype="fp8"): 100 * MIB,
    decode(8000, attn_type="sparse"): around(0.03),
    decode(8000, attn_type="sparse", kv_cache_dtype="fp8"): around(0.02),
    decode(128): around(0.02),
    decode(128, batch_size=8): around(0.04),
    own("accuracy", 512, "needle_job"): 1.0,
    own("accuracy", 1024, "needle_job"): 2 / 3,
}


def test_each_feature_gets_a_sentence_with_its_figures(stored):
    stored.run(0, STORY)

    assert sentences(stored) == [
        "At 8,000 tokens, sparse attention reached the first token 1.6× as fast as dense (12.5 s against 20 s);"
        " at 512 tokens it was not clearly faster.",
        "At 8,000 tokens (sparse), the fp8 KV cache took 25% of the unquantised one's memory"
        " (100 MiB against 400 MiB), and decoded 1.5× as fast.",
        "At 128 tokens, a batch of 8 decoded 4.0× as many tokens a second as a batch of 1 (200 against 50).",
        "The needle test found 5 of 6 needles in prompts of 512 to 1K tokens, and did worst at 1K tokens (67%).",
    ]


@pytest.mark.parametrize(
    ("sparse", "words"),
    [
        (around(19), "neither clearly sooner nor later"),
        ((12, 13, 21), "neither clearly sooner nor later"),
        ((12.0,), "neither clearly sooner nor later"),
        (around(40), "only 0.50× as fast as dense (40 s against 20 s)."),
    ],
    ids=["small", "overlapping", "one sample", "slower"],
)
def test_no_gain_is_claimed_that_the_samples_do_not_show(stored, sparse, words):
    stored.run(0, {first_token(8000): around(20), first_token(8000, attn_type="sparse"): sparse})

    assert words in sentences(stored)[0]


def test_a_disturbed_time_is_compared_with_nothing(stored):
    busy = Measurement(first_token(8000), samples=around(60), details={"cpu_wait": 0.8})
    stored.run(0, {busy.metric: busy, first_token(8000, attn_type="sparse"): around(13)})

    found = sentences(stored)

    assert found[0].startswith("The machine was busy during 1 of 2 cells") and "60 s" not in " ".join(found)
    assert found[1].startswith("The longest undisturbed time was 13 s")


def test_cells_that_differ_in_more_than_the_feature_are_not_held_against_each_other(stored):
    others = [first_token(2048), first_token(8000, model="org/Large"), first_token(8000, batch_size=4)]
    stored.run(0, dict.fromkeys(others, around(50)) | {first_token(8000, attn_type="sparse"): around(13)})

    assert "attention" not in " ".join(sentences(stored))


def test_a_gain_of_two_features_at_once_is_given_to_both(stored):
    stored.run(
        0, {first_token(2048): around(4), first_token(2048, attn_type="sparse", kv_cache_dtype="fp8"): around(2)}
    )

    assert "sparse attention with an fp8 KV cache reached the first token 2.0× as fast" in sentences(stored)[0]


def test_a_failure_comes_first_and_no_claim_reaches_its_length(stored):
    stored.run(0, STORY | {first_token(8000, attn_type="sparse"): "MemoryError: no room\x1b[2J"})

    failure, sparsity, *rest = sentences(stored)

    assert failure.startswith("1 of 9 cells failed (8,000 tokens · sparse): MemoryError: no room")
    assert "\x1b" not in failure and sparsity.startswith("At 512 tokens") and len(rest) == 2


def test_a_failure_at_an_older_commit_of_the_range_is_said(stored):
    stored.history({first_token(128): ["killed by SIGSEGV", around(1)]})

    assert sentences(stored, 2)[0] == "1 of 2 cells failed (128 tokens at b6589fc6): killed by SIGSEGV."


def test_a_run_that_was_cut_short_says_so_and_its_resumption_tells_the_whole(stored):
    dense, sparse = first_token(8000), first_token(8000, attn_type="sparse")
    planned = tuple(Cell("inference", one.params) for one in (dense, sparse))
    stored.run(0, {dense: around(20)}, planned=planned, status=RunStatus.INCOMPLETE)
    assert sentences(stored)[0] == "The run ended with 1 of 2 cells unmeasured; --resume measures the rest."

    stored.run(0, {sparse: around(10)})

    assert "2.0× as fast as dense" in sentences(stored, with_earlier_runs=True)[0]
    assert "dense" not in " ".join(sentences(stored))


def test_another_projects_benchmarks_get_sentences_too(stored):
    parse = [Metric("suite.time_parse", {"rows": rows}) for rows in (10, 1000)]
    memory = Metric("suite.peakmem_parse", unit="bytes", kind=Kind.MEMORY)
    stored.run(0, {parse[0]: around(0.001), parse[1]: around(0.2), memory: 50 * MIB})

    assert sentences(stored) == [
        "suite.time_parse grew from 1 ms (rows=10) to 200 ms (rows=1,000).",
        "The longest time was 200 ms (suite.time_parse · rows=1,000).",
        "The most memory was 50 MiB (suite.peakmem_parse).",
    ]


@pytest.mark.parametrize("profile", sorted(path.stem for path in BUILT_IN.glob("*.toml")))
def test_every_shipped_profile_gets_three_or_four_sentences_and_rows_that_differ(stored, profile):
    readings = {}
    for cell in load_profile(profile).cells:
        suite = cell.suite.name
        for one in cell.suite.metrics:
            metric = Metric(f"{suite}.{one.name}", cell.params, one.unit, Kind(one.kind), suite=suite, name=one.name)
            readings[metric] = 1.0 if one.unit == "fraction" else around(cell.weight_s)
    stored.run(0, readings)

    found, names = sentences(stored), cell_names(stored.store.series.values())

    assert len(found) in (3, 4) and all(re.fullmatch(r"[A-Z0-9].*\.", one) for one in found)
    assert len(set(names.values())) == len(names) == len(load_profile(profile).cells)
