"""Whose code a measurement describes: the project, the commit, and whether the tree had edits."""

from dataclasses import dataclass
from typing import Self

from longwatch.results.history.git import Repository
from longwatch.results.records import Commit


@dataclass(frozen=True)
class Target:
    """`repository` is None where the commit is only a label. The two marks are those of `Run`."""

    project: str
    commit: Commit
    repository: Repository | None = None
    dirty: bool = False
    working_tree: bool = False

    @classmethod
    def in_place(cls, project: str, repository: Repository, revision: str = "HEAD") -> Self:
        """For code that runs from the working tree. With edits it is not HEAD, and so stays out of the history."""
        commit = repository.commit(revision)
        is_edited = commit.hash == repository.resolve("HEAD") and repository.has_edits()
        return cls(project, commit, repository, is_edited, is_edited)
