"""GuideLLM's `benchmarks.json`. Up to 0.3 a benchmark's settings are in `args`, and later in `config`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from longwatch.results.importers import load_test
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, dig, get, get_date, get_number, get_objects, get_text
from longwatch.results.importers.load_test import E2E, OUTPUT, REQUESTS, TOTAL, TPOT, TTFT, LoadTest
from longwatch.results.importers.source import Source
from longwatch.results.records import Params
from longwatch.results.spelling import param_value

NAME = "guidellm"
# Its time between tokens is each request's average, which we call the time per output token. What it calls so
# includes the wait for the first token.
_LATENCIES = {TTFT: "time_to_first_token_ms", TPOT: "inter_token_latency_ms", E2E: "request_latency"}
_THROUGHPUTS = {REQUESTS: "requests_per_second", OUTPUT: "output_tokens_per_second", TOTAL: "tokens_per_second"}
_OUR_NAMES = {"prompt_tokens": "context_length", "prefix_tokens": "shared_prefix"}


def recognises(record: Fields) -> bool:
    match record.get("benchmarks"):
        case [{"type_": "generative_benchmark"}, *_]:
            return True
    return False


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for report in records:
        commit = get_text(dig(report, "config", "metadata", "labels"), "commit", "")
        packages = {NAME: get_text(dig(report, "metadata"), "guidellm_version", "")}
        for benchmark in get_objects(report, "benchmarks"):
            date = get_date(benchmark, "start_time")
            yield _test(benchmark, _data(report, benchmark)).piece(context, date, date, commit, packages=packages)


def _test(benchmark: Fields, data: Params) -> LoadTest:
    metrics, config = dig(benchmark, "metrics"), dig(benchmark, "config")
    counts = dig(metrics, "request_totals") or dig(benchmark, "request_totals")
    backend, errors = dig(config, "backend"), get_objects(dig(benchmark, "requests"), "errored")
    num_completed, printed = get(counts, "successful", float), "total" if config else "successful"
    latencies = {}
    for name, key in _LATENCIES.items():
        found = dig(metrics, key, "successful")
        unit = "ms" if key.endswith("_ms") else "s"
        latencies[name] = load_test.summary(found | dig(found, "percentiles"), unit, p50="median")
    params = {
        "model": get_text(backend, "model", get_text(dig(benchmark, "worker"), "backend_model", "")),
        "api": load_test.api(get_text(backend, "request_format", "")),
        **data,
        **_traffic(dig(config or dig(benchmark, "args"), "strategy")),
        **load_test.settings({"extra_body": backend.get("extras"), "max_tokens": backend.get("max_tokens")}),
    }
    return LoadTest(
        tool=NAME,
        params=params,
        latencies=latencies,
        throughputs={name: get_number(dig(metrics, key, printed), "mean") for name, key in _THROUGHPUTS.items()},
        num_completed=num_completed,
        # The incomplete ones are no loss: they were still running when the time was up.
        num_lost=get(counts, "errored", float),
        problem=str((dig(errors[0], "info") or errors[0]).get("error") or "") if errors else "",
        goals_ms={name.removesuffix("_ms"): limit for name, limit in dig(config, "slo").items()},
        goodput=get_number(dig(metrics, "request_goodput", "total"), "mean"),
        attainment=get_number(metrics, "slo_attainment"),
    )


def _traffic(strategy: Fields) -> Params:
    kind = get_text(strategy, "type_")
    if kind in ("constant", "poisson"):
        arrivals = None if kind == "poisson" else kind
        return {**load_test.traffic(get(strategy, "rate", float), None), "arrivals": arrivals}
    if kind in ("synchronous", "concurrent"):
        return load_test.traffic(None, get_number(strategy, "streams") or 1)
    if kind == "throughput":
        return {"request_rate": "inf", "max_concurrency": get_number(strategy, "max_concurrency")}
    return {"request_rate": kind, "time_scale": get_number(strategy, "time_scale")}


def _data(report: Fields, benchmark: Fields) -> Params:
    sources = get(dig(report, "config", "spec") or dig(report, "args"), "data", list)
    first, *others = sources or [dig(benchmark, "request_loader").get("data")]
    options = dict(first) if isinstance(first, dict) else _options(str(first or ""))
    if file := options.pop("path", None):
        options["dataset"] = PurePosixPath(str(file)).name
    if options.get("turns") == 1:
        del options["turns"]
    found = load_test.settings(options | {"other_data": others}, without=("kind", "samples"))
    return {_OUR_NAMES.get(name, name): value for name, value in found.items()}


def _options(text: str) -> dict[str, Any]:
    """Earlier versions keep what was typed: `prompt_tokens=256,output_tokens=128`, that as JSON, or a data set."""
    if "prompt_tokens" not in text:
        return {"path": text}
    pairs = re.findall(r"""(\w+)["']?\s*[=:]\s*["']?([^,"'{}\s]+)""", text)
    return {name: param_value(value) for name, value in pairs}
