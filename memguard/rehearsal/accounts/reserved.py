"""Tells memory that a call only reserves from memory that it uses."""

from __future__ import annotations

import mmap
import sys
import traceback

from memguard.rehearsal.words import names

if sys.platform != "win32":
    import resource

# NumPy's calls whose result takes no memory until it is written to.
RESERVING = names("zeros empty ndarray recarray empty_like bincount")
# Below this a block may come from the heap, and be used without a page fault.
_LEAST_BLOCK = 32 << 20
_FILLING_LIBRARIES = names("numpy pandas scipy sklearn")


def page_faults() -> int | None:
    return None if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def unused_part(allocated: int, faults_before: int | None) -> int:
    """How much of what was allocated since ``page_faults`` gave that count was never touched."""
    if allocated < _LEAST_BLOCK or faults_before is None:
        return 0
    unused = allocated - ((page_faults() or 0) - faults_before) * mmap.PAGESIZE
    return unused if unused >= _LEAST_BLOCK else 0


def may_have_been_reserving(error: MemoryError) -> bool:
    """Whether the code that was refused an array makes ones that it may never fill."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return False
    library = str(frames[-1].f_globals.get("__name__")).partition(".")[0]
    return library not in _FILLING_LIBRARIES and not RESERVING.isdisjoint(
        frames[-1].f_code.co_names
    )
