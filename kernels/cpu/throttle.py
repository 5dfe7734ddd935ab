"""Gives up threads while they have to wait for cores. No result depends on their number.

A decode step has hundreds of stages, and a thread that loses its core in one stops all others for a time slice.
Fewer threads that all run are much faster.
"""

import os
from time import monotonic

from longwatch.process import queued_s

_WATCH_S = 0.03
_MAX_WAIT = 0.25  # seconds a second; a thread that shares its core waits 0.5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.06, 1.0  # before a thread is tried again


class Throttle:
    def __init__(self) -> None:
        self._num_resting, self._pause_s = 0, _FIRST_PAUSE_S
        self._looked_at = self._retry_at = self._queued_s = 0.0
        self._has_waited = False

    def allowed(self, num_threads: int) -> int:
        if num_threads > 1 and (now := monotonic()) > self._looked_at + _WATCH_S:
            self._adjust(now, num_threads)
        return max(num_threads - self._num_resting, 1)

    def _adjust(self, now: float, num_threads: int) -> None:
        if os.environ.get("OMP_DYNAMIC", "").lower() == "false":
            self._num_resting, self._looked_at = 0, now
            return
        before, self._queued_s = self._queued_s, queued_s()
        wait, self._looked_at = (self._queued_s - before) / (now - self._looked_at), now
        if wait > _MAX_WAIT and not self._has_waited:  # threads that wake often share a core for a moment
            self._has_waited = True
        elif wait > _MAX_WAIT:
            self._num_resting = min(self._num_resting + max(int(wait), 1), num_threads - 1)
            self._retry_at, self._pause_s = now + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
        elif not self._num_resting:
            self._pause_s, self._has_waited = _FIRST_PAUSE_S, False
        elif now > self._retry_at:
            self._num_resting //= 2
