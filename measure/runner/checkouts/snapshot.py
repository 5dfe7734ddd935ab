"""Makes a commit of the working tree, and leaves its files, index, branches and stash as they are."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from longwatch.measure.console import say
from longwatch.measure.runner.patching import with_variables
from longwatch.results.history.git import Repository, run_git

# A larger file that git does not track is data, and would stay in .git for weeks.
_MAX_NEW_FILE_BYTES = 10 << 20
_IDENTITY = ("user.name=Longwatch", "user.email=longwatch@localhost")


def commit_working_tree(repository: Repository, outputs: Sequence[Path]) -> str:
    """With the new files that git does not ignore, unless they are in one of the folders `outputs`."""
    root, outputs = repository.root.resolve(), [folder.resolve() for folder in outputs]

    def git(*arguments: str, stdin: bytes = b"") -> str:
        return os.fsdecode(run_git(*arguments, folder=root, stdin=stdin, config=_IDENTITY)).rstrip("\n")

    new = []
    for name in git("ls-files", "-z", "--others", "--exclude-standard", "--exclude=longwatch.db*").split("\0"):
        path = root / name
        if path.is_file() and not any(map(path.is_relative_to, outputs)):
            if path.stat().st_size <= _MAX_NEW_FILE_BYTES:
                new.append(name)
            else:
                say(f"Warning: WORKTREE leaves out {name}, a large new file. `git add` takes it in.")
    with tempfile.TemporaryDirectory() as scratch:
        index = shutil.copy2(root / git("rev-parse", "--git-path", "index"), scratch)
        with with_variables({"GIT_INDEX_FILE": index}):
            git("add", "--update")
            git("update-index", "--add", "-z", "--stdin", stdin=b"".join(os.fsencode(name) + b"\0" for name in new))
            return git("commit-tree", "--no-gpg-sign", "-p", "HEAD", "-m", "The working tree", git("write-tree"))


def lending_objects(repository: Repository) -> AbstractContextManager[None]:
    """In the block, any clone can check such a commit out. One of a shallow repository has only the branches."""
    objects = os.fsdecode(run_git("rev-parse", "--git-path", "objects", folder=repository.root)).rstrip("\n")
    return with_variables({"GIT_ALTERNATE_OBJECT_DIRECTORIES": str((repository.root / objects).resolve())})
