"""Reads the versions that a commit asks for, from its requirements, constraints, lock files and pyproject.toml."""

import json
import posixpath
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from longwatch.results.errors import ResultsError
from longwatch.results.history.git import GitError, Repository, ask_git, run_git

_MAIN_FILES = re.compile(r"pyproject\.toml|(constraints|requirements)\.txt|(uv|poetry|pdm|Pipfile)\.lock|pylock\.toml")
_OTHER_FILES = re.compile(r"[\w.-]*(constraints|requirements)[\w./-]*\.txt|Makefile")


class PinsError(ResultsError):
    """A commit's pins cannot be read or installed."""


@dataclass(frozen=True)
class Pins:
    """`requirements` are by canonical name. `options` are the files' lines that say where packages come from."""

    requirements: dict[str, Requirement]
    options: list[str]


def read_pins(repository: Repository, commit: str, subdir: str = "") -> Pins:
    pins = Pins({}, [])
    for path, is_main in _files(repository, commit, subdir):
        try:
            lines = list(_lines(repository, commit, path))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise PinsError(f"{path} at {commit[:8]} cannot be read ({error})") from None
        pins.options.extend(line for line in lines if re.match(r"-[if]|--(index-url|extra-index|find-|no-index)", line))
        for line in lines:
            with suppress(InvalidRequirement):  # an option, or a folder
                _add(pins.requirements, Requirement(line), is_main)
    return pins


def _add(requirements: dict[str, Requirement], new: Requirement, is_main: bool) -> None:
    if not _holds(new.marker) or not (new.specifier or new.url):
        return
    new.name, new.marker, new.extras = canonicalize_name(new.name), None, set()
    old = requirements.setdefault(new.name, new)
    # Another file, such as requirements-oldest.txt, may be an alternative to the main ones.
    if not old.url and (is_main or not any(part.operator == "==" for part in old.specifier)):
        new.specifier = new.specifier if new.url else new.specifier & old.specifier
        requirements[new.name] = new


def _holds(marker: Marker | None) -> bool:
    with suppress(KeyError, ValueError):  # it asks about a lock file's groups
        return marker is None or marker.evaluate()
    return True


def _files(repository: Repository, commit: str, subdir: str) -> list[tuple[str, bool]]:
    """The main ones first."""
    paths = (ask_git(repository.root, "ls-tree", "-r", "-z", "--name-only", commit) or "").split("\0")
    prefix = posixpath.normpath(subdir) + "/"
    return [
        (path, pattern is _MAIN_FILES)
        for pattern in (_MAIN_FILES, _OTHER_FILES)
        for path in paths
        if pattern.fullmatch(path.removeprefix(prefix))
    ]


def _lines(repository: Repository, commit: str, path: str, included_by: tuple[str, ...] = ()) -> Iterator[str]:
    """Any of the files, as the lines of a requirements file."""
    data = run_git("cat-file", "blob", f"{commit}:{path}", folder=repository.root)
    text, name = data.decode(json.detect_encoding(data), "replace"), posixpath.basename(path)
    if name == "Makefile":  # where Longwatch's own older commits pin these two
        yield from (f"torch=={version}" for version in re.findall(r"(?m)^TORCH_VERSION *[:?]?= *(\S+)", text))
        yield from re.findall(r"(?m)^TRITON *[:?]?= *(triton==\S+)", text)
    elif name == "pyproject.toml":
        yield from tomllib.loads(text).get("project", {}).get("dependencies", [])
    elif name == "Pipfile.lock":
        for package, entry in json.loads(text).get("default", {}).items():
            yield f"{package}{entry.get('version', '')}" + (f"; {entry['markers']}" if "markers" in entry else "")
    elif name.endswith((".lock", ".toml")):
        lock = tomllib.loads(text)
        yield from filter(None, map(_locked, lock.get("package") or lock.get("packages", [])))
    else:
        for line in re.sub(r"\\\r?\n", " ", text).splitlines():
            line = re.sub(r"(^|\s)#.*|\s--hash[= ].*", "", line).strip()
            if included := re.fullmatch(r"(?:-[rc]|--requirement|--constraint)[= ]*([^:]+)", line):
                other = posixpath.normpath(posixpath.join(posixpath.dirname(path), included[1]))
                if other not in included_by:
                    with suppress(GitError):  # it is not in the repository
                        yield from _lines(repository, commit, other, (*included_by, path))
            else:
                yield re.sub(r"^(?:-e +)?(git\+\S+)#egg=([\w.-]+)$", r"\2 @ \1", line)


def _locked(package: dict[str, Any]) -> str | None:
    """One entry of uv's, Poetry's or PDM's lock file, or of pylock.toml."""
    markers = package.get("resolution-markers") or [package.get("marker") or package.get("markers")]
    if not any(_holds(Marker(one) if isinstance(one, str) else None) for one in markers):
        return None
    name, source = package["name"], package.get("source", {})
    if "git" in source:  # uv's "URL?branch=main#COMMIT"
        return f"{name} @ git+{re.sub(r'([?][^#]*)?#', '@', source['git'])}"
    if source.get("type") == "git":
        return f"{name} @ git+{source['url']}@{source['resolved_reference']}"
    is_own = {"editable", "virtual", "directory"} & {*source, source.get("type")}
    return None if is_own or "version" not in package else f"{name}=={package['version']}"
