"""macOS: a process's physical footprint, and the room until memory pressure is critical.

The structures and thresholds are those of Apple's XNU, and docs/reference.md links to them. The
watcher imports this: standard library only.
"""

from __future__ import annotations

import ctypes
import functools
import os
import select
from typing import Any

from memguard.host.ceilings import RAM, Ceiling
from memguard.host.usage import Usage

_RUSAGE_INFO_V4, _HOST_VM_INFO64 = 4, 4
_NOTE_EXITSTATUS = 0x04000000
_MOST_CHILDREN = 4096
# Pressure is critical once less than this share of the RAM that isn't wired is left uncompressed.
_CRITICAL_SHARE = 1.2 * 0.29
# Assumed of memory that is yet to be compressed. The limit falls during a run if it does worse.
_COMPRESSION = 2


class _Rusage(ctypes.Structure):
    """``struct rusage_info_v4``."""

    _fields_ = (
        ("_uuid", ctypes.c_uint8 * 16),
        ("_counters", ctypes.c_uint64 * 7),
        ("footprint", ctypes.c_uint64),
        ("start", ctypes.c_uint64),
        ("exit", ctypes.c_uint64),
        ("_more_counters", ctypes.c_uint64 * 18),
        ("highest_footprint", ctypes.c_uint64),
        ("_last_counters", ctypes.c_uint64 * 6),
    )


class _Pages(ctypes.Structure):
    """``struct vm_statistics64``. ``free`` includes the speculative pages."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("free", "active", "inactive", "wired")),
        ("_events", ctypes.c_uint64 * 9),
        ("purgeable", ctypes.c_uint32),
        ("_speculative", ctypes.c_uint32),
        ("_compressor_events", ctypes.c_uint64 * 4),
        *((name, ctypes.c_uint32) for name in ("compressor", "_throttled", "_files", "anonymous")),
        ("_in_compressor", ctypes.c_uint64),
    )


# The last statistics, and what the caller held when they were new.
_seen = b"", 0


@functools.cache
def _library() -> Any:
    return ctypes.CDLL(None)


@functools.cache
def _machine() -> tuple[int, int]:
    """The port that answers for the machine, and the size of the pages that it counts."""
    # Under Rosetta the process's own pages are smaller than those.
    page = ctypes.c_size_t.in_dll(_library(), "vm_kernel_page_size").value
    return _library().mach_host_self(), page


def usage(pid: int) -> Usage | None:
    """The footprint includes what is compressed or swapped out, and no mapped file."""
    found = _Rusage()
    if _library().proc_pid_rusage(pid, _RUSAGE_INFO_V4, ctypes.byref(found)) or found.exit:
        return None
    return Usage(found.footprint, found.highest_footprint, found.start)


def descendants(root: int) -> dict[int, int]:
    found, queue, pids = {}, [root], (ctypes.c_int * _MOST_CHILDREN)()
    for parent in queue:
        count = _library().proc_listchildpids(parent, pids, ctypes.sizeof(pids))
        for child in pids[: max(count, 0)]:
            if child and child not in found:
                found[child] = parent
                queue.append(child)
    return found


@functools.cache
def exit_events(pid: int) -> Any:
    """A queue that gets one event, with the wait status, when the process ends."""
    bsd: Any = select
    queue, notes = bsd.kqueue(), bsd.KQ_NOTE_EXIT | _NOTE_EXITSTATUS
    queue.control([bsd.kevent(pid, bsd.KQ_FILTER_PROC, bsd.KQ_EV_ADD, notes)], 0)
    return queue


def ram(held: int) -> Ceiling:
    """The room for a caller that holds ``held``.

    It ends where compressing more would make the pressure critical, or where the caller's own data
    would no longer fit in RAM.
    """
    global _seen
    (port, page), pages = _machine(), _Pages()
    words = ctypes.c_uint32(ctypes.sizeof(pages) // 4)
    if _library().host_statistics64(
        port, _HOST_VM_INFO64, ctypes.byref(pages), ctypes.byref(words)
    ):
        raise OSError(f"macOS gave no memory statistics to process {os.getpid()}")
    # Asked more than a few times in a second, macOS repeats its last answer.
    if (raw := bytes(pages)) != _seen[0]:
        _seen = raw, held
    not_wired = (pages.free + pages.active + pages.inactive + pages.compressor) * page
    capacity = not_wired * (_CRITICAL_SHARE + (1 - _CRITICAL_SHARE) * _COMPRESSION)
    taken = (pages.anonymous - pages.purgeable + pages.compressor * _COMPRESSION) * page
    most = min(not_wired, _seen[1] + int(capacity - taken))
    return Ceiling(not_wired + pages.wired * page, max(0, most - held), RAM)
