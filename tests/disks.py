"""Folders that are read-only, and disks that are full."""

import os
import resource
import signal
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def read_only(folder):
    """Permissions do not hold root, so root gets a mount."""
    if os.geteuid():
        do, undo = ["chmod", "-R", "a-w", folder], ["chmod", "-R", "u+w", folder]
    else:
        do, undo = ["mount", "--bind", "-o", "ro", folder, folder], ["umount", "--lazy", folder]
    if subprocess.run(do, capture_output=True).returncode:
        pytest.skip("root may not mount here, and permissions do not hold it")
    try:
        with pytest.raises(OSError):
            (folder / "probe").touch()
        yield
    finally:
        subprocess.run(undo, check=True)


@contextmanager
def no_file_beyond(size_bytes):
    """A full disk, as near as a test comes without mounting one."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
