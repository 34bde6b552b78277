"""Resident memory and processes, for gVisor and for systems with no module of their own.

gVisor has the plainer files of /proc, which are several times quicker to read than psutil.
"""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress

import psutil

from memguard.host import proc
from memguard.host.ceilings import RAM, Ceiling
from memguard.host.usage import Usage


def usage(pid: int) -> Usage | None:
    """None for a zombie too, which has no memory at all."""
    if sys.platform == "linux":
        pages, facts = proc.read(f"/proc/{pid}/statm").split(), proc.stat(pid)
        # The shared pages are mostly mapped files.
        size = (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0
        return Usage(size, size, facts.start_time) if facts and size else None
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        size = process.memory_info().rss
        return Usage(size, size, int(process.create_time())) if size else None
    return None


def less_shared_pages(size: int, pid: int, parent: int) -> int:
    """A process's ``size``, or if it is a fork only what it doesn't share with its parent."""
    with suppress(psutil.Error):
        if command(pid) == command(parent):
            process = psutil.Process(pid)
            # psutil 8 has the new name.
            exact = getattr(process, "memory_footprint", None) or process.memory_full_info
            return min(size, int(exact().uss))
    return size


def descendants(root: int) -> dict[int, int]:
    if sys.platform == "linux":
        return proc.descendants(root)
    found = {}
    with suppress(psutil.Error):
        for child in psutil.Process(root).children(recursive=True):
            with suppress(psutil.Error):
                found[child.pid] = child.ppid()
    return found


def ram(held: int) -> Ceiling:
    memory = psutil.virtual_memory()
    return Ceiling(memory.total, memory.available, RAM)


def command(pid: int) -> bytes:
    if sys.platform == "linux":
        return proc.command(pid)
    try:
        return " ".join(psutil.Process(pid).cmdline()).encode(errors="replace")
    except (psutil.Error, OSError):
        return b""


def kill(pid: int) -> None:
    with suppress(psutil.Error):
        psutil.Process(pid).kill()
