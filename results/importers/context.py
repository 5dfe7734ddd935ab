"""What the user says about an import, and what every reader makes of it: projects, commits, machines and runs."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from itertools import chain, islice
from typing import Any, TypeVar

from longwatch.results.importers.fields import as_stored_object
from longwatch.results.importers.options import ImportOptions
from longwatch.results.importers.source import BrokenFile
from longwatch.results.records import Commit, Machine, Measurement, Params, Run, canonical_json

# Some or all of a run's measurements.
Piece = tuple[Run, list[Measurement]]
Row = TypeVar("Row")

_HASH = re.compile(r"[0-9a-fA-F]{7,64}")
_FULL_HASH_DIGITS = 40
_ROWS_PER_BATCH = 50_000


class Context:
    """The options, applied to the files of one project."""

    def __init__(self, options: ImportOptions, project: str, stored_hashes: Iterable[str] = ()) -> None:
        self.options = options
        self.project = project
        self._hashes = {one: one for one in stored_hashes}
        # What readers work out once for all the files of a folder, each under a key of its own.
        self.memo: dict[Any, Any] = {}

    def commit(self, label: str, date: datetime | None = None) -> Commit:
        """The commit that a file names, or else that of --commit."""
        label = label or self.options.commit or ""
        if not label:
            raise BrokenFile("no commit is named; pass --commit with the one that was measured")
        if re.fullmatch(r"\d([.,]\d+)?E\+\d+", label):
            raise BrokenFile(f"a spreadsheet has turned a commit into the number {label}; format that column as text")
        if label not in self._hashes:
            self._hashes[label] = self._full_hash(label)
        return Commit(self._hashes[label], date)

    def machine(self, name: str = "", hardware: Params | None = None) -> Machine:
        known = as_stored_object({key: value for key, value in (hardware or {}).items() if value}, "hardware")
        name = name or self.options.machine or str(known.get("gpu") or known.get("cpu") or "unknown")
        return Machine.from_hardware(name, known)

    def params(self, own: Any) -> Params:
        """NaN and infinities become text, since an export must be valid JSON."""
        params = json.loads(json.dumps(as_stored_object(own, "params")), parse_constant=str) if own else {}
        return {**params, **self.options.params}

    def run(self, source: str, commit: Commit, machine: Machine, identity: Any = None, **rest: Any) -> Run:
        """`identity` tells runs of one commit on one machine apart. The key makes a second import add nothing."""
        run = Run(self.project, commit, machine, source=source, **rest)
        parts = [source, commit.hash, machine.fingerprint, run.environment, identity]
        return replace(run, key=sha256(canonical_json(parts).encode()).hexdigest()[:32])

    def _full_hash(self, label: str) -> str:
        """Tags and short hashes are looked up. A branch is not: it has moved since the file was written."""
        is_hash, repository = _HASH.fullmatch(label), self.options.repository
        if is_hash and len(label) >= _FULL_HASH_DIGITS:
            return label.lower()
        if repository and (found := repository.resolve(label if is_hash else f"refs/tags/{label}")):
            return found
        if not is_hash:
            return label
        prefix = label.lower()
        longer = {one for one in self._hashes.values() if len(one) >= _FULL_HASH_DIGITS and one.startswith(prefix)}
        return longer.pop() if len(longer) == 1 else prefix


def in_batches(rows: Iterator[Row]) -> Iterator[Iterator[Row]]:
    """Each batch reads its rows only as it is used, so that a fault is still reported at its own line."""
    for first in rows:
        yield chain([first], islice(rows, _ROWS_PER_BATCH - 1))


def drain(pending: Iterable[Piece]) -> Iterator[Piece]:
    """Empties the runs that a reader has filled. A file may be sorted in any way, but is stored run by run."""
    for run, measurements in pending:
        if measurements:
            yield run, measurements.copy()
            measurements.clear()
