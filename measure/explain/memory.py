"""Where a process's memory was allocated. memray sees `malloc` and `mmap`, so also arrays and tensors."""

import gc
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longwatch.measure.explain.stacks import Costs, Stack

_MAX_DEVICE_EVENTS = 1_000_000


@contextmanager
def memory_costs(*, at_peak: bool) -> Iterator[Costs]:
    """What the block allocated and held at its peak, or else still holds at its end. It is filled in afterwards."""
    from memray import FileFormat, FileReader, Tracker

    costs: Costs = defaultdict(float)
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    device = cuda.memory if cuda and cuda.is_available() else None
    if device:
        device._record_memory_history(context="alloc", stacks="python", max_entries=_MAX_DEVICE_EVENTS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "allocations")
        # Without Python's own allocator, small objects would be blamed on whoever happens to need a new arena.
        with Tracker(path, trace_python_allocators=True, file_format=FileFormat.AGGREGATED_ALLOCATIONS):
            yield costs
            gc.collect()
        with FileReader(path) as reader:
            read = reader.get_high_watermark_allocation_records if at_peak else reader.get_leaked_allocation_records
            for record in read():
                costs[tuple((file, line, name) for name, file, line in reversed(record.stack_trace()))] += record.size
    for events in device._snapshot()["device_traces"] if device else ():
        for stack, size in device_allocations(events, at_peak=at_peak):
            costs[stack] += size


def device_allocations(events: list[dict[str, Any]], *, at_peak: bool) -> Iterator[tuple[Stack, int]]:
    """The same of a GPU, from torch's record of its allocator."""
    if at_peak:
        signs, held, levels = {"alloc": 1, "free_completed": -1}, 0, [0]
        for event in events:
            held += signs.get(event["action"], 0) * event.get("size", 0)
            levels.append(held)
        events = events[: levels.index(max(levels))]
    latest = {event["addr"]: event for event in events if event["action"] in ("alloc", "free_completed")}
    for event in latest.values():
        if event["action"] == "alloc":
            yield tuple((one["filename"], one["line"], one["name"]) for one in reversed(event["frames"])), event["size"]
