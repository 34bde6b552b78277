"""Counts the blocks that a library allocates by itself, where its adapter can report each one."""

from __future__ import annotations

import weakref

from memguard.rehearsal.measuring.heap import LARGEST_IN_HEAP, Heap
from memguard.rehearsal.model.findings import ByteRange


class ReportedBlocks:
    """The blocks that are alive, at their full size, and their peak during one call."""

    def __init__(self) -> None:
        self.live = self._start = self._peak = ByteRange()
        # The blocks in the heap come and go within a call, so they have a model of their own.
        self._heap, self._in_heap = Heap(0), 0.0
        # How many have been reported so far.
        self.count = 0
        self._holders: dict[int, weakref.ref[object]] = {}

    def add(self, holder: object, size: ByteRange) -> None:
        """Count a block for as long as ``holder`` lives."""
        number = self.count = self.count + 1
        in_heap = size.low if size.low <= LARGEST_IN_HEAP else 0

        def release(_: object) -> None:
            del self._holders[number]
            self.live -= size
            self._in_heap -= in_heap
            self._heap.held(self._in_heap)

        self._holders[number] = weakref.ref(holder, release)
        self.live += size
        self._in_heap += in_heap
        self.add_briefly(ByteRange())

    def add_briefly(self, size: ByteRange) -> None:
        """Count a block that is freed at once."""
        self._peak = self._peak.at_least(self.live + self._heap.held(self._in_heap) + size)

    def begin_call(self) -> None:
        """A peak that no call has taken, as in a function on trial, is left to this one."""
        self._peak = self.live + self.take_working()

    def take_working(self) -> ByteRange:
        """How far the peak was above both its start and now. The next one starts here."""
        working = self._peak - self._start.at_least(self.live)
        self._start = self._peak = self.live
        return working

    def oldest_since(self, count: int) -> object:
        """The holder of the oldest live block after the first ``count``; None if there is none."""
        return next((held() for n, held in self._holders.copy().items() if n > count), None)
