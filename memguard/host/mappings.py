"""Which of this process's addresses are backed by files, and so don't count as used."""

from __future__ import annotations

import mmap
import os
import re
from typing import NamedTuple

from memguard.host import native
from memguard.host.proc import read

# These have a path too, but live in memory.
_IN_MEMORY = (b"/dev/", b"/memfd:", b"/SYSV", b"/run/shm/")
_OF_A_FILE = re.compile(rb"^(\w+)-(\w+) .(.).(.) \w+ (\S+ \d+) +(/.*)", re.MULTILINE)
# A page has eight bytes in /proc/self/pagemap. The last is 128 to 159 if it is the process's own.
_ENTRY = 8
_OWN_PAGE = bytes(range(128, 160))


class FileMapping(NamedTuple):
    """A range of addresses that shows a file. ``file`` is its device and inode."""

    start: int
    end: int
    is_writable: bool
    is_shared: bool
    file: bytes


def of_files() -> list[FileMapping]:
    """Each mapping of a file, in order. There are none where the system doesn't tell."""
    return [
        FileMapping(int(start, 16), int(end, 16), writes == b"w", sharing == b"s", file)
        for start, end, writes, sharing, file, path in _OF_A_FILE.findall(read("/proc/self/maps"))
        if not path.startswith(_IN_MEMORY)
    ]


def at(address: int) -> FileMapping | None:
    """The mapping of a file that has this address, if any."""
    return next((each for each in of_files() if each.start <= address < each.end), None)


def growth_if_written(address: int, size: int) -> int:
    """How much more memory would be used after a write to all of a block."""
    mapping = at(address + size // 2)
    if mapping is None:
        return native.untouched(address, size)
    if mapping.is_shared:
        return 0
    descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
    try:
        first, count = address // mmap.PAGESIZE, size // mmap.PAGESIZE
        entries = os.pread(descriptor, count * _ENTRY, first * _ENTRY)
    finally:
        os.close(descriptor)
    return len(entries[_ENTRY - 1 :: _ENTRY].translate(None, _OWN_PAGE)) * mmap.PAGESIZE
