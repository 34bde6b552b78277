"""Whether a block of this process's memory has been written to."""

from __future__ import annotations

import ctypes
import mmap
import sys

from memguard.host import proc
from memguard.host.native import function, malloc_spare

_PROBES = 64


def resident_share(address: int, size: int) -> float:
    """Judged from a few pages. 1 where the system doesn't tell."""
    arguments = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    mincore = function("mincore", ctypes.c_int, *arguments) if sys.platform == "linux" else None
    if not mincore:
        return 1
    flag, resident = ctypes.c_ubyte(), 0
    for probe in range(_PROBES):
        place = address + size * (2 * probe + 1) // (2 * _PROBES)
        failed = mincore(place - place % mmap.PAGESIZE, 1, ctypes.byref(flag))
        resident += bool(failed or flag.value & 1)
    return resident / _PROBES


def resident_spare() -> int:
    """What malloc could hand out again with no growth: not the pages that it has given back."""
    spare, top = malloc_spare(), function("sbrk", ctypes.c_size_t, ctypes.c_ssize_t)
    start = proc.heap_start() if spare else 0
    size = top(0) - start if start else 0
    return max(0, round(spare - size * (1 - resident_share(start, size))))
