"""Tells a file's format from its content, and hands it to that format's module.

For JSON a module has `recognises(record)` and `read(records, source, context)`. For CSV it has
`recognises_header(columns)` and `read_table(table, source, context)`. It may have both.
"""

from collections.abc import Iterator
from importlib import import_module
from itertools import chain, islice
from types import ModuleType

from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.documents import read_objects
from longwatch.results.importers.fields import Fields
from longwatch.results.importers.source import BrokenFile, Source, UnknownFormat
from longwatch.results.importers.table import HEADER_WITHIN_LINES, find_table

# Each format's module, and what a user is told to expect. The first that recognises a file reads it.
FORMATS = {
    "asv_results": "asv",
    "sglang_bench": "SGLang's bench_serving",
    "vllm_bench": "vllm bench",
    "guidellm": "GuideLLM",
    "aiperf": "AIPerf",
    "inference_perf": "inference-perf",
    "trtllm_bench": "trtllm-bench",
    "lm_eval": "lm-eval",
    "llama_bench": "llama-bench (-o json)",
    "pytest_benchmark": "pytest-benchmark",
    "google_benchmark": "Google Benchmark",
    "own_export": "longwatch export",
    "plain_csv": "a CSV with the columns commit, benchmark, value and unit",
}
_MODULES = [import_module(f"{__name__}.{name}") for name in FORMATS]
_JSON_FORMATS = [module for module in _MODULES if hasattr(module, "read")]
_TABLE_FORMATS = [module for module in _MODULES if hasattr(module, "read_table")]
*_TOOLS, _EXPORT, _CSV = FORMATS.values()
_UNKNOWN = f"not a format that can be imported: expected the JSON of {', '.join(_TOOLS)} or {_EXPORT}, or {_CSV}"


def read_source(source: Source, context: Context) -> Iterator[Piece]:
    head: list[str] = []
    for line in islice(source.lines, HEADER_WITHIN_LINES):
        head.append(line)
        if line.strip():
            break
    start = "".join(head).lstrip()
    if not start:
        raise BrokenFile("the file is empty; check that the tool which wrote it finished")
    lines = chain(head, source.lines)
    is_named_table = source.suffix in (".csv", ".tsv")
    if start.startswith(("{", '[{"')) or (start.startswith("[") and not is_named_table):
        yield from _read_json(source, lines, context)
        return
    if start.startswith("version https://git-lfs"):
        raise BrokenFile("this is a Git LFS pointer; fetch the file with `git lfs pull`")
    table = find_table(source, lines, lambda names: any(one.recognises_header(names) for one in _TABLE_FORMATS))
    if table is None:
        if source.suffix.startswith(".json"):
            source.line = len(head)
            raise BrokenFile(f"not valid JSON: it begins with {start[:30]!r}; remove all that is not part of the JSON")
        raise UnknownFormat(_UNKNOWN)
    reader = next(one for one in _TABLE_FORMATS if one.recognises_header(table.columns))
    yield from reader.read_table(table, source, context)


def _of_one_format(records: Iterator[Fields], reader: ModuleType) -> Iterator[Fields]:
    """Several tools may have appended to one file. A record that no format knows is left to the reader to fault."""
    for record in records:
        if not reader.recognises(record) and (other := _reader_of(record)):
            tools = [FORMATS[module.__name__.rpartition(".")[2]] for module in (other, reader)]
            raise BrokenFile("this is a result of {}, after those of {}; give each a file of its own".format(*tools))
        yield record


def _reader_of(record: Fields) -> ModuleType | None:
    return next((one for one in _JSON_FORMATS if one.recognises(record)), None)


def _read_json(source: Source, lines: Iterator[str], context: Context) -> Iterator[Piece]:
    records = read_objects(source, lines)
    try:
        first = next(records, {})
    except UnknownFormat:
        first = {}
    if (reader := _reader_of(first)) is None:
        raise UnknownFormat(_UNKNOWN)
    try:
        yield from reader.read(chain([first], _of_one_format(records, reader)), source, context)
    except UnknownFormat as fault:
        raise BrokenFile(str(fault)) from None
