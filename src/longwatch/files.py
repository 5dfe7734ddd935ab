"""Writes a file whole or not at all. It stands above the packages, since `engine` and `measure` share no other."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FULL_DISK_FIX = "free some space and try again"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which then takes the file's place. A reader, a kill or a full disk never leaves a part.

    The file keeps its permissions, a link is followed, and an OSError names `path` and not the draft.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)  # a pipe or a device, which has no content to keep
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.part")
    try:
        draft.touch()
        if target.exists():
            if not os.access(target, os.W_OK, effective_ids=True):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            with suppress(OSError):  # only root may give a file away
                os.chown(draft, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def cause_and_fix(error: OSError, other_fix: str) -> str:
    """On a full disk, another name would not help."""
    return f"{error.strerror}; {FULL_DISK_FIX if is_disk_full(error) else other_fix}"
