"""Tells memory that a call only reserves from memory that it uses."""

from __future__ import annotations

import traceback

from memguard.host.portable import CHARGES_RESERVATIONS
from memguard.host.resident import touched
from memguard.words import names

# NumPy's calls whose result takes no memory until it is written to. Windows has none.
RESERVING = names(
    "" if CHARGES_RESERVATIONS else "zeros empty ndarray recarray empty_like bincount"
)
# Below this a block may come from the heap, and be used without a page fault.
_LEAST_BLOCK = 32 << 20
_FILLING_LIBRARIES = names("numpy pandas scipy sklearn")


def unused_part(allocated: int, touched_before: int | None) -> int:
    """How much of what was allocated since ``touched`` gave that count was never touched."""
    if allocated < _LEAST_BLOCK or touched_before is None or CHARGES_RESERVATIONS:
        return 0
    unused = allocated - (touched() - touched_before)
    return unused if unused >= _LEAST_BLOCK else 0


def may_have_been_reserving(error: BaseException) -> bool:
    """Whether the code that was refused an array makes ones that it may never fill."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return False
    library = str(frames[-1].f_globals.get("__name__")).partition(".")[0]
    return library not in _FILLING_LIBRARIES and not RESERVING.isdisjoint(
        frames[-1].f_code.co_names
    )
