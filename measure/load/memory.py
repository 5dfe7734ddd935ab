"""The memory of a server's process and all its descendants: resident, and on NVIDIA's GPUs."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import psutil
import pynvml

from longwatch.measure.load.errors import EndpointError

_SAMPLE_EVERY_S = 0.05
_SAMPLE_GPUS_EVERY_S = 0.25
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
        self.gpus = _find_gpus()

    @property
    def is_running(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        return False

    def sampled(self) -> AbstractContextManager[list[int]]:
        """Fills the list with totals in bytes, from before the block until after it."""
        return self._sampled(_resident_bytes, _SAMPLE_EVERY_S)

    def sampled_on_gpus(self) -> AbstractContextManager[list[int]]:
        """Likewise. The totals are 0 where there is no GPU, or NVML lists none of these processes."""
        return self._sampled(self._gpu_bytes, _SAMPLE_GPUS_EVERY_S) if self.gpus else nullcontext([0])

    @contextmanager
    def _sampled(self, read: Callable[[list[psutil.Process]], int], every_s: float) -> Iterator[list[int]]:
        family, is_over = self._family(), threading.Event()
        totals = [read(family)]

        def sample(family: list[psutil.Process]) -> None:
            listed_at = time.monotonic()
            while not is_over.wait(every_s):
                if time.monotonic() - listed_at > _LIST_CHILDREN_EVERY_S:
                    family, listed_at = self._family(), time.monotonic()
                totals.append(read(family))

        thread = threading.Thread(target=sample, args=(family,), daemon=True)
        thread.start()
        try:
            yield totals
        finally:
            is_over.set()
            thread.join()
        totals.append(read(self._family()))

    def _gpu_bytes(self, family: list[psutil.Process]) -> int:
        pids, total = {process.pid for process in family}, 0
        for gpu in self.gpus:
            with suppress(pynvml.NVMLError):
                users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
                total += sum(user.usedGpuMemory or 0 for user in users if user.pid in pids)
        return total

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


def _find_gpus() -> list[Any]:
    """NVML's handles. Without NVIDIA's driver there are none."""
    gpus = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # A job may be barred from the machine's other GPUs.
                gpus.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return gpus
