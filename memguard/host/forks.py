"""What a child process inherits and how much memory it adds."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import time
from dataclasses import dataclass

from memguard.host import portable, proc

_LINUX = sys.platform == "linux"
# Walking page tables takes about this long for a byte of resident memory.
_WALK_SECONDS = 17e-3 / 1e9
_DARWIN_F_GETPATH = 50


@dataclass(frozen=True)
class SharedMapping:
    """A writable mapping whose changes other processes would see."""

    start: int
    size: int
    offset: int
    inode: int
    path: str


def _read(path: str) -> bytes:
    # Not open(): a contained child replaces it, and this is read every few milliseconds.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
    finally:
        os.close(descriptor)


def _kilobyte_fields(path: str, *names: bytes) -> list[int]:
    text = b"\n" + _read(path)
    return [int(text.split(b"\n" + name + b":")[1].split(None, 1)[0]) * 1024 for name in names]


class MemoryMap:
    """This process's mappings at one moment."""

    def __init__(self) -> None:
        self._lines = os.fsdecode(_read("/proc/self/maps")).split("\n")

    def shared_writable(self) -> list[SharedMapping]:
        found = []
        for line in self._lines:
            if " rw-s " in line or " rwxs " in line or " -w-s " in line:
                span, _, offset, _, inode, *path = line.split(None, 5)
                start, end = (int(address, 16) for address in span.split("-"))
                found.append(
                    SharedMapping(start, end - start, int(offset, 16), int(inode), "".join(path))
                )
        return found

    def libraries(self) -> set[str]:
        """The paths of the files mapped as code."""
        return {line[line.index("/") :] for line in self._lines if " r-xp " in line and "/" in line}


def open_descriptors() -> list[int]:
    """This process's descriptors, with the one that listed them, which is closed by now."""
    return [int(name) for name in os.listdir("/proc/self/fd")]


def descriptor_path(descriptor: int) -> str:
    """The path that a descriptor was opened at."""
    if _LINUX:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    if sys.platform == "win32":
        import msvcrt

        handle, path = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), (ctypes.c_wchar * 32768)()
        ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, path, len(path), 0)
        return str(path.value).removeprefix("\\\\?\\")
    import fcntl

    return os.fsdecode(fcntl.fcntl(descriptor, _DARWIN_F_GETPATH, bytes(1024)).rstrip(b"\0"))


def reopen_for_reading(descriptor: int) -> int:
    """A descriptor for the same file with a position and locks of its own."""
    # The way through /proc works for deleted files too.
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)


def data_size() -> int | None:
    """The bytes that count against a limit on allocations, or None where there is no such limit."""
    if sys.platform == "win32":
        return portable.held_by(os.getpid())
    try:
        return _kilobyte_fields("/proc/self/status", b"VmData")[0]
    except (OSError, IndexError):
        return None


def is_asleep(pid: int) -> bool:
    """Whether every thread of a process is waiting for something other than the disk."""
    try:
        stats = (_read(f"/proc/{pid}/task/{task}/stat") for task in os.listdir(f"/proc/{pid}/task"))
        return all(stat.rpartition(b")")[2].split()[0] == b"S" for stat in stats)
    except (OSError, IndexError):
        return False


def volunteer_for_oom_kill() -> None:
    """Make this process the first that Linux kills when memory runs out."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def held_by(pid: int) -> int:
    """The memory of one process that can't be reclaimed; 0 once it is gone."""
    status = proc.status(pid) if _LINUX else None
    return status.used if status else portable.held_by(pid)


class SpawnedMemory:
    """The memory that a process has added since some moment. It shares none with its parent."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.count_from_now()

    def count_from_now(self) -> int:
        """Start counting afresh, and return what the process holds now."""
        self._start = held_by(self._pid)
        return self._start

    def measure(self) -> int:
        return max(held_by(self._pid) - self._start, 0)

    ceiling = measure


class ForkMemory:
    """The memory that a fork adds to its parent's, copy-on-write pages included.

    The exact figure takes a walk over all page tables, a third of a second for 20 GB. So
    ``ceiling`` keeps an upper bound from two counters, and ``measure`` is for when that is high.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._resident, self._faults = self._counters() or (0, 0)
        self._measured, self._measured_resident = 0, self._resident
        self._measured_at = time.monotonic()
        self._ceiling = 0

    def ceiling(self) -> int:
        """An upper bound of the memory.

        Every new page raises the resident size, and every copied one is a fault.
        """
        if counters := self._counters():
            resident, faults = counters
            copied = (faults - self._faults) * mmap.PAGESIZE
            self._ceiling += max(resident - self._resident, 0) + copied
            self._resident, self._faults = counters
        return self._ceiling

    def is_stale(self) -> bool:
        """Whether to measure anyway: huge pages that replace freed ones move neither counter."""
        return time.monotonic() - self._measured_at > max(0.25, 10 * _WALK_SECONDS * self._resident)

    def measure(self, *, has_forked: bool = False) -> int:
        """The exact figure. A process's own pages stop looking private while it has a fork."""
        self.ceiling()
        grown = self._grown()
        try:
            rollup = f"/proc/{self._pid}/smaps_rollup"
            private = min(_kilobyte_fields(rollup, b"Private_Dirty", b"Anonymous"))
        except (OSError, IndexError):
            private = grown
        self._ceiling = self._measured = max(private, grown) if has_forked else private
        self._measured_resident, self._measured_at = self._resident, time.monotonic()
        return self._measured

    def held_at_least(self, size: int) -> None:
        """Take in the process's own figure, from just before it forked."""
        self.ceiling()
        if size > self._grown():
            self._measured, self._measured_resident = size, self._resident
            self._ceiling = max(self._ceiling, size)

    def _grown(self) -> int:
        """The last exact figure, with what has become resident since."""
        return max(self._measured + self._resident - self._measured_resident, 0)

    def _counters(self) -> tuple[int, int] | None:
        """Resident bytes that no file backs, and page faults. None once the process is gone."""
        try:
            resident, file_backed = map(int, _read(f"/proc/{self._pid}/statm").split()[1:3])
            stat = _read(f"/proc/{self._pid}/stat").rpartition(b")")[2].split()
            return (resident - file_backed) * mmap.PAGESIZE, int(stat[7]) + int(stat[9])
        except (OSError, ValueError, IndexError):
            return None
