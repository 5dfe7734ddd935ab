"""inference-perf's `*_lifecycle_metrics.json`. The model and the data are in the `config.yaml` beside them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from longwatch.results.importers import load_test
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_type, dig, get, get_number, get_objects, get_text
from longwatch.results.importers.load_test import E2E, ITL, OUTPUT, REQUESTS, TOTAL, TPOT, TTFT, LoadTest
from longwatch.results.importers.source import BrokenFile, Source, open_source, plain_or_zipped
from longwatch.results.records import Params

NAME = "inference-perf"
_LATENCIES = {TTFT: TTFT, ITL: "inter_token_latency", TPOT: TPOT, E2E: "request_latency"}
_THROUGHPUTS = {REQUESTS: "requests_per_sec", OUTPUT: "output_tokens_per_sec", TOTAL: "total_tokens_per_sec"}
_LENGTHS = {"context_length": "input_distribution", "output_tokens": "output_distribution"}
_REPORT_NAME = re.compile(r"(?P<prefix>.*?)(?:adapter_(?P<adapter>.+?)_)?(?:summary_|stage_\d+_)?lifecycle_metrics\.")


def recognises(record: Fields) -> bool:
    return all(name in record for name in ("load_summary", "successes", "failures"))


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    named = _REPORT_NAME.match(source.name)
    config_path = source.path.with_name(f"{named['prefix'] if named else ''}config.yaml")
    config = _read_config(config_path, context)
    if not config:
        source.notes.append(
            f"no {config_path.name} of inference-perf is beside it, so the model is unknown and the lengths are "
            "rounded; name them with --param model=NAME, context_length=N and output_tokens=N"
        )
    for record in records:
        successes, load = dig(record, "successes"), dig(record, "load_summary")
        params = {
            **(_configured(config) if config else _measured(successes, context)),
            **_traffic(load, dig(config, "load")),
            "adapter": named and named["adapter"],
        }
        test = _test(successes, dig(record, "failures"), params, dig(config, "report", "goodput", "constraints"))
        yield test.piece(context, [load, test.latencies])


def _test(successes: Fields, failures: Fields, params: Params, goals_s: Fields) -> LoadTest:
    num_completed, num_lost = get(successes, "count", float), get(failures, "count", float)
    goodput, rates = dig(successes, "goodput_metrics"), dig(successes, "throughput")
    num_good = get_number(goodput, "good_requests")
    return LoadTest(
        tool=NAME,
        params=params,
        latencies={name: _summary(dig(successes, "latency", key)) for name, key in _LATENCIES.items()},
        throughputs={name: get_number(rates, key) for name, key in _THROUGHPUTS.items()},
        num_completed=num_completed,
        num_lost=num_lost,
        problem=next(iter(dig(failures, "by_label")), ""),
        goals_ms={str(name).replace("request_latency", "e2el"): 1000 * get(goals_s, name, float) for name in goals_s},
        goodput=get_number(goodput, "request_goodput"),
        attainment=None if num_good is None else num_good / (num_completed + num_lost or 1),
    )


def _summary(fields: Fields) -> dict[str, float | None]:
    return load_test.summary(fields, "s", p50="median" if "median" in fields else "p50")


def _traffic(load: Fields, configured: Fields) -> Params:
    # For a number of clients it writes the number of requests as the rate.
    if concurrency := get_number(load, "concurrency"):
        return load_test.traffic(None, concurrency)
    arrivals = {"arrivals": None if configured.get("type") == "poisson" else get_text(configured, "type", "")}
    if rate := get_number(load, "requested_rate"):
        return {**load_test.traffic(rate, None), **arrivals}
    stages = [one.get("concurrency_level") or one.get("rate") or 0 for one in get_objects(configured, "stages")]
    return {"stages": "+".join(f"{as_type(one, 'stages', float):g}" for one in stages) or "all", **arrivals}


def _configured(config: Fields) -> Params:
    data = dig(config, "data")
    params = {
        "model": get_text(dig(config, "server"), "model_name", ""),
        "api": load_test.api(get_text(dig(config, "api"), "type", "")),
        "dataset": PurePosixPath(get_text(data, "path", "")).name or get_text(data, "type", ""),
    } | load_test.settings(data, without=("type", "path", *_LENGTHS.values()))
    for name, key in _LENGTHS.items():
        lengths = dig(data, key)
        params |= {name: get_number(lengths, "mean"), f"{name}_stdev": get_number(lengths, "std_dev") or None}
    return params


def _measured(successes: Fields, context: Context) -> Params:
    prompts = dig(successes, "prompt_tokens") or dig(successes, "prompt_len")
    return {
        **load_test.measured_size("context_length", get_number(prompts, "mean"), context),
        **load_test.measured_size("output_tokens", get_number(dig(successes, "output_len"), "mean"), context),
    }


def _read_config(path: Path, context: Context) -> Fields:
    """Empty if there is none, or it is another program's."""
    import yaml  # type: ignore[import-untyped]

    if (NAME, path) not in context.memo:
        config = None
        if found := plain_or_zipped(path):
            with open_source(found, context.options.encoding) as source:
                try:
                    config = yaml.safe_load("".join(source.lines))
                except (BrokenFile, yaml.YAMLError, ValueError, RecursionError) as error:
                    cause = " ".join(str(error).split())[:200]
                    raise BrokenFile(f"its settings in {found} cannot be read ({cause}); mend that file") from None
        context.memo[NAME, path] = config if isinstance(config, dict) and {"load", "data"} <= config.keys() else {}
    return context.memo[NAME, path]
