"""What runs on a node of a Ray cluster. It is sent the benchmarks and each commit, so it needs no shared folder."""

import io
import os
import shutil
import socket
import tarfile
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from longwatch.measure.machine import this_machine
from longwatch.measure.probe import time_probe
from longwatch.measure.runner.orphans import no_orphans
from longwatch.measure.runner.session import installed_packages
from longwatch.measure.runner.worker.messages import COMMIT_FILE, BenchmarkFolder, Checkout, Outcome, Request
from longwatch.measure.runner.worker.pool import Workers, check_selection
from longwatch.results.records import Machine, Measurement, Metric


@dataclass(frozen=True)
class PackedBenchmarks:
    """Only what chooses the cells or changes their speed. The database's address and the webhook's stay behind."""

    archive: bytes
    folder_name: str
    profile_text: str
    variables: Mapping[str, str]
    machine_name: str

    @classmethod
    def pack(cls, folder: BenchmarkFolder, profile_text: str, machine_name: str) -> Self:
        threads = {name: value for name, value in os.environ.items() if name == "OMP_NUM_THREADS"}
        return cls(_pack(folder.path), folder.path.name, profile_text, {**threads, **folder.variables}, machine_name)


@dataclass(frozen=True)
class PackedCommit:
    archive: bytes
    source: Path  # the folder in it that holds the package
    commit: str

    @classmethod
    def pack(cls, checkout: Checkout) -> Self:
        return cls(_pack(checkout.root), checkout.source.relative_to(checkout.root), checkout.commit)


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

    def prepare(self, benchmarks: PackedBenchmarks) -> Host:
        """Fetches the models too."""
        # Ray has set it to its count of CPUs, and a cell must have the threads that it has in a serial run.
        os.environ.pop("OMP_NUM_THREADS", None)
        folder, profile = self._folder / "suite" / benchmarks.folder_name, self._folder / "profile.toml"
        _unpack(benchmarks.archive, folder)
        profile.write_text(benchmarks.profile_text, "utf-8")
        self._benchmarks = BenchmarkFolder(folder, {**benchmarks.variables, "LONGWATCH_PROFILE": str(profile)})
        packages = installed_packages(check_selection(self._benchmarks))
        return Host(socket.gethostname(), this_machine(benchmarks.machine_name), packages)

    def measure(self, metrics: tuple[Metric, ...], code: PackedCommit) -> tuple[Outcome, list[Measurement]]:
        """The cell's outcome, and with a commit's first cell the probe."""
        root, probe = self._folder / "project", []
        if code.commit != self._commit:
            self._commit = None
            shutil.rmtree(root, ignore_errors=True)
            _unpack(code.archive, root)
            (root / COMMIT_FILE).write_text(code.commit)
            self._commit, probe = code.commit, time_probe()
        # Not before the probe, which its imports would disturb.
        self._workers = self._workers or self._exits.enter_context(closing(Workers(self._benchmarks)))
        (outcome,) = self._workers.measure(Request(metrics, (Checkout(root, root / code.source, code.commit),)))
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
        # Python has had these filters since 3.11.4. The archive is our own, from `_pack`.
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)
