"""What TensorRT-LLM's `trtllm-bench throughput` and `latency` write with --report_json."""

from collections.abc import Iterable, Iterator

from longwatch.results.importers import load_test
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, dig, get, get_number, get_text
from longwatch.results.importers.load_test import E2E, OUTPUT, REQUESTS, TOTAL, TPOT, TTFT, LoadTest
from longwatch.results.importers.source import Source
from longwatch.results.records import Params

NAME = "trtllm-bench"
_THROUGHPUTS = {
    REQUESTS: "request_throughput_req_s",
    OUTPUT: "system_output_throughput_tok_s",
    TOTAL: "system_total_throughput_tok_s",
}
_ENGINE_SETTINGS = ("backend", "dtype", "kv_cache_dtype", "quantization")


def recognises(record: Fields) -> bool:
    return all(name in record for name in ("engine", "world_info", "request_info", "performance"))


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for record in records:
        performance, streaming = dig(record, "performance"), dig(record, "streaming_metrics")
        summaries = {
            TTFT: {"average": streaming.get("avg_ttft_ms")} | dig(streaming, "ttft_percentiles"),
            TPOT: {"average": streaming.get("avg_tpot_ms")} | dig(streaming, "tpot_percentiles"),
            E2E: {"average": performance.get("avg_request_latency_ms")}
            | dig(performance, "request_latency_percentiles_ms"),
        }
        test = LoadTest(
            tool=NAME,
            params=_params(record, context),
            latencies={name: load_test.summary(found, "ms", mean="average") for name, found in summaries.items()},
            throughputs={name: get_number(performance, key) for name, key in _THROUGHPUTS.items()},
            num_completed=get(dig(record, "request_info"), "num_requests", float),
        )
        hardware = {"gpu": get_text(dig(record, "machine"), "name", "")}
        packages = {"tensorrt_llm": get_text(dig(record, "engine"), "version", "")}
        yield test.piece(context, performance.get("total_latency_ms"), hardware=hardware, packages=packages)


def _params(record: Fields, context: Context) -> Params:
    engine, requests, dataset = dig(record, "engine"), dig(record, "request_info"), dig(record, "dataset")
    # The data set's lengths come first, since what was generated may change with the code.
    lengths = {
        "context_length": get_number(dataset, "avg_isl") or get_number(requests, "avg_input_length"),
        "output_tokens": get_number(dataset, "avg_osl") or get_number(requests, "avg_output_length"),
    }
    world = {name: one for name, one in dig(record, "world_info").items() if one != 1 or name == "max_batch_size"}
    return {
        "model": get_text(engine, "model", ""),
        **{name: length and round(length, 0) for name, length in lengths.items()},
        "num_requests": get_number(requests, "num_requests"),
        **load_test.measured_size("concurrency", get_number(requests, "avg_num_concurrent_requests"), context),
        **load_test.settings({name: engine.get(name) for name in _ENGINE_SETTINGS}),
        **load_test.settings({"speculation": dig(record, "decoding_stats").get("mode")}),
        **load_test.settings(world, without=("issue_rate", "world_size")),
    }
