"""Under which project, commit and machine the measurements of someone else's server are stored."""

import ipaddress
import socket
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

from longwatch.measure.load.address import Endpoint
from longwatch.results.errors import NoResultsError, ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.project import folder_project
from longwatch.results.records import Commit, Machine
from longwatch.results.store import list_projects
from longwatch.results.store.database import Database

_UNNAMED_REMOTE = "remote"
_MAX_NAME_CHARACTERS = 200


@dataclass(frozen=True)
class Filing:
    """`repository` is None where the commit is only a label."""

    project: str
    commit: Commit
    repository: Repository | None


def choose_filing(project: str | None, revision: str | None, folder: Path | None, db: str | None) -> Filing | None:
    """None if no results are to be stored. A revision that git does not know is a label, dated when first measured."""
    if project is None and revision is None and folder is None:
        return None
    project, revision = _checked(project, "--project"), _checked(revision, "--commit")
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
        return Filing(project, repository.commit(revision), repository)
    if folder or revision.startswith(("HEAD", "@")):
        raise ResultsError(f"cannot find the commit {revision!r}; give its hash, or name its repository with --repo")
    if ".." in revision:
        raise ResultsError(f"--commit {revision!r} would read as a range; give one commit or version")
    return Filing(project, Commit(revision, datetime.now(UTC)), None)


def server_machine(endpoint: Endpoint, name: str | None = None, *, remote: bool = False) -> Machine:
    """This machine's hardware for a server on it. Another's hardware is unknown, so its name alone identifies it."""
    if remote or not _is_this_host(endpoint.base.host or ""):
        return Machine.from_hardware(_checked(name, "--machine") or _UNNAMED_REMOTE, {})
    from longwatch.measure.machine import this_machine

    return this_machine(name)


def _is_this_host(host: str) -> bool:
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    if host in {"localhost", socket.gethostname().lower(), *own}:
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _only_project(db: str | None) -> str:
    try:
        known = list_projects(Database(db))
    except NoResultsError:
        known = []
    if len(known) != 1:
        raise ResultsError("pass --project with a name for the server, such as --project my-server")
    return known[0]


def _checked(text: str | None, flag: str) -> str | None:
    if text is not None and not (0 < len(text.strip()) <= _MAX_NAME_CHARACTERS and text.strip().isprintable()):
        raise ResultsError(f"{flag} needs 1 to {_MAX_NAME_CHARACTERS} printable characters; is a variable empty?")
    return text and text.strip()
