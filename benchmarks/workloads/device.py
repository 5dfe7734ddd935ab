"""Reads the clock and the peak memory, on a CPU or a GPU."""

import re
import resource
import time
from pathlib import Path

import torch


def clock_s(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_memory_bytes(device: torch.device) -> int:
    """The most that this process has held: device memory on a GPU, and resident memory otherwise."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes
    # Unlike ru_maxrss, VmHWM does not inherit the peak of the process that started this one.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
