"""This process's resident memory, its highest so far, and the pages that it has touched."""

from __future__ import annotations

import mmap
import os
import sys
from typing import NamedTuple

from memguard.host import portable, proc

if sys.platform == "win32":
    from memguard.host import windows
else:
    import resource


class Resident(NamedTuple):
    """Bytes that no file backs: now, and at their highest since the process began."""

    now: int
    highest: int


def resident() -> Resident:
    pid = os.getpid()
    if status := proc.status(pid) if sys.platform == "linux" else None:
        return Resident(status.used, status.high_water - status.file)
    if sys.platform == "win32":
        own = windows.counters()
        # Wine counts no faults, and keeps the peak of the working set alone.
        fallen = 0 if own.faults else own.highest_working_set - own.working_set
        return Resident(own.commit, own.highest_commit + fallen)
    usage = portable.usage(pid)
    assert usage
    if sys.platform == "darwin":
        return Resident(usage.now, usage.highest)
    import psutil

    highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Resident(usage.now, highest - (psutil.Process().memory_info().rss - usage.now))


def touched() -> int:
    """The bytes of all the pages that have been touched for the first time, or copied."""
    if sys.platform == "win32":
        return int(windows.counters().faults) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE
