"""Made-up costs and qualities of the `tradeoffs` kind, at two commits."""

from dashboard_history import MARKUP
from stored_results import Results

from longwatch.benchmarks.suites import INFERENCE, QUALITY
from longwatch.results.records import Kind, Metric

DENSE = {"model": "org/demo", "context_length": 8000, "attn_type": "dense", "kv_cache_dtype": "auto"}
SPARSE = {"attn_type": "sparse"}
# Settings, seconds, GiB, KL and perplexity.
ROWS = [
    ({}, 10, 4, None, None),
    ({"block_size": 64}, 9.5, 4, None, None),
    ({"kv_cache_dtype": "fp8"}, 11, 2, 0.007, 1.006),
    (SPARSE | {"sparse_config.mass": 0.98}, 7, 4, 0.005, 1.001),
    (SPARSE, 6, 4, 0.015, 1.002),
    (SPARSE | {"sparse_config.mass": 0.8}, 5, 4, 0.06, 1.03),
    ({"attn_type": "a_shape"}, 5.5, 4, 0.2, 1.2),
    ({"attn_type": "minference", "pattern_path": MARKUP, "pattern": "ab"}, 8, 4, "crashed", "crashed"),
]


def readings(suite, settings, **values):
    params = DENSE | ({"batch_size": 1, "chunk_size": 512, "output_tokens": 8} if suite is INFERENCE else {}) | settings
    return {
        Metric(f"{suite.name}.{one.name}", params, one.unit, Kind(one.kind), False, "1", suite.name, one.name): value
        for one in suite.metrics
        if (value := values.get(one.name)) is not None
    }


def needle_score(settings, value, depths="0,50,100"):
    params = DENSE | {"rounds": 10, "depths": depths, "task": "multikey"} | settings
    return {Metric("needle.score", params, "fraction", Kind.ACCURACY, True, "1", "needle", "score"): value}


def write_tradeoffs(path):
    """At the first commit everything took a quarter longer."""
    stored = Results(path)
    for commit, factor in enumerate((1.25, 1)):
        for settings, seconds, gib, kl, perplexity in ROWS:
            costs = readings(INFERENCE, settings, time_to_first_token=seconds * factor, peak_memory=gib * 2**30)
            stored.run(commit, costs | readings(QUALITY, settings, kl_divergence=kl, perplexity_ratio=perplexity))
    loose = SPARSE | {"sparse_config": '{"mass":0.8}'}
    stored.run(1, needle_score({}, 1) | needle_score(SPARSE, 1) | needle_score(loose, 0.9), environment="other")
    stored.run(1, needle_score({"attn_type": "a_shape"}, 1, depths="100"))
    return path
