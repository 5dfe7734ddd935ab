"""The resident memory of a server's process and all its descendants."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from longwatch.measure.load.errors import EndpointError

_SAMPLE_EVERY_S = 0.05
_LIST_CHILDREN_EVERY_S = 1  # That reads all of /proc, and would disturb the timing if it were done for each sample.


class ServerMemory:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        try:
            self._process = psutil.Process(pid)
            self._process.memory_info()
        except psutil.AccessDenied:
            raise EndpointError(f"--pid {pid} belongs to another user; run this as the server's user") from None
        except (psutil.Error, ValueError, OverflowError):
            raise EndpointError(f"--pid {pid} is no process on this machine; give the server's process id") from None

    @property
    def is_running(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        return False

    @contextmanager
    def sampled(self) -> Iterator[list[int]]:
        """Fills the list with totals in bytes, from before the block until after it."""
        family, is_over = self._family(), threading.Event()
        totals = [_resident_bytes(family)]

        def sample(family: list[psutil.Process]) -> None:
            listed_at = time.monotonic()
            while not is_over.wait(_SAMPLE_EVERY_S):
                if time.monotonic() - listed_at > _LIST_CHILDREN_EVERY_S:
                    family, listed_at = self._family(), time.monotonic()
                totals.append(_resident_bytes(family))

        thread = threading.Thread(target=sample, args=(family,), daemon=True)
        thread.start()
        try:
            yield totals
        finally:
            is_over.set()
            thread.join()
        totals.append(_resident_bytes(self._family()))

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            # The pid may be that of a script which started both the server and us.
            return [self._process, *(one for one in self._process.children(recursive=True) if one.pid != os.getpid())]
        return []


def _resident_bytes(family: list[psutil.Process]) -> int:
    total = 0
    for process in family:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total
