"""The JSON Lines of SGLang's `bench_serving`, which later versions call `sglang.benchmark.server_traffic`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from longwatch.results.importers import load_test
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_type, get, get_number, get_text
from longwatch.results.importers.load_test import E2E, ITL, OUTPUT, REQUESTS, STATISTICS, TOTAL, TPOT, TTFT, LoadTest
from longwatch.results.importers.source import Source
from longwatch.results.records import Kind, Measurement, Params

NAME = "sglang"
_LATENCIES = {TTFT: "ttft", ITL: "itl", TPOT: "tpot", E2E: "e2e_latency"}
# Of the server's hundreds of settings, those that a person chooses, with their defaults. It works out most others.
_SERVER_DEFAULTS = {
    **dict.fromkeys(("tp_size", "pp_size", "dp_size", "ep_size"), 1),
    **dict.fromkeys(("dtype", "kv_cache_dtype"), "auto"),
    **dict.fromkeys(("quantization", "speculative_algorithm", "disable_radix_cache", "enable_hierarchical_cache")),
    "disaggregation_mode": "null",
}


def recognises(record: Fields) -> bool:
    return "total_output_tokens_retokenized" in record and "completed" in record


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for record in records:
        completed, duration = get(record, "completed", float), get_number(record, "duration")
        server, num_sent = _server(record), _num_sent(record, source, context)
        inputs, outputs = get_number(record, "total_input_tokens"), get_number(record, "total_output_tokens")
        # Early versions leave these two out.
        rates = {REQUESTS: completed / duration, TOTAL: ((inputs or 0) + (outputs or 0)) / duration} if duration else {}
        written = {REQUESTS: "request_throughput", OUTPUT: "output_throughput", TOTAL: "total_throughput"}
        test = LoadTest(
            tool=NAME,
            params=_params(record, server, context),
            latencies={name: _summary(record, key) for name, key in _LATENCIES.items()},
            throughputs={name: get_number(record, key) or rates.get(name) for name, key in written.items()},
            num_completed=completed,
            num_lost=None if num_sent is None else max(num_sent - completed, 0),
            problem=next((error for error in get(record, "errors", list) if error and isinstance(error, str)), ""),
            goals_ms=get(record, "goodput_slos_ms", dict),
            goodput=get_number(record, "request_goodput"),
            attainment=get_number(record, "slo_attainment"),
            # Where a loss cannot be seen as one, the survivors' figures at least are not held against a whole run's.
            version=f"{max(num_sent or 0, completed):.0f} requests",
        )
        run, measurements = test.piece(context, duration, packages={NAME: get_text(server, "version", "")})
        count = load_test.metric("completed_requests", test.stored_params(context), "count")
        yield run, [*measurements, Measurement(replace(count, kind=Kind.COUNTER, higher_is_better=True), completed)]


def _summary(record: Fields, key: str) -> dict[str, float | None]:
    return load_test.summary(record, "ms", **{one: f"{one.replace('p50', 'median')}_{key}_ms" for one in STATISTICS})


def _server(record: Fields) -> Fields:
    """A router in front of separate prefill and decode servers lists each kind."""
    info = get(record, "server_info", dict)
    return as_type(next(iter(get(info, "decode", list)), info), "decode", dict)


def _num_sent(record: Fields, source: Source, context: Context) -> float | None:
    """The record has it only with --output-details. The file's default name has it too."""
    if details := get(record, "errors", list) or get(record, "output_lens", list):
        return len(details)
    if (given := get_number(dict(context.options.params), "num_requests")) is not None:
        return given
    named = re.match(rf"{re.escape(get_text(record, 'backend', ''))}_[01]\d[0-3]\d_(\d{{1,9}})_", source.name)
    return int(named[1]) if named else None


def _params(record: Fields, server: Fields, context: Context) -> Params:
    rate, limit = record.get("request_rate"), get_number(record, "max_concurrency")
    if rate == "trace":
        traffic: Params = {"request_rate": rate, "max_concurrency": limit}
    else:
        traffic = load_test.traffic(None if rate in ("inf", "Infinity") else get_number(record, "request_rate"), limit)
    chosen = {name: server.get(name) for name, usual in _SERVER_DEFAULTS.items() if server.get(name) != usual}
    return {
        "model": get_text(server, "model_path", ""),
        **load_test.settings({name: record.get(name) for name in ("backend", "tag")}),
        **_dataset(record, context),
        **traffic,
        **load_test.settings(chosen),
    }


def _dataset(record: Fields, context: Context) -> Params:
    """Most versions write the options of `random` whichever data set was used."""
    name = get_text(record, "dataset_name", "")
    if name.startswith("random") or name == "image" or (not name and "random_input_len" in record):
        keys = {"context_length": "random_input_len", "output_tokens": "random_output_len"}
        keys["range_ratio"] = "random_range_ratio"
        return {"dataset": name} | {ours: get_number(record, theirs) for ours, theirs in keys.items()}
    if name != "generated-shared-prefix":
        key = "random_output_len" if name == "mmmu" else "sharegpt_output_len"
        return {"dataset": name, "output_tokens": get_number(record, key)}
    if (prefix := get_number(record, "gsp_system_prompt_len")) is None:
        mean_length = (get_number(record, "total_input_tokens") or 0) / (get(record, "completed", float) or 1)
        return {"dataset": name, **load_test.measured_size("context_length", mean_length, context)}
    shape = {"context_length": prefix + get(record, "gsp_question_len", float), "shared_prefix": prefix}
    options = {key: value for key, value in record.items() if key.startswith("gsp_") and not key.endswith("_len")}
    return {"dataset": name, **shape, "output_tokens": record.get("gsp_output_len"), **load_test.settings(options)}
