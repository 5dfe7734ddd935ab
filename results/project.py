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
        asv_config = candidate / "asv.conf.json"
        # asv allows comments in its JSON, and importing its reader would cost more than a comparison.
        text = asv_config.read_text(errors="replace") if asv_config.is_file() else ""
        if match := re.search(r'(?m)^[^/\n]*"project"\s*:\s*"([^"]+)"', text):
            return match[1]
        table = _read_toml(candidate / "pyproject.toml").get("project")
        if isinstance(table, dict) and table.get("name"):
            return str(table["name"])
        if (candidate / ".git").exists():
            return candidate.name
    return None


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


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise ResultsError(f"cannot read {path}: {error}") from error
