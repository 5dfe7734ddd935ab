"""The output of llama.cpp's `llama-bench`, as `-o json`, `-o jsonl` or `-o csv`."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_samples, get, get_date, get_text
from longwatch.results.importers.source import Source
from longwatch.results.importers.table import Table
from longwatch.results.records import Kind, Measurement, Metric

NAME = "llama-bench"
_SETTINGS = ("n_threads", "n_batch", "n_ubatch", "n_gpu_layers", "type_k", "type_v", "flash_attn")
# These become parameters only away from their defaults, so that a version which adds one keeps its series.
_DEFAULTS = {
    **dict.fromkeys(("n_cpu_moe", "main_gpu", "no_kv_offload", "no_op_offload", "no_host", "embeddings"), 0),
    **dict.fromkeys(("cpu_strict", "use_direct_io", "fit_target", "fit_min_ctx", "tensor_split"), 0),
    **{"use_mmap": 1, "poll": 50, "cpu_mask": "0x0", "split_mode": "layer", "devices": "auto"},
    "tensor_buft_overrides": "none",
}


def recognises(record: Fields) -> bool:
    return recognises_header(record)


def recognises_header(columns: Collection[str]) -> bool:
    return all(name in columns for name in ("n_prompt", "n_gen", "avg_ts"))


def read_table(table: Table, source: Source, context: Context) -> Iterator[Piece]:
    speeds = table.numbers("avg_ts", context.options.decimal_mark)
    rows = (dict(zip(table.columns, map(str.strip, row), strict=True)) for row in table.rows())
    return read((row | {"avg_ts": speeds.read(row["avg_ts"])} for row in rows), source, context)


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for record in records:
        date, built = get_date(record, "test_time"), get_text(record, "build_commit", "")
        commit = context.commit(context.options.commit or ("" if built == "unknown" else built), date)
        hardware = {"cpu": get_text(record, "cpu_info", ""), "gpu": get_text(record, "gpu_info", "")}
        environment = get_text(record, "backends", "")
        run = context.run(NAME, commit, context.machine("", hardware), environment=environment, started_at=date)
        metric = Metric(_test_name(record), context.params(_params(record)), "tokens/s", Kind.THROUGHPUT, True)
        samples = as_samples(record.get("samples_ts"), "samples_ts")
        yield run, [Measurement(metric, get(record, "avg_ts", float), samples)]


def _test_name(record: Fields) -> str:
    """As llama-bench's own table has it: pp512, tg128 or pp512+tg128."""
    counts = {name: _setting(record.get(name)) for name in ("n_prompt", "n_gen")}
    parts = [f"{label}{get(counts, name, float):.0f}" for label, name in (("pp", "n_prompt"), ("tg", "n_gen"))]
    return "+".join(part for part in parts if part[2:] != "0") or parts[0]


def _params(record: Fields) -> Fields:
    # A row of totals, added in a spreadsheet, is told by the model that it lacks.
    model = get_text(record, "model_type") if "model_type" in record else ""
    model_file = re.split(r"[/\\]", get_text(record, "model_filename", ""))[-1]
    params = {name: text for name, text in (("model", model), ("model_file", model_file)) if text}
    settings = {name: _setting(record[name]) for name in (*_SETTINGS, *_DEFAULTS) if name in record}
    settings = {name: value for name, value in settings.items() if value != _DEFAULTS.get(name)}
    return params | {"n_depth": _setting(record.get("n_depth", 0))} | settings


def _setting(value: Any) -> Any:
    """The CSV has "0" where the JSON has 0, false or "0.00", and a spreadsheet makes "2,048". All name one series."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([.,\s]\d{3}){1,4}", value):
        return int(re.sub(r"\D", "", value))
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        return value
    return int(number) if number.is_integer() else value
