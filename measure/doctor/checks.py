"""Checks the installation, the project in the current folder and the database. It changes none of them."""

import os
import platform
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from longwatch.measure.doctor.disturbances import find_disturbances
from longwatch.measure.doctor.engine import check_engine
from longwatch.measure.doctor.finding import Finding, problem, warning
from longwatch.measure.installed import PACKAGE
from longwatch.measure.runner.checkouts.config import PLUGIN, config_folder, folder_config
from longwatch.results.errors import LockedError, ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.reports.patterns import pattern_warnings
from longwatch.results.settings import Settings
from longwatch.results.store.backend import FORMAT_VERSION, explained_errors, locked, open_backend, stored_version
from longwatch.results.store.database import Database
from longwatch.results.units import format_value

_FULL_BYTES, _LOW_BYTES = 50 << 20, 2 << 30
_LOCK_WAIT_S = 2
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smbfs", "smb3", "fuse.sshfs", "afpfs")


def check_setup(location: str | None) -> Iterator[Finding]:
    python = f"{platform.python_version()} at {sys.executable}"
    yield problem("python", "measuring needs fork", "use WSL") if os.name == "nt" else Finding("python", python)
    yield from check_packages(next((one.requires or [] for one in metadata.distributions(name=PACKAGE)), []))
    yield from check_git()
    yield from check_config()
    yield from check_database(location)
    yield from check_patterns(location)
    yield from check_engine()
    yield from find_disturbances()


def check_packages(requirements: Sequence[str]) -> Iterator[Finding]:
    """`requirements` are spelled as in a package's metadata."""
    missing_by_extra: dict[str, list[str]] = defaultdict(list)
    for requirement in requirements:
        name, _, marker = requirement.partition(";")
        name, pin = re.split(r"[^\w.-]", name)[0], name.partition("==")[2].strip()
        installed = next((one.version for one in metadata.distributions(name=name)), None)
        if extra := re.search(r"extra *== *[\"'](.+?)[\"']", marker):
            missing_by_extra[extra[1]] += [] if installed else [name]
        elif not marker and installed is None:
            yield warning("packages", f"{name} is not installed", f"pip install '{requirement}'")
        elif not marker and pin and installed != pin:
            yield problem("packages", f"{name} is {installed}, and only {pin} works", f"pip install {name}=={pin}")
    missing_by_extra.pop("dev", None)
    if missing_by_extra:
        states = (f"{extra} {'no' if missing else 'yes'}" for extra, missing in sorted(missing_by_extra.items()))
        fix = "to add one, pip install '.[NAME]' in the checkout, or add [NAME] to the wheel's path"
        yield Finding("extras", ", ".join(states), fix=fix if any(missing_by_extra.values()) else "")


def check_git() -> Iterator[Finding]:
    if shutil.which("git") is None:
        yield warning("git", "not installed, so no commit can be checked out", "install git")
    elif (repository := Repository.find()) is None:
        yield Finding("git", "this folder is in no repository")
    elif (head := repository.resolve("HEAD")) is None:
        yield warning("git", "the repository has no commit", "commit what should be measured")
    else:
        yield Finding("git", f"{repository.root} is at {head[:8]}")
        if repository.is_shallow():
            yield warning("git", "the clone is shallow, so ranges and merge bases fail", "git fetch --unshallow")
        if repository.has_edits():
            yield warning("git", "there are uncommitted edits, and a run measures commits", "commit them")


def check_config() -> Iterator[Finding]:
    folder = config_folder()
    if folder is None:
        yield Finding("asv", "no asv.conf.json here, so `longwatch run` measures the installed Longwatch")
    elif folder != Path.cwd():
        yield warning("asv", "asv.conf.json is in a folder above", f"measure from {folder}")
    else:
        try:
            conf = folder_config()
        except ResultsError as error:
            yield problem("asv", str(error), "mend asv.conf.json")
        else:
            yield from list(_faults_in(conf)) or [Finding("asv", f"project {conf.project} names the plugin")]
    try:
        Settings.load()
    except ResultsError as error:
        yield problem("settings", str(error), "mend pyproject.toml")


def _faults_in(conf: Any) -> Iterator[Finding]:
    if PLUGIN not in (conf.plugins if isinstance(conf.plugins, list) else []):
        fix = f'add "{PLUGIN}", with its leading dot, to the list "plugins" in asv.conf.json'
        yield problem("asv", "the plugin is not named, so `asv run` stores nothing in the database", fix)
    if not Path(str(conf.benchmark_dir), "__init__.py").is_file():
        yield problem("asv", f"{conf.benchmark_dir}/__init__.py is missing", 'make it, or correct "benchmark_dir"')
    if conf.environment_type == "existing":
        fix = 'set "environment_type" to "checkout" or "virtualenv"'
        yield warning("asv", "an existing environment measures the working tree, whatever the commit", fix)
    if isinstance(conf.branches, list) and (repository := Repository.find(str(conf.repo))):
        # Given no branch, asv takes "master".
        for branch in (branch or "master" for branch in conf.branches):
            if repository.resolve(branch) is None:
                yield problem("asv", f"the repository has no branch {branch!r}", 'set "branches" to ["HEAD"]')


def check_database(location: str | None) -> Iterator[Finding]:
    folder = Path.cwd()
    try:
        backend = open_backend(location)
        if backend.path:
            folder = next(one for one in backend.path.parents if os.path.exists(one))
            yield from _faults_in_folder(folder)
        version = stored_version(backend)
        if version is None:
            yield Finding("database", f"{backend} holds nothing yet; the first run or import makes it")
        else:
            with explained_errors(backend):
                backend.check()
                [(count,)] = backend.query("SELECT COUNT(*) FROM measurements", {})
            older = "" if version == FORMAT_VERSION else "; the next command backs it up and upgrades it"
            yield Finding("database", f"{backend} has format {version} and {count:,} measurements{older}")
            with locked(backend, _LOCK_WAIT_S):
                pass
    except ResultsError as error:
        # Each of these messages ends with its fix.
        detail, _, fix = str(error).rpartition("; ")
        yield (warning if isinstance(error, LockedError) else problem)("database", detail or fix, fix)
    yield check_disk(folder)


def check_patterns(location: str | None) -> Iterator[Finding]:
    with suppress(ResultsError):  # which the checks of the settings and the database report
        # Opening an older database would upgrade it, and the doctor changes nothing.
        if (settings := Settings.load()).metrics and stored_version(open_backend(location)) == FORMAT_VERSION:
            for text in pattern_warnings(settings, Database(location)):
                yield warning("settings", text, "mend pyproject.toml")


def _faults_in_folder(folder: Path) -> Iterator[Finding]:
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        yield problem("database", f"{folder} is not a writable folder", "name another place with --db")
    mounts = [one for one in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(one.mountpoint)]
    if mounts and max(mounts, key=lambda one: len(one.mountpoint)).fstype in _NETWORK_FILE_SYSTEMS:
        fix = "keep the file on a local disk, or use PostgreSQL"
        yield warning("database", f"{folder} is on a network file system, where SQLite's locks are unsafe", fix)


def check_disk(folder: Path) -> Finding:
    free_bytes = shutil.disk_usage(folder).free
    detail = f"{format_value(free_bytes, 'bytes')} free in {folder}"
    if free_bytes >= _LOW_BYTES:
        return Finding("disk", detail)
    return (problem if free_bytes < _FULL_BYTES else warning)("disk", detail, "free 2 GiB for models and checkouts")
