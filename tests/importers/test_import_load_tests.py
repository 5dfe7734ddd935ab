"""Other load tools and lm-eval. Where a sample is real, the expected values are those that the tool printed."""

import json
import shutil

import pytest
from import_helpers import SAMPLES, A, B, longwatch_in_an_empty_folder, pick, sglang, trtllm  # noqa: F401

from longwatch.results.store import Store
from longwatch.results.sweeps.load import find_workloads


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def values(rows, **params):
    """By name, with times in milliseconds."""
    chosen = [row for row in rows if params.items() <= row["params"].items()]
    return {row["name"]: row["value"] and row["value"] * (1000 if row["unit"] == "seconds" else 1) for row in chosen}


def assert_printed(found, digits, **printed):
    assert {name: round(found[name], digits) for name in printed} == printed


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_guidellm_gives_a_curve_over_its_rates(lw):
    rows = lw.load(SAMPLES / "guidellm.json")
    found = values(rows, request_rate=2)
    assert_printed(
        found, 1, time_to_first_token_mean=142.8, time_to_first_token_p50=136.1, time_to_first_token_p95=162.7
    )
    assert_printed(found, 1, request_throughput=2.2, output_throughput=17.6, total_token_throughput=154.0, errors=0)
    # It printed this as ITL. Its TPOT, 34.2, includes the first token.
    assert_printed(found, 1, time_per_output_token_p95=16.9)
    assert 200 < found["end_to_end_time_p50"] < 250
    shape = {"model": "smol", "api": "chat", "context_length": 32, "output_tokens": 8}
    assert rows[0]["params"] == {"tool": "guidellm", **shape, "request_rate": 1, "arrivals": "constant"}
    assert (rows[0]["commit"], rows[0]["benchmark"]) == ("v1", "endpoint.time_to_first_token_mean")
    (workload,) = find_workloads(Store.open(None, None), ()).values()
    assert {one.params["request_rate"] for one in workload} == {1, 2}


def test_earlier_versions_of_guidellm_are_read(lw):
    rows = lw.load(SAMPLES / "guidellm-0.3.json", SAMPLES / "guidellm-0.5.json", "--commit", A)
    assert set(pick([row["params"] for row in rows], "model", "context_length", "output_tokens")) == {("smol", 32, 6)}
    synchronous = values(rows, concurrency=1)
    assert_printed(
        synchronous, 1, time_to_first_token_p50=103.6, time_per_output_token_p99=15.1, output_throughput=29.7
    )
    assert_printed(values(rows, request_rate="inf"), 2, request_throughput=6.76)
    assert_printed(values(rows, request_rate=2), 1, time_to_first_token_p95=308.8, total_token_throughput=758.3)


def test_guidellm_fails_for_errors_but_not_for_requests_that_outlast_the_run(lw):
    report = sample("guidellm.json")
    first, second = (one["metrics"] for one in report["benchmarks"])
    first["request_totals"]["incomplete"], second["request_totals"]["errored"] = 3, 2
    report["benchmarks"][0]["config"]["slo"] = {"e2el_ms": 5000.0, "tpot_ms": None, "ttft_ms": 1.0}
    first |= {"request_goodput": {"total": {"mean": 0.0}}, "slo_attainment": 0.0}
    rows = lw.load(lw.write("g.json", report))
    assert {row["status"] for row in rows if row["params"]["request_rate"] == 1} == {"ok"}
    assert values(rows, goals="ttft:1,e2el:5000") == {"request_goodput": 0, "goal_attainment": 0}
    assert {name: value for name, value in values(rows, request_rate=2).items() if value is not None} == {"errors": 2}


def test_aiperf_gives_its_figures_under_our_definitions(lw):
    rows = lw.load(SAMPLES / "aiperf.json", "--commit", A)
    found = values(rows, context_length=32, output_tokens=8, request_rate=2, model="smol")
    assert_printed(found, 2, time_to_first_token_p50=129.55, time_to_first_token_p99=139.61, end_to_end_time_p90=241.03)
    assert_printed(found, 2, time_per_output_token_p99=15.40, output_throughput=26.31, request_goodput=3.29)
    assert found["inter_token_time_p99"] == pytest.approx(sample("aiperf.json")["inter_chunk_latency"]["p99"])
    assert values(rows, goals="ttft:500").keys() == {"request_goodput", "goal_attainment"}


def test_aiperfs_series_go_on_across_its_change_of_format(lw):
    rows = lw.load(SAMPLES / "aiperf-0.5.json", "--commit", A)
    assert_printed(values(rows), 2, time_to_first_token_p99=244.61, request_goodput=2.28)
    lw.load(SAMPLES / "aiperf.json", "--commit", B)
    assert not {"added", "removed", "incomparable"} & {*lw.verdicts(A, B).values()}


def test_aiperfs_warm_up_does_not_clear_the_failure_of_its_run(lw):
    report = sample("aiperf-errors.json")
    warm_up = report | {"error_summary": [], "error_request_count": None, "benchmark_id": "w"}
    for folder, content in ((".", report), ("phases/profiling", report), ("phases/warmup", warm_up)):
        lw.write(f"run/{folder}/profile_export_aiperf.json", content)
    lw.write("run/inputs.json", "never opened")
    rows = lw.load("run", "--commit", A)
    assert pick([row for row in rows if row["status"] == "ok"], "name", "value") == [("errors", 4)]
    assert rows[0]["reason"].startswith("4 of 8 requests failed") and "maximum context length" in rows[0]["reason"]
    assert rows[0]["details"]["of_completed"] == pytest.approx(report["time_to_first_token"]["avg"] / 1000)
    assert rows[0]["params"]["concurrency"] == 2 and "context_length" not in rows[0]["params"]


def test_inference_perf_takes_the_workload_from_its_configuration(lw):
    rows = lw.load(SAMPLES / "inference-perf", "--commit", A)
    found = values(rows, model="smol", context_length=32, output_tokens=8, request_rate=2, arrivals="constant")
    assert_printed(found, 1, time_to_first_token_p50=102.6, inter_token_time_p90=31.2, time_per_output_token_mean=21.1)
    assert_printed(found, 1, end_to_end_time_p50=233.6, output_throughput=25.9, total_token_throughput=125.3)
    assert_printed(values(rows, goals="ttft:500"), 1, request_goodput=3.1, goal_attainment=100)


def test_inference_perf_without_its_configuration_still_keeps_lengths_apart(lw):
    short = sample("inference-perf/stage_1_lifecycle_metrics.json")
    long = json.loads(json.dumps(short))
    long["successes"]["prompt_tokens"]["mean"], long["load_summary"]["concurrency"] = 30_011.5, 4
    rows = lw.load(lw.write("short.json", short), lw.write("long.json", long), "--commit", A)
    assert values(rows, context_length_near=32, request_rate=2) == values(
        rows, context_length_near=32768, concurrency=4
    )
    assert values(rows, concurrency=4) and "no config.yaml" in lw.err


def test_a_broken_configuration_of_inference_perf_is_named(lw):
    shutil.copytree(SAMPLES / "inference-perf", "run")
    lw.write("run/config.yaml", "load: [")
    assert lw.run("import", "run", "--commit", A) == 2
    assert "config.yaml cannot be read" in lw.err


def test_sglangs_lengths_are_series_of_their_own(lw):
    for commit, slowdown in ((A, 1), (B, 3)):
        records = lines(sglang(1024), sglang(4096), sglang(32768, slowdown))
        rows = lw.load(lw.write("s.jsonl", records), "--commit", commit)
    assert rows[0]["params"] == {
        **{"tool": "sglang", "backend": "sglang", "dataset": "random", "context_length": 1024, "output_tokens": 64},
        **{"range_ratio": 1, "concurrency": 8},
    }
    assert_printed(values(rows, context_length=4096), 1, time_to_first_token_p50=409.6, end_to_end_time_p99=4096)
    assert lw.run("compare", A, B, "--format", "json") == 1
    moved = [row for row in json.loads(lw.out)["rows"] if row["verdict"] != "unchanged"]
    assert {(row["params"]["context_length"], row["verdict"]) for row in moved} == {(32768, "regressed")}


@pytest.mark.parametrize(
    ("name", "details", "flags", "verdict"),
    [
        ("s.jsonl", {"errors": [""] * 60 + ["Traceback\nConnection reset"] * 40}, [], "failed"),
        ("sglang_0131_100_1024_64.jsonl", {}, [], "failed"),
        ("s.jsonl", {}, ["--param", "num_requests=100"], "failed"),
        ("s.jsonl", {}, [], "incomparable"),
    ],
)
def test_sglang_losing_requests_is_never_an_improvement(lw, name, details, flags, verdict):
    lw.load(lw.write(name, lines(sglang())), "--commit", A, *flags)
    lw.load(lw.write(name, lines(sglang(slowdown=0.5, completed=60, **details))), "--commit", B, *flags)
    verdicts = lw.verdicts(A, B)
    assert (verdicts["endpoint.time_to_first_token_p50"], verdicts["endpoint.completed_requests"]) == (
        verdict,
        "regressed",
    )
    assert "improved" not in verdicts.values() and lw.run("compare", A, B) == 1


def test_an_early_sglang_file_is_read_and_the_options_of_another_data_set_are_no_parameters(lw):
    record = sglang(dataset_name="sharegpt", request_rate=4.0, sharegpt_output_len=None)
    del record["request_throughput"], record["max_concurrency"]
    rows = lw.load(lw.write("s.jsonl", lines(record)), "--commit", A)
    assert rows[0]["params"] == {"tool": "sglang", "backend": "sglang", "dataset": "sharegpt", "request_rate": 4}
    assert_printed(values(rows), 2, request_throughput=9.77, total_token_throughput=10625)


def test_sglangs_server_gives_the_model_and_the_settings_that_were_chosen(lw):
    usual = {"model_path": "org/m", "kv_cache_dtype": "auto", "tp_size": 1, "random_seed": 5, "api_key": "sk-secret"}
    chosen = usual | {"kv_cache_dtype": "fp8_e4m3", "random_seed": 6}
    records = lines(sglang(server_info=usual), sglang(slowdown=2, server_info={"decode": [chosen]}))
    first, *_, last = rows = lw.load(lw.write("s.jsonl", records), "--commit", A)
    assert first["params"]["model"] == "org/m" and last["params"] == first["params"] | {"kv_cache_dtype": "fp8_e4m3"}
    assert "sk-secret" not in json.dumps(rows)


def test_trtllm_bench_keeps_concurrencies_apart_though_it_does_not_record_them(lw):
    files = [lw.write(f"{number}.json", trtllm(mean)) for number, mean in enumerate((7.81, 7.64, 30.2))]
    rows = lw.load(*files, "--commit", A)
    assert len({json.dumps(row["params"]) for row in rows}) == 2 and rows[0]["machine"] == "A card"
    assert values(rows, concurrency_near=32, context_length=2000, output_tokens=32, tp_size=2) == {
        **{"time_to_first_token_mean": 90, "time_to_first_token_p50": 80, "time_per_output_token_p99": 21},
        **{"end_to_end_time_mean": 720, "end_to_end_time_p50": 700, "end_to_end_time_p99": 950},
        "output_throughput": 1510,
    }


def test_lm_eval_gives_each_score_with_its_direction(lw):
    rows = lw.load(SAMPLES / "lm-eval.json", "--commit", A)
    assert {row["benchmark"]: (round(row["value"], 3), row["higher_is_better"]) for row in rows} == {
        "lm_eval.facts.acc": (0.714, True),
        "lm_eval.facts_choice.acc": (0.714, True),
        "lm_eval.facts_choice.acc_norm": (1, True),
        "lm_eval.facts_text.bits_per_byte": (2.229, False),
        "lm_eval.facts_text.word_perplexity": (3105.781, False),
        "lm_eval.facts_written.exact_match": (0.286, True),
    }
    assert rows[0]["params"] == {"model": "smol", "backend": "local-completions"}


def test_lm_evals_arguments_are_parameters_but_for_addresses_and_secrets_and_rulers_lengths_make_a_curve(lw):
    def report(arguments, score):
        scores = {"alias": "niah", "4096,none": 1.0, "4096_stderr,none": "N/A", "8192,none": score, "16384,none": -1}
        return {"results": {"niah": scores}, "versions": {"niah": 1.0}, "config": {"model_args": arguments}}

    typed = "pretrained=org/m,kv_cache_dtype=fp8,enable_prefix_caching=False,base_url=http://one,api_key=sk-secret"
    parsed = {"pretrained": "org/m", "kv_cache_dtype": "fp8", "enable_prefix_caching": False, "token": "sk-secret"}
    lw.load(lw.write("a.json", report(typed, 0.9)), "--commit", A)
    rows = lw.load(lw.write("b.json", report(parsed, 0.0)), "--commit", B)
    shared = {"model": "org/m", "kv_cache_dtype": "fp8", "enable_prefix_caching": False}
    assert [row["params"] for row in rows] == [shared | {"context_length": length} for length in (4096, 8192)] * 2
    assert lw.run("compare", A, B) == 1


@pytest.mark.parametrize(
    "record",
    [
        {"completed": 10, "request_throughput": 2.0, "mean_ttft_ms": 5.0},
        {"avg_latency": 1.5, "url": "/"},
        {"elapsed_time": 3.0, "requests_per_second": 2.0},
        {"request_throughput": {"unit": "requests/sec", "avg": 1.0}, "input_config": {"model": ["m"]}},
        {"benchmarks": [{"name": "x", "metrics": {}}]},
        {"results": {"task": {"acc,none": 1.0}}},
    ],
)
def test_another_tools_file_is_refused_though_it_has_familiar_names(lw, record):
    assert lw.run("import", lw.write("other.json", record), "--commit", A) == 2
    assert "not a format that can be imported" in lw.err and lw.rows() == []


def test_two_tools_in_one_file_are_refused_at_the_second(lw):
    vllm = {"model_id": "m", "completed": 3, "request_throughput": 1.5}
    for records in ((vllm, sglang()), (sglang(), vllm)):
        assert lw.run("import", lw.write("both.jsonl", lines(*records)), "--commit", A) == 2
        assert lw.err.startswith("both.jsonl:2: this is a result of") and lw.rows() == []
