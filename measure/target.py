"""Whose code a measurement describes: the project, the commit, and whether the tree had edits."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from longwatch.results.errors import NoResultsError, ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.project import folder_project
from longwatch.results.records import Commit
from longwatch.results.store import list_projects
from longwatch.results.store.database import Database

_MAX_NAME_CHARACTERS = 200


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

    @classmethod
    def named(cls, project: str | None, revision: str | None, folder: Path | None, db: str | None) -> Self | None:
        """What --project, --commit and --repo name, if any is given.

        A revision that git does not know is a label, dated when first measured.
        """
        if project is None and revision is None and folder is None:
            return None
        project, revision = checked_name(project, "--project"), checked_name(revision, "--commit")
        repository = Repository.find(folder or ".")
        if folder and repository is None:
            raise ResultsError(f"--repo {folder} is not a git repository; name the server's clone, or leave it out")
        own_project = folder_project(folder)
        project = project or own_project or _only_project(db)
        if revision is None:
            # Any other repository's HEAD says nothing about the server.
            if repository is None or not (folder or project == own_project):
                raise ResultsError("pass --commit with the server's commit or version, such as --commit 0.11.2")
            revision = "HEAD"
        if repository and repository.resolve(revision):
            return cls(project, repository.commit(revision), repository)
        if folder or revision.startswith(("HEAD", "@")):
            raise ResultsError(
                f"cannot find the commit {revision!r}; give its hash, or name its repository with --repo"
            )
        if ".." in revision:
            raise ResultsError(f"--commit {revision!r} would read as a range; give one commit or version")
        return cls(project, Commit(revision, datetime.now(UTC)))


def checked_name(text: str | None, flag: str) -> str | None:
    if text is not None and not (0 < len(text.strip()) <= _MAX_NAME_CHARACTERS and text.strip().isprintable()):
        raise ResultsError(f"{flag} needs 1 to {_MAX_NAME_CHARACTERS} printable characters; is a variable empty?")
    return text and text.strip()


def _only_project(db: str | None) -> str:
    try:
        known = list_projects(Database(db))
    except NoResultsError:
        known = []
    if len(known) != 1:
        raise ResultsError("pass --project with a name for the server, such as --project my-server")
    return known[0]
