"""Keeping large arrays in unnamed files, which the system pages out when RAM is short.

``allocator`` gives new blocks a file while a run lasts, and ``variables`` moves existing ones.
Either way the block still belongs to malloc (``own_mappings``), and a file from ``files`` is
mapped over its pages (``blocks``). ``imports`` finds where libraries call malloc, and ``stubs``
sends their large requests to the allocator, which asks the run's ``placement``. ``forecasts``
sizes a cell that spills. docs/how-it-works.md has the reasons.
"""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from memguard import watch
from memguard.errors import OptionError
from memguard.host import facilities, machine_code

if TYPE_CHECKING:
    from memguard.spilling.placement import Placement

SWAPS_BY_ITSELF = "This system moves memory to disk by itself, so memguard spills nothing."

# Of the free memory, the first bytes are for what can't be spilled and for the system to page the
# files through. New blocks get a share of the rest, and a little in any case.
_KEPT_BACK, _SHARE, _LEAST = 10**9, 0.25, 24 * 10**6

# Of the runs that spill. The last one decides.
placements: list[Placement] = []


def allowance(free: int) -> int:
    """How much a run may take before its new blocks go to disk."""
    return round(min(free * _SHARE, _LEAST) + max(free - _KEPT_BACK, 0) * _SHARE)


def swaps_by_itself() -> bool:
    return sys.platform in ("darwin", "win32")


def obstacle() -> str:
    """Why nothing can be spilled on this system. Empty if it can."""
    if swaps_by_itself():
        return SWAPS_BY_ITSELF
    if not (facilities.available().proc and _has_glibc_malloc()):
        return "Spilling needs Linux on x86-64 with glibc's malloc, so nothing is spilled."
    return ""


def folder() -> str:
    """The folder for the files. Raises ``OptionError`` if there is none that will do."""
    from memguard.spilling import files

    return files.folder()


def begin(place: str, in_ram: int) -> Placement:
    """Put new large blocks in the folder ``place``, once the run has taken ``in_ram``."""
    with watch.unguarded():
        from memguard.spilling import allocator
        from memguard.spilling.placement import Placement

        allocator.add(placement := Placement(place, in_ram))
    return placement


def end(placement: Placement) -> None:
    from memguard.sandbox.forking import signals_deferred
    from memguard.spilling import allocator

    with signals_deferred(), watch.unguarded():
        allocator.remove(placement)


def disk_room() -> int | None:
    """How much can be spilled now. None if nothing can on this system."""
    if not obstacle():
        from memguard.spilling import files

        with suppress(OptionError, OSError):
            return files.room(files.folder())
    return None


@functools.cache
def _has_glibc_malloc() -> bool:
    if not machine_code.can_run():
        return False
    from memguard.spilling import own_mappings

    return own_mappings.is_in_use()
