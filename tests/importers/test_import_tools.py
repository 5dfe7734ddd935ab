import csv
import json
import re
import statistics

import pytest
from import_helpers import SAMPLES, A, B, longwatch_in_an_empty_folder, pick  # noqa: F401

LLAMA_TESTS = ["pp32", "tg8", "pp16+tg4"]


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def test_llama_bench_gives_tokens_a_second_with_samples(lw):
    rows, records = lw.load(SAMPLES / "llama-bench.json"), sample("llama-bench.json")
    assert [(row["benchmark"], row["params"]["n_depth"]) for row in rows] == [
        (name, depth) for depth in (0, 64) for name in LLAMA_TESTS
    ]
    assert pick(rows, "value", "samples") == pick(records, "avg_ts", "samples_ts")
    assert set(pick(rows, "commit", "unit", "higher_is_better")) == {("3c585b3", "tokens/s", True)}


def test_llama_bench_names_the_same_series_in_all_three_forms(lw):
    rows = lw.load(*(SAMPLES / f"llama-bench.{form}" for form in ("json", "jsonl", "csv")))
    assert len(rows) == 18
    assert len({json.dumps(one) for one in pick(rows, "benchmark", "params", "fingerprint", "environment")}) == 6
    written = csv.DictReader((SAMPLES / "llama-bench.csv").read_text().splitlines())
    assert [row["value"] for row in rows if not row["samples"]] == [float(row["avg_ts"]) for row in written]


def test_llama_bench_keeps_its_series_through_a_spreadsheet(lw):
    text = (SAMPLES / "llama-bench.csv").read_text()
    rows = lw.load(lw.write("plain.csv", text))
    saved = text.replace('"2048"', '"2.048"').replace('"0.00"', "0").replace("7270.414225", "7.270,414225")
    saved = re.sub(r"(\d)\.(\d{6})", r"\1,\2", saved)
    assert saved.count(",") > text.count(",")
    assert lw.load(lw.write("saved.csv", saved)) == rows


def test_fewer_tokens_a_second_are_a_regression(lw):
    def at(commit, speed):
        return [sample("llama-bench.json")[0] | {"build_commit": commit, "avg_ts": speed, "samples_ts": [speed] * 3}]

    # As `llama-bench -o json >> file` leaves it.
    lw.load(lw.write("both.json", json.dumps(at(A, 100), indent=1) + "\n" + json.dumps(at(B, 50), indent=1)))
    assert lw.verdicts(A, B) == {"pp32": "regressed"}


def test_a_setting_splits_llama_series_only_away_from_its_default(lw):
    record = sample("llama-bench.json")[0]
    older = {name: value for name, value in record.items() if name != "no_host"}
    first, second, third = lw.load(lw.write("l.json", [record, older, record | {"no_host": True}]))
    assert first["params"] == second["params"]
    assert third["params"] == first["params"] | {"no_host": 1}


def test_a_wrong_item_of_a_list_is_named_with_its_line(lw):
    good = json.dumps(sample("llama-bench.json")[0])
    assert lw.run("import", lw.write("l.json", f'[\n{good},\n{good},\n{{"n_prompt": 1, "build_commit": "x"}}\n]')) == 2
    assert lw.err.startswith("l.json:4: `n_gen` must be a number")


def test_pytest_benchmark_gives_median_seconds(lw):
    rows, written = lw.load(SAMPLES / "pytest-benchmark.json"), sample("pytest-benchmark.json")
    assert pick(rows, "benchmark", "params") == [
        ("test_sums.py::test_sum[100]", {"size": 100}),
        ("test_sums.py::test_sum[1000]", {"size": 1000}),
        ("test_sums.py::test_sort", {}),
    ]
    assert pick(rows, "value", "samples") == pick([one["stats"] for one in written["benchmarks"]], "median", "data")
    assert set(pick(rows, "commit", "unit", "higher_is_better")) == {(written["commit_info"]["id"], "seconds", False)}


@pytest.mark.parametrize("label", ["unknown", "unversioned"])
def test_pytest_benchmark_outside_a_repository_needs_a_commit(lw, label):
    written = sample("pytest-benchmark.json")
    written["commit_info"] = {"id": label, "time": None}
    written["benchmarks"][0]["stats"].pop("data")
    written["benchmarks"][0]["params"]["function"] = "UNSERIALIZABLE[<function f at 0x7f00>]"
    written["benchmarks"][0]["params"]["size"] = float("inf")
    assert lw.run("import", lw.write("p.json", written)) == 2
    assert "pass --commit" in lw.err
    assert pick(lw.load("p.json", "--commit", "v1")[:1], "commit", "samples", "params") == [
        ("v1", [], {"size": "Infinity"})
    ]


def test_google_benchmark_keeps_repetitions_and_drops_aggregates(lw):
    rows = {row["benchmark"]: row for row in lw.load(SAMPLES / "google-benchmark.json", "--commit", A)}
    written = {row["name"]: row for row in sample("google-benchmark.json")["benchmarks"]}
    rates = {"summing/8.items_per_second", "summing/64.items_per_second"}
    assert set(rows) == {"summing/8", "summing/64", "counted", "broken", *rates}
    assert rows["summing/8"]["value"] == pytest.approx(written["summing/8_median"]["real_time"] * 1e-6)
    assert rows["counted"]["value"] == pytest.approx(written["counted_median"]["real_time"] * 1e-9)
    assert len(rows["counted"]["samples"]) == 2
    assert {name for name, row in rows.items() if row["higher_is_better"]} == rates
    assert (rows["broken"]["status"], rows["broken"]["reason"]) == ("failed", "no input file")


def test_google_benchmark_with_only_aggregates_gives_the_median(lw):
    written = sample("google-benchmark.json")
    written["benchmarks"] = [row for row in written["benchmarks"] if row["name"].startswith("counted_")]
    written["context"]["commit"] = A
    assert pick(lw.load(lw.write("g.json", written)), "commit", "benchmark", "value") == [
        (A, "counted", pytest.approx(written["benchmarks"][1]["real_time"] * 1e-9))
    ]


# vLLM was not run for these: they follow the shape that its benchmark scripts write.
SERVE = {
    **{"date": "20260131-235959", "backend": "vllm", "label": None, "model_id": "m", "num_prompts": 3},
    **{"request_rate": "inf", "max_concurrency": None, "completed": 3, "failed": 0, "request_goodput": None},
    **{"request_throughput": 1.5, "output_throughput": 96.0, "ttfts": [0.1, 0.2, 0.6]},
    **{"mean_ttft_ms": 300.0, "median_ttft_ms": 200.0, "std_ttft_ms": 216.0, "p99_tpot_ms": 12.5},
}


def test_vllm_serve_turns_milliseconds_into_seconds(lw):
    rows = lw.load(lw.write("serve.json", SERVE), "--commit", A)
    assert pick(rows, "name", "value", "unit", "higher_is_better") == [
        ("failed_requests", 0, "count", False),
        ("request_throughput", 1.5, "requests/s", True),
        ("output_throughput", 96, "tokens/s", True),
        ("mean_ttft", 0.3, "seconds", False),
        ("median_ttft", 0.2, "seconds", False),
        ("p99_tpot", 0.0125, "seconds", False),
    ]
    assert statistics.median(rows[4]["samples"]) == rows[4]["value"]
    assert rows[0]["params"] == {"model": "m", "backend": "vllm", "num_prompts": 3, "request_rate": "inf"}


def test_vllm_serve_that_loses_requests_fails_however_fast_the_rest_were(lw):
    lossy = SERVE | {"commit_id": B, "completed": 1, "failed": 2, "mean_ttft_ms": 100.0, "request_rate": float("inf")}
    lw.load(lw.write("serve.json", json.dumps(SERVE | {"commit_id": A}) + "\n" + json.dumps(lossy)))
    assert lw.verdicts(A, B)["vllm.serve.failed_requests"] == "failed"
    assert lw.run("compare", A, B) == 1
    assert "2 of 3 requests failed" in lw.out


def test_vllm_latency_and_throughput_take_their_shape_from_the_user(lw):
    latency = {"avg_latency": 2.0, "latencies": [1.0, 3.0], "percentiles": {"10": 1.2, "99": 2.98}}
    throughput = {"elapsed_time": 4.0, "num_requests": 8, "requests_per_second": 2.0, "tokens_per_second": 512.0}
    files = lw.write("latency.json", latency), lw.write("throughput.json", throughput)
    rows = lw.load(*files, "--commit", A, "--param", "context_length=8000", "--machine", "gpu-1")
    assert pick(rows, "benchmark", "value", "higher_is_better") == [
        ("vllm.latency.avg_latency", 2, False),
        ("vllm.latency.p99_latency", 2.98, False),
        ("vllm.throughput.elapsed_time", 4, False),
        ("vllm.throughput.requests_per_second", 2, True),
        ("vllm.throughput.tokens_per_second", 512, True),
    ]
    assert pick(rows[:1], "params", "machine", "samples") == [({"context_length": 8000}, "gpu-1", [1, 3])]


def test_vllm_metadata_and_a_sweeps_settings_tell_series_apart_but_labels_of_the_run_do_not(lw):
    labels = {"version": "0.9.1", "run_id": "77", "tokenizer_id": "m", "total_input_tokens": 96, "new_figure": 0.25}
    swept = {"run_number": 2, "max_num_seqs": 8, "gpu_memory_utilization": 0.9}
    records = [SERVE, SERVE | labels, SERVE | {"tp": "2", "kv": "fp8"}, SERVE | swept]
    rows = lw.load(lw.write("serve.json", records), "--commit", A)
    plain, *others = (row["params"] for row in rows if row["name"] == "mean_ttft")
    assert others == [plain, plain | {"tp": 2, "kv": "fp8"}, plain | {"max_num_seqs": 8, "gpu_memory_utilization": 0.9}]
    assert "tells series apart: tp, kv, max_num_seqs" in lw.err


def test_vllm_goodput_is_read_under_both_its_names_and_may_be_zero(lw):
    lw.load(lw.write("old.json", SERVE | {"request_goodput:": 1.25}), "--commit", A)
    rows = lw.load(lw.write("new.json", SERVE | {"request_goodput": 0.0}), "--commit", B)
    assert pick([row for row in rows if row["name"] == "request_goodput"], "value", "status") == [
        (1.25, "ok"),
        (0, "ok"),
    ]
    assert lw.verdicts(A, B)["vllm.serve.request_goodput"] == "regressed"


def test_every_llama_setting_tells_series_apart_also_one_that_we_have_not_heard_of(lw):
    record = sample("llama-bench.json")[0]
    defaults = {"load_mode": "auto", "lazy_mode": "auto", "repack": True, "build_date": "today", "avg_watts": 9.5}
    changes = [{"load_mode": "dio"}, {"lazy_mode": "on"}, {"flash_attn": -1}, {"n_warp": -1}, {"n_warp": 0}]
    plain, newer, *others = lw.load(lw.write("l.json", [record | one for one in ({}, defaults, *changes)]))
    assert newer["params"] == plain["params"]
    assert [row["params"] for row in others] == [plain["params"] | one for one in changes]
    assert "tell series apart: n_warp" in lw.err


def test_a_column_amid_llamas_own_is_a_setting_and_one_at_the_end_is_a_remark(lw):
    header, row = (SAMPLES / "llama-bench.csv").read_text().splitlines()[:2]
    text = f"{header.replace('no_host', 'n_warp')},Remarks\n{row},checked"
    plain, changed = lw.load(lw.write("plain.csv", f"{header}\n{row}"), lw.write("changed.csv", text))
    assert changed["params"] == plain["params"] | {"n_warp": 0} and "ignored Remarks" in lw.err
