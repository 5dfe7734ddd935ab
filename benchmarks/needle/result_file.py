"""A run's result file: a JSON list of records, which several processes may add to at once."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..suite import SettingsError
from .plan import Cell, Settings
from .records import Record, cell_of


@dataclass(frozen=True)
class ResultFile:
    folder: Path
    run_name: str
    settings: Settings

    @property
    def path(self) -> Path:
        return self.folder / f"{self.run_name}.json"

    def read(self) -> dict[Cell, Record]:
        """The run's records in every JSON file of the folder. Of two for one cell, the older counts."""
        found = [record for path in sorted(self.folder.glob("*.json")) for record in self._records_in(path)]
        records: dict[Cell, Record] = {}
        for record in sorted(found, key=lambda record: record["finished_at"]):
            records.setdefault(cell_of(record), record)
        return dict(sorted(records.items()))

    def add(self, records: Iterable[Record], origin: Mapping[str, Any]) -> dict[Cell, Record]:
        """Merges these and whatever else has arrived into the file, and returns all that it then holds."""
        labels = {"run_name": self.run_name, "settings": self._plain_settings(), "origin": origin}
        with FileLock(self.folder / f".{self.run_name}.lock"):
            merged = dict(sorted(({cell_of(one): one | labels for one in records} | self.read()).items()))
            if merged:
                write_whole(self.path, "[\n" + ",\n".join(map(json.dumps, merged.values())) + "\n]\n")
        return merged

    def _plain_settings(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self.settings)))

    def _records_in(self, path: Path) -> list[Record]:
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            content = None
        listed = content if isinstance(content, list) else []
        records = [one for one in listed if isinstance(one, dict) and one.get("run_name") == self.run_name]
        if path == self.path and records != content:
            raise SettingsError(f"{path} is not a result of this run: move it away, or choose another --run_name.")
        wanted = self._plain_settings()
        for record in records:
            for name, value in wanted.items():
                if (theirs := record["settings"].get(name)) != value:
                    raise SettingsError(
                        f"{path} was measured with {name} {theirs!r}, and this run has {value!r}:"
                        " choose another --run_name or --output_path."
                    )
        return records


def write_whole(path: Path, text: str) -> None:
    """A reader, or a kill, finds the old file or the new one and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
