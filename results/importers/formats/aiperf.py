"""AIPerf's `profile_export_aiperf.json`. Early versions describe the load in `loadgen`, and later ones in `phases`."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from longwatch.results.importers import load_test
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, dig, get, get_date, get_flag, get_number, get_objects, get_text
from longwatch.results.importers.load_test import E2E, ITL, OUTPUT, REQUESTS, TOTAL, TPOT, TTFT, LoadTest
from longwatch.results.importers.source import Source
from longwatch.results.records import Params

NAME = "aiperf"
# Its latency between tokens is each request's average, and that between chunks has every gap.
_LATENCIES = {
    TTFT: "time_to_first_token",
    ITL: "inter_chunk_latency",
    TPOT: "inter_token_latency",
    E2E: "request_latency",
}
_THROUGHPUTS = {REQUESTS: "request_throughput", OUTPUT: "output_token_throughput", TOTAL: "total_token_throughput"}
_GOALS = {"time_to_first_token": "ttft", "inter_token_latency": "tpot", "request_latency": "e2el"}
# They name a data set, or say how much of it is used.
_NO_SHAPE = ("name", "type", "entries", "random_seed", "prompts", "path", "dataset")


def recognises(record: Fields) -> bool:
    """GenAI-Perf's export has the same metrics and `input_config`, but no summary of errors."""
    return "input_config" in record and "error_summary" in record


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for record in records:
        config, folder = dig(record, "input_config"), source.path.absolute().parent
        # Each phase also gets a report of its own, and only its folder tells which phase that is.
        phases = get_objects(config, "phases")
        own = [one for one in phases if (folder.parent.name, folder.name) == ("phases", one.get("name"))]
        counted = [one for one in own or phases if not one.get("exclude_from_results")]
        if own and not counted:
            source.notes.append("left out, as it is a warm-up")
            continue
        test = _test(record, _params(config, counted) if phases else _early_params(config))
        date, packages = get_date(record, "start_time"), {NAME: get_text(record, "aiperf_version", "")}
        yield test.piece(context, [date, record.get("benchmark_id")], date, packages=packages)


def _test(record: Fields, params: Params) -> LoadTest:
    metrics, config = dig(record, "records") or record, dig(record, "input_config")

    def average(name: str) -> float | None:
        return get_number(dig(metrics, name), "avg")

    errors = get_objects(record, "error_summary")
    num_completed = average("request_count") or 0
    num_lost = average("error_request_count") or sum(get(error, "count", float) for error in errors)
    goals, num_good = dig(config, "slos") or dig(config, "input", "goodput"), average("good_request_count")
    return LoadTest(
        tool=NAME,
        params=params,
        latencies={
            name: load_test.summary(found, get_text(found, "unit"), mean="avg")
            for name, key in _LATENCIES.items()
            if (found := dig(metrics, key))
        },
        throughputs={name: average(key) for name, key in _THROUGHPUTS.items()},
        num_completed=num_completed,
        num_lost=num_lost,
        problem=str(dig(errors[0], "error_details").get("message") or "") if errors else "",
        interruption="the run was cancelled" if get_flag(record, "was_cancelled") else "",
        goals_ms={_GOALS.get(name, name): limit for name, limit in goals.items()},
        goodput=average("goodput"),
        attainment=None if num_good is None else num_good / (num_completed + num_lost or 1),
    )


def _params(config: Fields, phases: list[Fields]) -> Params:
    (phase, *later), endpoint = phases or [{}], dig(config, "endpoint")
    dataset, *other_data = get_objects(config, "datasets") or [{}]
    prompts = dig(dataset, "prompts")
    return {
        "model": ",".join(get_text(one, "name") for one in get_objects(dig(config, "models"), "items")),
        "api": load_test.api(get_text(endpoint, "type", "chat")),
        "dataset": PurePosixPath(get_text(dataset, "path", "")).name or get_text(dataset, "dataset", ""),
        **_lengths(prompts, "isl", "osl"),
        **_traffic(phase, "rate", get_text(phase, "type", "")),
        **load_test.settings(dataset, without=_NO_SHAPE),
        **load_test.settings({"extra_body": endpoint.get("extra"), "later_phases": later, "other_data": other_data}),
    }


def _early_params(config: Fields) -> Params:
    """Only what the user chose is written."""
    endpoint, inputs, load = dig(config, "endpoint"), dig(config, "input"), dig(config, "loadgen")
    pattern = get_text(load, "arrival_pattern", get_text(load, "request_rate_mode", ""))
    extra = inputs.get("extra")
    if isinstance(extra, list):
        extra = {str(pair[0]): pair[1] for pair in extra if isinstance(pair, list) and len(pair) == 2}
    return {
        "model": ",".join(map(str, get(endpoint, "model_names", list))),
        "api": load_test.api(get_text(endpoint, "type", "chat")),
        "dataset": PurePosixPath(get_text(inputs, "file", "")).name or get_text(inputs, "public_dataset", ""),
        **_lengths(dig(inputs, "prompt"), "input_tokens", "output_tokens"),
        **_traffic(load, "request_rate", "fixed_schedule" if inputs.get("fixed_schedule") else pattern),
        **load_test.settings({"extra_body": extra, "turns": dig(inputs, "conversation", "turn")}),
    }


def _lengths(prompts: Fields, input_key: str, output_key: str) -> Params:
    params = load_test.settings(prompts, without=(input_key, output_key))
    if "sequence_distribution" not in params:  # It replaces the two, which are written all the same.
        for name, key in (("context_length", input_key), ("output_tokens", output_key)):
            lengths = prompts[key] if isinstance(prompts.get(key), dict) else {"mean": prompts.get(key)}
            params[name] = get_number(lengths, "mean") or get_number(lengths, "value")
            params |= load_test.settings(lengths, without=("mean", "value"), prefix=f"{name}_")
    return params


def _traffic(load: Fields, rate_key: str, pattern: str) -> Params:
    rate, limit = get_number(load, rate_key), get_number(load, "concurrency")
    if pattern == "fixed_schedule":
        return {"request_rate": "trace", "max_concurrency": limit}
    arrivals = pattern if rate and pattern != "poisson" else None
    return {**load_test.traffic(rate, limit if rate else limit or 1), "arrivals": arrivals}
