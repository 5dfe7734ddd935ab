"""The JSON of `vllm bench serve`, `vllm bench latency` and `vllm bench throughput`."""

import re
from collections.abc import Callable, Iterable, Iterator

from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_samples, as_type, get, get_date, get_text
from longwatch.results.importers.meaning import meaning_of
from longwatch.results.importers.source import BrokenFile, Source
from longwatch.results.records import Measurement, Metric, Params, Status
from longwatch.results.spelling import param_value

NAME = "vllm bench"
_SUMMARY = re.compile(r"((?:mean|median|p[\d.]+)_(?:ttft|tpot|itl|e2el))_ms")
_THROUGHPUT_UNITS = {"elapsed_time": "seconds", "requests_per_second": "requests/s", "tokens_per_second": "tokens/s"}
_SERVE_PARAMS = ("backend", "label", "num_prompts", "request_rate", "burstiness", "max_concurrency")
# --metadata and a sweep's settings stand among the results, so they are told by not being one of these.
_OWN_KEY = re.compile(
    r"date|endpoint_type|model_id|tokenizer_id|best_of|use_beam_search|duration|completed|failed|rtfx|"
    r"max_concurrent_requests|max_output_tokens_per_s|total_(input|output)\w*|(spec_decode|diffusion|probe)_\w+|"
    r"(mean|median|std|p[\d.]+)_\w+_ms|\w+_(throughput|goodput):?|\w*(ttfts|_times)"
)
# These label the code or the run, and would give each run a series of its own.
_LABEL = re.compile(
    r"(\w+_)?(commit|sha|date|timestamp|version|branch)(_id|_hash)?|"
    r"(run|job|build|pipeline|repeat|trial)(_id|_number|_url)?",
    re.IGNORECASE,
)


def recognises(record: Fields) -> bool:
    return _reader_for(record) is not None


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    metadata: dict[str, None] = {}
    for record in records:
        reader = _reader_for(record)
        if reader is None:
            raise BrokenFile("this is not a result of `vllm bench`, as the records before it are")
        date = get_date(record, "date")
        # vLLM's own CI adds `commit_id`, as anyone can with --metadata.
        label = context.options.commit or get_text(record, "commit_id", get_text(record, "commit", ""))
        run = context.run(NAME, context.commit(label, date), context.machine(), date, started_at=date)
        yield run, list(reader(record, context))
        metadata |= dict.fromkeys(_metadata(record) if reader is _serve else ())
    if metadata:
        source.notes.append(f"its metadata tells series apart: {', '.join(metadata)}")


def _reader_for(record: Fields) -> Callable[[Fields, Context], Iterator[Measurement]] | None:
    """Other load tools have copied many of these names, so one or two of them prove nothing."""
    if {"completed", "request_throughput", "model_id"} <= record.keys():
        return None if "total_output_tokens_retokenized" in record else _serve
    if "avg_latency" in record and ("latencies" in record or "percentiles" in record):
        return _latency
    return _throughput if _THROUGHPUT_UNITS.keys() <= record.keys() else None


def _metadata(record: Fields) -> Fields:
    """--metadata writes text, and a sweep adds any type after `run_number`. Elsewhere a fraction is a result."""
    found, is_sweep = {}, False
    for key, value in record.items():
        is_sweep = is_sweep or key == "run_number"
        is_setting = value not in (None, "") and (is_sweep or isinstance(value, str | int))
        if is_setting and not (key in _SERVE_PARAMS or _OWN_KEY.fullmatch(key) or _LABEL.fullmatch(key)):
            found[key] = param_value(value) if isinstance(value, str) else value
    return found


def _serve(record: Fields, context: Context) -> Iterator[Measurement]:
    own = {"model": record.get("model_id")} | {name: record.get(name) for name in _SERVE_PARAMS}
    own["request_rate"] = _rate(own["request_rate"])
    params = context.params(_metadata(record) | {name: value for name, value in own.items() if value is not None})

    completed = get(record, "completed", float)
    asked = as_type(record.get("num_prompts", completed), "num_prompts", float)
    lost = as_type(record.get("failed", max(asked - completed, 0)), "failed", float)
    errors = [error for error in get(record, "errors", list) if isinstance(error, str) and error]
    reason = "\n".join([f"{lost:g} of {completed + lost:g} requests failed", *errors[:1]])
    # The summaries cover only the requests that survived, so a loss must show up as a failure beside them.
    requests = _metric("serve", "failed_requests", params, "count")
    yield (
        Measurement(requests, None, (), Status.FAILED, reason) if lost or not completed else Measurement(requests, 0.0)
    )

    for written_key, value in record.items():
        key = written_key.removesuffix(":")  # Some versions write "request_goodput:".
        if value is None:
            continue
        if match := _SUMMARY.fullmatch(key):
            metric, value = _metric("serve", match[1], params, "seconds"), as_type(value, key, float) / 1000
        elif key.endswith(("_throughput", "_goodput")):
            unit = "requests/s" if key.startswith("request") else "tokens/s"
            metric, value = _metric("serve", key, params, unit), as_type(value, key, float)
        else:
            continue
        if not completed:
            yield Measurement(metric, None, (), Status.FAILED, reason)
        elif value == 0 and key.endswith(("_tpot_ms", "_itl_ms")):
            yield Measurement(metric, None, (), Status.SKIPPED, "no answer had a second token")
        else:
            # Unlike the summaries, the arrays are in seconds. A failed request has a zero there.
            samples = as_samples(record.get("ttfts"), "ttfts") if key == "median_ttft_ms" else ()
            yield Measurement(metric, value, tuple(sample for sample in samples if sample > 0))


def _latency(record: Fields, context: Context) -> Iterator[Measurement]:
    params, samples = context.params({}), as_samples(record.get("latencies"), "latencies")
    yield Measurement(_metric("latency", "avg_latency", params, "seconds"), get(record, "avg_latency", float), samples)
    for percent, value in get(record, "percentiles", dict).items():
        if percent in ("50", "90", "99"):
            metric = _metric("latency", f"p{percent}_latency", params, "seconds")
            yield Measurement(metric, as_type(value, percent, float))


def _throughput(record: Fields, context: Context) -> Iterator[Measurement]:
    params = context.params({"num_requests": record["num_requests"]} if "num_requests" in record else {})
    for name, unit in _THROUGHPUT_UNITS.items():
        yield Measurement(_metric("throughput", name, params, unit), get(record, name, float))


def _rate(value: object) -> object:
    """An unlimited rate is written as "inf" or as Infinity, and a whole one as 4 or 4.0."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if abs(value) < float("inf") else str(value)
    return value


def _metric(command: str, name: str, params: Params, unit: str) -> Metric:
    return Metric(f"vllm.{command}.{name}", params, unit, *meaning_of(unit), suite=f"vllm.{command}", name=name)
