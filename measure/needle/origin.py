"""Which code answers the questions, and where."""

import uuid
from pathlib import Path
from typing import Any

from longwatch.measure.installed import installed_commit
from longwatch.measure.needle.options import Options
from longwatch.measure.needle.records import digest
from longwatch.measure.target import Target
from longwatch.results.history.git import Repository
from longwatch.results.project import folder_project
from longwatch.results.records import Machine

_PACKAGE = Path(__file__).parents[2]


def engine_target(options: Options) -> Target:
    """Outside a repository, the commit is the installed package's, as it is for `longwatch run`."""
    repository, revision = Repository.find(), options.commit
    if revision is None:
        revision = "HEAD" if repository and repository.resolve("HEAD") else installed_commit(_PACKAGE).hash
    project = (folder_project() or "longwatch") if options.project is None else options.project
    target = Target.named(project, revision, None, options.db)
    assert target
    return Target.in_place(target.project, target.repository, target.commit.hash) if target.repository else target


def edits_digest() -> str:
    """Empty without uncommitted edits. An edit may import a file that git does not track, so the engine counts too."""
    repository = Repository.find()
    if not (repository and repository.has_edits()):
        return ""
    return digest([repository.diff("--binary", "HEAD", "--"), engine_digest()])


def engine_digest() -> str:
    paths = sorted(path for folder in ("engine", "kernels") for path in (_PACKAGE / folder).rglob("*.py"))
    return digest(b"".join(path.read_bytes() for path in paths if path.is_file()))


def describe_origin(target: Target | None, machine: Machine, edits: str) -> dict[str, Any]:
    """It travels with each record, so that a copied file is stored as it would have been at home."""
    return {
        "project": target.project if target else "",
        "commit": target.commit.hash if target else "",
        "dirty": bool(target and target.dirty),
        "machine": machine.name,
        "hardware": dict(machine.hardware),
        "batch": uuid.uuid4().hex,
    } | ({"edits": edits} if edits else {})
