"""Memory and processes through psutil, for systems without Linux's /proc."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import psutil

from memguard.host.ceilings import RAM, Ceiling


def ram() -> Ceiling:
    memory = psutil.virtual_memory()
    return Ceiling(memory.total, memory.available, RAM)


def used() -> int:
    """What this process and its descendants hold."""
    return sum(used_by_each().values())


def used_by_each() -> dict[int, int]:
    own = psutil.Process()
    sizes = {own.pid: _resident(own)}
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            sizes[child.pid] = _unique(child)
    return sizes


def start_of(pid: int) -> int | None:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return int(process.create_time())
    return None


def descendants() -> dict[int, int]:
    """Each descendant of this process with its parent. Parents come first."""
    found = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found[child.pid] = child.ppid()
    return found


def command(pid: int) -> bytes:
    try:
        return " ".join(psutil.Process(pid).cmdline()).encode(errors="replace")
    except psutil.Error:
        return b""


def kill(pids: Collection[int]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            psutil.Process(pid).kill()


def _resident(process: psutil.Process) -> int:
    memory = process.memory_info()
    # Windows counts private bytes; where `shared` is given, it is mostly mapped files.
    private: int = getattr(memory, "private", memory.rss)
    return min(private, memory.rss - getattr(memory, "shared", 0))


def _unique(process: psutil.Process) -> int:
    try:
        return min(process.memory_full_info().uss, _resident(process))
    except psutil.AccessDenied:
        return _resident(process)
