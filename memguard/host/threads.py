"""Another process's threads, on Linux. The watcher imports this: standard library only."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import suppress
from typing import NamedTuple

from memguard.host import native, proc

_STATUS = re.compile(rb"\nState:\s*(\S).*\nSigPnd:\s*(\w+).*\nSigBlk:\s*(\w+)", re.DOTALL)
# On x86-64. glibc has had a function for it only since 2.30.
_TGKILL = 234


class ThreadStatus(NamedTuple):
    """Whether a thread waits for something other than the disk, and its signals as bit masks."""

    is_asleep: bool
    pending: int
    blocked: int

    def blocks(self, number: int) -> bool:
        return bool(self.blocked >> (number - 1) & 1)

    def has_pending(self, number: int) -> bool:
        return bool(self.pending >> (number - 1) & 1)


def of(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def status(pid: int, thread: int) -> ThreadStatus | None:
    """None once the thread has ended."""
    found = _STATUS.search(proc.read(f"/proc/{pid}/task/{thread}/status"))
    return found and ThreadStatus(found[1] == b"S", int(found[2], 16), int(found[3], 16))


def send(pid: int, thread: int, number: int) -> None:
    """Send a signal to one thread."""
    native.function("syscall", ctypes.c_long, *[ctypes.c_long] * 4)(_TGKILL, pid, thread, number)


def has_terminal(pid: int) -> bool:
    fields = proc.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return fields[4:5] != [b"0"]
