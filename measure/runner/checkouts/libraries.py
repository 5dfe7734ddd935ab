"""Gives a commit the libraries that it pins: those that differ from the installed ones go in a folder ahead of them."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from longwatch.measure.console import say
from longwatch.measure.runner.checkouts.pins import Pins, PinsError

_EXTRA_FOR_DEVELOPERS = re.compile(r"extra == .(all\b|[\w-]*(test|dev|doc|lint|quality|typing))")
# uv reads none of pip's settings, and must not take a private package's namesake from another index.
_UV_VARIABLES = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "TORCH_INDEX": "UV_INDEX",
}


class _Package(NamedTuple):
    version: str
    requires: list[str]
    files: metadata.Distribution


class Libraries:
    """What is installed in the folders of one Python."""

    def __init__(self, python: str, folders: Iterable[str]) -> None:
        self._python = python
        self._installed: dict[str, _Package] = {}
        for found in metadata.distributions(path=list(folders)):
            fields = found.metadata  # parsed anew at each use
            if "Name" in fields and "Version" in fields:
                package = _Package(fields["Version"], fields.get_all("Requires-Dist") or [], found)
                self._installed.setdefault(canonicalize_name(fields["Name"]), package)

    def version(self, name: str) -> str | None:
        return self._installed[name].version if name in self._installed else None

    def unmet(self, pins: Pins) -> dict[str, Requirement]:
        return {name: pin for name, pin in self._binding(pins).items() if not self._meets(pin)}

    def reached_by(self, imported: Collection[str]) -> set[str]:
        """The packages that these modules can load: their own, what those use if it is there, and all they require."""
        direct = {name for name, one in self._installed.items() if not _modules(one.files).isdisjoint(imported)}
        direct |= {canonicalize_name(module) for module in imported}
        reached, pending = set(direct), list(direct)
        while pending:
            name = pending.pop()
            for text in self._installed[name].requires if name in self._installed else ():
                is_used = "extra ==" not in text or (name in direct and not _EXTRA_FOR_DEVELOPERS.search(text))
                if is_used and (needed := canonicalize_name(re.split(r"[^\w.-]", text)[0])) not in reached:
                    reached.add(needed)
                    pending.append(needed)
        return reached

    def overlay(self, wanted: Collection[Requirement], pins: Pins, cache: Path) -> Path:
        """A folder with the wanted packages, and with what they need that is not installed. It is built once."""
        requirements = [*pins.options, *sorted(map(str, wanted))]
        versions = sorted(f"{name}-{one.version}" for name, one in self._installed.items())
        key = repr([os.path.realpath(self._python), requirements, versions])
        folder = cache.absolute() / sha256(key.encode()).hexdigest()[:20]
        if not folder.is_dir():
            say(f"Installing {', '.join(sorted(map(str, wanted)))} for the commits that pin it, once.")
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                self._install(requirements, pins, Path(scratch)).rename(folder)
        return folder

    def _install(self, requirements: list[str], pins: Pins, scratch: Path) -> Path:
        target, constraints = scratch / "packages", scratch / "constraints.txt"
        constraints.write_text("".join(f"{pin}\n" for pin in self._binding(pins).values()))
        # Records without files tell uv what is installed already, so that it fetches only what differs.
        records = []
        for name, one in self._installed.items():
            records.append(target / f"{name.replace('-', '_')}-{one.version}.dist-info")
            records[-1].mkdir(parents=True)
            fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {one.version}"]
            (records[-1] / "METADATA").write_text("\nRequires-Dist: ".join(["\n".join(fields), *one.requires]))
            (records[-1] / "RECORD").touch()
        variables = {ours: os.environ[pips] for pips, ours in _UV_VARIABLES.items() if os.environ.get(pips)}
        if links := os.environ.get("PIP_FIND_LINKS"):
            variables["UV_FIND_LINKS"] = ",".join(links.split())
        # Another version of torch must be the same kind of build, such as "+cpu".
        if not variables.get("UV_INDEX") and (build := re.search(r"\+(cpu|cu\d+)$", self.version("torch") or "")):
            variables["UV_TORCH_BACKEND"] = build[1]
        command = [sys.executable, "-P", "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode", "-r", "-"]
        command += ["--python", self._python, "--target", str(target), "--constraints", str(constraints)]
        done = subprocess.run(
            command, input="\n".join(requirements), env=variables | os.environ, capture_output=True, text=True
        )
        if done.returncode != 0:
            said = re.sub(r"(?<=://)[^/@\s]+@|[×╰─▶├│]", "", done.stderr)  # an index's password, and uv's drawings
            raise PinsError(f"uv could not install them ({' '.join(said.split())[:400]})")
        for record in records:
            if record.is_dir() and not (record / "RECORD").stat().st_size:
                shutil.rmtree(record)
        return target

    def _binding(self, pins: Pins) -> dict[str, Requirement]:
        """A CUDA build of torch dictates its own Triton, whatever is pinned for the CPU build."""
        torch = self._installed.get("torch")
        has_own = torch and any(re.match(r"triton ?==", text) for text in torch.requires)
        return {name: pin for name, pin in pins.requirements.items() if not (has_own and name == "triton")}

    def _meets(self, pin: Requirement) -> bool:
        version = self.version(pin.name)
        return version is not None and not pin.url and pin.specifier.contains(version, prereleases=True)


def _modules(distribution: metadata.Distribution) -> set[str]:
    """Its top-level names. `Distribution.files` takes seconds over a large environment."""
    listed = distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or ""
    return set(re.findall(r"(?m)^[A-Za-z_]\w*(?=[/.]|$)", listed))
