"""Deciding that a run is about to get the kernel killed. Standard library only."""

from __future__ import annotations

import sys
import time

from memguard.host import proc
from memguard.watch import thresholds
from memguard.watch.shared_state import SharedState

# A run that has grown this much since it was told to stop is not stopping.
_STILL_GROWING = 2 * thresholds.MB
# How late a busy machine may let the watcher look again.
_LATENCY = 0.015
_INTERVAL_WHILE_GROWING = 0.0003


def kill_level(shared: SharedState) -> int:
    """The used memory at which the kernel would be killed. A system that can swap doesn't kill."""
    declared = shared.rescue.declared_limit
    # A kernel that was already past a declared limit has shown that nothing enforces it.
    if declared <= shared.baseline:
        declared = sys.maxsize
    # Where others have taken more than all that the kernel holds, the system kills one of those.
    is_spared = shared.has_swap or shared.real_limit - shared.ceiling > shared.used
    return declared if is_spared or not shared.ceiling else min(declared, shared.ceiling)


class RescueTrigger:
    """Follows the kernel's own growth from the stop threshold of the real limit upwards.

    It takes no lock, since the kernel may hold that while a runaway call has the GIL.
    """

    def __init__(self, pid: int, shared: SharedState) -> None:
        self._pid, self._shared = pid, shared
        self._run = self._older_children = 0
        self._at_stop: int | None = None
        self._last = (0.0, 0)
        # The seconds until it wants to look again, if sooner than the poller does.
        self.interval: float | None = None

    def is_due(self) -> bool:
        shared, self.interval = self._shared, None
        own = proc.status(self._pid) if shared.epoch and shared.enforce else None
        if own is None:
            return False
        if shared.outermost != self._run:
            self._run, self._older_children, self._at_stop = shared.outermost, shared.children, None
        # What workers add is no reason to end the kernel, since they can be ended instead.
        used = own.used + min(shared.children, self._older_children)
        now, (then, before) = time.monotonic(), self._last
        self._last = now, own.used
        at = thresholds.for_limit(kill_level(shared), shared.baseline)
        if used < at.stop:
            self._at_stop = None
            return False
        if self._at_stop is None:
            self._at_stop = own.used
        if own.used <= before:
            return False
        self.interval = _INTERVAL_WHILE_GROWING
        # Listed code is refused memory in time, and its kernel must not be ended for nothing.
        ahead = 0 if shared.refusable else (own.used - before) / (now - then) * _LATENCY
        margin = (at.limit - at.refusal) // 4
        level = max(at.refusal + margin, at.limit - margin - ahead)
        return used >= level and own.used >= self._at_stop + _STILL_GROWING
