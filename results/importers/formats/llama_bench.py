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
    **{"tensor_buft_overrides": "none", "load_mode": "auto", "lazy_mode": "auto", "repack": 1},
    **{"f16_kv": 1, "mul_mat_q": 1},
}
# Any other field is a setting, also one that a later version adds. The last names are early versions' back ends.
_NOT_A_SETTING = re.compile(
    r"(build|model|avg|stddev|samples)_\w+|[cg]pu_info|backends|n_prompt|n_gen|n_depth|test|test_time|"
    r"cuda|opencl|vulkan|kompute|metal|sycl|rpc|gpu_blas|blas"
)


def recognises(record: Fields) -> bool:
    return recognises_header(record)


def recognises_header(columns: Collection[str]) -> bool:
    return all(name in columns for name in ("n_prompt", "n_gen", "avg_ts"))


def read_table(table: Table, source: Source, context: Context) -> Iterator[Piece]:
    speeds = table.numbers("avg_ts", context.options.decimal_mark)
    # llama-bench writes its settings amid its other fields, so a column at either end is a person's.
    own = [index for index, name in enumerate(table.columns) if _is_known(name)]
    first, stop = own[0], own[-1] + 1
    if added := [name for name in table.headings[:first] + table.headings[stop:] if name]:
        source.notes.append(f"ignored {', '.join(added)}, which llama-bench does not write")
    rows = (dict(zip(table.columns[first:stop], map(str.strip, row[first:stop]), strict=True)) for row in table.rows())
    return read((row | {"avg_ts": speeds.read(row["avg_ts"])} for row in rows), source, context)


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    unknown: dict[str, None] = {}
    for record in records:
        date, built = get_date(record, "test_time"), get_text(record, "build_commit", "")
        commit = context.commit(context.options.commit or ("" if built == "unknown" else built), date)
        hardware = {"cpu": get_text(record, "cpu_info", ""), "gpu": get_text(record, "gpu_info", "")}
        environment = get_text(record, "backends", "")
        run = context.run(NAME, commit, context.machine("", hardware), environment=environment, started_at=date)
        metric = Metric(_test_name(record), context.params(_params(record)), "tokens/s", Kind.THROUGHPUT, True)
        samples = as_samples(record.get("samples_ts"), "samples_ts")
        yield run, [Measurement(metric, get(record, "avg_ts", float), samples)]
        unknown |= dict.fromkeys(name for name in _settings(record) if not _is_known(name))
    if unknown:
        source.notes.append(f"these fields are taken for settings, which tell series apart: {', '.join(unknown)}")


def _is_known(name: str) -> bool:
    return name in _SETTINGS or name in _DEFAULTS or bool(name and _NOT_A_SETTING.fullmatch(name))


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
    return params | {"n_depth": _setting(record.get("n_depth", 0))} | _settings(record)


def _settings(record: Fields) -> Fields:
    others = [name for name, value in record.items() if name and value != "" and not _is_known(name)]
    settings = {name: _setting(record[name]) for name in (*_SETTINGS, *_DEFAULTS, *others) if name in record}
    return {name: value for name, value in settings.items() if value != _DEFAULTS.get(name)}


def _setting(value: Any) -> Any:
    """The CSV has "0" where the JSON has 0, false or "0.00", and a spreadsheet makes "2,048". All name one series."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([.,\s]\d{3}){1,4}", value):
        return int(re.sub(r"\D", "", value))
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        return value
    return int(number) if number.is_integer() else value
