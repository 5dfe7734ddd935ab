"""Reads the clock and the peak memory, on a CPU or a GPU. `stats` is the engine's, and adds its ranks."""

import time
from typing import Any

import psutil
import torch

from .resident_memory import peak_resident_bytes


def clock_s(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def cpu_s(stats: Any) -> float:
    return time.process_time() + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in rank_pids(stats))


def peak_memory_bytes(device: torch.device, stats: Any = None) -> int:
    """The sum of the most that each process has held: device memory on a GPU, and resident memory otherwise."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) + getattr(stats, "rank_device_bytes", 0)
    return peak_resident_bytes() + sum(map(peak_resident_bytes, rank_pids(stats)))


def rank_pids(stats: Any) -> tuple[int, ...]:
    return getattr(stats, "rank_pids", ())  # old commits have no ranks
