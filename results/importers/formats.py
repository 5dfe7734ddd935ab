"""Tells a file's format from its content, and hands it to that format's reader."""

from collections.abc import Iterator
from itertools import chain, islice

from longwatch.results.importers import (
    asv_results,
    google_benchmark,
    llama_bench,
    own_export,
    plain_csv,
    pytest_benchmark,
    vllm_bench,
)
from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.documents import read_objects
from longwatch.results.importers.source import BrokenFile, Source, UnknownFormat
from longwatch.results.importers.table import HEADER_WITHIN_LINES, find_table

_JSON_FORMATS = (asv_results, pytest_benchmark, google_benchmark, llama_bench, vllm_bench, own_export)
_TABLE_FORMATS = (own_export, llama_bench, plain_csv)
_UNKNOWN = (
    "not a format that can be imported: expected the JSON of asv, vllm bench, llama-bench (-o json), pytest-benchmark, "
    "Google Benchmark or longwatch export, or a CSV with the columns commit, benchmark, value and unit"
)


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
    is_named_table = source.path.suffix.lower() in (".csv", ".tsv")
    if start.startswith(("{", '[{"')) or (start.startswith("[") and not is_named_table):
        return _read_json(source, lines, context)
    if start.startswith("version https://git-lfs"):
        raise BrokenFile("this is a Git LFS pointer; fetch the file with `git lfs pull`")
    table = find_table(source, lines, lambda names: any(one.recognises_header(names) for one in _TABLE_FORMATS))
    if table is None:
        if source.path.suffix.lower().startswith(".json"):
            source.line = len(head)
            raise BrokenFile(f"not valid JSON: it begins with {start[:30]!r}; remove all that is not part of the JSON")
        raise UnknownFormat(_UNKNOWN)
    return next(one for one in _TABLE_FORMATS if one.recognises_header(table.columns)).read_table(
        table, source, context
    )


def _read_json(source: Source, lines: Iterator[str], context: Context) -> Iterator[Piece]:
    records = read_objects(source, lines)
    try:
        first = next(records, {})
    except UnknownFormat:
        first = {}
    reader = next((one for one in _JSON_FORMATS if one.recognises(first)), None)
    if reader is None:
        raise UnknownFormat(_UNKNOWN)
    try:
        yield from reader.read(chain([first], records), source, context)
    except UnknownFormat as fault:
        raise BrokenFile(str(fault)) from None
