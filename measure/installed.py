"""Names the installed package's code, where there is no checkout to say which commit it is."""

import json
from base64 import urlsafe_b64encode
from hashlib import sha256
from importlib import metadata
from pathlib import Path

from longwatch.results.records import Commit

PACKAGE = "longwatch"


def installed_commit(folder: Path) -> Commit:
    """The git commit that pip installed, unless a file was edited since. Otherwise the version and the code's hash."""
    digests = {path.relative_to(folder.parent).as_posix(): _digest(path) for path in _source_files(folder)}
    beside = next(iter(metadata.distributions(name=PACKAGE, path=[str(folder.parent)])), None)
    distribution = beside or next(iter(metadata.distributions(name=PACKAGE)), None)
    version = distribution.version if distribution else "dev"
    if beside and (origin := json.loads(beside.read_text("direct_url.json") or "{}").get("vcs_info")):
        recorded = {(file.as_posix(), file.hash.value) for file in beside.files or () if file.hash}
        if recorded.issuperset(digests.items()):
            return Commit(origin["commit_id"], subject=f"Longwatch {version}, installed from git")
    code = sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
    return Commit(f"{version}+{code[:10]}", subject=f"Longwatch {version}, installed")


def _source_files(folder: Path) -> list[Path]:
    # An editable install's sub-packages are links, which `rglob` does not follow unless it starts from them.
    paths = [path for entry in folder.iterdir() for path in (entry, *entry.rglob("*"))]
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]


def _digest(path: Path) -> str:
    """As a wheel's RECORD spells it."""
    return urlsafe_b64encode(sha256(path.read_bytes()).digest()).decode().rstrip("=")
