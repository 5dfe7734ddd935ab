"""What runs on a node of a Ray cluster. It is sent the benchmarks and each commit, so it needs no shared folder."""

import io
import os
import platform
import shutil
import socket
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from longwatch.measure.machine import this_machine
from longwatch.measure.orphans import no_orphans
from longwatch.measure.runner.session import time_probe
from longwatch.measure.runner.worker import WorkerCommand, Workers, check_settings
from longwatch.results.records import Cell, Machine, Measurement

# Those that choose the cells or change their speed. The database's address and the webhook's stay behind.
_SENT_VARIABLES = ("LONGWATCH_MODEL", "LONGWATCH_JOBS", "LONGWATCH_SHARD", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class Benchmarks:
    archive: bytes
    folder_name: str
    module: str
    profile_text: str
    variables: Mapping[str, str]
    machine_name: str | None

    @classmethod
    def pack(cls, command: WorkerCommand, profile_text: str) -> Self:
        variables = {name: os.environ[name] for name in _SENT_VARIABLES if name in os.environ} | dict(command.variables)
        name = os.environ.get("LONGWATCH_MACHINE")
        return cls(_pack(command.folder), command.folder.name, command.module, profile_text, variables, name)


@dataclass(frozen=True)
class Code:
    archive: bytes
    source: Path  # the folder in it that holds the package
    commit: str

    @classmethod
    def pack(cls, checkout: Mapping[str, str]) -> Self:
        root = Path(checkout["root"])
        return cls(_pack(root), Path(checkout["source"]).relative_to(root), checkout["commit"])


@dataclass(frozen=True)
class Host:
    name: str
    machine: Machine
    packages: Mapping[str, str]


class Node:
    """A Ray actor that has a whole node, or one of its GPUs, to itself."""

    def __init__(self) -> None:
        self._exits = ExitStack()
        self._exits.enter_context(no_orphans())
        self._folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="longwatch-")))
        self._commit: str | None = None
        self._workers: Workers | None = None

    def prepare(self, benchmarks: Benchmarks) -> Host:
        """Fetches the models too."""
        # Ray has set it to its count of CPUs, and a cell must have the threads that it has in a serial run.
        os.environ.pop("OMP_NUM_THREADS", None)
        folder, profile = self._folder / "suite" / benchmarks.folder_name, self._folder / "profile.toml"
        _unpack(benchmarks.archive, folder)
        profile.write_text(benchmarks.profile_text, "utf-8")
        variables = dict.fromkeys(("LONGWATCH_MODEL", "LONGWATCH_JOBS", "LONGWATCH_SHARD"), "")
        variables |= {**benchmarks.variables, "LONGWATCH_PROFILE": str(profile)}
        command = WorkerCommand(sys.executable, folder, benchmarks.module, variables)
        packages = {"python": platform.python_version(), **check_settings(command).get("packages", {})}
        self._command = command
        return Host(socket.gethostname(), this_machine(benchmarks.machine_name), packages)

    def measure(self, cell: Cell, code: Code) -> tuple[dict[str, Any], list[Measurement]]:
        """The cell's outcome, and with a commit's first cell the probe."""
        root, probe = self._folder / "project", []
        if code.commit != self._commit:
            self._commit = None
            shutil.rmtree(root, ignore_errors=True)
            _unpack(code.archive, root)
            (root / "COMMIT").write_text(code.commit)  # a cell proves its commit by this where there is no .git
            self._commit, probe = code.commit, time_probe()
        # Not before the probe, which its imports would disturb.
        self._workers = self._workers or self._exits.enter_context(closing(Workers(self._command)))
        checkout = {"root": str(root), "source": str(root / code.source), "commit": code.commit}
        (outcome,) = self._workers.for_cell(cell).measure(cell, [checkout])
        return outcome, probe

    def close(self) -> None:
        self._exits.close()


def _pack(folder: Path) -> bytes:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name in (".git", "__pycache__") else member

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        archive.add(folder.resolve(), ".", filter=wanted)
    return packed.getvalue()


def _unpack(packed: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder, filter="tar")
