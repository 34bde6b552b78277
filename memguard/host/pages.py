"""Whether a block of this process's memory has been written to."""

from __future__ import annotations

import ctypes
import mmap
import sys

from memguard.host.native import function, malloc_spare, trial_blocks, untouched

_PROBES = 64
_BLOCK, _MOST_BLOCKS = 8 << 20, 128


def resident_share(address: int, size: int) -> float:
    """The share of a block that is resident, from a few pages. 1 where the system doesn't tell."""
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
    """What malloc could hand out again with no growth, in blocks as large as a long column.

    Most free memory lies in smaller pieces, or has been given back, so the blocks are asked for.
    """
    usable = 0
    with trial_blocks(_BLOCK) as take:
        for _ in range(min(malloc_spare() // _BLOCK, _MOST_BLOCKS)):
            resident = _BLOCK - untouched(address, _BLOCK) if (address := take()) else 0
            if resident < _BLOCK / 8:
                break
            usable += resident
    return usable
