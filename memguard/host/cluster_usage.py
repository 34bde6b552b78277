"""What the connected clusters hold, for the gauge and the dashboard."""

from __future__ import annotations

import _thread
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard import adapters
from memguard.sizes import format_size

_REFRESH_SECONDS = 1.0
# An older reading is of an earlier cell, or of a cluster that has stopped answering.
_STALE_SECONDS = 10.0


@dataclass(frozen=True)
class ClusterUsage:
    """One bar. No two count the same memory. ``total`` is 0 where there is no limit."""

    label: str
    used: int
    total: int
    note: str = ""

    def __str__(self) -> str:
        share = f" of {format_size(self.total)}" if self.total else ""
        note = f" ({self.note})" if self.note else ""
        return f"{self.label} {format_size(self.used)}{share}{note}"


_latest: tuple[ClusterUsage, ...] = ()
_taken = -_STALE_SECONDS
_asking = _thread.allocate_lock()


def cluster_usage() -> tuple[ClusterUsage, ...]:
    """The latest readings, at once. A thread of its own asks the clusters for the next."""
    global _latest
    connected = [usage for usage in adapters.loaded("usage") if usage.connection()]
    if not connected:
        _latest = ()
        return ()
    age = time.monotonic() - _taken
    if age > _REFRESH_SECONDS and _asking.acquire(blocking=False):
        try:
            # Not a threading.Thread, which a guard would take for one of its cell's.
            _thread.start_new_thread(_refresh, (connected,))
        except (RuntimeError, MemoryError):
            _asking.release()
    return _latest if age < _STALE_SECONDS else ()


def _refresh(connected: list[Any]) -> None:
    global _latest, _taken
    try:
        found: list[ClusterUsage] = []
        for usage in connected:
            with suppress(Exception):  # The cluster may be shutting down.
                found += usage.readings()
        _latest, _taken = tuple(found), time.monotonic()
    finally:
        _asking.release()


def describe_processes(sizes: list[int]) -> str:
    if len(sizes) < 2:
        return "1 process" if sizes else "none running"
    return f"{len(sizes)} processes, the largest {format_size(max(sizes))}"
