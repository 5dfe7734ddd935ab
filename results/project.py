"""Which project a folder belongs to."""

import re
import tomllib
from pathlib import Path
from typing import Any

from longwatch.results.errors import ResultsError

# The comparison with other engines is a project of its own, so that their times never raise an alert about a commit.
PEERS_PROJECT = "longwatch-peers"


def folder_project(folder: Path | None = None) -> str | None:
    """The name in the nearest `asv.conf.json` or `pyproject.toml`, or else that of the repository's folder."""
    for candidate in folders_upwards(folder):
        if name := _asv_setting(candidate, "project"):
            return name
        table = _read_toml(candidate / "pyproject.toml").get("project")
        if isinstance(table, dict) and table.get("name"):
            return str(table["name"])
        if (candidate / ".git").exists():
            return _repository_name(candidate)
    return None


def configured_branch(folder: Path) -> str | None:
    """The `branch` of the settings, or else the first of asv's `branches`."""
    table: Any = nearest_pyproject(folder)[1]
    for key in ("tool", "longwatch", "branch"):
        table = table.get(key) if isinstance(table, dict) else None
    name = table if isinstance(table, str) else _asv_setting(folder, "branches")
    return None if name == "HEAD" else name


def has_local_repository() -> bool:
    """Whether asv takes its commits from a folder, and not from a URL."""
    return not any(re.search("[:@]", _asv_setting(folder, "repo") or "") for folder in folders_upwards())


def nearest_pyproject(folder: Path | None = None) -> tuple[Path | None, dict[str, Any]]:
    for candidate in folders_upwards(folder):
        if (path := candidate / "pyproject.toml").is_file():
            return path, _read_toml(path)
    return None, {}


def folders_upwards(folder: Path | None = None) -> list[Path]:
    """Up to the root of the repository; outside one, the folder alone."""
    start = (folder or Path.cwd()).absolute()
    chain = [start, *start.parents]
    depth = next((index for index, one in enumerate(chain) if (one / ".git").exists()), 0)
    return chain[: depth + 1]


def _repository_name(root: Path) -> str | None:
    """A git worktree has a file in place of `.git`, which leads to the repository that it belongs to."""
    link = (root / ".git").read_text(errors="replace") if (root / ".git").is_file() else ""
    own = root / link.removeprefix("gitdir:").strip()
    if not link or not (own / "commondir").is_file():
        return root.name
    shared = (own / (own / "commondir").read_text(errors="replace").strip()).resolve()
    if shared.name == ".git":
        return folder_project(shared.parent)
    return shared.parent.name if shared.name.startswith(".") else shared.name.removesuffix(".git")


def _asv_setting(folder: Path, key: str) -> str | None:
    """A text, or the first of a list. asv allows comments, and importing its reader costs more than a comparison."""
    path = folder / "asv.conf.json"
    text = path.read_text(errors="replace") if path.is_file() else ""
    match = re.search(rf'(?m)^[^/\n]*"{key}"\s*:[\s\[]*"([^"]+)"', text)
    return match[1] if match else None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise ResultsError(f"cannot read {path}: {error}") from error
