"""Reads the clock and the peak memory, on a CPU or a GPU."""

import time

import torch

from .resident_memory import peak_resident_bytes


def clock_s(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_memory_bytes(device: torch.device) -> int:
    """The most that this process has held: device memory on a GPU, and resident memory otherwise."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident_bytes()
