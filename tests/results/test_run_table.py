import re

from stored_results import metric

from longwatch.results.records import Measurement, Metric
from longwatch.results.reports.runs import render_runs


def lines_of(stored):
    store = stored.store
    return [re.split(r"  +", line.strip()) for line in render_runs(store, store.runs()).splitlines()[3:]]


def test_a_parameter_that_only_some_cells_have_is_said_before_the_figures(stored):
    stored.run(0, {metric("ttft", length=1, quantization="int4"): 1.0, metric("ttft", length=2, ranks=2): 2.0})

    assert lines_of(stored)[1:] == [
        ["Configuration", "TTFT"],
        ["int4 weights · length=1", "1 s"],
        ["length=2 · ranks=2", "2 s"],
    ]


def test_what_all_rows_share_stands_once_and_a_disturbed_time_is_marked(stored):
    def ttft(length, attn_type):
        return metric("ttft", model="org/Small", context_length=length, attn_type=attn_type, batch_size=4)

    busy = Measurement(ttft(512, "dense"), 1.0, details={"cpu_wait": 0.9})
    stored.run(0, {ttft(8000, "dense"): 20.0, ttft(8000, "sparse"): 13.0, busy.metric: busy})

    assert lines_of(stored) == [
        ["Suite · Small · batch 4"],
        ["Configuration", "TTFT"],
        ["512 tokens", "1 s*"],
        ["8,000 tokens", "20 s"],
        ["8,000 tokens · sparse", "13 s"],
        ["* The machine was busy with other work, so this time may be too long."],
    ]


def test_ordinary_benchmarks_share_one_table(stored):
    stored.run(0, {Metric("io.time_read", {"rows": 10}): 0.5, Metric("io.time_write"): "OSError: no room"})

    assert lines_of(stored) == [
        ["Benchmark", "Configuration", "Result"],
        ["io.time_read", "rows=10", "500 ms"],
        ["io.time_write", "failed"],
        ["failed io.time_write: OSError: no room"],
    ]
