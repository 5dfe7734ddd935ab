"""Splits the time of steps into phases."""

from collections.abc import Mapping
from time import perf_counter

import torch

PHASES = ("index", "attention", "kv_write", "linear", "sampling", "scheduling", "other")


class PhaseClock:
    """`lap(phase)` charges the time since the previous lap to that phase.

    A GPU runs behind the host, so there the laps mean something only with `use_events`, at the cost of a sync a step.
    """

    def __init__(self, use_events: bool, communicates: bool = False, has_experts: bool = False) -> None:
        self.seconds = dict.fromkeys([*PHASES, *["experts"] * has_experts, *["communication"] * communicates], 0.0)
        self._use_events = use_events
        self._events: list[tuple[str, torch.cuda.Event]] = []
        self._last = 0.0

    def start(self) -> None:
        self._events.clear()
        self._last = perf_counter()
        self.lap("other")

    def lap(self, phase: str) -> None:
        if self._use_events:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._events.append((phase, event))
        else:
            now = perf_counter()
            self.seconds[phase] += now - self._last
            self._last = now

    def charge(self, phase_s: Mapping[str, float]) -> None:
        """Give phases some of the time since the previous lap, which native code or a rank has measured."""
        for phase, seconds in phase_s.items():
            self.seconds[phase] += seconds
            self._last += seconds

    def stop(self) -> None:
        self.lap("other")
        if self._use_events:
            self._events[-1][1].synchronize()
            for (_, before), (phase, after) in zip(self._events, self._events[1:], strict=False):
                self.seconds[phase] += before.elapsed_time(after) / 1000
