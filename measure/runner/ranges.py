"""Turns the range that a user gives into commits, in the order in which to measure them."""

import shlex
import sys
from pathlib import Path

from asv.repo import NoSuchNameError
from asv.results import get_existing_hashes

from longwatch.measure.console import say
from longwatch.measure.runner.checkouts.project import AsvProject
from longwatch.measure.runner.new_commits import new_commits
from longwatch.measure.runner.session import Session
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository

_HASH_FILE = "HASHFILE:"


def resolve_range(session: Session, range_spec: str | None, *, is_lone_name_one_commit: bool = False) -> list[str]:
    """Only `NEW` may hold no commit. To asv a lone name means the commit with all its ancestors."""
    project = session.project
    repository = project.repository
    if range_spec in ("NEW", "ALL") and repository and repository.is_shallow():
        say(f"Warning: this clone is shallow, so {range_spec} may miss commits: run `git fetch --unshallow`.")
    if range_spec == "NEW":
        new = new_commits(session)
        session.details["new"] = new.spans
        return new.hashes
    hashes = _named_by_asv(project, range_spec)
    if hashes is None and range_spec and repository:
        lone = is_lone_name_one_commit and not range_spec.startswith("^") and repository.resolve(range_spec)
        hashes = [lone] if lone else commits_in(repository, range_spec)
    elif hashes is None:
        hashes = project.asv_repo.get_hashes_from_range(range_spec)
    if not hashes:
        raise ResultsError(f"{range_spec} names no commit here: give a commit, or a range such as OLD..NEW.")
    return hashes


def commits_in(repository: Repository, range_spec: str) -> list[str]:
    """As asv reads a range, newest first, but with a message in place of its traceback."""
    try:
        hashes = repository.first_parents(*shlex.split(range_spec))
    except ValueError:
        hashes = None
    if hashes is None:
        raise unknown_commit(repository, range_spec)
    if not hashes:
        raise ResultsError(f"The range {range_spec!r} holds no commit: write it as OLD..NEW, which leaves OLD out.")
    return hashes


def unknown_commit(repository: Repository, revision: str) -> ResultsError:
    is_shallow = repository.is_shallow()
    fix = "this clone is shallow, so run `git fetch --unshallow`" if is_shallow else "check the name, or fetch it"
    return ResultsError(f"Unknown commit or range {revision!r}: {fix}.")


def _named_by_asv(project: AsvProject, word: str | None) -> list[str] | None:
    """The commits of one of asv's own words for a range, and None for any other."""
    conf, repo = project.conf, project.asv_repo
    if word in (None, "HEAD"):
        try:
            return list(dict.fromkeys(map(repo.get_hash_from_name, ["HEAD"] if word else conf.branches)))
        except NoSuchNameError as error:
            raise ResultsError(f"Unknown branch {error} in configuration") from None
    if word == "ALL":
        return list(repo.get_new_branch_commits(conf.branches, []))
    if word == "EXISTING":
        return list(get_existing_hashes(conf.results_dir))
    if word == "TAGS":
        return list(dict.fromkeys(reversed(repo.get_tags().values())))
    if not word or not word.startswith(_HASH_FILE):
        return None
    path, hashes = word.removeprefix(_HASH_FILE), []
    for name in (sys.stdin.read() if path == "-" else Path(path).read_text("utf-8-sig", "replace")).split():
        try:
            hashes.append(repo.get_hash_from_name(name))
        except NoSuchNameError:
            say(f"Warning: {path} names the unknown commit {name}.")
    return hashes
