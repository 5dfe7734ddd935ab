"""What the user says about an import."""

import codecs
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.importers.fields import as_text
from longwatch.results.records import Params
from longwatch.results.spelling import param_value


@dataclass(frozen=True)
class ImportOptions:
    project: str | None = None
    commit: str | None = None
    repository: Repository | None = None
    machine: str | None = None
    params: Params = field(default_factory=dict)
    encoding: str | None = None
    decimal_mark: str | None = None

    @classmethod
    def parse(
        cls,
        project: str | None,
        commit: str | None,
        repo: Path | None,
        machine: str | None,
        assignments: Sequence[str],
        encoding: str | None,
        decimal_mark: str | None,
    ) -> Self:
        """From the flags of `longwatch import`, which it checks."""
        if decimal_mark not in (None, ".", ","):
            raise ResultsError(f"--decimal must be . or , and not {decimal_mark!r}")
        for flag, text in (("--project", project), ("--machine", machine), ("--commit", commit)):
            if text is not None:
                as_text(text.strip(), flag)
        repository = Repository.find(repo or ".")
        if repo and repository is None:
            raise ResultsError(f"--repo {repo} is not a git repository; name the project's clone, or leave it out")
        commit = commit and _full_commit(commit.strip(), repository, must_exist=repo is not None)
        params = dict(map(_param, assignments))
        return cls(project, commit, repository, machine, params, encoding and _codec(encoding), decimal_mark)


def _full_commit(revision: str, repository: Repository | None, *, must_exist: bool) -> str:
    """Any git revision. What git does not know is kept as a label, unless it could only be meant for git."""
    if repository and (found := repository.resolve(revision)):
        return found
    if must_exist or revision.startswith(("HEAD", "@")):
        raise ResultsError(f"cannot find the commit {revision!r}; give its hash, or name its repository with --repo")
    return revision


def _param(assignment: str) -> tuple[str, int | str]:
    name, _, value = assignment.partition("=")
    if not name or not value:
        raise ResultsError(f"--param needs NAME=VALUE, such as context_length=8000, and not {assignment!r}")
    return name, param_value(value)


def _codec(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # unlike `codecs`, it refuses those that make no text, such as hex
    except LookupError:
        raise ResultsError(f"unknown --encoding {name!r}; use a name such as cp1252 or shift_jis") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
