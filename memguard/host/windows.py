"""Windows: a process's commit charge, and the room until the machine pages or can commit no more.

docs/reference.md links to Microsoft's description of both. The watcher imports this: standard
library only.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import time
from contextlib import suppress

from memguard.host.ceilings import RAM, Ceiling
from memguard.host.usage import Usage
from memguard.host.windows_api import Handle, first_ready, kernel32, last_error, open_process

_MIB, _GIB = 2**20, 2**30
_ALL_PROCESSES, _THIS_PROCESS = 2, -1
# The RAM that is left to Windows and to what the user is working in: this, or a share of less.
_KEPT, _KEPT_SHARE = 2 * _GIB, 1 / 4
# A page file that Windows manages grows to the larger of these, within a share of its volume.
_TIMES_RAM, _AT_LEAST, _VOLUME_SHARE = 3, 4 * _GIB, 1 / 8
_MEMORY_SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


class Counters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS, where the commit charge is called ``PagefileUsage``."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("faults", ctypes.c_uint32),
        ("highest_working_set", ctypes.c_size_t),
        ("working_set", ctypes.c_size_t),
        ("_pools", ctypes.c_size_t * 4),
        ("commit", ctypes.c_size_t),
        ("highest_commit", ctypes.c_size_t),
    )


class MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("_load", ctypes.c_uint32),
        *((name, ctypes.c_uint64) for name in ("ram", "free_ram", "commit_limit", "free_commit")),
        ("_address_space", ctypes.c_uint64 * 3),
    )


class _Entry(ctypes.Structure):
    """PROCESSENTRY32W."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("size", "_usage", "pid")),
        ("_heap", ctypes.c_size_t),
        *((name, ctypes.c_uint32) for name in ("_module", "_threads", "parent", "_rank", "_flags")),
        ("_name", ctypes.c_uint16 * 260),
    )


def counters(process: Handle | None = None) -> Counters:
    """Those of this process, unless another is given."""
    found = Counters(ctypes.sizeof(Counters))
    if not kernel32().K32GetProcessMemoryInfo(
        process or _THIS_PROCESS, ctypes.byref(found), found.size
    ):
        raise last_error()
    return found


def usage(pid: int) -> Usage | None:
    """The commit charge includes what is paged out, and what is allocated but not yet written."""
    with suppress(OSError):
        process = None if pid == os.getpid() else open_process(pid)
        if process is None or not first_ready([process], 0):
            found, start = counters(process), _start(process) if process else _own_start()
            return Usage(found.commit, found.highest_commit, start)
    return None


def _start(process: Handle | int) -> int:
    times = [ctypes.c_uint64() for _ in range(4)]
    kernel32().GetProcessTimes(process, *map(ctypes.byref, times))
    return times[0].value


@functools.cache
def _own_start() -> int:
    return _start(_THIS_PROCESS)


def exit_code(pid: int, seconds: float) -> int | None:
    """None if the process doesn't end within that time."""
    process, code = open_process(pid), ctypes.c_uint32()
    if not first_ready([process], seconds):
        return None
    kernel32().GetExitCodeProcess(process, ctypes.byref(code))
    return code.value


def clock() -> int:
    """The time, on the scale of ``Usage.start``. No process that starts later gets less."""
    now = ctypes.c_uint64()
    kernel32().GetSystemTimeAsFileTime(ctypes.byref(now))
    return now.value


def descendants(root: int) -> dict[int, int]:
    """This lists every process of the machine, which takes milliseconds."""
    snapshot = Handle(kernel32().CreateToolhelp32Snapshot(_ALL_PROCESSES, 0))
    entry, by_parent = _Entry(ctypes.sizeof(_Entry)), dict[int, list[int]]()
    place, step = ctypes.byref(entry), kernel32().Process32FirstW
    while step(snapshot, place):
        by_parent.setdefault(entry.parent, []).append(entry.pid)
        step = kernel32().Process32NextW
    found, queue = {}, [root]
    for parent in queue:
        for child in by_parent.pop(parent, ()):
            if child != root:
                found[child] = parent
                queue.append(child)
    return found


def memory_status() -> MemoryStatus:
    found = MemoryStatus(ctypes.sizeof(MemoryStatus))
    if not kernel32().GlobalMemoryStatusEx(ctypes.byref(found)):
        raise last_error()
    return found


def ram(held: int) -> Ceiling:
    """The room for a caller that holds ``held``.

    It ends where no more can be committed, or where the caller's own data would be paged out even
    with the idle programs out of RAM.
    """
    status = memory_status()
    in_ram = max(status.free_ram, status.ram - min(_KEPT, int(status.ram * _KEPT_SHARE)) - held)
    free = min(in_ram, committable(status))
    # What is committed and never touched takes no RAM, so the total may be above it.
    return Ceiling(max(status.ram, held + free), free, RAM)


def committable(status: MemoryStatus) -> int:
    """The most that Windows would still commit, with its page files grown as far as they may."""
    present, most, disk = status.commit_limit - status.ram, 0, 0
    # With less, there is no page file, or a job such as a container's has a limit of its own.
    for drive, size in _page_files() if present > 0 else ():
        with suppress(OSError):
            volume, free = _disk(drive, int(time.monotonic()))
            most += size or min(
                max(_TIMES_RAM * status.ram, _AT_LEAST), int(volume * _VOLUME_SHARE)
            )
            disk += max(0, free - _GIB)
    return int(status.free_commit + max(0, min(most - present, disk)))


@functools.lru_cache(maxsize=16)
def _disk(drive: str, second: int) -> tuple[int, int]:
    """A drive's size and free space, read once in each second."""
    import shutil

    found = shutil.disk_usage(drive + "\\")
    return found.total, found.free


@functools.cache
def _page_files() -> list[tuple[str, int]]:
    lines: list[str] | str = []
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_SETTINGS) as key:
            lines = winreg.QueryValueEx(key, "PagingFiles")[0] or []
    return parse_page_files([lines] if isinstance(lines, str) else lines)


def parse_page_files(lines: list[str]) -> list[tuple[str, int]]:
    """The drive of each page file and its largest size, which is 0 if Windows manages it.

    A line is a path, and then perhaps its least and most megabytes. The drive ``?`` is any.
    """
    found = []
    for path, *sizes in filter(None, map(str.split, lines)):
        drive = os.environ.get("SYSTEMDRIVE", "C:") if path[0] == "?" else path[:2]
        found.append((drive, int(sizes[-1]) * _MIB if sizes and sizes[-1].isdigit() else 0))
    return found
