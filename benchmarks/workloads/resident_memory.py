"""Reads a process's peak memory without importing torch, which would add to it."""

import re
import resource
from pathlib import Path


def peak_resident_bytes(pid: int | None = None) -> int:
    status = Path(f"/proc/{pid or 'self'}/status")
    if not status.exists() and pid:
        import psutil  # without /proc, another process tells only what it holds now

        return int(psutil.Process(pid).memory_info().rss)
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes
    # Unlike ru_maxrss, VmHWM does not inherit the peak of the process that started this one.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
