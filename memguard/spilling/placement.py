"""Which of a run's new blocks go to disk, and how that has gone."""

from __future__ import annotations

import os
import resource
import time
from typing import NamedTuple

from memguard import watch
from memguard.host import native, proc
from memguard.sizes import format_size
from memguard.spilling import blocks, files, own_mappings

# Used memory is read again after this much has been allocated.
_BYTES_BETWEEN_READINGS = 16 * 2**20
# malloc reuses smaller blocks than this, which is much faster than making a file.
_REUSED = 32 * 2**20
# Of smaller blocks than this, a file pays only once twice the allowance has been taken.
_SMALL = 2**19
# A run thrashes if it has read its files back this many times, and this much, and mostly waits.
_REREADS, _LEAST_REREAD, _MOST_BUSY = 3, 10**9, 0.5
_THRASHING_SECONDS = 5
_SECTOR = 512


class _Activity(NamedTuple):
    """The time, the processor's time, and the bytes that have been read from disk."""

    seconds: float
    busy: float
    read: int


class Placement:
    """Keeps a run's blocks in RAM until it has taken ``allowance``, and puts later ones on disk."""

    def __init__(self, folder: str, allowance: int) -> None:
        self.folder = folder
        self._allowance = allowance
        # What the run had taken at the last reading, and has asked for since.
        self._taken = self._unread = 0
        self._start = proc.status(os.getpid())
        if blocks.total():
            blocks.sweep()
        self._on_disk_before = blocks.total()
        self.most_on_disk = 0
        # Why a block could not be spilled.
        self.failure = ""
        self._first_activity = self._activity = _activity()
        self._is_thrashing = False

    def wants_disk(self, size: int) -> bool:
        allowed = self._allowance * (2 if size < _SMALL else 1)
        self._unread += size
        if self._taken + self._unread <= allowed and self._unread < _BYTES_BETWEEN_READINGS:
            return False
        self._taken, self._unread = self._read_taken(), size
        return self._taken + size > allowed and not (size < _REUSED and _would_reuse(size))

    def on_disk(self, size: int, alignment: int) -> int:
        """The address of a new block of zeros with a file behind it. 0 if there can be none."""
        with watch.unguarded():
            if address := own_mappings.allocate(size, alignment):
                try:
                    blocks.cover(address, size, self.folder, keep_contents=False)
                except files.CannotSpill as error:
                    own_mappings.free(address)
                    self.failure = str(error)
                    return 0
        self.most_on_disk = max(self.most_on_disk, self.now_on_disk())
        return address

    def now_on_disk(self) -> int:
        return max(0, blocks.total() - self._on_disk_before)

    def is_thrashing(self) -> bool:
        """Whether the run has lately been waiting for data that it has read back before."""
        now, before = _activity(), self._activity
        if now.seconds > before.seconds + _THRASHING_SECONDS:
            is_waiting = now.busy - before.busy < _MOST_BUSY * (now.seconds - before.seconds)
            reread = now.read - self._first_activity.read
            is_rereading = reread > max(_REREADS * blocks.total(), _LEAST_REREAD)
            self._is_thrashing = is_waiting and is_rereading and now.read > before.read
            self._activity = now
        return self._is_thrashing

    def notes(self) -> list[str]:
        """What a report says of the spilling."""
        spilled = f"Up to {format_size(self.most_on_disk)} was on disk, in `{self.folder}`."
        return list(filter(None, [self.failure, spilled * bool(self.most_on_disk)]))

    def _read_taken(self) -> int:
        now = proc.status(os.getpid())
        if now is None or self._start is None:
            return 0
        # Blocks that aren't filled yet show only in the address space.
        return max(now.used - self._start.used, now.data - self._start.data)


def _activity() -> _Activity:
    read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock * _SECTOR
    return _Activity(time.monotonic(), time.process_time(), read)


def _would_reuse(size: int) -> bool:
    """Whether malloc has such a block to spare, in memory that is in use already."""
    address = own_mappings.malloc(size)
    is_resident = bool(address) and native.untouched(address, size) < size // 16
    own_mappings.free(address)
    return is_resident
