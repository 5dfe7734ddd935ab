"""A run's JSON list of records, which several processes may add to at once, and the heatmap beside it.

Both hold the answers of one version of the code. Those of another move to a file of their own in the same folder,
from where they return with that code.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from longwatch.benchmarks.suite import SettingsError
from longwatch.benchmarks.workloads.needle.plan import Question, Settings
from longwatch.files import write_whole
from longwatch.measure.needle.heatmap import heatmap_svg
from longwatch.measure.needle.records import LATER_SETTINGS, Record, StoredRecord, code_of, grouped, question_of

Results = dict[Question, Record]


@dataclass(frozen=True)
class ResultFile:
    folder: Path
    run_name: str
    settings: Settings
    origin: Mapping[str, Any]  # of the records that this process adds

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
        return _by_question(filter(self._is_current, self._records_in(self.path)))

    def read_other_code(self) -> list[Record]:
        """This run's answers, in any file of the folder, that another version of the code gave."""
        by_code = grouped((record for record in self._records_in_folder() if not self._is_current(record)), code_of)
        return [record for records in by_code.values() for record in _by_question(records).values()]

    def add(self, record: Record) -> None:
        self._extend([record | self._labels])

    def merge(self) -> Results:
        """Takes in this run's records from the folder's other JSON files, such as another machine's."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(
                f"Cannot make the folder {self.folder} ({error.strerror}): see --output_path."
            ) from None
        return self._extend(self._records_in_folder())

    @cached_property
    def _labels(self) -> dict[str, Any]:
        settings = json.loads(json.dumps(asdict(self.settings)))
        return {"run_name": self.run_name, "settings": settings, "origin": self.origin}

    def _is_current(self, record: Record) -> bool:
        return code_of(record) == code_of(self._labels)

    def _extend(self, records: list[Record]) -> Results:
        with FileLock(self.folder / f".{self.run_name}.lock"):
            before = self._records_in(self.path)
            for code, others in grouped((one for one in before if not self._is_current(one)), code_of).items():
                aside = self.path.with_suffix(f".{code}.json")
                _write_records(aside, _by_question([*self._records_in(aside), *others]))
            after = _by_question(filter(self._is_current, [*before, *records]))
            if list(after.values()) != before:
                _write_records(self.path, after)
            if after:
                write_whole(self.heatmap_path, heatmap_svg(self.settings, list(after.values())))
            elif before:
                self.heatmap_path.unlink(missing_ok=True)
        return after

    def _records_in_folder(self) -> list[Record]:
        return [record for path in sorted(self.folder.glob("*.json")) for record in self._records_in(path)]

    def _records_in(self, path: Path) -> list[Record]:
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return []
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
        for name, value in self._labels["settings"].items():
            for theirs in (record["settings"].get(name, LATER_SETTINGS.get(name)) for record in records):
                if theirs != value:
                    raise SettingsError(
                        f"{path} was measured with {name} {theirs!r}, and this run has {value!r}:"
                        " choose another --run_name or --output_path."
                    )
        return records


def _by_question(records: Iterable[Record]) -> Results:
    """In the grid's order. Of two answers to one question the first stays, so a result never changes."""
    results: Results = {}
    for record in records:
        results.setdefault(question_of(record), record)
    return dict(sorted(results.items()))


def _write_records(path: Path, results: Results) -> None:
    write_whole(path, "[\n" + ",\n".join(map(json.dumps, results.values())) + "\n]\n")
