"""A run's JSON list of records, which several processes may add to at once, and the heatmap beside it."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from longwatch.benchmarks.needle.plan import Cell, Settings
from longwatch.benchmarks.needle.records import Record, StoredRecord, cell_of
from longwatch.benchmarks.suite import SettingsError
from longwatch.measure.needle.heatmap import heatmap_svg
from longwatch.measure.needle.summary import summarise

Results = dict[Cell, Record]


@dataclass(frozen=True)
class ResultFile:
    folder: Path
    run_name: str
    settings: Settings

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w .+=,@-]*", self.run_name) or len(self.run_name.encode()) > 200:
            raise SettingsError(
                f"Bad --run_name {self.run_name!r}: it names a file, so use up to 200 letters, digits and . _ -"
            )

    @property
    def path(self) -> Path:
        return self.folder / f"{self.run_name}.json"

    @property
    def heatmap_path(self) -> Path:
        return self.path.with_suffix(".svg")

    def read(self) -> Results:
        return _by_cell(self._records_in(self.path) if self.path.exists() else [])

    def add(self, record: Record, origin: Mapping[str, Any]) -> Results:
        """Returns all that the file then holds. `origin` says where the record was measured."""
        labels = {"run_name": self.run_name, "settings": self._plain_settings(), "origin": origin}
        return self._extend([record | labels])

    def merge(self) -> Results:
        """Takes in this run's records from the folder's other JSON files, such as another machine's."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(
                f"Cannot make the folder {self.folder} ({error.strerror}): see --output_path."
            ) from None
        others = [path for path in sorted(self.folder.glob("*.json")) if path != self.path]
        return self._extend([record for path in others for record in self._records_in(path)])

    def _extend(self, records: list[Record]) -> Results:
        with FileLock(self.folder / f".{self.run_name}.lock"):
            before = self.read()
            after = _by_cell([*before.values(), *records])
            if after != before:
                _write_whole(self.path, "[\n" + ",\n".join(map(json.dumps, after.values())) + "\n]\n")
            if after:
                _write_whole(self.heatmap_path, heatmap_svg(self.settings, summarise(after.values())))
        return after

    def _plain_settings(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self.settings)))

    def _records_in(self, path: Path) -> list[Record]:
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            if not path.name.startswith(self.run_name):
                return []
            raise SettingsError(f"Cannot read {path} ({error}): copy it again, or move it away.") from None
        listed = content if isinstance(content, list) else []
        records = [one for one in listed if isinstance(one, dict) and one.get("run_name") == self.run_name]
        if path == self.path and records != content:
            raise SettingsError(f"{path} is not a result of this run: move it away, or choose another --run_name.")
        try:
            msgspec.convert(records, list[StoredRecord])
        except msgspec.ValidationError as error:
            raise SettingsError(f"{path} has a damaged record ({error}): mend it, or move it away.") from None
        for name, value in self._plain_settings().items():
            for theirs in (record["settings"].get(name) for record in records):
                if theirs != value:
                    raise SettingsError(
                        f"{path} was measured with {name} {theirs!r}, and this run has {value!r}:"
                        " choose another --run_name or --output_path."
                    )
        return records


def _by_cell(records: Iterable[Record]) -> Results:
    """In the grid's order. Of two records for one cell the first stays, so a result never changes once it is there."""
    results: Results = {}
    for record in records:
        results.setdefault(cell_of(record), record)
    return dict(sorted(results.items()))


def _write_whole(path: Path, text: str) -> None:
    """A reader, or a kill, finds the old file or the new one and never a part."""
    partial = path.with_name(f".{path.name}.part")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
